"""python -m benchmarks.baseline SPEC: train on Spanloom's dumped tokens with TRL, or with a plain loop."""

import copy
import itertools
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

Spec = dict[str, Any]
Samples = list[dict[str, list[int]]]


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


def as_pair(chosen: dict[str, list[int]], rejected: dict[str, list[int]]) -> dict[str, list[int]]:
    ids, prompt = chosen["input_ids"], chosen["labels"].count(-100)
    return {"prompt_ids": ids[:prompt], "chosen_ids": ids[prompt:], "rejected_ids": rejected["input_ids"][prompt:]}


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
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    class InOrder(DPOTrainer if spec["paired"] else SFTTrainer):
        def _prepare_dataset(self, dataset: Any, *others: Any, **named: Any) -> Any:
            return dataset if spec["paired"] else super()._prepare_dataset(dataset, *others, **named)

        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    samples = list(itertools.chain(*steps))
    rows = Dataset.from_list([*map(as_pair, samples[::2], samples[1::2])] if spec["paired"] else samples)
    step_rows = len(rows) // len(steps)
    batch = math.gcd(spec["batch"], step_rows)
    settings = (DPOConfig if spec["paired"] else SFTConfig)(
        spec["folder"],
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=step_rows // batch,
        gradient_checkpointing=spec["recompute"],
        max_steps=len(steps),
        max_length=None,
        learning_rate=spec["lr"],
        lr_scheduler_type="constant",
        bf16=spec["bf16"],
        use_liger_kernel=spec.get("liger", False),
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(spec["model"])
    reference = {"ref_model": copy.deepcopy(model)} if spec["paired"] else {}
    parts = {"processing_class": tokenizer, "callbacks": [clock], "optimizers": (optimizer, None)}
    return InOrder(model, args=settings, train_dataset=rows, **parts, **reference)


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


def main() -> None:
    spec = json.loads(sys.argv[1])
    lines = map(json.loads, Path(spec["dump"]).read_text().splitlines())
    samples = ({"input_ids": line["input_ids"], "labels": line["labels"]} for line in lines)
    steps = [list(itertools.islice(samples, size)) for size in spec["step_sizes"]]
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in Spanloom: it would make a plan for each new shape
    model, clock = AutoModelForCausalLM.from_pretrained(spec["model"], dtype=torch.float32), Clock()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    losses = (with_trl if spec["trl"] else with_plain_loop)(model, steps, spec, clock)
    gpu = {"peak_gpu_bytes": torch.cuda.max_memory_allocated()} if torch.cuda.is_available() else {}
    results = zip(losses, clock.seconds, strict=True)
    lines = (json.dumps({"loss": loss, "seconds": seconds} | gpu) + "\n" for loss, seconds in results)
    (Path(spec["folder"]) / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
