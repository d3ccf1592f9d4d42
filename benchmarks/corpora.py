"""python -m benchmarks.corpora: opening ten million indexed documents, and a stream's memory as its input grows."""

import argparse
import itertools
import random
import struct
import tempfile
import time
from pathlib import Path

import numpy as np

from app.batching.sampler import all_steps
from app.config import DatasetConfig, DatasetKind, Overlong
from app.config.batches import BatchSettings
from app.config.sources import DataSources
from app.data.prepare import prepare_data
from benchmarks.loading import peak_mib
from benchmarks.models import word_tokenizer
from benchmarks.workloads import write_records

DOCUMENTS = 10**7


def opening(folder: Path) -> None:
    lengths = np.random.default_rng(0).integers(2, 64, DOCUMENTS, dtype="<i4")
    np.full(lengths.sum(), 7, "<u2").tofile(folder / "big.bin")
    with (folder / "big.idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, DOCUMENTS, DOCUMENTS + 1))
        file.writelines(
            [lengths.data, (2 * (lengths.cumsum(dtype="<i8") - lengths)).data, np.arange(DOCUMENTS + 1).data]
        )
    config = DatasetConfig(DatasetKind.indexed, f"{folder}/big", plain_text=True, overlong=Overlong.split)
    config.cache_dir = f"{folder}/cache"
    for title in ("the first time", "again"):
        start = time.perf_counter()
        next(all_steps(prepare_data(DataSources.of(config), word_tokenizer()).train, BatchSettings(records=256)))
        print(f"{DOCUMENTS:,} documents, to the first shuffled step, {title}: {time.perf_counter() - start:.1f} s")


def streaming(folder: Path) -> None:
    """One pass over ten shards of 100 MB. The words are long, so that the time goes on reading."""
    rng = random.Random(0)
    for shard in range(10):
        documents = ({"text": " ".join(rng.choices(["x" * 99, "y" * 99], k=100))} for _ in range(10_000))
        write_records(folder / f"{shard}.jsonl", documents)
    config = DatasetConfig(DatasetKind.text, str(folder), overlong=Overlong.split, streaming=True, shuffle_buffer=2000)
    steps = all_steps(prepare_data(DataSources.of(config), word_tokenizer()).train, BatchSettings(records=100))
    for megabytes, count in ((100, 100), (1000, 900)):
        records = sum(len(step.records) for step in itertools.islice(steps, count))
        print(f"After {megabytes:,} MB, the last {records:,} records: a peak of {peak_mib():,.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["opening", "streaming"])
    case = {"opening": opening, "streaming": streaming}[parser.parse_args().case]
    with tempfile.TemporaryDirectory() as folder:
        case(Path(folder))


if __name__ == "__main__":
    main()
