"""python -m benchmarks.converted [MODEL]: compare TRL's first losses with those of its converted config.

TRL's own script trains from a YAML file, and Spanloom from what `spanloom convert` prints for that file. Without a
model, a tiny one is built with SmolLM2's tokenizer. The command fails if a case that should be equal is not.
"""

import importlib
import io
import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from app import api
from benchmarks.runs import SMOLLM2

ORDERS = Path(__file__).parents[1] / "app" / "samples" / "orders.jsonl"
STEPS = 3
TOLERANCE = 1e-5
# One ends each turn with its stop token, and the other, like ChatML, writes a line break after it.
TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>END{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {"closed": TURN.replace("END", "") + PROMPT, "chatml": TURN.replace("END", "\n") + PROMPT}
# Each case has TRL's script, the form of its records, its settings, and whether the recipe's comments promise equality.
CASES: dict[str, tuple[str, str, dict[str, Any], bool]] = {
    "conversations": ("sft", "chat", {"chat_template_path": "closed.jinja"}, True),
    "completions, cosine, weight decay": (
        "sft",
        "completion",
        {"lr_scheduler_type": "cosine", "weight_decay": 1},
        True,
    ),
    "text, truncated": ("sft", "text", {"max_length": 32}, True),
    "DPO": ("dpo", "pair", {"beta": 0.2}, True),
    "conversations, line break after the stop token": ("sft", "chat", {"chat_template_path": "chatml.jinja"}, False),
    "completions, warm-up": ("sft", "completion", {"warmup_steps": 2}, False),
}


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def save_tiny(folder: Path) -> Path:
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(SMOLLM2, **sizes, **heads, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
    return folder


def write_data(folder: Path) -> None:
    chats = read_lines(ORDERS)[:16]
    texts = [(row["messages"][-2]["content"] + "\n", row["messages"][-1]["content"]) for row in chats]
    forms = {
        "chat": [{"messages": row["messages"]} for row in chats],
        "completion": [{"prompt": order, "completion": ticket} for order, ticket in texts],
        "text": [{"text": order + ticket} for order, ticket in texts],
        "pair": [{"prompt": order, "chosen": ticket, "rejected": "No such order."} for order, ticket in texts],
    }
    for name, rows in forms.items():
        (folder / name).mkdir()
        (folder / name / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, template in TEMPLATES.items():
        (folder / f"{name}.jinja").write_text(template)


def both_losses(folder: Path, model: str, script: str, form: str, own: dict[str, Any]) -> list[list[float]]:
    work = Path(tempfile.mkdtemp(dir=folder))
    settings = {
        "model_name_or_path": model,
        "dataset_name": str(folder / form),
        "output_dir": str(work / "trl"),
        "learning_rate": 1e-3,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "bf16": False,
        "use_cpu": True,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_steps": STEPS,
    }
    settings |= {key: str(folder / value) if key.endswith("path") else value for key, value in own.items()}
    config = work / "trl.yaml"
    config.write_text(yaml.safe_dump(settings))
    module = importlib.import_module(f"trl.scripts.{script}")
    with redirect_stdout(io.StringIO()):
        module.main(*module.make_parser().parse_args_and_config(["--config", str(config)]))
    history = json.loads((work / f"trl/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]

    command = [sys.executable, "-m", "app.convert", str(config), "--gpus", "1", "--trainer", script]
    (work / "recipe.yaml").write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    with redirect_stdout(io.StringIO()):
        places = [f"output_dir={work}/spanloom", f"dataset.cache_dir={work}/cache"]
        api.train([f"+recipe={work}/recipe.yaml", *places, "train.show_answers=0"])
    logs = (history, read_lines(work / "spanloom/metrics.jsonl"))
    return [[line["loss"] for line in log if "loss" in line] for log in logs]


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    failed = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = sys.argv[1] if sys.argv[1:] else str(save_tiny(folder / "base"))
        write_data(folder)
        print("| Config | TRL | Spanloom | Largest relative difference |\n|---|---|---|---|")
        for case, (script, form, own, is_equal) in CASES.items():
            theirs, ours = both_losses(folder, model, script, form, own)
            error = max(abs(mine / other - 1) for mine, other in zip(ours, theirs, strict=True))
            cells = [", ".join(f"{loss:.6f}" for loss in losses) for losses in (theirs, ours)]
            print(f"| {case} | {' | '.join(cells)} | {error:.1e} |", flush=True)
            failed += [case] if is_equal and error > TOLERANCE else []
    if failed:
        sys.exit(f"The losses differ for: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
