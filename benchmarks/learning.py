"""python -m benchmarks.learning: what each objective gains on held-out data in a short run of SmolLM2, at its defaults.

The files are public ones: LLaMA-Factory's kto_en_demo.json, the validation pairs of Orca DPO in OpenAI's form, GSM8K's
training set, and songys's Korean ChatbotData.csv.
"""

import argparse
import tempfile
from pathlib import Path

from app import api

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUARTER_HELD_OUT = "dataset.shuffle_seed=0 dataset.eval_split=train[:25%] train.batch_size=8"
_SHORT_PAIRS = f"dataset=preference dataset.max_length=416 {_QUARTER_HELD_OUT}"
_PAIRS = ("orca_dpo_openai_validation.jsonl", _SHORT_PAIRS, "reward_margin")
# Each objective has its file, its other settings, and the metric that is shown beside the loss.
_RUNS = {
    "distill": (
        "gsm8k_train_first5000.jsonl",
        "dataset=prompt_completion dataset.columns.prompt=question dataset.columns.completion=answer "
        "dataset.as_chat=true dataset.split=train[32:160] dataset.eval_split=train[:32] train.batch_size=8 "
        f"objective.teacher={SMOLLM2} +model.config.num_hidden_layers=10",
        "teacher_agreement",
    ),
    "kto": ("kto_en_demo.json", f"dataset=feedback dataset.max_length=400 {_QUARTER_HELD_OUT}", "reward_accuracy"),
    **dict.fromkeys(["simpo", "orpo", "ipo", "reward"], _PAIRS),
    "classify": (
        "korean_chatbot.csv",
        "dataset=labelled dataset.columns.text=Q dataset.shuffle_seed=0 dataset.split=train[200:840] "
        "dataset.eval_split=train[:200]",
        "macro_f1",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of the files.")
    parser.add_argument("--objectives", nargs="+", choices=list(_RUNS), default=list(_RUNS))
    arguments = parser.parse_args()
    rows = ["| Objective | Steps | Held-out loss | Metric |", "|---|---|---|---|"]
    for objective in arguments.objectives:
        file, settings, metric = _RUNS[objective]
        with tempfile.TemporaryDirectory() as folder:
            words = [f"objective={objective}", f"dataset.path={arguments.data / file}", f"output_dir={folder}"]
            lines = api.train([*words, *settings.split(), "train.show_answers=0", "checkpoint.every=null"]).metrics
        first, last = (line for line in lines if "eval_loss" in line)
        loss, own = (f"{first[f'eval_{name}']:.3f} → {last[f'eval_{name}']:.3f}" for name in ("loss", metric))
        rows.append(f"| `{objective}` | {last['step']} | {loss} | `{metric}` {own} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
