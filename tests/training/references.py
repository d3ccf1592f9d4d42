"""Plain references for the cases: the stock model, one sample at a time. They share no code with the product."""

import itertools
import math
import re
import zlib
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize

from tests.helpers import (
    pairs,
    reference_dpo,
    reference_logps,
    reference_loss,
    reference_simpo,
    reference_spans,
    stock_model,
)

TRAINED_TOKENS = (1, 2)


def made_up_references(corpus):
    """Near a tiny model's own log-probabilities, and not at them, so that each pair has a margin of its own."""
    return -6.6 * torch.tensor(corpus.supervised, dtype=torch.float64)


def reference_weighted(model, corpus, records):
    """The weights come from the records themselves. Each run of supervised tokens is one answer."""
    sums = []
    for number, record in enumerate(records):
        answers = (message.get("weight", 1) for message in record.get("messages", ()) if message["role"] == "assistant")
        for input_ids, labels in pairs(corpus, corpus.samples_of(number)):
            for trained, run in itertools.groupby(range(len(labels)), key=lambda at: labels[at] != -100):
                if trained and (own := list(run)):
                    only = [label if at in own else -100 for at, label in enumerate(labels)]
                    weight = record["weight"] * next(answers, 1)
                    sums.append((reference_loss(model, [(input_ids, only)]), weight * len(own)))
    sums = sums[:: corpus.group_size]
    cross_entropy = sum(loss * weight for loss, weight in sums) / sum(weight for _, weight in sums)
    if corpus.group_size == 1:
        return cross_entropy
    margins = reference_dpo(model, pairs(corpus), made_up_references(corpus))[1]
    weights = torch.tensor([record["weight"] for record in records], dtype=torch.float64)
    return torch.nn.functional.softplus(-margins) @ weights / weights.sum() + 0.3 * cross_entropy


def adapter_values(model):
    """A fresh adapter's second matrices are zero, which would leave the first without a gradient."""
    generator = torch.Generator().manual_seed(0)
    named = sorted(model.named_parameters())
    return [(name, 0.1 * torch.randn(p.shape, generator=generator)) for name, p in named if ".lora_" in name] + [
        (name, expert_factor(name, p.shape)) for name, p in named if "proj_lora_" in name
    ]


def expert_factor(name, shape):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


class LowRankSum(torch.nn.Module):
    """W + 2BA for each expert, formed whole."""

    def __init__(self, name, weight, in_by_out):
        super().__init__()
        experts, outputs, inputs = (weight.mT if in_by_out else weight).shape
        self.name, self.in_by_out = name, in_by_out
        self.A = torch.nn.Parameter(expert_factor(f"{name}_lora_A", (experts, 4, inputs)))
        self.B = torch.nn.Parameter(expert_factor(f"{name}_lora_B", (experts, outputs, 4)))

    def forward(self, weight):
        return weight + 2 * torch.einsum("eor,eri->eio" if self.in_by_out else "eor,eri->eoi", self.B, self.A)


def with_expert_adapters(model):
    for name, weight in list(model.named_parameters()):
        if weight.ndim == 3 and ".experts." in name:
            path, _, own = name.rpartition(".")
            experts = model.get_submodule(path)
            parametrize.register_parametrization(experts, own, LowRankSum(name, weight, experts.is_transposed))


@torch.no_grad()
def round_to_nf4(model, dtype=torch.float32):
    """By bitsandbytes' usual calls: the layers' matrices, but not the routers'. The `dtype` decides some codes."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in model.named_parameters():
        is_matrix = weight.ndim > 1 and ".layers." in name and not re.search(r"(gate|router|conv1d)\.|bias", name)
        for matrix in weight.view(-1, *weight.shape[-2:]) if is_matrix else ():
            matrix.copy_(dequantize_4bit(*quantize_4bit(matrix.to(dtype), quant_type="nf4")))


def with_adapter(model, lora, adapted):
    """peft's own, put on by its usual call, on the layers that have a name in `adapted`."""
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    tables = ["embed_tokens"] if tied else ["embed_tokens", "lm_head"]
    layers = [name.partition(".lora_A")[0] for name in adapted if ".lora_A" in name]
    tokens = {table: list(TRAINED_TOKENS) for table in tables} if lora.train_tokens else None
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules=layers, trainable_token_indices=tokens)
    model = peft.get_peft_model(model, settings).base_model.model
    model.load_state_dict(dict(adapter_values(model)), strict=False)
    return model


def plain(model, corpus, records):
    return reference_loss(model, pairs(corpus))


def with_spans(model, corpus, records):
    return reference_spans(model, corpus)


def dpo(model, corpus, records, **settings):
    return reference_dpo(model, pairs(corpus), made_up_references(corpus), **settings)[0]


def simpo(model, corpus, records):
    return reference_simpo(model, pairs(corpus), beta=2, gamma=0.5)


def _rewarded(corpus, records):
    """Yield each sample's ids, its labels and its reward, which is taken from the record itself."""
    for number, record in enumerate(records):
        yield from ((*sample, record["reward"]) for sample in pairs(corpus, corpus.samples_of(number)))


def _at_targets(values, labels):
    return values[0, :-1][torch.tensor(labels[1:]) != -100]


def _logits(model, input_ids, labels):
    return _at_targets(model(input_ids=torch.tensor([input_ids]), use_cache=False).logits, labels)


def z_loss(model, corpus, records):
    logits = torch.cat([_logits(model, *sample) for sample in pairs(corpus)])
    return reference_loss(model, pairs(corpus)) + 0.1 * logits.logsumexp(-1).square().mean()


def reward_weighted(model, corpus, records):
    samples = list(_rewarded(corpus, records))
    shares = torch.tensor([math.exp(reward / 2) * sum(x != -100 for x in labels) for _, labels, reward in samples])
    return torch.stack([reference_loss(model, [sample[:2]]) for sample in samples]) @ shares / shares.sum()


def _teacher(model):
    return stock_model(Path(model.name_or_path).with_name("gemma2")).requires_grad_(False)


def distilled(model, corpus, records):
    teacher, divergences = _teacher(model), []
    for *sample, reward in _rewarded(corpus, records):
        ours, theirs = _logits(model, *sample).log_softmax(-1), _logits(teacher, *sample).softmax(-1)
        divergences.append(reward * F.kl_div(ours, theirs, reduction="none").sum(-1))
    return torch.cat(divergences).mean()


def regressed(model, corpus, records):
    errors = [
        _at_targets(model.model(torch.tensor([input_ids]))[0], labels)[:, 0].sum() - reward
        for input_ids, labels, reward in _rewarded(corpus, records)
    ]
    return torch.stack(errors).square().mean()


def baselined(model, corpus, records):
    backwards = [
        (ids[::-1], [-100 if label == -100 else token for token, label in zip(ids[::-1], labels, strict=True)])
        for ids, labels in pairs(corpus)
    ]
    scale = (reference_logps(_teacher(model), backwards) / reference_logps(model, backwards)).mean().item()
    return scale * reference_loss(model, pairs(corpus))


def best_of_three(model, corpus, records):
    scores = torch.stack([-reference_loss(model, [sample]) for sample in pairs(corpus)]).view(-1, 3)
    losses = F.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long), reduction="none")
    return (losses * torch.tensor([record["reward"] for record in records])).mean()
