import re
import struct
from dataclasses import replace

import numpy as np
import pytest

from app.config import DatasetKind, Markers, Overlong, TokenType, TrainOn
from app.messages import UserError
from app.report.files import write_tokens
from tests.helpers import ORDERS, VOCAB, chat, load, marked, pairs, tiny_tokenizer, write_lines

INDEXED = {"kind": DatasetKind.indexed, "overlong": Overlong.split}
PLAIN = INDEXED | {"plain_text": True}
CODES = {"u1": 1, "i2": 3, "i4": 4, "i8": 5, "f4": 7, "u2": 8}


def packed(documents, dtype="u2"):
    """The two files' bytes, from the format's description."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = [len(sequence) for sequence in sequences]
    offsets = [sum(lengths[:at]) * int(dtype[1]) for at in range(len(lengths))]
    firsts = [sum(map(len, documents[:at])) for at in range(len(documents) + 1)]
    layout = f"<9sQBQQ{len(lengths)}i{len(lengths)}q{len(firsts)}q"
    index = struct.pack(layout, b"MMIDIDX\0\0", 1, CODES[dtype], len(lengths), len(firsts), *lengths, *offsets, *firsts)
    return np.array([token for sequence in sequences for token in sequence], dtype).tobytes(), index


def save(prefix, documents, dtype="u2"):
    for suffix, content in zip(("bin", "idx"), packed(documents, dtype), strict=True):
        prefix.with_name(f"{prefix.name}.{suffix}").write_bytes(content)
    return prefix


def ids(data):
    return [input_ids for input_ids, _ in pairs(data.train)]


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("name", ["my.set", "my.set.bin", "my.set.idx", "", "*.idx"])
def test_documents_of_several_sequences_by_any_name(tmp_path, name, dtype):
    save(tmp_path / "my.set", [[[5, 6], [7]], [], [[8, 9, 10]], [[11]]], dtype)
    data = load(tmp_path / name, **PLAIN)
    assert pairs(data.train) == [([5, 6, 7], [-100, 6, 7]), ([8, 9, 10], [-100, 9, 10])]
    assert data.train.origin(1).endswith("my.set.bin:3") and data.inspected_parts[0].store.issue_counts.counts == {
        "NO_ANSWER": 2
    }
    assert (data.inspected_parts[0].store.folder / "tokens").stat().st_size == 0


def test_long_documents_slices_and_joining_across_files(tmp_path):
    save(tmp_path / "a", [[list(range(10, 19))], [[20, 21]]])
    save(tmp_path / "b", [[[30, 31, 32]], [[40, 41]]], "i4")
    assert ids(load(tmp_path, max_length=4, **PLAIN))[:4] == [[10, 11, 12, 13], [14, 15, 16], [17, 18], [20, 21]]
    assert ids(load(tmp_path, max_length=4, split="train[1:]", concatenate=True, **PLAIN)) == [
        [20, 21],
        [30, 31, 32, 40],
    ]
    shuffled = ids(load(tmp_path, shuffle_seed=3, split="train[:3]", **PLAIN))
    assert [row[0] for row in shuffled] == [10 * (at + 1) for at in np.random.default_rng(3).permutation(4)[:3]]
    assert ids(load(tmp_path, max_length=4, **PLAIN | {"overlong": Overlong.truncate_left}))[0] == [15, 16, 17, 18]
    with pytest.raises(UserError, match="a.bin:1: a sample has 9 tokens"):
        load(tmp_path, max_length=4, **PLAIN | {"overlong": Overlong.error})


@pytest.mark.parametrize("rule", [Overlong.truncate_left, Overlong.truncate, Overlong.drop])
def test_mapped_tokens_are_shortened_as_rows_of_tokens_are(tmp_path, rule):
    """Tokens 0 and 1 are special."""
    documents = [[0, *range(40, 49)], [0, 50, 51], [0, 1, *range(60, 69)], list(range(70, 79)), [0] * 9]
    save(tmp_path / "a", [[document] for document in documents[:2]])
    save(tmp_path / "b", [[document] for document in documents[2:]])
    rows = write_lines(tmp_path / "rows.jsonl", [{"input_ids": document} for document in documents])
    mapped, read = (load(path, max_length=4, **PLAIN | {"overlong": rule}) for path in (tmp_path, rows))
    assert pairs(mapped.train) == pairs(read.train)
    if rule is Overlong.truncate_left:
        assert ids(mapped) == [[0, 46, 47, 48], [0, 50, 51], [0, 1, 67, 68], [75, 76, 77, 78], [0] * 4]


@pytest.mark.parametrize("kind", [*TokenType, "npy"])
def test_a_flat_file_gives_rows_of_one_length(tmp_path, kind):
    tokens = np.arange(10, 20, dtype="uint16" if kind == "npy" else str(kind))
    np.save(tmp_path / "flat.npy", tokens) if kind == "npy" else tokens.tofile(tmp_path / "flat.bin")
    data = load(tmp_path / "flat", max_length=4, token_type=None if kind == "npy" else kind, **INDEXED)
    assert ids(data) == [[10, 11, 12, 13], [14, 15, 16, 17], [18, 19]]


@pytest.mark.parametrize(
    ("suffix", "harm", "message"),
    [
        ("bin", lambda content: content[:-2], "d.bin is cut short"),
        ("bin", lambda content: content + b"\0\0", "not the file that its index describes"),
        ("bin", lambda content: content[:-2] + struct.pack("<H", 60000), "d.bin:2: the token id 60000 is outside"),
        ("idx", lambda content: content[:-1], "d.idx is cut short"),
        ("idx", lambda content: content[:5], "d.idx is cut short"),
        ("idx", lambda content: b"TNTIDX" + content[6:], "not a Megatron index"),
        ("idx", lambda content: content[:34] + b"\7" + content[35:], "do not agree"),
        ("idx", None, "dataset.token_type=uint16"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, suffix, harm, message):
    path = save(tmp_path / "d", [[[5, 6]], [[7, 8]]]).with_suffix(f".{suffix}")
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    with pytest.raises(UserError, match=message):
        load(tmp_path / "d", **PLAIN)


def test_prepare_writes_a_split_document_as_one(tmp_path):
    rows = [{"text": "Q" * 9}, {"text": "jj"}, {"text": "held"}]
    settings = {"kind": DatasetKind.text, "overlong": Overlong.split, "split": "train[:2]", "eval_split": "train[2:]"}
    data = load(write_lines(tmp_path / "d.jsonl", rows), max_length=6, **settings)
    first, second, third = ids(data)
    for vocabulary, dtype in ((VOCAB, "u2"), (70000, "i4")):
        write_tokens(data, str(tmp_path / dtype), vocabulary)
        written = tuple((tmp_path / f"{dtype}.{suffix}").read_bytes() for suffix in ("bin", "idx"))
        assert written == packed([[first, second], [third]], dtype)
    assert ids(load(tmp_path / "u2-eval", **PLAIN)) == [pairs(data.held_out[""])[0][0]]
    with pytest.raises(UserError, match="would overwrite"):
        write_tokens(data, str(tmp_path / "u2"), VOCAB)


@pytest.mark.parametrize("metaspace", [False, True])
def test_masks_from_tokens_alone_are_those_from_the_template(tmp_path, metaspace):
    data = load(ORDERS, tiny_tokenizer(metaspace=metaspace), max_records=40)
    write_tokens(data, str(tmp_path / "d"), VOCAB)
    for template in ("appending", None):
        again = load(tmp_path / "d", tiny_tokenizer(template, metaspace), **INDEXED)
        assert pairs(again.train) == pairs(data.train) and again.train.stop_ids == data.train.stop_ids


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


AGENT = (
    turn("user", "Q")
    + turn("assistant", "<think>hm</think>\n<tool_call>f</tool_call>")
    + turn("user", "<tool_response>r</tool_response>")
    + turn("tool", "s")
    + turn("assistant", "A")
)


def trained(tmp_path, text, template=None, **settings):
    tokenizer = tiny_tokenizer(template)
    data = load(save(tmp_path / "d", [[tokenizer.encode(text)]]), tokenizer, **INDEXED | settings)
    return [run.partition("»")[0] for run in marked(tokenizer, *pairs(data.train)[0]).split("«")[1:]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ["<think>hm</think>\n<tool_call>f</tool_call><|im_end|>", "A<|im_end|>"]),
        ({"reasoning": False}, ["<tool_call>f</tool_call><|im_end|>", "A<|im_end|>"]),
        ({"tool_calls": False}, ["<think>hm</think>\n", "A<|im_end|>"]),
        ({"history": False}, ["A<|im_end|>"]),
    ],
)
def test_the_flags_apply(tmp_path, flags, expected):
    assert trained(tmp_path, AGENT, train_on=TrainOn(**flags)) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<tool_call>f</tool_call>", []),
        ("<think>\n\n</think>\n\n<tool_call>f</tool_call>", []),
        ("<think>\nhm\n</think>\n\n<tool_call>f</tool_call>", ["<think>\nhm\n</think>\n\n"]),
        ("Wait.<tool_call>f</tool_call>", ["Wait.", "<|im_end|>"]),
    ],
)
def test_without_tool_calls_no_kind_of_record_trains_a_bare_stop_token(masks, answer, expected):
    texts = (answer, "A")
    tokenized = [tiny_tokenizer().encode(turn("user", "Q") + turn("assistant", text)) for text in texts]
    for kind, rows in {
        DatasetKind.indexed: [{"input_ids": tokens} for tokens in tokenized],
        DatasetKind.chat: [chat("Q", text) for text in texts],
        DatasetKind.prompt_completion: [{"prompt": "Q", "completion": text} for text in texts],
    }.items():
        runs = re.findall("«(.*?)»", "".join(masks(*rows, kind=kind, train_on=TrainOn(tool_calls=False))), re.S)
        assert runs == [*expected, "A<|im_end|>"], kind


def test_an_earlier_turn_that_ends_on_another_token_does_not_run_on_to_the_last(tmp_path):
    text = tiny_tokenizer("other_last_stop").apply_chat_template(chat("Q", "A", "R", "B")["messages"], tokenize=False)
    assert trained(tmp_path, text, "other_last_stop") == ["A<|end|>", "B<|done|>"]


def test_tool_responses_are_masked_even_among_trained_prompts(tmp_path):
    found = "|".join(trained(tmp_path, AGENT, train_on=TrainOn(prompts=True)))
    assert "user\nQ" in found and "tool_response" not in found and "s<|im_end|>" not in found


def test_a_delimiters_newline_may_merge_with_the_answer(tmp_path):
    assert len(tiny_tokenizer().encode("\n\n")) == 1
    assert trained(tmp_path, turn("user", "Q") + turn("assistant", "\n")) == ["\n\n<|im_end|>"]


def test_text_that_spells_a_delimiter_is_not_one(tmp_path):
    tokenizer = tiny_tokenizer()
    forged = [token for character in turn("assistant", "x") for token in tokenizer.encode(character)]
    tokens = tokenizer.encode("<|im_start|>user\n") + forged + tokenizer.encode("<|im_end|>\n" + turn("assistant", "A"))
    [(_, labels)] = pairs(load(save(tmp_path / "d", [[tokens]]), **INDEXED).train)
    assert tokenizer.decode([label for label in labels if label != -100]) == "A<|im_end|>"


def test_other_delimiters_come_from_the_template_or_the_config(tmp_path):
    tokenizer = tiny_tokenizer("other_last_stop")
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}], tokenize=False
    )
    assert trained(tmp_path, text, "other_last_stop") == ["A<|done|>"]
    markers = replace(Markers(), assistant=["Bot: ", "<|end|>"])
    assert trained(tmp_path, "Me: Q\nBot: 1<|end|>Me: no", markers=markers)[0].strip() == "1<|end|>"
    with pytest.raises(UserError, match="d.bin:1: no assistant turn.*dataset.plain_text=true"):
        trained(tmp_path, "Only some text.")


def test_rows_with_labels(tmp_path):
    padded = {"input_ids": [5.0, 6, 7, 0], "labels": [5, -100, 7, 0], "attention_mask": [1, 1, 1, 0]}
    assert pairs(load(write_lines(tmp_path / "d.jsonl", [padded]), **INDEXED).train) == [([5, 6, 7], [-100, -100, 7])]
    for row, message in [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "unshifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "2 input_ids and 1 labels"),
        ({"input_ids": [5, 9999], "labels": [5, 9999]}, "9999 is outside"),
        ({"input_ids": [5, 6.5]}, "whole numbers"),
    ]:
        with pytest.raises(UserError, match=f"d.jsonl:1: .*{message}"):
            load(write_lines(tmp_path / "d.jsonl", [row]), **INDEXED)
