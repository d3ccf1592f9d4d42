"""Going on with an adapter, Spanloom's own or one that peft saved."""

import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from app import api
from app.config.adapters import with_adapter_resolved
from app.launch.data import with_adapters_tokenizer
from app.messages import UserError
from app.model.adapters.notes import describe_adapter
from app.model.build import model_shape
from app.model.description import ModelDescription
from app.model.vocabulary import NewTokens
from tests.helpers import (
    ORDERS,
    TEMPLATES,
    VOCAB,
    configure,
    evaluate,
    exported,
    load,
    metrics,
    pairs,
    reference_loss,
    resolved,
    save_tiny,
    stock_model,
    train,
    write_lines,
)

SETTINGS = f"""dataset=chat dataset.path={ORDERS} dataset.split='train[:4]' dataset.eval_split='train[-2:]'
    train.batch_size=2 optimizer.lr=1e-2 train.show_answers=0"""


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]
# Each case is a family, peft's settings, and the run's own. qwen3 and gemma4 tie their heads, and phi has biases.
CASES = {
    "rslora": ("qwen3", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"up_proj": 2}}, ""),
    "dora": ("gemma3", {"use_dora": True, "alpha_pattern": {"v_proj": 1}, "modules_to_save": ["q_norm"]}, ""),
    "rows": ("llama", {"trainable_token_indices": [2, 1], "alpha_pattern": {"v_proj": 1}}, ""),
    "hybrid": ("qwen3_5", {"target_modules": ["q_proj", "in_proj_qkv"]}, ""),
    "experts": ("qwen3_moe", {"target_parameters": EXPERTS, "alpha_pattern": {"down_proj": 32}}, ""),
    "transposed-experts": ("gpt_oss", {"target_parameters": ["experts.gate_up_proj"], "bias": "all"}, ""),
    "experts-and-routers": (
        "qwen3_moe",
        {"target_modules": "all-linear"},
        "parallel.dp=2 parallel.ep=2 parallel.shard=true",
    ),
    "unregistered-experts": ("llama4", {"target_parameters": EXPERTS}, ""),
    "saved-modules": ("qwen3", {"modules_to_save": [*TABLES, "norm"]}, ""),
    "saved-and-tied": ("qwen3", {"modules_to_save": TABLES, "ensure_weight_tying": True}, ""),
    "tied-targets": (
        "qwen3",
        {"target_modules": ["q_proj", *TABLES], "modules_to_save": ["norm"]},
        "parallel.dp=2 parallel.shard=true",
    ),
    "biases": ("phi", {"target_modules": ["q_proj", "lm_head"], "lora_bias": True}, ""),
    "own-biases": ("gpt2", {"target_modules": ["c_attn"], "bias": "lora_only"}, ""),
    "tied-rows": ("qwen3", {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [*range(2, 300)]}}, ""),
    "per-layer-rows": (
        "gemma4",
        {
            "target_modules": ".*language_model.*q_proj",
            "trainable_token_indices": {"embed_tokens_per_layer": [*range(200)]},
        },
        "",
    ),
    "towers": ("gemma3", {}, ""),
    "grown": ("llama", {"rows": VOCAB + 8, "trainable_token_indices": [1, VOCAB]}, ""),
    "shrunk": ("qwen3", {"rows": VOCAB - 4}, ""),
}


