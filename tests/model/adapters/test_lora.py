"""LoRA and new tokens, from the command to the export."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from app.config.resolved import resolve
from app.launch.data import with_adapters_tokenizer
from app.launch.job import prepare_job
from app.messages import UserError
from app.model.adapters.notes import serving_advice
from app.model.build import model_shape
from app.model.description import ModelDescription
from app.model.vocabulary import NewTokens
from tests.helpers import (
    VOCAB,
    chat,
    configure,
    exported,
    load,
    metrics,
    pairs,
    reference_loss,
    resolved,
    save_tiny,
    stock_model,
    tiny_tokenizer,
    train,
    write_lines,
)

# The tiny tokenizer has none of these markers.
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


@pytest.fixture
def base(tmp_path):
    """Settings for a base model, whose embeddings are exactly as many as its tokens, and a template new to it."""
    size = len(tiny_tokenizer())
    save_tiny(tmp_path / "base", "llama", chat=None, vocab_size=size)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    data = write_lines(tmp_path / "data.jsonl", [chat("Hi", "Yes"), chat("One soup", "No")])
    return f"""model.name_or_path={tmp_path / "base"} dataset=chat dataset.path={data} dataset.split=train
        dataset.eval_split=train dataset.chat_template={tmp_path / "chat.jinja"}
        train.show_answers=0 train.max_steps=40 optimizer.lr=2e-2"""


def answer(model, tokenizer):
    prompt = tokenizer.apply_chat_template(chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :])


@pytest.mark.long
def test_an_adapter_on_a_base_model_learns_to_stop_and_resumes_in_another_layout(tmp_path, base):
    out = tmp_path / "out"
    settings = [base, "lora.rank=4 checkpoint.every=38 optimizer.eps=1e-5"]
    train(out, *settings, "parallel.cp=2 parallel.shard=true")
    tokenizer, merged = (
        AutoTokenizer.from_pretrained(out / "model"),
        AutoModelForCausalLM.from_pretrained(out / "model"),
    )
    assert answer(merged, tokenizer) == "Yes<|over|>"
    samples = pairs(load(tmp_path / "data.jsonl", tokenizer).train)
    assert reference_loss(merged, samples).item() == pytest.approx(metrics(out)[1][-1]["eval_loss"], rel=1e-4)
    by_peft = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter").merge_and_unload()
    torch.testing.assert_close(by_peft.state_dict(), merged.state_dict())
    for name, old in exported(tmp_path / "base").items():
        assert torch.equal(merged.state_dict()[name][: len(old)], old) == ("_proj" not in name)

    for folder in ("model", "adapter", "checkpoints/step-00000040"):
        shutil.rmtree(out / folder)
    train(out, *settings, "lora.merge=false")
    assert not (out / "adapter").exists() and not (out / "model" / "model.safetensors").exists()
    resumed = peft.AutoPeftModelForCausalLM.from_pretrained(out / "model").merge_and_unload()
    torch.testing.assert_close(resumed.state_dict(), merged.state_dict())


@pytest.mark.long
def test_full_training_gives_a_base_model_the_new_tokens(tmp_path, base):
    train(tmp_path / "out", base)
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "out" / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert model.config.vocab_size == len(tokenizer) == len(tiny_tokenizer()) + 2
    assert answer(model, tokenizer) == "Yes<|over|>"


@pytest.mark.parametrize(
    ("own", "overrides", "added", "trained"),
    [
        ("appending", "", [], []),  # a chat model
        ("other_last_stop", "", [], ["<|done|>"]),  # its stop token is there, and the model does not stop on it
        ("appending", "lora.train_tokens=true", [], ["<|im_start|>", "<|im_end|>"]),
        ("appending", "model.add_tokens=[STOP]", ["STOP"], ["STOP"]),
        (None, "dataset.chat_template={new}", ["<|turn|>", "<|over|>"], ["<|turn|>", "<|over|>"]),
        (None, "dataset.chat_template={new} model.add_tokens=[]", [], []),
        (None, "dataset.chat_template={textual}", [], []),  # ends on a known token, so its other marker is text
    ],
)
def test_which_tokens_are_added_and_which_train(tmp_path, own, overrides, added, trained):
    save_tiny(tmp_path / "model", chat=own)
    (tmp_path / "new").write_text(TEMPLATE)
    (tmp_path / "textual").write_text(TEMPLATE.replace("<|over|>", "<|im_end|>"))
    overrides = overrides.format(new=tmp_path / "new", textual=tmp_path / "textual").split()
    config = resolved(f"model.name_or_path={tmp_path / 'model'}", "lora.rank=2", "dataset.max_records=2", *overrides)
    job = prepare_job(config)
    assert job.tokenizer.convert_ids_to_tokens(list(job.tokens.added)) == added and job.tokens.size(VOCAB) == VOCAB
    found = job.tokenizer.convert_ids_to_tokens(list(job.tokens.trained_beside(config.model.lora)))
    assert set(found) >= set(trained) and bool(found) == bool(trained)


def test_an_unknown_target_is_refused_before_the_weights_load(qwen):
    with pytest.raises(UserError, match="no linear layer query.*q_proj"):
        prepare_job(resolved(f"model.name_or_path={qwen}", "lora.rank=2", "lora.targets=[query]"))


LABELS = ["<|KEEP|>", "<|RETURN|>"]
ADD_LABELS = "model.add_tokens=['<|KEEP|>','<|RETURN|>']"


def labelled(folder):
    rows = [chat("A <|im_end|>", LABELS[0]), chat("B", LABELS[1])]
    return f"dataset=chat dataset.path={write_lines(folder / 'labels.jsonl', rows)} dataset.eval_split=train"


def answers(job):
    """Return each sample's last two supervised tokens."""
    labels = (labels for _, labels in pairs(job.data.train))
    return [job.tokenizer.convert_ids_to_tokens([token for token in own if token >= 0])[-2:] for own in labels]


