"""python -m benchmarks.footprint: the dry run's estimates beside real CPU runs. Needs Linux."""

import argparse
import random
import re
import tempfile
from pathlib import Path

from benchmarks.models import save_model
from benchmarks.runs import run_process
from benchmarks.workloads import TEMPLATE, chat, words, write_records

_SHAPE = {"num_hidden_layers": 12, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 8192}
_SHAPE |= {"hidden_size": 512, "intermediate_size": 1536}
_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_HYBRID = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
CASES = [
    ("dense", ""),
    ("dense", "collator.max_tokens=512"),
    ("dense", "train.activation_checkpointing=true"),
    ("dense", "lora.rank=16"),
    ("dense", "parallel.dp=2"),
    ("dense", "parallel.cp=2 parallel.shard=true train.batch_size=1"),
    ("dense", "parallel.dp=4 parallel.shard=true"),
    ("dense", "lora.rank=16 model.quantize=nf4"),
    ("hybrid", ""),
    ("experts", "parallel.dp=2 parallel.shard=true"),
    ("experts", "parallel.dp=2 parallel.shard=true parallel.ep=2"),
    ("64-experts", "parallel.dp=2 parallel.shard=true"),
    ("64-experts", "parallel.dp=2 parallel.shard=true parallel.ep=2"),
]
_STEPS = 3


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def estimates(folder: Path, cases: list[tuple[str, str]]) -> None:
    """Traffic is counted on the loopback interface, so nothing else may use that meanwhile."""
    rng = random.Random(0)
    write_records(folder / "data.jsonl", (chat(words(rng, 100, 0), words(rng, 400, 0)) for _ in range(4 * _STEPS)))
    (folder / "template.jinja").write_text(TEMPLATE)
    save_model(folder / "dense", _SHAPE)
    save_model(folder / "experts", _SHAPE | _EXPERTS)
    save_model(folder / "64-experts", _SHAPE | _EXPERTS | {"num_experts": 64, "num_hidden_layers": 4})
    save_model(folder / "hybrid", _SHAPE | _HYBRID)
    print(
        "| Model | Settings | Estimated MiB | Resident | Error | Estimated traffic | Sent | Error |\n"
        + "|---" * 8
        + "|"
    )
    for model, case in cases:
        settings = f"""app.train model.name_or_path={folder / model} dataset=chat dataset.path={folder}/data.jsonl
            dataset.chat_template={folder}/template.jinja dataset.cache_dir={folder}/cache train.batch_size=4
            train.show_answers=0 checkpoint.every=null hydra.run.dir={folder}/hydra {case}""".split()
        run_process([*settings, "train.dry_run=true"], folder / "log")
        found = re.findall(r"Estimated .*: ([\d,.]+) (.)iB", (folder / "log").read_text())
        memory, traffic = (float(size.replace(",", "")) * (1024 if unit == "G" else 1) for size, unit in found)
        ranks = int(match[1]) if (match := re.search(r"parallel\..p=(\d+)", case)) else 1

        # The difference between two runs leaves out what the start and the export send.
        totals = []
        for steps in (1, _STEPS)[ranks == 1 :]:
            before, out = loopback_bytes(), tempfile.mkdtemp(dir=folder)
            peak = run_process([*settings, f"train.max_steps={steps}", f"output_dir={out}"], folder / "log") / 2**20
            totals.append(loopback_bytes() - before)
        sent = (totals[-1] - totals[0]) / (_STEPS - 1) / ranks / 2**20
        cells = [model, case, f"{memory:,.0f}", f"{peak:,.0f}", f"{memory / peak - 1:+.0%}"]
        cells += [f"{traffic:,.0f}", f"{sent:,.0f}", f"{traffic / sent - 1:+.0%}"] if ranks > 1 else [""] * 3
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=int, nargs="+", default=range(len(CASES)), help="cases, counted from 0")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        estimates(Path(folder), [CASES[number] for number in options.only])


if __name__ == "__main__":
    main()
