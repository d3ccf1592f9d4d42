"""A job's report.html, made from the files in its folder."""

import json
import time
from pathlib import Path

from app.config import Config
from app.config.conversion import read_config
from app.config.flat import changed_values
from app.config.sources import DataSources
from app.report.charts import Charts, line_charts
from app.report.findings import Findings
from app.report.metrics import Line, read_metrics, series
from app.report.page import write_page
from app.report.results import data_names, headline, share_saved, short_name, summary, task_keys, title_of

_REFRESH_SECONDS, _AFTER_EVALUATION_SECONDS = 120, 15


class ReportRefresher:
    """Follows a run's metrics. Drawing takes a second or two of the launcher's time, so not every step gets it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._evaluated = folder, False
        self._written: float | None = None
        self._began = time.monotonic()

    def __call__(self, lines: list[Line], last: bool) -> None:
        self._evaluated |= any("eval_loss" in line for line in lines)
        waited = time.monotonic() - (self._written or self._began)
        has_news = self._evaluated and (self._written is None or waited > _AFTER_EVALUATION_SECONDS)
        if last or has_news or (lines and waited > _REFRESH_SECONDS):
            write_report(self._folder, running=not last)  # a run that broke off is the one most worth looking at
            self._written, self._evaluated = time.monotonic(), False


def write_report(folder: Path, running: bool = False) -> None:
    if not (lines := read_metrics(folder / "metrics.jsonl")[0]):
        return
    config, finished = read_config(folder / "config.yaml"), (folder / "model").exists()
    trained = running or finished or not (folder / "records.jsonl").exists() or len(lines) > 1
    findings, answers = Findings.read(folder), folder / "answers.json"
    if trained:
        state = "Finished" if finished else "Running; reload for news" if running else "Not finished"
        title = f"{short_name(config.model.name_or_path)}, trained on {', '.join(data_names(config))}"
        state = f"{state}. At step {lines[-1]['step']:,}, in {folder}"
    else:
        scored = dict.fromkeys(
            short_name(own.config.path or "") for own in DataSources.of(config.dataset).to_score().held_out
        )
        model = config.export.run or config.lora.start_from or config.model.name_or_path
        title = f"{short_name(model)}, scored on {', '.join(scored)}"
        state = f"{model}, at step {lines[-1]['step']:,}" if config.export.run else model
    changed = changed_values(config, Config(output_dir=config.output_dir))
    write_page(
        folder / "report.html",
        "run.html",
        title=title,
        state=state,
        headline=headline(config, lines),
        findings=findings,
        when=f", held out, at step {findings.step:,}" if trained else "",
        shown=3 if trained else 10,
        images=line_charts(_charts(config, lines)) if trained else {},
        answers=json.loads(answers.read_bytes()) if finished and answers.exists() else [],
        summary=summary(config, lines) if trained else {},
        settings=[f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changed.items()],
        config=(folder / "config.yaml").read_text(encoding="utf-8"),
    )


def _charts(config: Config, lines: list[Line]) -> Charts:
    speeds = [
        {"step": line["step"], "throughput": line["tokens"] / line["seconds"], "saved": 100 * share_saved([line])}
        for line in lines
        if "loss" in line
    ]
    held_out = dict.fromkeys(key for line in lines for key in line if key.partition("/")[0] == "eval_loss")
    losses = {"training": "loss"} | {
        key.replace("eval_loss", "held out").replace("/", ": ", 1): key for key in held_out
    }
    scores = [*task_keys(config), "eval_token_accuracy", "eval_stop_rate"]
    charts = {
        "Loss": {label: series(lines, key) for label, key in losses.items()},
        "Held-out metrics": {title_of(key): series(lines, key) for key in scores},
    }
    for title, key in (("Reward margin", "reward_margin"), ("Reward accuracy", "reward_accuracy")):
        charts[title] = {"training": series(lines, key), "held out": series(lines, f"eval_{key}")}
    return charts | {
        "Gradient norm, before clipping": {"": series(lines, "grad_norm")},
        "Learning rate": {"": series(lines, "lr")},
        "Tokens a second": {"": series(speeds, "throughput")},
        "Tokens saved by sharing, less padding (%)": {"": series(speeds, "saved")},
        "MoE auxiliary loss": {"": series(lines, "balance_loss")},
        "The busiest expert's load over the mean": {"": series(lines, "expert_load")},
    }
