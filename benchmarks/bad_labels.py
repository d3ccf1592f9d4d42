"""python -m benchmarks.bad_labels: plant wrong answers in the bundled sample, train, and rank its records by loss."""

import argparse
import json
import random
import re
import tempfile
from pathlib import Path
from typing import Any

from app import api
from benchmarks.orders import ITEMS, NAMES, NUMBERS, PLACES, orders
from benchmarks.workloads import write_records

PLANTED_SHARE, WORST_SHARE = 0.02, 0.05
# Each mistake changes one word of a ticket, so the answer still looks right by itself.
MISTAKES = {
    "name": NAMES,
    "count": [f"{count + 1}x" for count in range(len(NUMBERS))],
    "item": ITEMS,
    "place": list(PLACES),
}


def plant(record: dict[str, Any], words: list[str], rng: random.Random) -> None:
    answer = record["messages"][-1]
    right = re.findall(rf"\b(?:{'|'.join(words)})\b", answer["content"])
    wrong = rng.choice([word for word in words if word not in right])
    answer["content"] = answer["content"].replace(right[-1], wrong, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the training run")
    overrides = parser.parse_args().overrides
    rng, records = random.Random(0), [json.loads(line) for line in orders().splitlines()]
    chosen = rng.sample(range(len(records)), round(PLANTED_SHARE * len(records)))
    planted = {record: list(MISTAKES)[at % len(MISTAKES)] for at, record in enumerate(chosen)}
    for record, kind in planted.items():
        plant(records[record], MISTAKES[kind], rng)

    with tempfile.TemporaryDirectory() as folder:
        write_records(Path(folder) / "orders.jsonl", records)
        data = ["dataset=chat", f"dataset.path={folder}/orders.jsonl", f"dataset.cache_dir={folder}/cache"]
        one_epoch = ["train.batch_size=8", "optimizer.lr=2e-4", "train.show_answers=0", "checkpoint.every=null"]
        trained = api.train([*data, *one_epoch, f"output_dir={folder}/run", *overrides])
        scored = api.evaluate([*data, f"model.name_or_path={trained.model_dir}", f"output_dir={folder}/scores"])

    order = [line["record"] for line in sorted(scored.records, key=lambda line: -line["loss"])]
    worst, ranks = round(WORST_SHARE * len(order)), {record: order.index(record) + 1 for record in planted}
    for record, rank in sorted(ranks.items(), key=lambda item: item[1]):
        print(f"Rank {rank:3}: record {record}, with a wrong {planted[record]}")
    found = sum(rank <= worst for rank in ranks.values())
    print(f"{found} of {len(planted)} planted answers are among the {worst} highest losses of {len(order)} records.")


if __name__ == "__main__":
    main()
