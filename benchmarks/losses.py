"""python -m benchmarks.losses: each objective's loss beside TRL's, wherever the two have the same definition.

Both train a tiny model in fp32, on the same tokens and with the same optimizer. The later steps also check the
gradient, and they are needed because the first loss of KTO and IPO is a constant.
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from app import api
from benchmarks.baseline import Clock, load_model, trl_trainer
from benchmarks.models import save_model, save_reward_model, save_student, word_tokenizer
from benchmarks.workloads import Record, chat, dataset_kind, preference, words, write_records

TOLERANCE = 1e-5
"""A gap is relative to TRL's value, where that is above 1."""
_LR = 1e-3
_RECORDS_IN_A_STEP = 4
_SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "initializer_range": 0.1}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}

Lines = list[dict[str, Any]]


@dataclass(frozen=True)
class Case:
    objective: str
    ours: dict[str, Any]
    theirs: dict[str, Any]
    metrics: dict[str, tuple[str, int]] = field(default_factory=lambda: {"loss": ("loss", 1)})
    """Each of Spanloom's metrics that is compared has this name and this sign in TRL's log."""
    steps: int = 3


_KTO = {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7}
CASES = {
    "forward": Case("distill", {"divergence": "forward"}, {"beta": 0.0}),
    "reverse": Case("distill", {"divergence": "reverse"}, {"beta": 1.0}),
    "jsd": Case("distill", {"divergence": "jsd", "beta": 0.3}, {"beta": 0.3}),
    "kto": Case("kto", _KTO, _KTO, {"loss": ("loss", 1), "kl_baseline": ("kl", 1)}),
    "simpo": Case("simpo", {"beta": 2.5, "gamma": 0.8}, {"beta": 2.5, "simpo_gamma": 0.8}),
    # TRL's cross-entropy includes the prompt, so the two models part with the first update.
    "orpo": Case("orpo", {}, {}, {"odds_loss": ("log_odds_ratio", -1)}, steps=1),
    "ipo": Case("ipo", {"beta": 0.4}, {"beta": 0.4}),
    "reward": Case("reward", {"center_weight": 0.05}, {"center_rewards_coefficient": 0.05}),
}


def _record(kind: str, rng: random.Random) -> Record:
    if kind == "preference":
        return preference(rng, (6, 8, 8)) | {"margin": rng.random()}
    # Most answers are desirable, so that KTO's baseline rises above zero.
    return chat(words(rng, 6), words(rng, 8)) | {"label": rng.random() < 0.75}


def train_both(case: Case, base: str, folder: Path) -> tuple[Lines, Lines]:
    """Return the metrics of each step, from Spanloom and from TRL."""
    save = {"distill": save_student, "reward": save_reward_model}.get(case.objective)
    model = save(folder / "model", base) if save else base
    kind = dataset_kind(case.objective)
    rng = random.Random(0)
    data = write_records(folder / "data.jsonl", (_record(kind, rng) for _ in range(case.steps * _RECORDS_IN_A_STEP)))
    options = case.ours | ({"teacher": base} if case.objective == "distill" else {})
    settings = f"""dataset={kind} objective={case.objective} optimizer.lr={_LR} optimizer.schedule=constant
        optimizer.warmup_steps=0 train.batch_size={_RECORDS_IN_A_STEP} train.shuffle=false train.show_answers=0
        train.precision=fp32 parallel.dp=1 checkpoint.every=null""".split()
    settings += [f"model.name_or_path={model}", f"dataset.path={data}", f"dataset.cache_dir={folder / 'cache'}"]
    settings += [f"output_dir={folder / 'spanloom'}", *(f"objective.{key}={value}" for key, value in options.items())]
    dump = folder / "dump.jsonl"
    api.preview([*settings, f"preview.dump={dump}"])
    ours = api.train(settings).metrics

    samples = [json.loads(line) for line in dump.read_text().splitlines()]
    size = len(samples) // case.steps
    steps = [samples[at : at + size] for at in range(0, len(samples), size)]
    spec = {"objective": case.objective, "settings": case.theirs, "model": model, "teacher": base, "lr": _LR}
    spec |= {"folder": str(folder / "trl"), "batch": _RECORDS_IN_A_STEP, "recompute": False, "bf16": False}
    policy = load_model(spec)
    optimizer = torch.optim.AdamW(policy.parameters(), _LR, weight_decay=0)
    trainer = trl_trainer(policy, optimizer, steps, spec, Clock())
    trainer.train()
    return ours, [line for line in trainer.state.log_history if "loss" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    rows = []
    disagreeing = []
    with tempfile.TemporaryDirectory() as root:
        base = Path(root, "base")
        save_model(base, _SHAPE | {"vocab_size": len(word_tokenizer())})
        for name in parser.parse_args().only:
            folder = Path(root, name)
            folder.mkdir()
            with contextlib.redirect_stdout(io.StringIO()):
                ours, theirs = train_both(CASES[name], str(base), folder)
            for metric, (their_metric, sign) in CASES[name].metrics.items():
                own = [line[metric] for line in ours]
                other = [sign * line[their_metric] for line in theirs]
                gaps = [abs(a - b) / max(abs(b), 1) for a, b in zip(own, other, strict=True)]
                shown = (", ".join(f"{value:.6f}" for value in values) for values in (own, other))
                rows.append(f"| {name} | {metric} | {' | '.join(shown)} | {max(gaps):.0e} |")
                if not all(gap <= TOLERANCE for gap in gaps):
                    disagreeing.append(f"{name}'s {metric}")
    print("| Case | Metric | Spanloom, by step | TRL | Largest gap |", "|---|---|---|---|---|", *rows, sep="\n")
    if disagreeing:
        sys.exit(f"These differ from TRL's by more than {TOLERANCE}: {', '.join(disagreeing)}.")


if __name__ == "__main__":
    main()
