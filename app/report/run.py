"""A run's report.html, made from the files in its folder."""

import json
from pathlib import Path

from app.report.metrics import Line, read_metrics, series
from app.report.page import write_page


def write_report(folder: Path) -> None:
    lines = read_metrics(folder / "metrics.jsonl")[0]
    steps = [line for line in lines if "loss" in line]
    if not steps:
        return
    for line in steps:
        line["throughput"], line["saved"] = line["tokens"] / line["seconds"], 100 * _saved([line])
    held_out = dict.fromkeys(key for line in lines for key in line if key.startswith("eval_loss"))
    charts = {
        "Loss": {"": series(lines, "loss")},
        "Evaluation loss": {key if len(held_out) > 1 else "": series(lines, key) for key in held_out},
        "Gradient norm, before clipping": {"": series(lines, "grad_norm")},
        "Learning rate": {"": series(lines, "lr")},
        "Tokens a second": {"": series(lines, "throughput")},
        "Tokens saved by sharing, less padding (%)": {"": series(lines, "saved")},
        "MoE auxiliary loss": {"": series(lines, "balance_loss")},
    }
    for title, key in (("Reward margin", "reward_margin"), ("Reward accuracy", "reward_accuracy")):
        charts[title] = {"training": series(lines, key), "held out": series(lines, f"eval_{key}")}
    answers = folder / "answers.json"
    write_page(
        folder / "report.html",
        f"Spanloom run: {'/'.join(folder.parts[-2:])}",
        charts,
        figures={"State": "finished" if (folder / "model").exists() else "not finished", **results(lines)},
        answers=json.loads(answers.read_bytes()) if (folder / "model").exists() else [],
        config=(folder / "config.yaml").read_text(encoding="utf-8"),
    )


def results(lines: list[Line]) -> dict[str, str]:
    """The headline results, which the model card has too."""
    steps = [line for line in lines if "loss" in line]
    tokens, seconds = (sum(line[key] for line in steps) for key in ("tokens", "seconds"))
    summary = {"Steps": f"{lines[-1]['step']:,}"}
    for title, key in (
        ("Loss", "loss"),
        ("Evaluation loss", "eval_loss"),
        ("Held-out accuracy", "eval_reward_accuracy"),
    ):
        at, values = series(lines, key)
        if values:
            summary[title] = f"{values[0]:.4f} at step {at[0]:,}; {values[-1]:.4f} at step {at[-1]:,}"
    if not steps:
        return summary
    summary["Tokens"] = f"{tokens:,}, of which {sum(line['supervised_tokens'] for line in steps):,} supervised"
    saved = _saved(steps)
    summary["Saved by sharing" if saved >= 0 else "Added by padding"] = f"{abs(saved):.1%} of those tokens"
    return summary | {"Time in steps": f"{seconds:,.0f} s, at {tokens / seconds:,.0f} tokens a second"}


def _saved(steps: list[Line]) -> float:
    return 1 - sum(line["computed_tokens"] for line in steps) / sum(line["tokens"] for line in steps)
