"""Tiny real tokenizers and models, built from nothing, and ways to run the product on them."""

import copy
import functools
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from app import api
from app.batching.sampler import epoch_steps
from app.cli import composition
from app.config import DatasetConfig
from app.config.resolved import resolve
from app.config.sources import DataSources
from app.data.prepare import prepare_data
from app.launch import launcher
from app.launch.run import run_job
from app.model.build import PendingModel, shaped
from app.model.vocabulary import NewTokens
from app.parallel.mesh import Mesh
from app.training.build import engine_for
from app.training.job import Setup
from app.training.loop import Trainer
from app.training.scoring import score
from benchmarks import tiny
from tests.processes import fork_ranks, run_modules

ROOT = Path(__file__).parents[1]
TEMPLATES = ROOT / "tests" / "templates"
ORDERS = ROOT / "app" / "samples" / "orders.jsonl"
VOCAB = 512
SPECIAL = ["<s>", "<|im_start|>", "<|im_end|>", "<|end|>", "<|done|>", "<|muse|>"]
SPECIAL += [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
MARKERS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]

# Three query heads on one KV head, so that neither divides by a CP degree of 2.
_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
FAMILIES = {
    "qwen3": {"tie_word_embeddings": True},
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
HYBRID = {"layer_types": ["conv", "full_attention"]}
_WINDOWED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
_SHORT = {"max_position_embeddings": 64}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
# For the table of families. None leaves out one of the usual sizes.
OTHER_FAMILIES = {
    "lfm2": HYBRID,
    "qwen2": {"use_sliding_window": True, **_WINDOWED},
    "mixtral": _EXPERTS,
    "gemma3_text": _WINDOWED,
    "gpt_oss": _EXPERTS | _WINDOWED,
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0},
    "cohere": {"logit_scale": 0.5},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt2": _NO_DROPOUT,
    "llama/wide": {"head_dim": 512, "initializer_range": 0.05},
    "falcon": {"head_dim": None},
    "mamba": {"state_size": 4},
    "llama/yarn": {
        "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
        "max_position_embeddings": 512,
    },
    "llama/dynamic": _SHORT | {"rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
    "phi3/longrope": {"original_max_position_embeddings": 64, "rope_parameters": _LONGROPE},
}
# These are built in their vendors' classes, with any towers, from the shrunk default config.
SHRUNK = {
    name: {}
    for names in (
        "qwen3_5 qwen3_5_moe qwen3_next olmo_hybrid kimi_linear nemotron_h granitemoehybrid falcon_h1 jamba",
        "gemma3 gemma4 mistral3 kimi_k25 qwen3_vl llama4 voxtral deepseek_v3 deepseek_v32 glm4_moe phimoe dory doge",
    )
    for name in names.split()
}
SHRUNK["qwen2_moe/shared"] = {}
SHRUNK["qwen3_5/two_heads"] = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@functools.cache
def _trained(metaspace):
    if metaspace:  # as SentencePiece does: a space before the first word
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    texts = [m["content"] for row in read_lines(ORDERS) for m in row["messages"]] + ["a\n\n"] * 500
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 20, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(MARKERS)  # not special, as in Qwen3
    return tokenizer.to_str()


def tiny_tokenizer(name="appending", metaspace=False, wraps=None):
    """Pad is EOS. `wraps` is a post-processor's pattern, such as "<s> $A"."""
    backend = Tokenizer.from_str(_trained(metaspace))
    if wraps:
        ids = [(token, backend.token_to_id(token)) for token in ("<s>", "<|im_end|>")]
        backend.post_processor = processors.TemplateProcessing(single=wraps, special_tokens=ids)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template(name) if name else None,
    )


def tiny_config(family, **changes):
    own = (FAMILIES | OTHER_FAMILIES).get(family, {})
    settings = {key: value for key, value in (_SHAPE | own).items() if value is not None or key not in own}
    return AutoConfig.for_model(family.partition("/")[0], **copy.deepcopy(settings) | changes)


def tiny_model(family, **changes):
    if family in SHRUNK:
        model = tiny.tiny_model(family.partition("/")[0], **SHRUNK[family] | changes)
        model.set_attn_implementation("eager")
        return model
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config(family, **changes), attn_implementation="eager")


