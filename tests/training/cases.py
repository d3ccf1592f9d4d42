"""Models, records and settings whose first step is compared with the stock model's."""

import functools
import itertools
import re
import zlib
from dataclasses import replace

import peft
import pytest
import torch
from torch.nn.utils import parametrize

from app.config import ParallelConfig
from app.config.resolved import resolve
from app.config.sources import DataSources
from app.config.topology import Hardware
from app.data.prepare import prepare_data
from app.launch.launcher import launch
from app.objectives import span_rule
from tests.helpers import (
    FAMILIES,
    ROOT,
    TEMPLATES,
    chat,
    configure,
    pairs,
    reference_dpo,
    reference_loss,
    reference_simpo,
    reference_spans,
    save_tiny,
    stock_model,
    tiny_tokenizer,
    write_lines,
)
from tests.training.routing import pin_routing

# dp, cp and FSDP2
LAYOUTS = {"one": (1, 1, False), "dp2": (2, 1, False), "cp2": (1, 2, False), "cp3": (1, 3, False), "fsdp": (2, 2, True)}
# A fourth value shards within each of two pretended nodes.
OTHER_LAYOUTS = {"dp2-fsdp": (2, 1, True), "cp2-fsdp": (1, 2, True), "hsdp": (2, 2, True, True)}
OTHER_LAYOUTS |= {"ep2": (2, 1, True), "ep4": (2, 2, True), "ep2-of-4": (2, 2, True), "ep2-hsdp": (4, 1, True, True)}
COLLATORS = ["bshd", "thd", "packed"]

RECORDS = {
    # The budget of 331 tokens makes several micro-batches, and divides by no CP degree. One sample is
    # longer than a block of queries.
    "mixed": [
        chat("Two lattes, please.", "TICKET Ada | 2x latte | HERE"),
        chat("Hi", "Yes"),
        chat("One soup", {"content": "1x soup", "reasoning_content": "count it"}, "And a scone", "1x soup, 1x scone"),
        chat("Q" * 150, "Zw" * 60, system="Be long."),
        chat("Three bagels and two waffles to go", "3x bagel, 2x waffle"),
        chat("Qj" * 45, "k"),
    ],
    # A long common opening, a duplicate, a sample that is a prefix of another, and a family past the budget.
    "related": [
        chat(question, answer, system="Zq" * 40)
        for question, answer in [
            ("a", "1x soup"),
            ("a", "1x soup"),
            ("a", "1x scone"),
            ("Q" * 130, "b"),
            ("J" * 120, "c"),
        ]
    ]
    + [chat("a", "1x soup", "More", "No", system="Zq" * 40), chat("Hi", "Yes")],
    # Leaves a DP rank without a sample, and all but one CP rank without a supervised token.
    "lonely": [chat("Q" * 90, "k")],
    # Sides of unlike lengths, pairs with a common opening, and a prompt too short to share.
    "pairs": [
        {"prompt": chat(question, system="Zq" * 20)["messages"], "chosen": good, "rejected": bad}
        for question, good, bad in [("a", "1x soup", "Zw" * 60), ("b", "Qj" * 50, "No"), ("J" * 90, "2x tea", "2x te")]
    ]
    + [{"prompt": "Hi", "chosen": " there", "rejected": " you"}],
    "pair": [{"prompt": "Q" * 90, "chosen": "k", "rejected": "j"}],
    # The first is split, and two begin alike.
    "texts": [
        {"text": text} for text in ("Zw" * 70 + "\n" + "Qj" * 130, "1x soup, " * 9, "1x soup, " * 9 + "no", "Hi")
    ],
}
# Some of the same, with weights on records and on messages. Two samples that share all their tokens differ in them.
_ANSWERS = [{"content": "1x soup", "weight": 0.25}, "More", {"content": "No", "weight": 3}]
RECORDS["weighted"] = [
    record | {"weight": weight} for record, weight in zip(RECORDS["related"], [0.5, 2, 1, 1.5, 0.1, 1, 1], strict=True)
] + [chat("a", *_ANSWERS, system="Zq" * 40) | {"weight": 2}]
RECORDS["weighted-pairs"] = [pair | {"weight": 0.5 + at} for at, pair in enumerate(RECORDS["pairs"])]
CASES = {
    f"{family}-{collator}": (family, "mixed", [f"collator={collator}"]) for family in FAMILIES for collator in COLLATORS
}
for collator in COLLATORS:
    CASES[f"lonely-{collator}"] = ("qwen3", "lonely", [f"collator={collator}"])
    CASES[f"recomputed-{collator}"] = (
        "gemma2",
        "mixed",
        [f"collator={collator}", "train.activation_checkpointing=true"],
    )
