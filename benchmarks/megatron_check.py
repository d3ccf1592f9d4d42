"""python -m benchmarks.megatron_check: the indexed format, both ways, against megatron-core's reader and writer."""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from app.config import DatasetConfig
from app.data.sources.token_files import open_token_files, write_indexed


def agrees(folder: Path, vocabulary: int, dtype: type) -> bool:
    rng = np.random.default_rng(0)
    documents = [
        [rng.integers(vocabulary, size=rng.integers(1, 50), dtype=np.int32) for _ in range(rng.integers(1, 4))]
        for _ in range(500)
    ]
    builder = IndexedDatasetBuilder(f"{folder}/theirs.bin", dtype=dtype)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.from_numpy(sequence))
        builder.end_document()
    builder.finalize(f"{folder}/theirs.idx")
    write_indexed(folder / "ours", ((s, at == 0) for d in documents for at, s in enumerate(d)), vocabulary)

    rows = open_token_files([folder / "theirs.bin"], DatasetConfig()).rows()
    theirs = IndexedDataset(f"{folder}/ours")
    bounds, expected = theirs.document_indices.tolist(), [[sequence.tolist() for sequence in d] for d in documents]
    results = {
        "Spanloom reads Megatron's": [row.fields()["input_ids"].tolist() for _, row in rows]
        == [np.concatenate(document).tolist() for document in documents],
        "Megatron reads Spanloom's": [[theirs[at].tolist() for at in range(*b)] for b in itertools.pairwise(bounds)]
        == expected,
        "the bytes are the same": all(
            (folder / f"ours.{suffix}").read_bytes() == (folder / f"theirs.{suffix}").read_bytes()
            for suffix in ("bin", "idx")
        ),
    }
    print(f"{np.dtype(dtype).name}: " + "; ".join(f"{name}: {result}" for name, result in results.items()))
    return all(results.values())


def main() -> None:
    for vocabulary, dtype in ((50_000, np.uint16), (150_000, np.int32)):
        with tempfile.TemporaryDirectory() as folder:
            if not agrees(Path(folder), vocabulary, dtype):
                sys.exit(1)


if __name__ == "__main__":
    main()
