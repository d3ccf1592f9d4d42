"""Models, records and settings whose first step is compared with the stock model's."""

import functools
import itertools
import os
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from app.config import ParallelConfig
from app.config.resolved import resolve
from app.config.sources import DataSources
from app.config.topology import Hardware
from app.data.prepare import prepare_data
from app.objectives import build_objective
from tests.helpers import (
    FAMILIES,
    ROOT,
    TEMPLATES,
    chat,
    configure,
    save_tiny,
    stock_model,
    tiny_tokenizer,
    write_lines,
)
from tests.processes import Ranks
from tests.training import references
from tests.training.gradient_rank import first_step, outcome
from tests.training.references import round_to_nf4, with_adapter, with_expert_adapters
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
    "dpo-lonely": ("gemma2", "pair", [*DPO, "collator=bshd", "objective.beta=0.5"], partial(references.dpo, beta=0.5)),
    "dpo-terms": (
        "llama",
        "pairs",
        [*DPO, "objective.label_smoothing=0.2", "objective.sft_weight=0.3", "lora.rank=4"],
        partial(references.dpo, smoothing=0.2, sft=0.3),
    ),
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
    "simpo-thd": ("qwen3", "pairs", SIMPO, references.simpo),
    "simpo-bshd": ("llama", "pairs", [*SIMPO, "collator=bshd"], references.simpo),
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
# Each of these objectives comes from outside app/. A case's fourth item is its reference.
PLUGINS, TEACHER = f"{ROOT}/tests/objectives/plugins.py", "objective.teacher={folder}/gemma2"
RECORDS["rewarded"] = [row | {"reward": at / 2 - 1} for at, row in enumerate(RECORDS["related"])]
RECORDS["one-rewarded"] = [RECORDS["lonely"][0] | {"reward": 2}]
RECORDS["triples"] = [
    {"prompt": "Zq" * 20 + question, "answers": [" soup", "Zw" * size, " soup, no"], "reward": size / 9}
    for question, size in [("a", 40), ("b", 2), ("J" * 90, 9)]
]
Z_LOSS = [f"objective._target_={ROOT}/examples/z_loss.py:ZLoss", "objective.z_weight=0.1"]
REWARDED = [f"objective._target_={ROOT}/examples/reward_weighted.py:RewardWeighted", "objective.temperature=2"]
TRIPLES = [
    "dataset=preference",
    f"dataset._target_={PLUGINS}:read_answers",
    f"objective._target_={PLUGINS}:BestOfThree",
]
DISTILLED = [f"objective._target_={PLUGINS}:Distilled", TEACHER]
CASES |= {
    "z-loss": ("gemma2", "related", Z_LOSS, references.z_loss),
    "z-loss-lonely": ("qwen3", "lonely", Z_LOSS, references.z_loss),
    "z-loss-stock-head": ("qwen3", "mixed", [*Z_LOSS, "model.head=stock", "collator=bshd"], references.z_loss),
    "reward-weighted": ("qwen3", "rewarded", REWARDED, references.reward_weighted),
    "distilled": ("qwen3", "rewarded", DISTILLED, references.distilled),
    "distilled-lonely": ("llama", "one-rewarded", [*DISTILLED, "lora.rank=4", "collator=bshd"], references.distilled),
    "regressed": ("qwen3", "rewarded", [f"objective._target_={PLUGINS}:Regressed"], references.regressed),
    "baselined": ("llama", "mixed", [f"objective._target_={PLUGINS}:Baselined", TEACHER], references.baselined),
    "triples-thd": ("qwen3", "triples", TRIPLES, references.best_of_three),
    "triples-bshd": ("llama", "triples", [*TRIPLES, "collator=bshd"], references.best_of_three),
    "triples-packed": ("llama", "triples", [*TRIPLES, "collator=packed"], references.best_of_three),
}


