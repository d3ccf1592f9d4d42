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
from app.files import published_folder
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

STALE = ["consolidated.safetensors", "hf_quant_config.json", "quantize_config.json", "recipe.yaml", "SHA256SUMS"]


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
    for name, text in (SIDE_FILES | dict.fromkeys(STALE, "{}")).items():
        (base / name).write_text(text)
    return base


@pytest.mark.parametrize("lora", ["lora.rank=null", "lora.rank=2"])
@pytest.mark.quick_every(3)
def test_only_the_trained_values_differ_from_the_base(vendors, lora):
    out = export(vendors, "train.show_answers=1", lora)
    old, new = tensors(vendors), tensors(out)
    assert {name: (t.dtype, t.shape) for name, t in new.items()} == {n: (t.dtype, t.shape) for n, t in old.items()}
    changed = {name for name in old if not torch.equal(old[name], new[name])}
    language = {name for name in old if "language_model" in name or "lm_head" in name}
    assert changed == ({name for name in language if "proj" in name} if "2" in lora else language)
    others = {path.name for path in vendors.iterdir() if path.suffix != ".safetensors"} - {*STALE}
    assert {path.name for path in out.iterdir()} == others | {"README.md", "model.safetensors"}
    assert all((out / name).read_bytes() == (vendors / name).read_bytes() for name in others)


