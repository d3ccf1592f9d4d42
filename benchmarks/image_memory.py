"""python -m benchmarks.image_memory: the peak memory of preparing 1,000 and 10,000 images, as files and in Parquet."""

import argparse
import io
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from transformers import AutoConfig, AutoTokenizer

from app.config import DatasetConfig, DatasetKind
from app.config.sources import DataSources
from app.data.images.processor import ImageProcessor
from app.data.prepare import prepare_data
from app.messages import silenced
from benchmarks.workloads import write_records

QUESTION = {"prompt": "<image>What does the gauge read?", "completion": "42"}


def jpegs(count: int) -> Iterator[bytes]:
    """Yield files of about 50 KB. They differ only in a comment, which gives each a digest of its own at no cost."""
    noise = np.random.default_rng(0).integers(0, 256, (256, 320, 3), dtype=np.uint8)
    saved = io.BytesIO()
    Image.fromarray(noise).save(saved, "JPEG", comment=b"########")
    return (saved.getvalue().replace(b"########", b"%08d" % number, 1) for number in range(count))


def write_files(folder: Path, count: int) -> Path:
    for number, content in enumerate(jpegs(count)):
        (folder / f"{number}.jpg").write_bytes(content)
    write_records(folder / "data.jsonl", (QUESTION | {"image": f"{number}.jpg"} for number in range(count)))
    return folder / "data.jsonl"


def write_parquet(folder: Path, count: int) -> Path:
    """All images go into one row group, which is the hardest case. Its pages hold 100 images each."""
    table = pa.Table.from_pylist([QUESTION | {"image": {"bytes": content}} for content in jpegs(count)])
    pq.write_table(table, folder / "data.parquet", write_batch_size=100, use_dictionary=False)
    return folder / "data.parquet"


def prepare(model: str, path: Path) -> tuple[float, float]:
    """Return the seconds and the peak MiB. One process does all of the work, so that its peak covers everything."""
    config = DatasetConfig(DatasetKind.prompt_completion, str(path), as_chat=True, workers=1)
    config.cache_dir = str(path.parent / "cache")
    tokenizer = AutoTokenizer.from_pretrained(model)
    processor = ImageProcessor(model, AutoConfig.from_pretrained(model).image_token_id)
    start = time.perf_counter()
    with silenced():
        prepare_data(DataSources.of(config), tokenizer, processor=processor)
    [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return time.perf_counter() - start, int(peak_kib) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="its weights are not read")
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000])
    arguments = parser.parse_args()
    file_mib = len(next(jpegs(1))) / 2**20
    for form, write in (("files", write_files), ("Parquet", write_parquet)):
        for count in arguments.counts:
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with tempfile.TemporaryDirectory() as folder, fresh:
                seconds, peak = fresh.submit(prepare, arguments.model, write(Path(folder), count)).result()
            size = f"{count:,} images of {count * file_mib:,.0f} MiB in all"
            print(f"{form}, {size}: {seconds:.0f} s, with a peak of {peak:,.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