def save_tiny(folder, family="qwen3", chat="forgetful", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer(chat).save_pretrained(folder)
    return folder


def stock_model(folder):
    """In the class that its config names."""
    [name] = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def reference_loss(model, samples):
    """The stock model, one (input_ids, labels) at a time. Shares no code with the product."""
    total, count = 0.0, 0
    for input_ids, labels in samples:
        logits = model(input_ids=torch.tensor([input_ids]), use_cache=False).logits[0]
        total = total + F.cross_entropy(logits[:-1], torch.tensor(labels[1:]), reduction="sum")
        count += sum(label != -100 for label in labels[1:])
    return total / count


def reference_logps(model, samples):
    return torch.stack(
        [-reference_loss(model, [(i, labels)]) * sum(x != -100 for x in labels) for i, labels in samples]
    )


def reference_dpo(model, samples, original, beta=0.1, smoothing=0.0, sft=0.0):
    """The loss and the margins. Samples are chosen and rejected in turn, as are the `original` log-probabilities."""
    logps = reference_logps(model, samples).double()
    gains = logps - original
    margins = beta * (gains[::2] - gains[1::2])
    loss = F.binary_cross_entropy_with_logits(margins, torch.full_like(margins, 1 - smoothing))
    return loss + sft * reference_loss(model, samples[::2]), margins


def reference_simpo(model, samples, beta, gamma):
    """Samples are chosen and rejected in turn."""
    rewards = torch.stack([-beta * reference_loss(model, [sample]) for sample in samples])
    return F.softplus(rewards[1::2] - rewards[::2] + gamma).mean()


def masked_logits(model, input_ids, spans):
    """The stock model under an explicit dense mask."""
    place = torch.arange(len(input_ids))
    age = place[:, None] - place
    visible = age >= 0
    for start, end in spans:
        visible[start:end, start:end] = True
    near = visible & (age < (getattr(model.config, "sliding_window", None) or len(place)))
    full, sliding = (torch.zeros(age.shape).masked_fill(~seen, -torch.inf)[None, None] for seen in (visible, near))
    kinds = hasattr(model.config, "layer_types")
    mask = {"full_attention": full, "sliding_attention": sliding} if kinds else sliding
    return model(input_ids=torch.tensor([input_ids]), attention_mask=mask, use_cache=False).logits[0]


def reference_spans(model, corpus):
    samples = [corpus.sample(index) for index in range(len(corpus.lengths))]
    logits = [masked_logits(model, sample.input_ids.tolist(), sample.spans)[:-1] for sample in samples]
    return F.cross_entropy(torch.cat(logits), torch.cat([torch.tensor(s.labels[1:].tolist()) for s in samples]))


def whole_step(engine, corpus, settings):
    """The figures of a corpus that makes one step. Leaves its gradient on the model."""
    [work] = engine.prefetched(epoch_steps(corpus, settings, 1))
    return engine.backward(work)


def pairs(corpus, indices=None):
    indices = range(len(corpus.lengths)) if indices is None else indices
    return [(corpus.sample(at).input_ids.tolist(), corpus.sample(at).labels.tolist()) for at in indices]


def marked(tokenizer, input_ids, labels):
    """A sample as text, with its supervised runs in «»."""
    runs = itertools.groupby(zip(input_ids, labels, strict=True), key=lambda pair: pair[1] != -100)
    texts = [(on, tokenizer.decode([token for token, _ in run])) for on, run in runs]
    return "".join(f"«{text}»" if on else text for on, text in texts)


def chat(*texts, system=None):
    """User and assistant in turn. A dict gives a message's other fields."""
    messages = [{"role": "system", "content": system}] if system else []
    for role, text in zip(itertools.cycle(["user", "assistant"]), texts):
        messages.append({"role": role} | (text if isinstance(text, dict) else {"content": text}))
    return {"messages": messages}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def load(path, tokenizer=None, **settings):
    return prepare_data(DataSources.of(DatasetConfig(path=str(path), **settings)), tokenizer or tiny_tokenizer())


def configure(*overrides):
    return composition.compose_config([*map(str, overrides)], default_output_dir="unused")


def resolved(*overrides):
    return resolve(configure(*overrides))


def engine_on_one_rank(model, *overrides, pad_id=0):
    config, mesh = resolved(*overrides), Mesh(torch.device("cpu"))
    weights = [(name, tensor.clone()) for name, tensor in model.state_dict().items() if config.model.base.quantize]
    pending = shaped(PendingModel(model, weights), config.model, NewTokens(), mesh.device)
    return engine_for(pending, Setup.of(config), mesh, pad_id)


def train(out, *overrides):
    return train_config(configure(f"output_dir={out}", *(word for text in overrides for word in str(text).split())))


def train_config(config):
    """A job that this process launches, which saves its imports. A lone rank is this process too."""
    if (config.parallel.dp or 1) * config.parallel.cp > 1:
        return run_job(config)
    with in_this_process():
        return run_job(config)


def in_this_process():
    def here(payload, *_, **__):
        Trainer(payload.job, payload.start, Mesh(torch.device("cpu")), lambda: 0).run()

    return mock.patch("app.launch.run.launch", here)


def evaluate(out, *overrides):
    """A lone rank is this process."""
    words = [f"output_dir={out}", *(word for text in overrides for word in str(text).split())]
    if any(word.startswith("parallel.") for word in words):
        return api.evaluate(words)
    with mock.patch("app.launch.evaluating.launch", lambda job, *_, **__: score(job, Mesh(torch.device("cpu")), int)):
        return api.evaluate(words)


def metrics(folder):
    """The steps' lines and the evaluations'."""
    lines = read_lines(folder / "metrics.jsonl")
    return [line for line in lines if "loss" in line], [line for line in lines if "eval_loss" in line]


def exported(folder):
    return stock_model(folder).state_dict()


def command(name, *arguments):
    return [sys.executable, "-m", f"app.{name}", *map(str, arguments)]


def environment(**changes):
    return os.environ | {"PYTHONPATH": str(ROOT)} | changes


def run(name, *arguments, cwd, fails=False, **variables):
    """Run a command as a user would. A failure must be a message, not a traceback."""
    if launcher._run_apart is fork_ranks and not variables:
        result = run_modules(f"app.{name}", list(map(str, arguments)), [environment()], Path(cwd).absolute())
    else:
        options = {"cwd": cwd, "env": environment(**variables), "capture_output": True, "text": True, "timeout": 500}
        result = subprocess.run(command(name, *arguments), **options)
    assert (result.returncode != 0) == fails, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result
