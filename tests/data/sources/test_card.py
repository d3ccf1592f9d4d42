"""A hub set's files arrive as its card describes them, with their text as it is written."""

import bz2
import json
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from app.config import DatasetConfig
from app.data.sources.files import FilePosition
from app.data.sources.locate import open_source
from app.data.sources.shards import list_shards
from app.messages import UserError

ROWS = [{"prompt": "é", "completion": "007"}, {"prompt": "NA", "completion": "1.50"}]
CSV = "prompt,completion\né,007\nNA,1.50\n"
BODY = CSV.partition("\n")[2]


def hub_set(folder, name, content, **options):
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    config = {"config_name": "default", "data_files": name, **options}
    (folder / "README.md").write_text(f"---\nconfigs:\n- {json.dumps(config)}\n---\n")
    return DatasetConfig(path=str(folder), cache_dir=str(folder / ".cache"))


def stored(config):
    return [row.fields() for _, row in open_source(config, "train").rows()]


def streamed(config, start=None):
    [shard] = list_shards(config, "train")
    return [row.fields() for row, _ in shard.rows(config, start)]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("d.tsv", CSV.replace(",", "\t"), {}),
        ("d.csv", CSV.replace(",", ";"), {"sep": ";"}),
        ("d.csv", BODY, {"names": list(ROWS[0])}),
        ("d.csv", BODY, {"column_names": list(ROWS[0]), "header": None}),
        ("d.csv", f"a,b\n{BODY}", {"names": list(ROWS[0]), "header": 0}),
        ("d.csv", f"Sales\n{CSV}", {"skiprows": 1}),
        ("d.csv", CSV.replace("\n", ",x\n"), {"usecols": list(ROWS[0])}),
        ("d.csv", CSV.replace("NA", "'NA'").encode("latin-1"), {"quotechar": "'", "encoding": "latin-1"}),
        ("d.json", json.dumps({"data": ROWS}), {"field": "data"}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_cards_options_are_honoured_and_nothing_is_retyped(tmp_path, name, content, options):
    config = hub_set(tmp_path, name, content, **options)
    assert stored(config) == streamed(config) == ROWS


def test_compressed_files_are_not_retyped(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.writestr("inner/d.csv", CSV)
    assert stored(hub_set(tmp_path, "d.zip", None)) == ROWS
    for rows in (ROWS, ROWS[:1]):
        text = "".join(CSV.splitlines(keepends=True)[: len(rows) + 1])
        assert stored(hub_set(tmp_path, "d.csv.bz2", bz2.compress(text.encode()))) == rows


def test_a_stream_applies_a_cards_filters_and_columns_as_datasets_does(tmp_path):
    table = pa.Table.from_pylist([{"text": f"t{at}", "score": at % 3} for at in range(12)])
    pq.write_table(table, tmp_path / "d.parquet", row_group_size=4)
    config = hub_set(tmp_path, "d.parquet", None, filters=[["score", ">", 0]], columns=["text"])
    expected = datasets.load_dataset(str(tmp_path), split="train").to_list()
    assert len(expected) == 8 and streamed(config) == stored(config) == expected
    assert streamed(config, FilePosition(5)) == expected[5:]


@pytest.mark.parametrize("read", [stored, streamed])
@pytest.mark.parametrize("option", [{"comment": "#"}, {"nrows": 1}, {"sep": r"\s+"}, {"header": None}], ids=str)
def test_any_other_option_is_refused_by_name(tmp_path, read, option):
    with pytest.raises(UserError, match=f"The card of .* with `{min(option)}: "):
        read(hub_set(tmp_path, "d.csv", CSV, **option))
