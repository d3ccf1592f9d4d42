"""python -m benchmarks.baseline SPEC: train on Spanloom's dumped tokens with TRL, or with a plain loop."""

import itertools
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from benchmarks.trl_objectives import TRL_OBJECTIVES, Row, Spec

Samples = list[Row]


class Clock(TrainerCallback):
    """A step runs from the end of the one before, so loading its batches counts, as it does for Spanloom."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._started = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)
        self.on_train_begin()


def with_trl(model: Any, steps: list[Samples], spec: Spec, clock: Clock) -> list[float]:
    """TRL's steps have a fixed number of samples, so where that changes, a new trainer takes the optimizer over."""
    optimizer = torch.optim.AdamW(model.parameters(), spec["lr"], weight_decay=0, fused=True)
    losses = []
    for _, equal_steps in itertools.groupby(steps, len):
        trainer = trl_trainer(model, optimizer, list(equal_steps), spec, clock)
        trainer.train()
        losses += [line["loss"] for line in trainer.state.log_history if "loss" in line]
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # the next adds its own autocast
    return losses


def trl_trainer(model: Any, optimizer: torch.optim.Optimizer, steps: list[Samples], spec: Spec, clock: Clock) -> Any:
    """The samples are tokenized and in order already. `spec["settings"]` may add to the trainer's config."""
    from datasets import Dataset

    name = spec.get("objective", "sft")
    objective = TRL_OBJECTIVES[name]
    trainer_class, config_class = objective.classes()

    class InOrder(trainer_class):
        def _prepare_dataset(self, dataset: Any, *others: Any, **named: Any) -> Any:
            return super()._prepare_dataset(dataset, *others, **named) if name == "sft" else dataset

        def tokenize_row(self, row: Row) -> Row:
            return row

        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            began = time.perf_counter()
            dataset = super()._precompute_ref_logps(*arguments)
            print(f"The reference model's log-probabilities took {time.perf_counter() - began:.2f} s.")
            return dataset

    samples = list(itertools.chain(*steps))
    step_rows = len(steps[0]) // objective.samples_in_a_row
    batch = math.gcd(spec["batch"], step_rows)
    size = batch * objective.samples_in_a_row
    rows = [row for at in range(0, len(samples), size) for row in objective.rows(samples[at : at + size])]
    settings = config_class(
        spec["folder"],
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=step_rows // batch,
        gradient_checkpointing=spec["recompute"],
        max_steps=len(steps),
        learning_rate=spec["lr"],
        lr_scheduler_type="constant",
        bf16=spec["bf16"],
        use_liger_kernel=spec.get("liger", False),
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **{"max_length": None} | objective.settings | spec.get("settings", {}),
    )
    tokenizer = AutoTokenizer.from_pretrained(spec["model"])
    parts = {"processing_class": tokenizer, "callbacks": [clock], "optimizers": (optimizer, None)}
    return InOrder(
        model, args=settings, train_dataset=Dataset.from_list(rows), **parts, **objective.arguments(model, spec)
    )


def with_plain_loop(model: Any, steps: list[Samples], spec: Spec, clock: Clock) -> list[float]:
    """Right-padded batches of like length, the model's own loss, and fused AdamW."""
    device = model.train().device.type
    optimizer = torch.optim.AdamW(model.parameters(), spec["lr"], weight_decay=0, fused=True)
    losses = []
    clock.on_train_begin()
    for samples in steps:
        step = sorted(samples, key=lambda sample: len(sample["labels"]))
        supervised = sum(label != -100 for sample in step for label in sample["labels"])
        total = torch.zeros((), device=device)
        for at in range(0, len(step), spec["batch"]):
            batch = {
                key: torch.nn.utils.rnn.pad_sequence(
                    [torch.tensor(sample[key]) for sample in step[at : at + spec["batch"]]], True, filler
                ).to(device)
                for key, filler in (("input_ids", 0), ("labels", -100))
            }
            with torch.autocast(device, torch.bfloat16, enabled=spec["bf16"]):
                loss = model(**batch, num_items_in_batch=supervised, use_cache=False).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
        clock.on_step_end()
    return losses


def load_model(spec: Spec) -> Any:
    kind = AutoModelForSequenceClassification if spec["objective"] == "reward" else AutoModelForCausalLM
    return kind.from_pretrained(spec["model"], dtype=torch.float32).to("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    spec = json.loads(sys.argv[1])
    samples = map(json.loads, Path(spec["dump"]).read_text().splitlines())
    steps = [list(itertools.islice(samples, size)) for size in spec["step_sizes"]]
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in Spanloom: it would make a plan for each new shape
    model = load_model(spec)
    clock = Clock()
    losses = (with_trl if spec["trl"] else with_plain_loop)(model, steps, spec, clock)
    gpu = {"peak_gpu_bytes": torch.cuda.max_memory_allocated()} if torch.cuda.is_available() else {}
    results = zip(losses, clock.seconds, strict=True)
    lines = (json.dumps({"loss": loss, "seconds": seconds} | gpu) + "\n" for loss, seconds in results)
    (Path(spec["folder"]) / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
