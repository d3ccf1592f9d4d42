"""An export can stand wherever its base stood."""

import json
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoTokenizer, GenerationConfig

from app.checkpoint.folder import describe
from app.messages import UserError
from tests.helpers import (
    ORDERS,
    TEMPLATES,
    exported,
    metrics,
    save_tiny,
    stock_model,
    tiny_model,
    tiny_tokenizer,
    train,
)

SHORT = f"""dataset=chat dataset.path={ORDERS} dataset.max_records=2 train.max_steps=1 train.show_answers=0
    optimizer.lr=1e-2 optimizer.warmup_steps=0"""
SIDE_FILES = {
    "LICENSE": "Terms",
    "preprocessor_config.json": '{"size":  4}',
    "modeling_own.py": "",
    "tekken.json": "{}",
}


def tensors(folder):
    return {name: t.clone() for path in folder.glob("model*.safetensors") for name, t in load_file(path).items()}


def edit(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not None}))


def export(base, *overrides):
    out = base.parent / f"out-{len(list(base.parent.glob('out-*')))}"
    train(out, f"model.name_or_path={base}", SHORT, *overrides)
    return out / "model"


@pytest.fixture
def vendors(tmp_path):
    """Qwen3.5 in bf16, with its vision tower, an MTP head that transformers never loads, and fp32 decays."""
    base = save_tiny(tmp_path / "base", "qwen3_5")
    stored = {name: t if "A_log" in name else t.bfloat16() for name, t in tensors(base).items()}
    save_file(stored | {"mtp.fc.weight": torch.randn(3, 3).bfloat16()}, base / "model.safetensors")
    edit(base / "config.json", dtype="bfloat16")
    edit(base / "generation_config.json", eos_token_id=[2, 1], temperature=0.6)
    for name, text in (SIDE_FILES | {"consolidated.safetensors": "stale"}).items():
        (base / name).write_text(text)
    return base


@pytest.mark.parametrize("lora", ["lora.rank=null", "lora.rank=2"])
def test_only_the_trained_values_differ_from_the_base(vendors, lora):
    out = export(vendors, "export.dtype=base train.show_answers=1", lora)
    old, new = tensors(vendors), tensors(out)
    assert {name: (t.dtype, t.shape) for name, t in new.items()} == {n: (t.dtype, t.shape) for n, t in old.items()}
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    language = {name for name in old if "language_model" in name or "lm_head" in name}
    assert changed == ({name for name in language if "proj" in name} if "2" in lora else language)
    others = {path.name for path in vendors.iterdir() if path.suffix != ".safetensors"}
    assert {path.name for path in out.iterdir()} == others | {"README.md", "model.safetensors"}
    assert all((out / name).read_bytes() == (vendors / name).read_bytes() for name in others)