for family in FAMILIES:
    CASES[f"shared-{family}"] = (family, "related", ["dataset.chat_template=" + str(TEMPLATES / "appending.jinja")])
CASES |= {
    "shared-packed": ("mistral", "related", ["collator=packed"]),
    "shared-recomputed": ("mistral", "related", ["train.activation_checkpointing=true"]),
    "unshared": ("qwen3", "related", ["collator.share_prefixes=false"]),
    "left-padded": ("mistral", "mixed", ["collator=bshd", "collator.padding_side=left", "collator.pad_to_multiple=8"]),
    "fixed-length": ("llama", "mixed", ["collator=bshd", "collator.pad_to_length=340"]),
    "packed-ahead": ("llama", "mixed", ["collator=packed", "train.batch_tokens=993"]),
    "stock-head": ("qwen3", "mixed", ["model.head=stock"]),
    "recomputed-experts": ("qwen3_moe", "mixed", ["train.activation_checkpointing=true"]),
    "lora-bshd": ("llama", "mixed", ["lora.rank=4", "collator=bshd"]),
    "lora-lonely": ("qwen3", "lonely", ["lora.rank=4", "lora.targets=[q_proj,down_proj]"]),
    "lora-experts": ("qwen3_moe", "mixed", ["lora.rank=4", "collator=packed"]),
    "lora-tied-tokens": ("qwen3", "related", ["lora.rank=4", "lora.train_tokens=true"]),
    "lora-tokens": (
        "mistral",
        "related",
        ["lora.rank=4", "lora.train_tokens=true", "train.activation_checkpointing=true"],
    ),
}
DPO = ["dataset=preference", "objective=dpo"]
for collator in COLLATORS:
    layout = f"collator={collator}"
    CASES[f"dpo-{collator}"] = ("qwen3", "pairs", [*DPO, layout])
    CASES[f"prefix-{collator}"] = ("qwen3", "related", ["objective=prefix_lm", layout])
    CASES[f"semi-{collator}"] = ("llama", "texts", ["dataset=text", "objective=semi_causal", layout])
