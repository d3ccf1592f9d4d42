"""python -m benchmarks.baseline SPEC: train on Spanloom's dumped tokens with TRL, or with a plain loop."""

import copy
import json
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
        self.times: list[float] = []

    def tick(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end = tick


def as_pair(chosen: dict[str, list[int]], rejected: dict[str, list[int]]) -> dict[str, list[int]]:
    ids, prompt = chosen["input_ids"], chosen["labels"].count(-100)
    return {"prompt_ids": ids[:prompt], "chosen_ids": ids[prompt:], "rejected_ids": rejected["input_ids"][prompt:]}


def with_trl(model: Any, samples: Samples, spec: Spec, clock: Clock) -> list[float]:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    class InOrder(DPOTrainer if spec["paired"] else SFTTrainer):
        def _prepare_dataset(self, dataset: Any, *others: Any, **named: Any) -> Any:
            return dataset if spec["paired"] else super()._prepare_dataset(dataset, *others, **named)

        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    settings = (DPOConfig if spec["paired"] else SFTConfig)(
        spec["folder"],
        per_device_train_batch_size=spec["batch"],
        gradient_accumulation_steps=spec["records"] // spec["batch"],
        gradient_checkpointing=spec["recompute"],
        max_steps=spec["steps"],
        max_length=None,
        learning_rate=spec["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=spec["bf16"],
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    tokenizer = AutoTokenizer.from_pretrained(spec["model"])
    rows = Dataset.from_list([*map(as_pair, samples[::2], samples[1::2])] if spec["paired"] else samples)
    reference = {"ref_model": copy.deepcopy(model)} if spec["paired"] else {}
    trainer = InOrder(
        model, args=settings, train_dataset=rows, processing_class=tokenizer, callbacks=[clock], **reference
    )
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def with_plain_loop(model: Any, samples: Samples, spec: Spec, clock: Clock) -> list[float]:
    """Right-padded batches of like length, the model's own loss, and fused AdamW."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), spec["lr"], weight_decay=0, fused=True)
    losses = []
    clock.tick()
    for start in range(0, spec["steps"] * spec["records"], spec["records"]):
        step = sorted(samples[start : start + spec["records"]], key=lambda sample: len(sample["labels"]))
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
        clock.tick()
    return losses


def main() -> None:
    spec = json.loads(sys.argv[1])
    lines = map(json.loads, Path(spec["dump"]).read_text().splitlines())
    samples = [{"input_ids": line["input_ids"], "labels": line["labels"]} for line in lines]
    model, clock = AutoModelForCausalLM.from_pretrained(spec["model"], dtype=torch.float32), Clock()
    losses = (with_trl if spec["trl"] else with_plain_loop)(model, samples, spec, clock)
    gpu = {"peak_gpu_bytes": torch.cuda.max_memory_allocated()} if torch.cuda.is_available() else {}
    steps = zip(losses, clock.times, clock.times[1:], strict=False)
    lines = (json.dumps({"loss": loss, "seconds": end - start} | gpu) + "\n" for loss, start, end in steps)
    (Path(spec["folder"]) / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