def test_an_adapter_loads_on_the_vendors_class_and_lists_its_modules(vendors):
    merged = export(vendors, "lora.rank=2")
    adapted = peft.PeftModel.from_pretrained(stock_model(vendors), merged.parent / "adapter").merge_and_unload()
    torch.testing.assert_close(adapted.state_dict(), exported(merged))
    targets = json.loads((merged.parent / "adapter" / "adapter_config.json").read_text())["target_modules"]
    assert isinstance(targets, list) and {"q_proj", "in_proj_qkv"} <= set(targets)


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
def test_the_type_of_the_export(vendors, capsys, name):
    out, dtype = (
        export(vendors, f"export.dtype={name}"),
        {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[name],
    )
    for key, tensor in tensors(out).items():
        assert tensor.dtype is (torch.bfloat16 if key.startswith(("mtp", "model.visual")) else getattr(torch, dtype))
    assert json.loads((out / "config.json").read_text())["dtype"] == dtype
    assert ("To halve its size, add export.dtype=base" in capsys.readouterr().out) == (name == "fp32")


def test_a_merge_starts_from_the_bases_own_values_and_not_from_their_rounding(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen3_moe")
    merged = export(base, "lora.rank=2 train.precision=bf16")
    adapted = peft.PeftModel.from_pretrained(stock_model(base), merged.parent / "adapter").merge_and_unload()
    torch.testing.assert_close(exported(merged), adapted.state_dict(), rtol=0, atol=1e-7)


def test_files_in_an_older_form_keep_that_form(tmp_path, capsys):
    """Only a patch can: transformers 5 would save `rope_parameters`, and name a tokenizer class that 4 lacks."""
    base = save_tiny(tmp_path / "base", "llama", chat=None, vocab_size=len(tiny_tokenizer()))
    edit(base / "config.json", rope_parameters=None, rope_theta=500.0, dtype=None, torch_dtype="float32")
    edit(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template="{{ 1 }}")
    edit(base / "tokenizer_config.json", added_tokens_decoder={})
    (base / "tokenizer.model").write_bytes(b"\n")
    changes = f"dataset.chat_template={TEMPLATES / 'other_last_stop.jinja'} model.add_tokens=[<|x|>] export.dtype=bf16"
    out = export(base, changes, "+model.config.num_hidden_layers=1 lora.rank=2")
    said = capsys.readouterr().err
    assert "does not hold the settings of model.config" in said and "vLLM does not load" in said

    old, new = (json.loads((folder / "config.json").read_text()) for folder in (base, out))
    assert new == old | {"vocab_size": old["vocab_size"] + 1, "num_hidden_layers": 1, "torch_dtype": "bfloat16"}
    assert not any(".layers.1." in name for name in tensors(out)) and (out / "tokenizer.model").exists()
    settings, tokenizer = json.loads((out / "tokenizer_config.json").read_text()), AutoTokenizer.from_pretrained(out)
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["chat_template"] == tokenizer.chat_template == (TEMPLATES / "other_last_stop.jinja").read_text()
    assert tokenizer.encode("<|x|>") == [old["vocab_size"]] == list(map(int, settings["added_tokens_decoder"]))
    assert tokenizer.convert_tokens_to_ids("<|done|>") in GenerationConfig.from_pretrained(out).eos_token_id
    assert stock_model(out).lm_head.out_features == new["vocab_size"]


@pytest.mark.parametrize("form", ["no prefix", "fused experts", "pickled"])
def test_the_names_are_the_bases_where_transformers_would_save_others(tmp_path, form):
    base = save_tiny(tmp_path / "base", "gpt2" if form == "no prefix" else "qwen3_moe")
    stored = {name.removeprefix("transformer."): tensor for name, tensor in tensors(base).items()}
    if form == "fused experts":
        stored = dict(tiny_model("qwen3_moe").state_dict())
    (base / "model.safetensors").unlink()
    torch.save(stored, base / "pytorch_model.bin") if form == "pickled" else save_file(
        stored, base / "model.safetensors"
    )
    torch.testing.assert_close(tensors(export(base, "optimizer.lr=0")), stored, rtol=0, atol=0)


def test_a_wrapper_trained_from_scratch_is_exported_whole(tmp_path):
    base = save_tiny(tmp_path / "base", "mistral3")
    out = export(base, "model.random_init=true +model.config.intermediate_size=32")
    assert tensors(out).keys() == tensors(base).keys() and stock_model(out).config.text_config.intermediate_size == 32


def test_a_checkpoint_of_the_text_model_alone_still_resumes(tmp_path, vendors):
    """The first release trained Qwen3.5 as its text model, whose tensors have shorter names."""
    settings = f"model.name_or_path={vendors} {SHORT} train.max_steps=3 checkpoint.every=1 checkpoint.keep=3"
    train(unbroken := tmp_path / "unbroken", settings)
    later = shutil.ignore_patterns("model", "step-00000002", "step-00000003")
    folder = shutil.copytree(unbroken, out := tmp_path / "out", ignore=later) / "checkpoints" / "step-00000001"
    dcp_to_torch_save(folder, tmp_path / "all.pt")
    manifest = json.loads((folder / "checkpoint.json").read_text())
    shutil.rmtree(folder)
    renamed = {name.replace("language_model.", ""): value for name, value in torch.load(tmp_path / "all.pt").items()}
    dcp.save(renamed, checkpoint_id=folder, no_dist=True)
    (folder / "checkpoint.json").write_text(json.dumps(manifest | {"files": describe(list(folder.iterdir()))}))
    train(out, settings)
    assert [line["loss"] for line in metrics(out)[0]] == [line["loss"] for line in metrics(unbroken)[0]]


def quantized(base, settings, quantize):
    """Rewrites the base. `quantize` gives a tensor's stored parts and its true values. Returns the true tensors."""
    stored, true = {}, {}
    for name, tensor in tensors(base).items():
        parts, true[name] = quantize(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    save_file(stored, base / "model.safetensors")
    edit(base / "config.json", quantization_config=settings)
    return true


def fp8(name, tensor):
    """In blocks of 32, which do not divide the hidden size of 48."""
    if not name.endswith("_proj.weight"):
        return None
    values, scales = (tensor * 100).to(torch.float8_e4m3fn), torch.rand([-(-size // 32) for size in tensor.shape]) / 50
    true = values.float() * torch.kron(scales, torch.ones(32, 32))[: tensor.shape[0], : tensor.shape[1]]
    return {name: values, f"{name}_scale_inv": scales}, true


def mxfp4(name, tensor):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    groups = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
    blocks, scales = torch.randint(256, (*groups, 16)).byte(), torch.randint(119, 123, groups).byte()
    true = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, true


@pytest.mark.parametrize(
    ("family", "changes", "settings", "quantize"),
    [
        ("qwen3_moe", {}, {"quant_method": "fp8", "weight_block_size": [32, 32]}, fp8),
        ("gpt_oss", {"hidden_size": 64}, {"quant_method": "mxfp4"}, mxfp4),
    ],
)
def test_a_vendors_quantized_checkpoint_is_dequantized(tmp_path, capsys, family, changes, settings, quantize):
    base = save_tiny(tmp_path / "base", family, **changes)
    true = quantized(base, settings, quantize)
    out = export(base, "optimizer.lr=0")
    assert "It is dequantized as it is read" in capsys.readouterr().out
    torch.testing.assert_close(tensors(out), true, rtol=0, atol=0)
    assert "quantization_config" not in (out / "config.json").read_text()


@pytest.mark.parametrize("settings", [{"quant_method": "awq"}, {"load_in_4bit": True}])
def test_any_other_quantized_base_is_refused(tmp_path, settings):
    edit(save_tiny(tmp_path / "base") / "config.json", quantization_config=settings)
    with pytest.raises(UserError, match="quantized with (awq|bitsandbytes).*unquantized checkpoint"):
        export(tmp_path / "base")