CASES |= {
    "dpo-lonely": ("gemma2", "pair", [*DPO, "collator=bshd", "objective.beta=0.5"]),
    "dpo-terms": ("llama", "pairs", [*DPO, "objective.label_smoothing=0.2", "objective.sft_weight=0.3", "lora.rank=4"]),
    "prefix-windows": ("gemma2", "mixed", ["objective=prefix_lm"]),
    "semi-windows": ("mistral", "texts", ["dataset=text", "objective=semi_causal", "objective.span_length=9"]),
    "text-joined": ("qwen3", "texts", ["dataset=text", "dataset.concatenate=true", "collator=packed"]),
}
RECOMPUTED = "train.activation_checkpointing=true"
CASES |= {
    "hybrid-bshd": ("lfm2", "mixed", ["collator=bshd"]),
    "hybrid-delta": ("qwen3_5", "related", [RECOMPUTED]),
    "hybrid-mamba": ("nemotron_h", "related", ["collator=packed"]),
    "hybrid-lora": ("qwen3_5", "related", ["lora.rank=4"]),
    "hybrid-dpo": ("granitemoehybrid", "pairs", [*DPO, RECOMPUTED]),
    # At CP 3, one rank has no head.
    "hybrid-lonely": ("qwen3_5/two_heads", "lonely", []),
    "shared-keys-of-layers": ("gemma4", "related", [RECOMPUTED]),
}
# Examples of the user's own code, from outside app/.
SIMPO = [
    "dataset=preference",
    f"objective._target_={ROOT}/examples/simpo.py:SimPO",
    "objective.beta=2",
    "objective.gamma=0.5",
]
CASES |= {
    "simpo-thd": ("qwen3", "pairs", SIMPO),
    "simpo-bshd": ("llama", "pairs", [*SIMPO, "collator=bshd"]),
    "own-collator": (
        "qwen3",
        "mixed",
        [f"collator._target_={ROOT}/examples/aligned.py:Aligned", "collator.multiple=16"],
    ),
}
APPENDING = f"dataset.chat_template={TEMPLATES / 'appending.jinja'}"
SOME_LAYERS, KEEPS_ATTENTION = "train.recompute_layers=1", "train.recompute_attention=false"
CASES |= {
    "recomputed-first-layer": ("qwen3", "related", [SOME_LAYERS]),
    "recomputed-but-attention": ("gemma2", "related", [RECOMPUTED, KEEPS_ATTENTION, "lora.rank=4"]),
    "plain-kernels": ("qwen3_moe", "related", ["train.kernels=false"]),
    "plain-hybrid": ("qwen3_5", "related", ["train.kernels=false", "lora.rank=4"]),
}
CASES |= {
    "weighted-thd": ("qwen3", "weighted", [APPENDING]),
    "weighted-packed": ("gemma2", "weighted", ["collator=packed"]),
    "weighted-bshd": ("llama", "weighted", ["collator=bshd", "model.head=stock"]),
    "weighted-dpo": ("qwen3", "weighted-pairs", [*DPO, "objective.sft_weight=0.3"]),
}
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
    sums = sums[:: 2 if corpus.paired else 1]
    cross_entropy = sum(loss * weight for loss, weight in sums) / sum(weight for _, weight in sums)
    if not corpus.paired:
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


