"""`dataset.transform`, and a format of the user's own."""

import itertools
import pickle
import sys
import textwrap

import pytest

from app.batching.sampler import all_steps
from app.config import DatasetConfig, DatasetKind, Overlong
from app.config.batches import BatchSettings
from app.config.sources import DataSources
from app.data.prepare import prepare_data
from app.data.sources import files
from app.messages import UserError
from app.report.files import write_tokens
from tests.helpers import ROOT, VOCAB, chat, configure, load, pairs, tiny_tokenizer, write_lines

ROWS = [{"q": f"q{number}", "answers": ["a", "b", "c"][: number % 4]} for number in range(12)]
CHATS = [chat(row["q"], answer) for row in ROWS for answer in row["answers"]]
TEXT = {"kind": DatasetKind.text, "overlong": Overlong.split}
EXPAND = """
    def expand(row):
        for answer in row["answers"]:
            yield {"messages": [{"role": "user", "content": row["q"]}, {"role": "assistant", "content": answer}]}
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Writes own.py in the working folder, beside rows.jsonl."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_lines(tmp_path / "rows.jsonl", ROWS)
    return lambda source: (tmp_path / "own.py").write_text(textwrap.dedent(source))


@pytest.fixture
def expected(tmp_path):
    return pairs(load(write_lines(tmp_path / "chats.jsonl", CHATS)).train)


@pytest.mark.parametrize("spec", ["own.py:expand", "own:expand"])
def test_a_row_becomes_several_records_or_none(code, expected, spec):
    code(EXPAND)
    corpus = load("rows.jsonl", transform=spec).train
    assert pairs(corpus) == expected and len(corpus) == len(CHATS)
    assert [corpus.origin(record) for record in range(3)] == ["rows.jsonl:2", "rows.jsonl:3", "rows.jsonl:3"]
    assert corpus.parts[0].store.issue_counts.counts == {"TRANSFORMED_AWAY": 3}


def test_the_records_of_one_row_stay_on_one_side_of_a_split(code):
    code(EXPAND)
    data = load("rows.jsonl", transform="own.py:expand", shuffle_seed=1, split="train[5:]", eval_split="train[:5]")
    train, held = ({corpus.origin(r) for r in range(len(corpus))} for corpus in (data.train, data.held_out[""]))
    assert not train & held and len(data.train) + len(data.held_out[""]) == len(CHATS)


@pytest.mark.parametrize("spec", ["own.py:expand", "own:expand"])
def test_an_edit_takes_effect_within_one_process(code, expected, spec):
    code(EXPAND)
    assert pairs(load("rows.jsonl", transform=spec).train) == expected
    code(EXPAND.replace('row["answers"]', 'row["answers"][:1]'))
    assert len(load("rows.jsonl", transform=spec).train) == 9


@pytest.mark.parametrize("concatenate", [False, True])
def test_a_stream_gives_the_same_records_and_resumes_inside_a_row(code, concatenate):
    code("def expand(row): return [{'text': row['q'] + answer * 5} for answer in row['answers']]")
    settings = TEXT | {"transform": "own.py:expand", "concatenate": concatenate, "max_length": 12}
    stream = pickle.loads(pickle.dumps(load("rows.jsonl", streaming=True, shuffle_buffer=2, **settings).train))

    def take(count, start=None):
        steps = itertools.islice(all_steps(stream, BatchSettings(records=1, shuffle=False), start), count)
        return [(pairs(step.corpus, step.samples)[0], step.after) for step in steps]

    stored = pairs(load("rows.jsonl", **settings).train)
    steps = take(len(stored))
    assert [sample for sample, _ in steps] == stored
    for taken, (_, after) in enumerate(steps[:-2], start=1):
        assert take(2, after) == steps[taken : taken + 2]


def test_each_source_of_a_blend_has_its_own(code, expected):
    code(EXPAND)
    blend = {"raw": {"path": "rows.jsonl", "transform": "own.py:expand"}, "clean": {"path": "chats.jsonl"}}
    assert pairs(prepare_data(DataSources.of(DatasetConfig(blend=blend)), tiny_tokenizer()).train) == expected * 2


def test_a_text_files_blocks_come_as_text_and_stay_one_document(tmp_path, code, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 10)
    code("def shout(row): return {'text': row['text'].upper()}")
    (tmp_path / "d.txt").write_text("one line\nand another\nand a third\n")
    corpus = load("d.txt", transform="own.py:shout", **TEXT).train
    text = "".join(tiny_tokenizer().decode(ids) for ids, _ in pairs(corpus))
    assert len(corpus) > 1 and text == "ONE LINE\nAND ANOTHER\nAND A THIRD\n<|im_end|>"


def test_the_records_of_one_row_are_written_as_separate_documents(code, expected):
    code(EXPAND)
    write_tokens(load("rows.jsonl", transform="own.py:expand"), "tokens", VOCAB)
    assert pairs(load("tokens", kind=DatasetKind.indexed).train) == expected


@pytest.mark.parametrize("streaming", [False, True])
def test_an_exception_names_the_record_and_the_line_of_code(code, streaming):
    code("def first(row):\n    return {'text': row['answers'][0]}")
    settings = TEXT | {"transform": "own.py:first", "streaming": streaming}
    with pytest.raises(UserError, match=r"rows.jsonl:1: dataset.transform raised IndexError: .* \(at .*own.py:2\)"):
        load("rows.jsonl", **settings)
    assert len(load("rows.jsonl", skip_bad_records=True, **settings).inspected) == 9


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("def f(row): return 'text'", "own.py:f", "rows.jsonl:1: dataset.transform returned 'text'"),
        ("def f(row): return [row, 7]", "own.py:f", "returned 7"),
        ("def f(row, other): pass", "own.py:f", "missing a required argument: 'other'"),
        ("def f(row:", "own.py:f", "could not load own.py:f: SyntaxError"),
        ("", "own.py:f", "no function or class named f"),
        ("", "other.py:f", "could not load other.py:f: FileNotFoundError"),
        ("", "own.py", "Write FILE.py:NAME or module:NAME"),
        ("", "app.cleaning:f", "`app` is Spanloom's package"),
        ("", "__main__:f", "Save it in a file"),
    ],
)
def test_a_mistake_is_explained(code, source, spec, message):
    code(source)
    with pytest.raises(UserError, match=message):
        load("rows.jsonl", transform=spec)


def test_the_examples_read_their_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    path = write_lines(tmp_path / "d.jsonl", [{"order": "Tea", "ticket": "1x tea"}])

    def samples(*overrides):
        sources = DataSources.of(configure(*overrides, f"dataset.path={path}").dataset)
        return pairs(prepare_data(sources, tiny_tokenizer()).train)

    def clean(**system):
        return pairs(load(write_lines(tmp_path / "clean.jsonl", [chat("Tea", "1x tea", **system)])).train)

    assert samples("dataset=chat", "dataset.transform=examples/tickets.py:to_chat") == clean()
    assert samples("+recipe=examples/tickets.yaml", "dataset.system=Be brief") == clean(system="Be brief")
    with pytest.raises(UserError, match="unexpected keyword argument 'sistem'.*options: system"):
        samples("+recipe=examples/tickets.yaml", "dataset.sistem=x")