class Bench:
    """A layout's ranks start when a case first needs them, and stay for the next. A case runs only if it is asked for.

    `run_case` is what each rank does. Ranks that need a GPU or Triton's interpreter are not forked from the server.
    """

    def __init__(self, folder, precision, device, cases, run_case=first_step):
        self.folder, self.precision, self.device, self.cases = folder, precision, device, cases
        self._run_case = run_case
        self._settings, self.reference = functools.cache(self._compose), functools.cache(self._reference)
        self.results = functools.cache(self._results)
        for name, records in RECORDS.items():
            write_lines(folder / f"{name}.jsonl", records)

    def prepared(self, name):
        family, records, overrides, *_ = self.cases[name]
        for own in (family, "gemma2") if TEACHER in overrides else (family,):
            if not (self.folder / own / "config.json").exists():
                save_tiny(self.folder / own, own)
        config, data = self._settings(records, tuple(overrides))
        return replace(config, model=replace(config.model, name_or_path=str(self.folder / family))), data

    def _compose(self, records, overrides):
        config = configure(
            *f"dataset=chat dataset.path={self.folder / records}.jsonl dataset.max_length=331".split(),
            *f"collator.max_tokens=331 train.precision={self.precision}".split(),
            *["dataset.columns.weight=weight"] * records.startswith("weighted"),
            *(override.format(folder=self.folder) for override in overrides),
        )
        spec = build_objective(config.objective).sample_spec(seed=0, eos=2)
        data = prepare_data(DataSources.of(config.dataset), tiny_tokenizer("forgetful"), spec=spec)
        assert len(data.train) == len(RECORDS[records]) or records == "texts"
        return config, data

    def _reference(self, name, adapted=()):
        """Return the stock model's loss, its gradients and the number of tokens, in fp32 on the CPU."""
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
        _, records, _, *own = self.cases[name]
        usual = references.with_spans if data.train.span_rule else references.plain
        usual = references.dpo if data.train.group_size > 1 else usual
        usual = references.reference_weighted if records.startswith("weighted") else usual
        loss = (own[0] if own else usual)(model, data.train, RECORDS[records])
        loss.backward()
        gradients = {
            re.sub(r"parametrizations\.(\w+)\.0\.", r"\1_lora_", key): p.grad
            for key, p in model.named_parameters()
            if p.grad is not None
        }
        return loss.item(), gradients, data.train.lengths.sum()

    def _results(self, layout, name):
        """Return each rank's loss, evaluation loss, computed tokens and gradients, or its refusal."""
        dp, cp, *sharding = (LAYOUTS | OTHER_LAYOUTS)[layout]
        parallel = ParallelConfig(dp, cp, *sharding, ep=int(layout[2]) if layout[:2] == "ep" else 1)
        config, data = self.prepared(name)
        config = resolve(replace(config, parallel=parallel), Hardware(nodes=2 if parallel.shard_within_machine else 1))
        preloaded = self.device == "cpu" and "TRITON_INTERPRET" not in os.environ
        if (key := (layout, self.device, preloaded)) not in RANKS or not RANKS[key].are_running:
            end_ranks(keep=2)
            RANKS[key] = Ranks(dp * cp, preloaded)
        return RANKS[key].call(outcome, self._run_case, name, config, data, self.device)


RANKS = {}


def end_ranks(keep=0):
    """End all but the last few layouts' ranks."""
    for key in list(RANKS)[: max(len(RANKS) - keep, 0)]:
        RANKS.pop(key).end()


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


def matrix(layouts, cases, quick):
    """Pair each layout with each case. The quick suite takes the cases in the `quick` layouts by turns."""
    turns = dict(zip(cases, itertools.cycle(quick), strict=False))
    return [
        pytest.param(layout, case, marks=[] if turns[case] == layout else pytest.mark.long)
        for layout in layouts
        for case in cases
        if runs_in(layout, case)
    ]


def runs_in(layout, case):
    """Three and four ranks are slow on two cores, so they leave out what differs from another case only in its data."""
    if layout in ("cp3", "fsdp") and case.startswith(("prefix-", "semi-", "text-")):
        return case in ("prefix-thd", "semi-bshd")
    return not (layout == "cp3" and case.startswith("lora-"))
