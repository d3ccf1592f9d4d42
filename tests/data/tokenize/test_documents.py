import gzip

import pytest

from app.config import DatasetKind, Overlong
from app.data.sources import files
from app.messages import UserError
from tests.helpers import load, pairs, tiny_tokenizer, write_lines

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
