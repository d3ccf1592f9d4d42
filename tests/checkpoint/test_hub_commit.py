"""A run reads its base, tokenizer and teacher from the commits that it began with, whatever the hub gets later."""

import json
from unittest import mock

import pytest
import torch

from app import api
from app.checkpoint.export import Exporter
from app.checkpoint.outputs import Outputs
from app.config import ModelConfig
from app.model.description import ModelDescription
from tests.checkpoint.test_export import tensors
from tests.helpers import ORDERS, evaluate, metrics, save_tiny, tiny_tokenizer, train
from tests.hub import serving

MODEL, TOKENIZER = "someone/model", "someone/tokenizer"
SETTINGS = f"""model.name_or_path={MODEL} dataset=chat dataset.path={ORDERS} dataset.split='train[:4]'
    dataset.eval_split='train[-2:]' train.batch_size=2 train.show_answers=0 checkpoint.every=1 lora.rank=2"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    with serving(monkeypatch) as server:
        yield server


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def side_files(folder):
    return {name: content for name, content in files(folder).items() if name not in ("README.md", "model.safetensors")}


@pytest.mark.long
@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_a_new_commit_changes_no_export_resume_or_evaluation(tmp_path, hub, own_tokenizer):
    save_tiny(base := tmp_path / "base", eos_token_id=tiny_tokenizer().eos_token_id)
    (base / "LICENSE").write_text("Terms")
    (base / "preprocessor_config.json").write_text("{}")
    tiny_tokenizer("appending").save_pretrained(tokenizer := tmp_path / "tokenizer")
    commit = hub.commit(files(base), MODEL)
    hub.commit(files(tokenizer), TOKENIZER)
    expected = side_files(base) | (files(tokenizer) if own_tokenizer else {})
    settings = [SETTINGS, *([f"model.tokenizer={TOKENIZER}"] if own_tokenizer else [])]
    later = files(save_tiny(tmp_path / "later", "llama", "other_last_stop"))

    def advise_after_new_commits(_):
        hub.commit(later, MODEL)
        hub.commit(later, TOKENIZER)

    with mock.patch.object(Exporter, "advise", advise_after_new_commits):  # between the last step and the export
        train(run := tmp_path / "run", *settings, "train.max_steps=1")
    assert side_files(run / "model") == expected
    assert json.loads((run / "adapter" / "adapter_config.json").read_text())["revision"] == commit

    train(run, *settings, "train.max_steps=2")
    api.export([f"export.run={run}", f"output_dir={tmp_path / 'export'}"])
    assert side_files(run / "model") == side_files(tmp_path / "export") == expected
    torch.testing.assert_close(tensors(tmp_path / "export"), tensors(run / "model"), rtol=0, atol=0)
    evaluate(tmp_path / "scores", f"export.run={run}")
    assert metrics(tmp_path / "scores")[1][-1]["eval_loss"] == pytest.approx(metrics(run)[1][-1]["eval_loss"], rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("revision", ["", "objective.teacher_revision=main"])
def test_a_teacher_stays_at_its_commit(tmp_path, hub, revision, capsys):
    teacher, other = "someone/teacher", "someone/other"
    hub.commit(files(save_tiny(tmp_path / "base")), MODEL)
    commit = hub.commit(files(save_tiny(tmp_path / "teacher", "llama")), teacher)
    settings = f"{SETTINGS} objective=distill optimizer.schedule=constant checkpoint.keep_best=true train.eval_every=1"
    train(tmp_path / "unbroken", settings, f"objective.teacher={teacher} train.max_steps=3")
    train(run := tmp_path / "run", settings, f"objective.teacher={teacher} train.max_steps=1", revision)
    assert Outputs(run).saved_config().objective.options["teacher_revision"] == commit

    later = files(save_tiny(tmp_path / "later", "llama", initializer_range=0.2))
    hub.commit(later, teacher)
    hub.commit(later, other)
    train(run, settings, f"objective.teacher={teacher} train.max_steps=2", revision)
    last = metrics(run)[1][-1]["eval_loss"]
    assert evaluate(tmp_path / "same", f"export.run={run}").metrics["eval_loss"] == pytest.approx(last, rel=1e-5)
    with_other = evaluate(tmp_path / "other", f"export.run={run} objective.teacher={other}").metrics["eval_loss"]
    assert with_other > 2 * last

    train(run, settings, f"objective.teacher={tmp_path / 'teacher'} train.max_steps=3")  # the same weights, moved
    torch.testing.assert_close(tensors(run / "model"), tensors(tmp_path / "unbroken" / "model"), rtol=0, atol=0)
    assert "keep_best starts again" not in "".join(capsys.readouterr())


@pytest.mark.long
def test_a_models_own_code_comes_from_its_commit(tmp_path, hub):
    code = """from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
    version = {}
"""
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((save_tiny(tmp_path / "base", "llama") / "config.json").read_text())
    config = json.dumps(config | {"model_type": "own", "auto_map": classes})
    hub.commit({"config.json": config, "own.py": code.format(1)}, MODEL)
    description = ModelDescription(ModelConfig(MODEL, trust_remote_code=True))
    assert description.config.model_type == "own"
    hub.commit({"config.json": config, "own.py": code.format(2)}, MODEL)
    assert description.new_model().version == description.new_model().version == 1
