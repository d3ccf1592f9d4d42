"""python -m benchmarks.preparation: how fast records become tokens, beside TRL."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from app.config import DatasetConfig
from app.config.sources import DataSources
from app.data.prepare import prepare_data
from benchmarks.runs import SMOLLM2, run_process
from benchmarks.workloads import chat, short_chat, write_records


def with_spanloom(path: Path, template: str | None) -> None:
    config = DatasetConfig(
        path=str(path), chat_template=template, cache_dir=str(path.parent / "cache"), max_length=2**20
    )
    prepare_data(DataSources.of(config), AutoTokenizer.from_pretrained(SMOLLM2))


def with_trl(path: Path) -> float:
    """The time that SFTTrainer takes to be built, at its defaults, on data that is already loaded."""
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOLLM2), AutoTokenizer.from_pretrained(SMOLLM2)
    records = load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "trl"))
    settings = SFTConfig(str(path.parent / "trl"), use_cpu=True, bf16=False)
    start = time.perf_counter()
    SFTTrainer(model, settings, train_dataset=records, processing_class=tokenizer)
    return time.perf_counter() - start


def measure(title: str, records: int, path: Path, *options: str) -> None:
    log = path.parent / "log"
    peak = run_process(["benchmarks.preparation", f"--file={path}", *options], log)
    seconds = json.loads(log.read_text().rpartition("seconds:")[2].splitlines()[0])
    print(f"| {title} | {seconds:.2f} | {records / seconds:,.0f} | {peak / 2**20:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=50_000)
    parser.add_argument("--gsm8k", type=Path, help="a GSM8K file whose text is used, over and over")
    parser.add_argument("--template", help="a further template for the 500-turn conversation")
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--trl", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.file:
        AutoTokenizer.from_pretrained(SMOLLM2)  # its first call imports much of transformers
        start = time.perf_counter()
        seconds = with_trl(options.file) if options.trl else with_spanloom(options.file, options.template)
        print(f"seconds: {seconds or time.perf_counter() - start}", file=sys.stderr)
        return

    rng, count = random.Random(0), options.records
    pool = [short_chat(rng) for _ in range(5000)]
    if options.gsm8k:
        pool = [chat(row["question"], row["answer"]) for row in map(json.loads, options.gsm8k.read_text().splitlines())]
    print("| Case | Seconds | Records/s | Peak MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        files = {
            size: write_records(Path(name) / f"{size}.jsonl", (pool[at % len(pool)] for at in range(size)))
            for size in (count // 10, count)
        }
        # TRL masks this template's prompts only when they come in a column of their own.
        turns = (pool[at % len(pool)]["messages"] for at in range(count))
        paired = write_records(Path(name) / "pairs.jsonl", ({"prompt": m[:1], "completion": m[1:]} for m in turns))
        measure(f"TRL, {count:,} records", count, paired, "--trl")
        measure(f"TRL, {count:,} records, with no mask", count, files[count], "--trl")
        for size, path in files.items():
            measure(f"Spanloom, {size:,} records", size, path)
        measure(f"Spanloom, {count:,} records again", count, files[count])
        texts = [message["content"][:120] for record in pool[:250] for message in record["messages"]]
        long = write_records(Path(name) / "long.jsonl", [chat(*texts)])
        measure("One conversation of 500 turns", 1, long)
        if options.template:
            measure(f"The same through {Path(options.template).name}", 1, long, f"--template={options.template}")


if __name__ == "__main__":
    main()
