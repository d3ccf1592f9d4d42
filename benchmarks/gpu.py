"""python -m benchmarks.gpu: models with random weights on one GPU, beside TRL. Needs no network."""

import argparse
import importlib.util
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.models import SHAPES, save_model
from benchmarks.runs import Trial, loss_gap
from benchmarks.workloads import Workload, dataset_settings, full_row, short_chat, tool_request

H100_FLOPS = 989e12  # dense bf16, SXM
NEMO_LORA_RATE = 12_473  # tokens/s for Llama 3 8B on one H100
LOSS_TOLERANCE = 0.05  # bf16
# Each workload, with the samples in one of the baseline's batches.
CHAT = ("plain chat", Workload(64, 16384, short_chat), 32)
TOOLS = ("tool requests", Workload(32, 16384, tool_request), 8)
ROWS = ("4,096-token rows", Workload(4, 16384, full_row, max_length=4096), 2)
CASES = {"Qwen3-0.6B": [CHAT, TOOLS], "Qwen3-1.7B": [CHAT, ROWS]}
_TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 64}
_TINY |= {"hidden_size": 32, "intermediate_size": 32}


def lora_row(size: str, steps: int, peak_flops: float, overrides: list[str]) -> None:
    """Alone: its yardstick is a published figure. Without the weights' gradients, a step needs a third less."""
    with tempfile.TemporaryDirectory() as name:
        folder, workload = Path(name), replace(ROWS[1], max_tokens=4096)
        save_model(folder / "model", SHAPES.get(size, _TINY))
        dataset = dataset_settings(workload, steps, folder, None, None)
        trial = Trial(folder, str(folder / "model"), workload, dataset, bf16=True)
        result = trial.spanloom(steps, "lora.rank=16", "lora.merge=false", *overrides)
        rate = statistics.median(trial.tokens(at) / s for at, s in enumerate(result.seconds))
        flops = statistics.median(trial.needed_flops(at) * 2 / 3 / s for at, s in enumerate(result.seconds))
    cells = [size, f"LoRA, {ROWS[0]}", f"{rate:,.0f}", f"{NEMO_LORA_RATE:,} (NeMo Automodel, published)"]
    cells += [f"{rate / NEMO_LORA_RATE:.2f}", f"{flops / peak_flops:.0%}", f"{result.peak_bytes / 2**30:.1f}", "", ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--peak-flops", type=float, default=H100_FLOPS)
    parser.add_argument("--plain", action="store_true", help="compare with the plain loop even if TRL is installed")
    parser.add_argument("--rehearse", action="store_true", help="one small case on a tiny model, which runs on a CPU")
    parser.add_argument("overrides", nargs="*", help="for Spanloom, such as train.compile=true")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.rehearse):
        sys.exit("There is no GPU. To try the script itself, add --rehearse.")
    trl = not options.plain and importlib.util.find_spec("trl") is not None
    cases = {"tiny": [(CHAT[0], replace(CHAT[1], records=4), 2)]} if options.rehearse else CASES

    print(f"The baseline is {'TRL' if trl else 'a plain transformers loop'}, on padded batches without recomputation.")
    print(
        "| Model | Workload | Tokens/s | Baseline | Ratio | MFU | Peak GiB | Baseline | Loss gap |\n" + "|---" * 9 + "|"
    )
    gaps = []
    for size, workloads in cases.items():
        with tempfile.TemporaryDirectory() as model:
            save_model(Path(model), SHAPES.get(size, _TINY))
            for title, workload, batch in workloads:
                folder = Path(tempfile.mkdtemp(dir=model))
                dataset = dataset_settings(workload, options.steps, folder, None, None)
                trial = Trial(folder, model, workload, dataset, bf16=True)
                results = (
                    trial.spanloom(options.steps, *options.overrides),
                    trial.baseline(options.steps, batch, trl=trl),
                )
                rates = [statistics.median(trial.tokens(at) / s for at, s in enumerate(r.seconds)) for r in results]
                flops = statistics.median(trial.needed_flops(at) / s for at, s in enumerate(results[0].seconds))
                gaps.append(loss_gap(*results))
                cells = [size, title, *(f"{rate:,.0f}" for rate in rates), f"{rates[0] / rates[1]:.2f}"]
                cells += [f"{flops / options.peak_flops:.0%}", *(f"{r.peak_bytes / 2**30:.1f}" for r in results)]
                print(f"| {' | '.join(cells)} | {gaps[-1]:.0e} |", flush=True)
    lora_row("tiny" if options.rehearse else "Llama-3-8B", options.steps, options.peak_flops, options.overrides)
    if max(gaps) > LOSS_TOLERANCE:
        sys.exit(f"The loss curves differ by more than {LOSS_TOLERANCE}.")


if __name__ == "__main__":
    main()
