"""python -m benchmarks.images: Spanloom beside TRL on questions about pictures, on the CPU and at the same loss.

Both train the language model in full, under a frozen tower, on the same records in the same steps.
"""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.baseline import Clock
from benchmarks.runs import LR, Result, loss_gap, run_process
from benchmarks.speed import LOSS_TOLERANCE, spread

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_RECORDS_IN_A_STEP = 4


def train_with_trl(model_name: str, data: Path, out: Path, batch: int) -> None:
    """TRL also trains the newline after an answer's stop token, so the collator leaves that out of the labels."""
    from datasets import Dataset, Image, List
    from trl import SFTConfig, SFTTrainer

    class InOrder(SFTTrainer):
        def _get_train_sampler(self, *_: object) -> torch.utils.data.Sampler:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    records = map(json.loads, data.read_text(encoding="utf-8").splitlines())
    rows = [
        {"prompt": r["messages"][:1], "completion": r["messages"][1:], "images": [str(data.parent / r["images"][0])]}
        for r in records
    ]
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    settings = SFTConfig(
        str(out),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=_RECORDS_IN_A_STEP // batch,
        gradient_checkpointing=False,
        num_train_epochs=1,
        max_length=None,
        learning_rate=LR,
        lr_scheduler_type="constant",
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    processor, clock = AutoProcessor.from_pretrained(model_name, do_image_splitting=False), Clock()
    dataset = Dataset.from_list(rows).cast_column("images", List(Image()))
    trainer = InOrder(model, args=settings, train_dataset=dataset, processing_class=processor, callbacks=[clock])
    collate, stop = trainer.data_collator, processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")

    def through_the_stop(examples: list[dict]) -> dict:
        found = collate(examples)
        is_stop = found["labels"] == stop
        found["labels"][is_stop.cumsum(1) > is_stop] = -100
        return found

    trainer.data_collator = through_the_stop
    trainer.train()
    losses = (line["loss"] for line in trainer.state.log_history if "loss" in line)
    lines = (json.dumps({"loss": loss, "seconds": s}) + "\n" for loss, s in zip(losses, clock.seconds, strict=True))
    (out / "metrics.jsonl").write_text("".join(lines))


def _measure(arguments: list[str], out: Path) -> Result:
    peak = run_process(arguments, out.with_suffix(".log"))
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return Result([line["loss"] for line in lines], [line["seconds"] for line in lines[1:]], peak)


def compare(model: str, questions: int, steps: int, batches: list[int], folder: Path) -> float:
    """Print a workload's rows, and return the largest gap between the losses. The first step is a warm-up."""
    write_receipts = runpy.run_path(str(Path(__file__).parents[1] / "examples/receipts.py"))["write_receipts"]
    data = write_receipts(folder / "data", (steps + 1) * _RECORDS_IN_A_STEP // questions, questions)
    results = {}
    for batch in batches:
        out = folder / f"trl-{batch}"
        arguments = ["benchmarks.images", f"--model={model}", "--trl", str(data), str(out), str(batch)]
        results[f"TRL, micro-batch {batch}"] = _measure(arguments, out)
    fastest = min(results.values(), key=lambda result: sum(result.seconds))
    out = folder / "spanloom"
    settings = f"""dataset=chat +dataset.image_options.do_image_splitting=false train.batch_size={_RECORDS_IN_A_STEP}
        train.shuffle=false train.show_answers=0 train.precision=fp32 checkpoint.every=null optimizer.lr={LR}
        optimizer.schedule=constant optimizer.warmup_steps=0"""
    places = [f"model.name_or_path={model}", f"dataset.path={data}", f"dataset.cache_dir={folder / 'cache'}"]
    places += [f"output_dir={out}", f"hydra.run.dir={folder}"]
    results["Spanloom"] = _measure(["app.train", *settings.split(), *places], out)
    for name, result in results.items():
        ratios = [theirs / seconds for theirs, seconds in zip(fastest.seconds, result.seconds, strict=True)]
        figures = [spread(result.seconds, 1), spread(ratios, 2), f"{result.peak_bytes / 2**30:.1f}"]
        print(f"| {questions} | {name} | {' | '.join(figures)} | {loss_gap(result, fastest):.0e} |", flush=True)
    return max(loss_gap(result, fastest) for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--batches", type=int, nargs="+", choices=[1, 2, 4], default=[1, 4], help="TRL's micro-batches")
    parser.add_argument("--trl", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl:
        data, out, batch = options.trl
        train_with_trl(options.model, Path(data), Path(out), int(batch))
        return
    print("| Questions to a picture | Trainer | Seconds a step | Speed / TRL's fastest | Peak GiB | Loss gap |")
    print("|---|---|---|---|---|---|")
    for questions in (4, 1):
        with tempfile.TemporaryDirectory() as folder:
            gap = compare(options.model, questions, options.steps, options.batches, Path(folder))
        if gap > LOSS_TOLERANCE["fp32"]:
            sys.exit(f"The loss curves differ by more than {LOSS_TOLERANCE['fp32']}.")


if __name__ == "__main__":
    main()