class Bench:
    """A layout's ranks start once, and run all of its cases. `only_in` may give each case a single layout."""

    def __init__(self, folder, precision, device, cases, only_in=None, rank="gradient_rank"):
        self._rank_module = f"tests.training.{rank}"
        self.folder, self.precision, self.device, self.cases = folder, precision, device, cases
        self._only_in, self._results = only_in, {}
        self._settings, self.reference = functools.cache(self._compose), functools.cache(self._reference)
        for family in {family for family, _, _ in cases.values()}:
            save_tiny(folder / family, family)
        for name, records in RECORDS.items():
            write_lines(folder / f"{name}.jsonl", records)

    def prepared(self, name):
        family, records, overrides = self.cases[name]
        config, data = self._settings(records, tuple(overrides))
        return replace(config, model=replace(config.model, name_or_path=str(self.folder / family))), data

    def _compose(self, records, overrides):
        config = configure(
            *f"dataset=chat dataset.path={self.folder / records}.jsonl dataset.max_length=331".split(),
            *f"collator.max_tokens=331 train.precision={self.precision}".split(),
            *overrides,
        )
        data = prepare_data(
            DataSources.of(config.dataset), tiny_tokenizer("forgetful"), span_rule=span_rule(config.objective, 0, 2)
        )
        assert len(data.train) == len(RECORDS[records]) or records == "texts"
        return config, data

    def _reference(self, name, adapted=()):
        """The stock model's loss, its gradients and the number of tokens, in fp32 on the CPU."""
        config, data = self.prepared(name)
        model = stock_model(config.model.name_or_path)
        if config.model.quantize:
            round_to_nf4(model, torch.bfloat16 if config.train.precision == "bf16" else torch.float32)
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(not any(f"{part}." in key for part in config.model.freeze))
        model = with_adapter(model, config.lora, adapted) if config.lora.rank else model
        if config.lora.experts:
            with_expert_adapters(model)
        if config.train.precision == "bf16":
            pin_routing(model)
        corpus, objective = data.train, config.objective
        if objective._target_:
            loss = reference_simpo(model, pairs(corpus), objective.beta, objective.options["gamma"])
        elif self.cases[name][1].startswith("weighted"):
            loss = reference_weighted(model, corpus, RECORDS[self.cases[name][1]])
        elif corpus.paired:
            terms = objective.beta, objective.label_smoothing, objective.sft_weight
            loss = reference_dpo(model, pairs(corpus), made_up_references(corpus), *terms)[0]
        else:
            loss = reference_spans(model, corpus) if corpus.span_rule else reference_loss(model, pairs(corpus))
        loss.backward()
        gradients = {
            re.sub(r"parametrizations\.(\w+)\.0\.", r"\1_lora_", key): p.grad
            for key, p in model.named_parameters()
            if p.grad is not None
        }
        return loss.item(), gradients, data.train.lengths.sum()

    def results(self, layout, name):
        """For each rank: the loss, the evaluation loss, the computed tokens and the gradients. Or a refusal."""
        if layout not in self._results:
            self._results[layout] = None  # a launch that fails is not tried again for each case
            dp, cp, *sharding = (LAYOUTS | OTHER_LAYOUTS)[layout]
            parallel, cases = ParallelConfig(dp, cp, *sharding, ep=int(layout[2]) if layout[:2] == "ep" else 1), {}
            nodes = 2 if parallel.shard_within_machine else 1
            for case in self.cases:
                if self._only_in(case) == layout if self._only_in else runs_in(layout, case):
                    config, data = self.prepared(case)
                    cases[case] = resolve(replace(config, parallel=parallel), Hardware(nodes=nodes)), data
            topology = next(iter(cases.values()))[0].topology
            launch((cases, topology, self.device, self.folder / layout), topology, module=self._rank_module)
            self._results[layout] = [
                torch.load(self.folder / f"{layout}.{rank}", weights_only=False) for rank in range(dp * cp)
            ]
        return [rank[name] for rank in self._results[layout]]


def gradient_errors(bench, name, results):
    """Yield each rank's loss and evaluation loss over the stock model's, and each gradient's error over its norm."""
    assert not isinstance(results[0], str), results[0]
    expected_loss, expected, _ = bench.reference(name, adapted=tuple(results[0][-1]))
    for loss, eval_loss, _, gradients in results:
        assert gradients.keys() == expected.keys() and {own.dtype for own in gradients.values()} == {torch.float32}
        errors = {key: float((gradients[key] - wanted).norm() / wanted.norm()) for key, wanted in expected.items()}
        yield (loss / expected_loss, eval_loss / expected_loss), errors


def assert_matches_stock(bench, name, results, loss_tolerance=1e-5, tolerance=1e-5):
    for losses, errors in gradient_errors(bench, name, results):
        assert losses == pytest.approx((1, 1), rel=loss_tolerance)
        assert not {key: error for key, error in errors.items() if not error < tolerance}


def assert_close_in_bf16(bench, name, results, loss_tolerance=0.005):
    """Each rounding is worth up to 0.4%, and the worst tensor is off by 10%. A fault costs a tensor 50% or more."""
    assert_matches_stock(bench, name, results, loss_tolerance, tolerance=0.2)


def marks_of(layout):
    dp, cp, *_ = (LAYOUTS | OTHER_LAYOUTS)[layout]
    return [pytest.mark.long] if dp * cp > 2 else []


def runs_in(layout, case):
    """Three and four ranks are slow on two cores, so they leave out what differs from another case only in its data."""
    if layout in ("cp3", "fsdp") and case.startswith(("prefix-", "semi-", "text-")):
        return case in ("prefix-thd", "semi-bshd")
    return not (layout == "cp3" and case.startswith("lora-"))
