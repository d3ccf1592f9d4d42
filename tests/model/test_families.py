"""The table in docs/models.md: each cell matches the stock model, or is refused at the start."""

import re

import pytest
import torch
from safetensors import safe_open

from app.checkpoint import export
from app.checkpoint.values import LiveValues
from app.config.resolved import resolve
from app.model.vocabulary import NewTokens
from app.parallel.mesh import Mesh
from app.training.build import build_engine
from app.training.job import Setup
from tests.helpers import ROOT, exported, tiny_tokenizer
from tests.training.cases import Bench

pytestmark = pytest.mark.long

# Each column's ranks and settings. The records have common prefixes.
COLUMNS = {
    "bshd": ("one", ["collator=bshd"]),
    "thd": ("one", ["collator=thd"]),
    "packed": ("one", ["collator=packed"]),
    "cp": ("cp2", []),
    "fsdp": ("dp2-fsdp", ["collator=auto"]),
    "lora": ("one", ["collator=auto", "lora.rank=4"]),
}
ROWS = re.findall(r"^\|.*?`(\S+)` \|((?: \w+ \|){6}) yes \|", (ROOT / "docs" / "models.md").read_text(), re.M)
CELLS = {
    (family, column): cell
    for family, row in ROWS
    for column, cell in zip(COLUMNS, re.findall(r"\w+", row), strict=True)
}

# Why each family that has a "no" is refused, and what the message must advise.
REFUSALS = {
    "bloom": "custom attention functions.*Add collator=bshd parallel.cp=1",
    "jamba": "has Mamba 1 layers.*Add collator=bshd parallel.cp=1",
    "deepseek_v32": "index.*Add collator=bshd parallel.cp=1",
    "llama/dynamic": "dynamic RoPE.*Add dataset.max_length=64",
    "phi3/longrope": "longrope RoPE.*Add dataset.max_length=64",
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    cases = {f"{family}-{column}": (family, "related", COLUMNS[column][1]) for family, column in CELLS}
    return Bench(tmp_path_factory.mktemp("families"), "fp32", "cpu", cases)


@pytest.mark.parametrize(("family", "column"), sorted(CELLS, key=lambda cell: COLUMNS[cell[1]][0]))
def test_a_cell(bench, family, column):
    assert len(ROWS) >= 35
    case = f"{family}-{column}"
    for result in bench.results(COLUMNS[column][0], case):
        assert CELLS[family, column] == ("no" if isinstance(result, str) else "yes"), result
        if isinstance(result, str):
            assert re.search(REFUSALS[family], result)
        else:
            loss, _, _, gradients = result
            expected_loss, expected, _ = bench.reference(case, adapted=tuple(gradients))
            found, wanted = (torch.cat([each[name].flatten() for name in expected]) for each in (gradients, expected))
            assert loss == pytest.approx(expected_loss, rel=1e-5) and (found - wanted).norm() / wanted.norm() < 1e-5


@pytest.mark.parametrize("family", [family for family, _ in ROWS])
def test_an_export_in_several_files_has_the_bases_class_and_tensors(tmp_path, monkeypatch, bench, family):
    monkeypatch.setattr(export, "_FILE_BYTES", 1)
    config, _ = bench.prepared(f"{family}-bshd")
    engine = build_engine(Setup.of(resolve(config)), Mesh(torch.device("cpu")), 0)
    export.Exporter(
        LiveValues(engine.model), engine.setup.model, 0, tiny_tokenizer("forgetful"), [], NewTokens()
    ).whole(tmp_path)

    def names(folder):
        return sorted(name for path in folder.glob("*.safetensors") for name in list(safe_open(path, "pt").keys()))

    assert names(tmp_path) == names(bench.folder / family) and len(list(tmp_path.glob("*.safetensors"))) > 1
    assert (tmp_path / "config.json").read_bytes() == (bench.folder / family / "config.json").read_bytes()
    torch.testing.assert_close(exported(tmp_path), exported(bench.folder / family), rtol=0, atol=0)
