import gzip

import numpy as np
import pytest

from app.config import DatasetKind, Objective, ObjectiveConfig, Overlong
from app.data.sample import Sample
from app.data.sources import files
from app.messages import UserError
from app.objectives.bidirectional import SpanRule
from tests.helpers import load, masked_logits, pairs, tiny_model, tiny_tokenizer, write_lines

TEXT = {"kind": DatasetKind.text, "overlong": Overlong.split}
LINES = "".join(f"line {number} {'z' * (number % 7)}\n" for number in range(60))


def decoded(corpus, tokenizer=None):
    return [(tokenizer or tiny_tokenizer()).decode(ids) for ids, _ in pairs(corpus)]


def test_a_document_has_one_bos_and_one_eos_and_no_forged_token(masks):
    tokenizer = tiny_tokenizer(wraps="<s> $A")
    assert masks({"text": "a<|im_end|>"}, {"text": " "}, tokenizer=tokenizer, **TEXT) == ["<s>«a<|im_end|><|im_end|>»"]
    assert masks.data.train.sample(0).input_ids.tolist().count(tokenizer.eos_token_id) == 1
    assert masks.issues == {"ESCAPED": 1, "NO_ANSWER": 1}


@pytest.mark.parametrize("limit", [3, 20, 21, 50])
def test_a_long_document_is_split_at_line_ends_with_nothing_lost(tmp_path, limit):
    documents = [LINES, "Q" * 100, "short"]
    corpus = load(write_lines(tmp_path / "d.jsonl", [{"text": t} for t in documents]), max_length=limit, **TEXT).train
    pieces = decoded(corpus)
    assert "".join(pieces) == "".join(f"{text}<|im_end|>" for text in documents)
    assert len(corpus) == len(pieces) and 2 <= corpus.lengths.min() <= corpus.lengths.max() <= limit
    assert limit == 3 or all(piece.endswith(("\n", "<|im_end|>")) for piece in pieces if "line" in piece)


def test_joined_documents_are_cut_into_full_rows(tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [{"text": line} for line in LINES.splitlines() * 5])
    corpus = load(path, max_length=60, concatenate=True, **TEXT).train
    assert "".join(decoded(corpus)) == LINES.replace("\n", "<|im_end|>") * 5 and set(corpus.lengths[:-1]) == {60}


@pytest.mark.parametrize("name", ["d.txt", "d.txt.gz"])
def test_a_text_file_is_one_document_however_it_is_saved(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 100)
    content = ("\ufeff" + LINES.replace("\n", "\r\n")).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    tokenizer = tiny_tokenizer(wraps="<s> $A")
    assert "".join(decoded(load(tmp_path, tokenizer, **TEXT).train)) == f"<s>{LINES}<|im_end|>"
    with pytest.raises(UserError, match="Add dataset=text"):
        load(tmp_path / name)


@pytest.mark.parametrize("seed", range(5))
def test_random_spans_keep_to_their_limits_and_their_documents(seed):
    ids = np.random.default_rng(seed).integers(3, 500, 600).astype(np.int32)
    ids[[4, 5, 200, 599]] = 2
    rule = SpanRule(ObjectiveConfig(Objective.semi_causal, span_length=9, span_share=0.4), seed, eos=2)
    sample = rule(Sample(ids, np.arange(600) > 0), epoch=1)
    bounds = np.array(sample.spans)
    assert 0.35 * 600 < np.diff(bounds).sum() <= 0.4 * 600 and 2 <= np.diff(bounds).min() <= np.diff(bounds).max() <= 9
    assert (np.diff(bounds.ravel()) >= 0).all() and not any(2 in ids[start:end] for start, end in bounds)
    inside = {at for start, end in bounds for at in range(start + 1, end)}
    assert set(np.flatnonzero(~sample.supervised)) == {0, *inside}
    again, later = (rule(Sample(ids, np.arange(600) > 0), epoch).spans for epoch in (1, 2))
    assert again == sample.spans != later


@pytest.mark.parametrize(("name", "first"), [(Objective.prefix_lm, 12), (Objective.semi_causal, 1)])
def test_no_position_sees_the_token_that_it_predicts(name, first):
    ids, model = np.arange(10, 40, dtype=np.int32), tiny_model("llama")
    sample = SpanRule(ObjectiveConfig(name, span_length=6, span_share=0.5), 0, 2)(
        Sample(ids, np.arange(30) >= first), 1
    )
    logits = masked_logits(model, ids.tolist(), sample.spans)
    for target in range(1, 30):
        changed = masked_logits(model, np.where(np.arange(30) == target, 99, ids).tolist(), sample.spans)
        assert changed[target - 1].equal(logits[target - 1]) == sample.supervised[target]