def resized(base, rows):
    model = stock_model(base)
    if rows is not None:
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def saved_by_peft(folder, base, rows=None, **settings):
    """Return the adapter as peft loads it again. `rows` is the size of a vocabulary that was changed for it."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings
    model = peft.get_peft_model(resized(base, rows), peft.LoraConfig(**settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=True if rows else "auto")
    return peft.PeftModel.from_pretrained(resized(base, rows), folder)


def held_out_loss(model, base):
    samples = pairs(load(ORDERS, AutoTokenizer.from_pretrained(base), split="train[-2:]").train)
    return reference_loss(model.eval(), samples).item()


def assert_continued(tmp_path, base, theirs, overrides="", rows=None):
    """The run starts at peft's loss. Its adapter, in peft, and its merged model both have its last loss."""
    train(out := tmp_path / "out", f"model.name_or_path={tmp_path / 'theirs'}", SETTINGS, overrides)
    first, last = (line["eval_loss"] for line in metrics(out)[1])
    ours = peft.PeftModel.from_pretrained(resized(base, rows), out / "adapter")
    expected = [held_out_loss(model, base) for model in (theirs, ours, stock_model(out / "model"))]
    assert [first, last, last] == pytest.approx(expected, rel=1e-5)
    assert last < first
    before, after = (peft.get_peft_model_state_dict(model, save_embedding_layers=False) for model in (theirs, ours))
    unchanged = [name for name, tensor in before.items() if torch.equal(tensor, after[name])]
    return out, ours, unchanged


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case == "rslora" else pytest.mark.long) for case in CASES]
)
def test_pefts_adapter_starts_where_it_was_and_trains_on(tmp_path, case):
    family, settings, overrides = CASES[case]
    base = save_tiny(tmp_path / "base", family)
    theirs = saved_by_peft(tmp_path / "theirs", base, **settings)
    out, ours, unchanged = assert_continued(tmp_path, base, theirs, overrides, settings.get("rows"))
    assert all("vision" in name for name in unchanged)
    if case in ("rslora", "dora", "rows", "experts", "towers"):
        torch.testing.assert_close(exported(out / "model"), ours.merge_and_unload().state_dict())

    api.export([f"export.run={out}", f"output_dir={tmp_path / 'again'}"])
    torch.testing.assert_close(exported(tmp_path / "again"), exported(out / "model"), rtol=0, atol=0)


def change_settings(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "block", "names"),
    [("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")), ("mixtral", "block_sparse_moe", ("w1", "w3", "w2"))],
)
def test_an_adapter_with_tensors_for_each_expert_is_fused_as_peft_fuses_it(tmp_path, family, block, names):
    base = save_tiny(tmp_path / "base", family)
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(names)).save_pretrained(tmp_path / "theirs")
    change_settings(tmp_path / "theirs", base_model_name_or_path=str(base))
    torch.manual_seed(1)
    tensors = {}
    for name, weight in load_file(base / "model.safetensors").items():
        if f".{block}.experts." in name:
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{layer}.lora_A.weight"] = 0.1 * torch.randn(2, weight.shape[1])
            tensors[f"{layer}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 2)
    save_file(tensors, tmp_path / "theirs" / "adapter_model.safetensors")
    theirs = peft.PeftModel.from_pretrained(stock_model(base), tmp_path / "theirs")
    assert held_out_loss(theirs, base) != pytest.approx(held_out_loss(stock_model(base), base), rel=1e-4)
    assert_continued(tmp_path, base, theirs)


@pytest.mark.long
def test_a_text_models_adapter_keeps_its_patterns_on_the_wrapper(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen3_5")
    settings = peft.LoraConfig(target_modules=["down_proj"], alpha_pattern={"model.layers.0.mlp.down_proj": 32})
    settings.init_lora_weights = False
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    theirs.save_pretrained(tmp_path / "theirs")
    result = evaluate(tmp_path / "out", f"model.name_or_path={tmp_path / 'theirs'}", SETTINGS)
    assert result.eval_loss == pytest.approx(held_out_loss(theirs, base), rel=1e-5)


@pytest.mark.long
def test_a_run_that_trains_whole_modules_resumes_to_the_same_model(tmp_path, qwen):
    saved_by_peft(tmp_path / "theirs", qwen, modules_to_save=["lm_head", "q_norm"])
    settings = [f"model.name_or_path={tmp_path / 'theirs'} checkpoint.every=1", SETTINGS]
    train(out := tmp_path / "out", *settings)
    straight = exported(out / "model")
    for folder in ("model", "adapter", "checkpoints/step-00000002"):
        shutil.rmtree(out / folder)
    train(out, *settings)
    torch.testing.assert_close(exported(out / "model"), straight, rtol=0, atol=0)


def adapter_config(folder, base, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"peft_type": "LORA", "r": 4, "base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def test_an_adapter_beside_a_config_has_its_named_base_and_one_beside_weights_has_those(tmp_path, qwen):
    folder = adapter_config(tmp_path / "adapter", qwen)
    for file, base in (("config.json", qwen), ("model.safetensors", folder)):
        (folder / file).touch()
        config = configure(f"model.name_or_path={folder}")
        assert (config.model.name_or_path, config.lora.start_from) == (str(base), str(folder))
        assert with_adapter_resolved(config) == config


def test_an_adapter_may_be_a_hub_id(tmp_path, qwen, monkeypatch):
    repository = tmp_path / "models--someone--adapter"
    snapshot = adapter_config(repository / "snapshots" / ("a" * 40), qwen)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for overrides in (
        "model.name_or_path=someone/adapter",
        f"model.name_or_path={qwen} lora.start_from=someone/adapter",
    ):
        config = configure(*overrides.split())
        assert (config.model.name_or_path, config.lora.start_from) == (str(qwen), str(snapshot))


@pytest.mark.parametrize(("given", "expected"), [("null", 0.25), ("0", 0.0), ("0.5", 0.5)])
def test_dropout_is_the_adapters_own_unless_it_is_set(tmp_path, qwen, given, expected):
    saved_by_peft(tmp_path, qwen, lora_dropout=0.25)
    spec = resolved(f"model.name_or_path={tmp_path}", f"lora.dropout={given}").model
    model = model_shape(ModelDescription(spec.base), spec, NewTokens())
    assert getattr(model.model.layers[0].self_attn.q_proj.lora_dropout["default"], "p", 0.0) == expected


def test_the_advice_for_a_quantized_base_keeps_the_adapter(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "bitsandbytes"}}))
    folder = adapter_config(tmp_path / "adapter", tmp_path)
    with pytest.raises(UserError, match=f"bitsandbytes.*lora.start_from={folder}"):
        with_adapters_tokenizer(configure(f"model.name_or_path={folder}"))