@pytest.mark.long
def test_an_adapter_loads_on_the_vendors_class_and_lists_its_modules(vendors):
    merged = export(vendors, "lora.rank=2 export.dtype=fp32")
    adapted = peft.PeftModel.from_pretrained(stock_model(vendors), merged.parent / "adapter").merge_and_unload()
    torch.testing.assert_close(adapted.state_dict(), exported(merged))
    targets = json.loads((merged.parent / "adapter" / "adapter_config.json").read_text())["target_modules"]
    assert isinstance(targets, list) and {"q_proj", "in_proj_qkv"} <= set(targets)


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
@pytest.mark.quick_every(3)
def test_the_type_of_the_export(vendors, capsys, name):
    out, dtype = (
        export(vendors, f"export.dtype={name}"),
        {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[name],
    )
    for key, tensor in tensors(out).items():
        assert tensor.dtype is (torch.bfloat16 if key.startswith(("mtp", "model.visual")) else getattr(torch, dtype))
    assert json.loads((out / "config.json").read_text())["dtype"] == dtype
    assert ("can round a small update away" in capsys.readouterr().err) == (name == "fp32")


@pytest.mark.long
def test_a_merge_starts_from_the_bases_own_values_and_not_from_their_rounding(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen3_moe")
    merged = export(base, "lora.rank=2 train.precision=bf16")
    adapted = peft.PeftModel.from_pretrained(stock_model(base), merged.parent / "adapter").merge_and_unload()
    torch.testing.assert_close(exported(merged), adapted.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.long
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
    patched = {"vocab_size": old["vocab_size"] + 1, "num_hidden_layers": 1, "torch_dtype": "bfloat16"}
    assert new == old | patched | {"eos_token_id": tiny_tokenizer().convert_tokens_to_ids("<|done|>")}
    assert not any(".layers.1." in name for name in tensors(out)) and (out / "tokenizer.model").exists()
    settings, tokenizer = json.loads((out / "tokenizer_config.json").read_text()), AutoTokenizer.from_pretrained(out)
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["chat_template"] == tokenizer.chat_template == (TEMPLATES / "other_last_stop.jinja").read_text()
    assert tokenizer.encode("<|x|>") == [old["vocab_size"]] == list(map(int, settings["added_tokens_decoder"]))
    assert tokenizer.convert_tokens_to_ids("<|done|>") in GenerationConfig.from_pretrained(out).eos_token_id
    assert stock_model(out).lm_head.out_features == new["vocab_size"]


@pytest.mark.parametrize("form", ["no prefix", "fused experts", "pickled"])
@pytest.mark.quick_every(3)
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


@pytest.mark.long
def test_a_wrapper_trained_from_scratch_is_exported_whole(tmp_path):
    base = save_tiny(tmp_path / "base", "mistral3")
    out = export(base, "model.random_init=true +model.config.intermediate_size=32")
    assert tensors(out).keys() == tensors(base).keys() and stock_model(out).config.text_config.intermediate_size == 32


@pytest.mark.long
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


@pytest.mark.parametrize("form", ["transformers 5", "transformers 4.30"])
@pytest.mark.long
def test_new_tokens_and_the_new_stop_are_where_llama_cpps_converter_reads_them(tmp_path, form):
    base = save_tiny(tmp_path / "base", "llama", chat=None, vocab_size=len(tiny_tokenizer()))
    (base / "tokenizer.model").write_bytes(b"\n")
    if form == "transformers 4.30":
        edit(base / "tokenizer_config.json", bos_token=None)
        named = {"bos_token": {"content": "<s>"}, "eos_token": "<|im_end|>"}
        (base / "special_tokens_map.json").write_text(json.dumps(named))
        (base / "added_tokens.json").write_text("{}")
    (template := tmp_path / "new.jinja").write_text(
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    out = export(base, f"dataset.chat_template={template}")

    tokenizer, settings = AutoTokenizer.from_pretrained(out), json.loads((out / "tokenizer_config.json").read_text())
    new = {"<|turn|>": len(tiny_tokenizer()), "<|over|>": len(tiny_tokenizer()) + 1}
    assert tokenizer.get_vocab() == tiny_tokenizer().get_vocab() | new
    assert {entry["content"]: int(at) for at, entry in settings["added_tokens_decoder"].items()}.items() >= new.items()
    assert settings["eos_token"] == tokenizer.eos_token == "<|over|>" and tokenizer.bos_token == "<s>"
    assert stock_model(out).config.eos_token_id == new["<|over|>"]
    assert GenerationConfig.from_pretrained(out).eos_token_id == [new["<|over|>"], 0]
    if form == "transformers 4.30":
        assert json.loads((out / "added_tokens.json").read_text()) == new


@pytest.mark.long
@pytest.mark.parametrize("known", [False, True])
def test_of_several_stops_the_one_that_ends_an_answer_becomes_eos(tmp_path, known):
    stops = tiny_tokenizer().convert_tokens_to_ids(["<|end|>", "<|done|>"])
    base = save_tiny(tmp_path / "base", "llama", eos_token_id=stops if known else 0)
    out = export(base, f"dataset.chat_template={TEMPLATES / 'other_last_stop.jinja'}")
    assert AutoTokenizer.from_pretrained(out).eos_token == "<|done|>"


@pytest.mark.long
def test_an_adapter_on_a_tied_head_is_merged_into_a_head_of_its_own(tmp_path):
    base = save_tiny(tmp_path / "base")
    merged = stock_model(out := export(base, "lora.rank=2 lora.targets=[q_proj,lm_head]"))
    adapted, ids = peft.PeftModel.from_pretrained(stock_model(base), out.parent / "adapter"), torch.arange(9)[None]
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)
    assert not merged.config.tie_word_embeddings
    assert torch.equal(merged.model.embed_tokens.weight, tensors(base)["model.embed_tokens.weight"])


@pytest.mark.long
def test_every_table_that_grows_has_its_size_in_the_config(tmp_path):
    size = len(tiny_tokenizer())
    tables = {"vocab_size": size, "vocab_size_per_layer_input": size, "hidden_size_per_layer_input": 8}
    layers = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16, "pad_token_id": 0}
    base = save_tiny(tmp_path / "base", "gemma4_text", **tables, **layers)
    model = stock_model(export(base, "model.add_tokens=[<|x|>,<|y|>]")).model
    assert len(model.embed_tokens.weight) == len(model.embed_tokens_per_layer.weight) == size + 2


@pytest.mark.long
def test_a_head_that_the_config_wrongly_ties_is_never_overwritten(tmp_path):
    base = save_tiny(tmp_path / "base", "llama")
    edit(base / "config.json", tie_word_embeddings=True)
    with pytest.raises(UserError, match=r"but they differ in its files. Add (\S+)\.$") as refusal:
        export(base, "optimizer.lr=0")
    out = export(base, "optimizer.lr=0", str(refusal.value).split()[-1].removesuffix("."))
    torch.testing.assert_close(exported(out), tensors(base), rtol=0, atol=0)


@pytest.mark.parametrize("leftover", ["folder", "file", "link"])
def test_what_an_interrupted_export_left_is_not_published(tmp_path, leftover):
    partial, elsewhere = tmp_path / "out.partial", tmp_path / "elsewhere"
    for folder in (elsewhere, *([partial] if leftover == "folder" else [])):
        (folder / "inner").mkdir(parents=True)
        (folder / "model-00001-of-00002.safetensors").touch()
    if leftover != "folder":
        partial.touch() if leftover == "file" else partial.symlink_to(elsewhere)
    with published_folder(tmp_path / "out") as folder:
        (folder / "new").touch()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["new"]
    assert len(list(elsewhere.iterdir())) == 2 and not partial.exists()
