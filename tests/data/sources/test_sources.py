import csv
import gzip
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.config import DatasetKind
from app.config.splits import Split
from app.data.sources import files
from app.messages import UserError
from tests.helpers import chat, load, marked, pairs, tiny_tokenizer, write_lines

ROWS = [{"prompt": 'Say "é", twice;\nnow', "completion": "007"}, {"prompt": "NA", "completion": "2024-05-20"}]
EXPECTED = ['Say "é", twice;\nnow«007<|im_end|>»', "NA«2024-05-20<|im_end|>»"]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([list(ROWS[0]), *(r.values() for r in ROWS)])
    return text.getvalue()


def read(path, kind=DatasetKind.prompt_completion, **settings):
    return [marked(tiny_tokenizer(), *pair) for pair in pairs(load(path, kind=kind, **settings).train)]


def numbered(path, count=50):
    return write_lines(path, [{"prompt": f"n{at}", "completion": "x"} for at in range(count)])


def source_indices(corpus):
    return [int(part.store.arrays["source_indices"][at]) for part, at in map(corpus.locate, range(len(corpus)))]


TEXTS = {
    "d.jsonl": JSONL,
    "d.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "d.csv": table(","),
    "d.tsv": table("\t"),
}
SAVED = {
    "clean": lambda text: text.encode(),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda text: f"\n{text}\n  \n".encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "other case": lambda text: text.replace("prompt", "Prompt").replace("completion", "COMPLETION").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them(tmp_path, name, how):
    path = tmp_path / (name + ".gz" * (how == "gzip"))
    path.write_bytes(SAVED[how](TEXTS[name]))
    assert read(path) == EXPECTED


def test_semicolons_are_named_and_then_read(tmp_path):
    (path := tmp_path / "d.csv").write_text(table(";"))
    with pytest.raises(UserError, match="semicolons.*dataset.delimiter=';'"):
        read(path)
    assert read(path, delimiter=";") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", JSONL + "\n{oops\n", "d.jsonl:4: the line is not valid JSON"),
        ("d.jsonl", JSONL + "7\n", "d.jsonl:3: a record is an object"),
        ("d.jsonl", JSONL + '{"a":' + "[" * 99 + "]" * 99 + "}", "d.jsonl:3: .*64 levels"),
        ("d.jsonl", JSONL + '{"a":' + "[" * 100_000, "d.jsonl:3: .*(64 levels|not valid JSON)"),
        ("d.jsonl", json.dumps(ROWS), "Name the file .json"),
        ("d.jsonl", JSONL.encode("utf-16"), "not UTF-8"),
        ("d.jsonl", "", "is empty: there are 0 records"),
        ("d.json", json.dumps([ROWS[0], {"x": 1}], indent=1), "d.json:6: the record has no `prompt`"),
        ("d.json", json.dumps(ROWS, indent=1)[:-1], "d.json:10: not valid JSON"),
        ("d.csv", table(",") + "a,b,c\n", "d.csv:5: the row has 3 cells"),
        ("d.csv", table(",") + 'a,"b\nc,d\n', "d.csv:5: not valid CSV"),
        ("d.csv", table(",").encode("cp1252"), "not UTF-8"),
        ("d.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "Could not read"),
        ("d.parquet", "PAR1", "Could not read"),
        ("d.xlsx", "x", "unknown file type. Save the sheet as CSV"),
        ("d.traj", JSONL, "looks like JSON, so rename it to end in .json"),
        ("d.jsonl.zst", "x", "Unpack it"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_record_past_the_size_limit_is_refused_and_the_next_keeps_its_line(tmp_path):
    (path := tmp_path / "d.jsonl").write_text(json.dumps({"prompt": "x" * 2 * files.MAX_CHARACTERS}) + "\n" + JSONL)
    with pytest.raises(UserError, match=r"d.jsonl:1: the record is over the limit"):
        read(path)
    corpus = load(path, kind=DatasetKind.prompt_completion, skip_bad_records=True).train
    assert [corpus.origin(record) for record in range(len(corpus))] == [f"{path}:2", f"{path}:3"]


def test_folders_globs_parquet_and_saved_data_sets(tmp_path):
    (tmp_path / "parts" / "b").mkdir(parents=True)
    write_lines(tmp_path / "parts" / "a.jsonl", ROWS[:1])
    pq.write_table(pa.Table.from_pylist(ROWS[1:]), tmp_path / "parts" / "b" / "c.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "one")
    datasets.DatasetDict(dev=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "many")
    assert read(tmp_path / "parts") == read(tmp_path / "one") == read(tmp_path / "many", split="dev") == EXPECTED
    assert read(tmp_path / "parts" / "*.jsonl") == EXPECTED[:1]
    with pytest.raises(UserError, match="no split 'train', only dev"):
        read(tmp_path / "many")
    with pytest.raises(UserError, match="there is no file"):
        read(tmp_path / "prats.jsonl")
    with pytest.raises(UserError, match="could not be loaded as a hub data set"):
        read("nobody/nothing")


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_hub_set_gives_the_samples_of_a_local_file(tmp_path, suffix):
    arguments = [{"a": "2024-05-20"}, {"b": "42"}, {"c": 1}] * 4
    rows = [
        chat(f"q{at}", {"content": "", "tool_calls": [{"name": "f", "arguments": given}]})
        for at, given in enumerate(arguments)
    ]
    (hub := tmp_path / "hub").mkdir()
    write_lines(hub / "rows.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), hub / "rows.parquet")
    card = f"---\nconfigs:\n- config_name: main\n  data_files:\n  - split: dev\n    path: rows.{suffix}\n---\n"
    (hub / "README.md").write_text(card)
    chosen = {"kind": DatasetKind.chat, "shuffle_seed": 3}
    assert read(hub, config_name="main", split="dev[2:9]", **chosen) == read(
        hub / "rows.jsonl", split="train[2:9]", **chosen
    )
    with pytest.raises(UserError, match="no split 'train', only dev"):
        read(hub, **chosen)


@pytest.mark.parametrize("bounds", ["", "[:7]", "[7:]", "[-9:]", "[3:-4]", "[:10%]", "[15%:85%]", "[-25%:]", "[:999]"])
def test_slices_follow_datasets_shuffle(tmp_path, bounds):
    shuffled = datasets.Dataset.from_dict({"at": range(50)}).shuffle(seed=42)["at"][:]
    [span] = datasets.ReadInstruction.from_spec(f"train{bounds}").to_absolute({"train": 50})
    data = load(
        numbered(tmp_path / "d.jsonl"), kind=DatasetKind.prompt_completion, split=f"train{bounds}", shuffle_seed=42
    )
    assert source_indices(data.train) == shuffled[span.from_ : span.to]
    texts = [tiny_tokenizer().decode(ids) for ids, _ in pairs(data.train)]
    assert texts == [f"n{at}x<|im_end|>" for at in source_indices(data.train)]


@pytest.mark.parametrize("cut", ["128", "-1", "33%", "-0.1%"])
def test_complementary_slices_are_disjoint_and_complete(cut):
    head, tail = (Split.parse(text).select(301, 7).tolist() for text in (f"train[:{cut}]", f"train[{cut}:]"))
    assert sorted(head + tail) == list(range(301)) and head


@pytest.mark.parametrize("text", ["train[5]", "train[:200%]", "train+test", "train[1:2:3]"])
def test_a_malformed_split_is_refused(text):
    with pytest.raises(UserError, match="split"):
        Split.parse(text)


def test_overlapping_slices_are_warned_of(tmp_path, capsys):
    path, kind = numbered(tmp_path / "d.jsonl"), DatasetKind.prompt_completion
    load(path, kind=kind, split="train[8:]", eval_split="train[:8]", shuffle_seed=1)
    assert capsys.readouterr().err == ""
    load(path, kind=kind, split="train[5:]", eval_split="train[:8]", shuffle_seed=1)
    assert "overlap: 3 of 8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rule", "kept"),
    [("label == true", [0, 2]), ("score >= 2 and not label == false", [2]), ("Tag in ['b'] or score < 1", [0, 1])],
)
@pytest.mark.parametrize("name", ["d.jsonl", "d.csv"])
def test_filters(tmp_path, name, rule, kept):
    rows = [{"prompt": "q", "completion": "a", "label": at != 1, "score": at, "tag": "abc"[at]} for at in range(3)]
    write_lines(tmp_path / "d.jsonl", rows)
    (tmp_path / "d.csv").write_text(
        "\n".join(",".join(map(str, row)) for row in [rows[0], *(r.values() for r in rows)])
    )
    corpus = load(tmp_path / name, kind=DatasetKind.prompt_completion, filter=rule).train
    assert source_indices(corpus) == kept
    assert corpus.parts[0].store.issue_counts.counts["FILTERED"] == 3 - len(kept)


@pytest.mark.parametrize(("rule", "message"), [("ta == 1", "which no record has"), ("print(1) == 1", "cannot read")])
def test_a_bad_filter_is_refused(tmp_path, rule, message):
    with pytest.raises(UserError, match=message):
        read(numbered(tmp_path / "d.jsonl"), filter=rule)


def test_a_cap_and_a_separate_evaluation_source(tmp_path):
    held = str(numbered(tmp_path / "e.jsonl", 9))
    data = load(numbered(tmp_path / "d.jsonl"), kind=DatasetKind.prompt_completion, max_records=4, eval_path=held)
    assert source_indices(data.train) == [0, 1, 2, 3] and len(data.held_out[""]) == 9
    assert data.train.parts[0].store.issue_counts.counts == {"CAPPED": 46}