def test_the_users_tokens_are_tokens_in_the_data_and_the_templates_stay_text(tmp_path, qwen):
    settings = [f"model.name_or_path={qwen}", *labelled(tmp_path).split(), "dataset.split=train"]
    job = prepare_job(resolved(*settings, "model.add_tokens=['<|KEEP|>','<|RETURN|>','<|im_end|>']"))
    assert answers(job) == [[label, "<|im_end|>"] for label in LABELS]
    assert pairs(job.data.train)[0][0].count(job.tokenizer.eos_token_id) == 2  # one for each turn

    job = prepare_job(resolved(*settings, ADD_LABELS, "model.special_tokens=['<|KEEP|>']"))
    assert [own[0] for own in answers(job)] == [">", LABELS[1]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma4_text", ADD_LABELS),
        ("qwen3", "lora.targets=[q_proj,lm_head] lora.dropout=0.1"),
        ("llama", "lora.targets=[embed_tokens]"),
        ("qwen2_moe/shared", "lora.targets=[q_proj,up_proj]"),
    ],
)
def test_peft_and_the_merged_model_have_a_new_adapters_loss(tmp_path, family, overrides):
    size = len(tiny_tokenizer())
    per_layer = {"vocab_size": size, "vocab_size_per_layer_input": size, "hidden_size_per_layer_input": 8}
    per_layer |= {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16, "pad_token_id": 0}
    base = save_tiny(tmp_path / "base", family, **per_layer if family == "gemma4_text" else {})
    settings = f"{labelled(tmp_path)} dataset.split=train train.show_answers=0 train.max_steps=3 optimizer.lr=1e-2"
    train(out := tmp_path / "out", f"model.name_or_path={base} lora.rank=4", settings, overrides)
    first, last = (line["eval_loss"] for line in metrics(out)[1])
    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    samples = pairs(load(tmp_path / "labels.jsonl", tokenizer).train)
    for model in (stock_model(out / "model"), peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter")):
        assert reference_loss(model.eval(), samples).item() == pytest.approx(last, rel=1e-5)
    assert last < first
    if overrides == ADD_LABELS:
        assert tokenizer.decode(samples[0][0], skip_special_tokens=True).strip().endswith(LABELS[0])
        for export in ("model", "adapter"):
            config = configure(f"model.name_or_path={out / export}", *settings.split())
            job = prepare_job(resolve(with_adapters_tokenizer(config)))
            assert answers(job) == [[label, "<|im_end|>"] for label in LABELS]


def test_new_tokens_beside_an_adapted_head_are_refused(tmp_path, qwen):
    with pytest.raises(UserError, match="Remove lm_head from lora.targets"):
        prepare_job(resolved(f"model.name_or_path={qwen}", "lora.rank=2", "lora.targets=[lm_head]", ADD_LABELS))


@pytest.mark.parametrize(
    ("family", "overrides", "named"),
    [
        ("deepseek_v3", "", "kv_b_proj"),
        ("deepseek_v3", "lora.targets=[o_proj]", None),
        ("qwen3_moe", "lora.experts=true", "fused experts"),
    ],
)
def test_an_adapter_that_vllm_would_not_apply_whole_is_to_be_served_merged(tmp_path, family, overrides, named):
    spec = resolved(f"model.name_or_path={save_tiny(tmp_path, family)}", "lora.rank=2", *overrides.split()).model
    advice = serving_advice(model_shape(ModelDescription(spec.base), spec, NewTokens()))
    assert advice is None if named is None else named in advice and "lora.merge=true" in advice
