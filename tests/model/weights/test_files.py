"""A damaged model folder is refused with the cause, before any rank starts."""

import importlib.util
import shutil

import pytest
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from app.launch.job import fingerprint_job, prepare_job
from app.messages import UserError
from tests.helpers import resolved, tiny_config, tiny_tokenizer, train

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
INDEX = "model.safetensors.index.json"


def check(folder):
    fingerprint_job(prepare_job(resolved(f"model.name_or_path={folder}", "dataset.max_records=2")))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        *((name, POINTER, "Git LFS pointer") for name in ("model.safetensors", "tokenizer.json", "config.json")),
        *((name, "", "empty") for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json", INDEX)),
        ("tokenizer.json", "{}", "no `model`"),
        (INDEX, "{}", "no `weight_map`"),
        (INDEX, '{"weight_map": {}}', "no `weight_map`"),
        ("generation_config.json", '{"eos_token_id": [1, 2],}', "not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, qwen, name, text, cause):
    folder = shutil.copytree(qwen, tmp_path / "model")
    if name == INDEX:
        (folder / "model.safetensors").unlink()
    (folder / name).write_text(text)
    with pytest.raises(UserError, match=f"{name} .*{cause}") as refusal:
        check(folder)
    assert "random_init" not in str(refusal.value)


@pytest.mark.skipif(importlib.util.find_spec("sentencepiece") is not None, reason="it would be converted")
def test_a_sentencepiece_tokenizer_asks_for_its_own_package(tmp_path, qwen):
    folder = shutil.copytree(qwen, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(UserError, match="pip install sentencepiece protobuf"):
        check(folder)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
def test_a_classifier_is_refused_whether_or_not_its_config_ties_the_head(tmp_path, family, auto):
    auto.from_config(tiny_config(family)).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"is a \w+Classification.* no trained head that predicts tokens"):
        check(tmp_path)


@pytest.mark.parametrize("method", ["lora.rank=null", "lora.rank=2"])
@pytest.mark.long
def test_a_checkpoint_without_a_head_is_refused_for_that(tmp_path, method):
    AutoModel.from_config(tiny_config("llama")).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    with pytest.raises(UserError, match="a language model's head .lm_head.weight., which would be random") as refusal:
        train(tmp_path / "out", f"model.name_or_path={base} dataset.max_records=2", method)
    assert "random_init" not in str(refusal.value)
