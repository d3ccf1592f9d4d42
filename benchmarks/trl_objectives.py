"""Each objective has a trainer in TRL, which takes Spanloom's dumped samples in a form of its own."""

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModelForCausalLM

Row = dict[str, Any]
Spec = dict[str, Any]


def _split(sample: Row) -> tuple[list[int], list[int]]:
    """Return the prompt and the answer."""
    prompt = sample["labels"].count(-100)
    return sample["input_ids"][:prompt], sample["input_ids"][prompt:]


def _tokens(samples: list[Row]) -> list[Row]:
    return [{"input_ids": sample["input_ids"], "labels": sample["labels"]} for sample in samples]


def _feedback(samples: list[Row]) -> list[Row]:
    """As in `KTOTrainer._prepare_dataset`, each prompt also gets the answer before its own in the micro-batch."""
    prompts, answers = zip(*map(_split, samples), strict=True)
    return [
        {"prompt_ids": prompts[at], "completion_ids": answers[at], "KL_completion_ids": answers[at - 1]} | own["fields"]
        for at, own in enumerate(samples)
    ]


def _by_pair(row: Callable[[Row, Row], Row]) -> Callable[[list[Row]], list[Row]]:
    return lambda samples: list(map(row, samples[::2], samples[1::2]))


@_by_pair
def _answer_pairs(chosen: Row, rejected: Row) -> Row:
    prompt, answer = _split(chosen)
    return {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": rejected["input_ids"][len(prompt) :]}


@_by_pair
def _text_pairs(chosen: Row, rejected: Row) -> Row:
    return {"chosen_ids": chosen["input_ids"], "rejected_ids": rejected["input_ids"]} | chosen["fields"]


@_by_pair
def _labelled_pairs(chosen: Row, rejected: Row) -> Row:
    row = {}
    for side, sample in (("chosen", chosen), ("rejected", rejected)):
        row[f"{side}_input_ids"] = sample["input_ids"]
        row[f"{side}_labels"] = sample["labels"]
        row[f"{side}_attention_mask"] = [1] * len(sample["labels"])
    return row


def _reference(model: Any, _: Spec) -> dict[str, Any]:
    return {"ref_model": copy.deepcopy(model)}


def _teacher(model: Any, spec: Spec) -> dict[str, Any]:
    """GKD's own collator would tokenize the records again, so SFT's pads the tokens in its place."""
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    dtype = torch.bfloat16 if spec["bf16"] else torch.float32
    teacher = AutoModelForCausalLM.from_pretrained(spec["teacher"], dtype=dtype, use_cache=False)
    return {"teacher_model": teacher, "data_collator": DataCollatorForLanguageModeling(pad_token_id=0)}


@dataclass(frozen=True)
class TrlObjective:
    module: str
    prefix: str
    """The module has the classes `{prefix}Trainer` and `{prefix}Config`."""
    rows: Callable[[list[Row]], list[Row]]
    """This turns the samples of one micro-batch into the trainer's rows."""
    samples_in_a_row: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    arguments: Callable[[Any, Spec], dict[str, Any]] = lambda model, spec: {}
    """This returns the trainer's further arguments."""

    def classes(self) -> tuple[Any, Any]:
        module = importlib.import_module(self.module)
        return getattr(module, f"{self.prefix}Trainer"), getattr(module, f"{self.prefix}Config")


# KTOTrainer refuses micro-batches of one. Scoring ahead spares the reference that padding, and frees its weights.
_SCORED_AHEAD = {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 1}
TRL_OBJECTIVES = {
    "sft": TrlObjective("trl", "SFT", _tokens),
    "dpo": TrlObjective("trl", "DPO", _answer_pairs, 2, arguments=_reference),
    "ipo": TrlObjective("trl", "DPO", _answer_pairs, 2, {"loss_type": ["ipo"]}, _reference),
    "simpo": TrlObjective("trl.experimental.cpo", "CPO", _labelled_pairs, 2, {"loss_type": "simpo", "cpo_alpha": 0}),
    "orpo": TrlObjective("trl.experimental.orpo", "ORPO", _labelled_pairs, 2),
    "reward": TrlObjective("trl", "Reward", _text_pairs, 2),
    "kto": TrlObjective("trl", "KTO", _feedback, 1, _SCORED_AHEAD),
    # With these settings, GKD is the forward KL on the data's own answers. DistillationTrainer always samples them.
    "distill": TrlObjective("trl.experimental.gkd", "GKD", _tokens, 1, {"lmbda": 0.0, "beta": 0.0}, _teacher),
}
