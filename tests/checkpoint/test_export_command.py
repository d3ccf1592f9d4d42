"""`app.export` against the export that the run itself wrote."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from app import api
from app.checkpoint.outputs import Outputs
from app.messages import UserError
from tests.helpers import ORDERS, TEMPLATES, exported, run, save_tiny, train

SETTINGS = """dataset=chat dataset.split='train[:8]' dataset.eval_split='train[-2:]' train.batch_size=2
    optimizer.lr=1e-2 train.show_answers=0 checkpoint.every=1 checkpoint.keep=9"""


def export(source, out, *overrides):
    return api.export([f"export.run={source}", f"output_dir={out}", *overrides])


def files(folder):
    """Weights as tensors, and the rest as they are."""
    weights = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    return weights, {path.name: path.read_bytes() for path in folder.iterdir() if "safetensors" not in path.name}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen3", ""),
        ("qwen3", "lora.rank=2 model.add_tokens=[ticket] train.precision=bf16"),
        ("llama", "model.freeze=[mlp] model.random_init=true"),
        ("qwen3_5_moe", "lora.rank=2 lora.experts=true model.quantize=nf4"),
        pytest.param("deepseek_v3", "parallel.dp=2 parallel.shard=true parallel.ep=2", marks=pytest.mark.long),
    ],
)
@pytest.mark.quick_every(7)
def test_the_last_checkpoint_gives_the_runs_own_export_without_its_data_or_template(tmp_path, family, method):
    data, template = shutil.copy(ORDERS, tmp_path), shutil.copy(TEMPLATES / "other_last_stop.jinja", tmp_path)
    base = save_tiny(tmp_path / "base", family)
    train(
        folder := tmp_path / "run",
        f"model.name_or_path={base} dataset.path={data} dataset.chat_template={template}",
        SETTINGS,
        method,
    )
    os.remove(data)
    os.remove(template)
    for name, more in {"model": [], "adapter": ["lora.merge=false"]}.items():
        if (folder / name).exists():
            assert export(folder, tmp_path / name, *more).step == 4
            (weights, others), (own_weights, own_others) = files(tmp_path / name), files(folder / name)
            torch.testing.assert_close(weights, own_weights, rtol=0, atol=0)
            assert others == own_others


@pytest.fixture(scope="module")
def finished(tmp_path_factory, qwen):
    out = tmp_path_factory.mktemp("finished")
    own = "checkpoint.keep_best=true train.eval_every=1 evaluation.mode=max optimizer.lr=0.3"
    train(out, f"model.name_or_path={qwen} dataset.path={ORDERS}", SETTINGS, own)
    return out


@pytest.mark.long
def test_any_step_is_exported_in_any_type_while_another_job_holds_the_folder(tmp_path, finished):
    before = {path: path.stat().st_mtime_ns for path in finished.rglob("*") if path.name != ".lock"}
    with Outputs(finished).claimed():
        run(
            "export", f"export.run={finished}", "export.step=best", "export.dtype=bf16", "output_dir=best", cwd=tmp_path
        )
    best = {name: tensor.bfloat16() for name, tensor in files(finished / "best_model")[0].items()}
    torch.testing.assert_close(files(tmp_path / "best")[0], best, rtol=2**-7, atol=0)  # either neighbour in bf16
    assert json.loads((tmp_path / "best" / "config.json").read_text())["dtype"] == "bfloat16"
    assert os.listdir(tmp_path) == ["best"] and before == {path: path.stat().st_mtime_ns for path in before}

    assert export(finished, tmp_path / "a", "export.step=2").step == 2
    export(finished / "checkpoints" / "step-00000002", tmp_path / "b")
    torch.testing.assert_close(exported(tmp_path / "a"), exported(tmp_path / "b"))
    assert "**Steps:** 2\n" in (tmp_path / "a" / "README.md").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("export.step=9", "Its steps: 0, 1, 2, 3, 4"),
        ("export.step=last", "to a step's number"),
        ("lora.merge=false", "trained no adapter"),
        ("optimizer.lr=1", "optimizer.lr does not apply"),
        ("output_dir={run}", "not an empty folder"),
        ("export.run={run}/model", "not a run's folder"),
        ("model.name_or_path={run}/model", "the model's weights"),
    ],
)
@pytest.mark.quick_every(2)
def test_a_mistake_writes_nothing(tmp_path, finished, override, message):
    with pytest.raises(UserError, match=message):
        export(finished, tmp_path / "out", override.format(run=finished))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "to_export"), [("checkpoints/step-00000002", "checkpoints/step-00000002"), ("checkpoints", ""), ("", "")]
)
def test_a_checkpoint_given_as_the_model_gets_the_command_that_exports_it(tmp_path, finished, given, to_export):
    with pytest.raises(UserError, match=f"python -m app.export export.run={finished / to_export} output_dir="):
        train(tmp_path, f"model.name_or_path={finished / given}")


def test_a_run_given_as_the_model_names_its_export_even_without_checkpoints(tmp_path, finished):
    shutil.copytree(finished, folder := tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match=f"The run's model is in {folder / 'model'}.$"):
        train(tmp_path / "out", f"model.name_or_path={folder}")


def test_the_checkpoints_metadata_is_read_once_and_not_for_each_tensor(tmp_path, finished):
    reader = dcp.FileSystemReader
    with mock.patch.object(reader, "read_metadata", autospec=True, side_effect=reader.read_metadata) as read:
        export(finished, tmp_path / "out")
    assert read.call_count == 1


@pytest.mark.long
def test_the_weights_can_be_read_by_whoever_can_read_the_other_files(tmp_path, qwen):
    train(tmp_path, f"model.name_or_path={qwen} dataset.path={ORDERS} lora.rank=2", SETTINGS)
    (usual := tmp_path / "usual").touch()
    written = [*(tmp_path / "model").iterdir(), *(tmp_path / "adapter").iterdir()]
    assert sum(path.suffix == ".safetensors" for path in written) == 2
    assert {path.stat().st_mode for path in written} == {usual.stat().st_mode}