@pytest.mark.long
def test_our_adapter_brings_its_template_and_its_new_tokens(tmp_path, qwen):
    template = tmp_path / "t.jinja"
    template.write_text((TEMPLATES / "appending.jinja").read_text().replace("<|im_end|>", "<|over|>"))
    train(
        first := tmp_path / "first", f"model.name_or_path={qwen} lora.rank=2 dataset.chat_template={template}", SETTINGS
    )
    template.unlink()
    reached = metrics(first)[1][-1]["eval_loss"]
    assert evaluate(tmp_path / "scored", f"model.name_or_path={first}/adapter", SETTINGS).eval_loss == pytest.approx(
        reached
    )
    train(second := tmp_path / "second", f"model.name_or_path={first}/adapter lora.merge=false", SETTINGS)
    assert metrics(second)[1][0]["eval_loss"] == pytest.approx(reached)
    for name in ("adapter_config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (second / "model" / name).read_text() == (first / "adapter" / name).read_text()


@pytest.mark.long
def test_under_dpo_the_reference_is_the_base_with_that_adapter(tmp_path, qwen):
    """The plain base's reference is in the cache by then."""
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "chosen": " a", "rejected": " bb"}])
    saved_by_peft(tmp_path / "theirs", qwen)
    for number, model in enumerate([f"{qwen} lora.rank=4", tmp_path / "theirs"]):
        train(
            tmp_path / str(number), f"model.name_or_path={model} dataset=preference objective=dpo dataset.path={path}"
        )
        [step] = metrics(tmp_path / str(number))[0]
        assert (step["loss"], step["reward_chosen"]) == pytest.approx((math.log(2), 0), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "changes", "overrides", "message"),
    [
        ({}, {"use_dora": True}, "", "has no .*q_proj.lora_magnitude_vector"),
        ({"use_dora": True, "target_modules": ["lm_head"]}, {}, "", "DoRA cannot go on lm_head.*merge_and_unload"),
        ({}, {}, "lora.use_dora=true", "lora.use_dora is set, but the adapter .* has its own"),
        ({}, {"init_lora_weights": "pissa"}, "", "init_lora_weights=pissa"),
        ({}, {"use_tomorrows_variant": True}, "", "use_tomorrows_variant=True, which Spanloom does not know"),
        ({}, {"task_type": "SEQ_CLS"}, "", "task_type=SEQ_CLS"),
        ({}, {"target_modules": ["q_proj"]}, "", "v_proj, which its config does not select"),
        ({}, {"modules_to_save": ["norm"]}, "", "has no model.norm.weight"),
        ({}, {"r": 8}, "", "rank 4 for .* but its config says 8"),
        ({"lora_bias": True}, {}, "", "no bias to merge that into. Add lora.merge=false"),
        ({}, {}, "lora.rank=8", "has its own"),
    ],
)
def test_an_adapter_that_cannot_be_continued_as_it_is_is_refused(tmp_path, qwen, settings, changes, overrides, message):
    saved_by_peft(tmp_path, qwen, **settings)
    change_settings(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        spec = resolved(f"model.name_or_path={tmp_path}", *overrides.split()).model
        describe_adapter(model_shape(ModelDescription(spec.base), spec, NewTokens()), spec.lora)
