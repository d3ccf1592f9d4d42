"""This module makes a job's report.html from the files in its folder."""

import json
import time
from pathlib import Path

import yaml

from app.config import Config
from app.config.conversion import changed_values, read_config
from app.config.monitor import Monitor
from app.config.scores import is_detail
from app.config.sources import DataSources
from app.messages import public_setting
from app.report import matrix
from app.report.charts import Charts, line_charts
from app.report.findings import Findings
from app.report.metrics import Line, read_metrics, series
from app.report.page import write_page
from app.report.results import (
    data_names,
    field_table,
    headline,
    is_share,
    main_keys,
    set_table,
    share_saved,
    short_name,
    summary,
    title_of,
)
from app.report.spending import spent

_REFRESH_SECONDS, _AFTER_EVALUATION_SECONDS = 120, 15
_CURVES = 7
# A step's line has these keys whatever the objective.
_STEP_FIGURES = {"step", "epoch", "loss", "grad_norm", "lr", "records", "seconds", "balance_loss", "expert_load"}
_STEP_FIGURES |= {"tokens", "supervised_tokens", "computed_tokens", "peak_gpu_bytes"}


class ReportRefresher:
    """The report is rewritten as metrics arrive, but not at every step: drawing takes the launcher a second or two."""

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
    is_run = (folder / "run_manifest.json").exists() or not (folder / "records.jsonl").exists()
    trained = running or finished or is_run or len(lines) > 1
    last = next((line for line in reversed(lines) if "eval_loss" in line), {})
    findings, answers = Findings.read(folder), folder / "answers.json"
    if trained:
        state = "Finished" if finished else "Running; reload for news" if running else "Not finished"
        title = f"{short_name(config.model.name_or_path)}, trained on {', '.join(data_names(config))}"
        state = f"{state}. At step {lines[-1]['step']:,}, in {folder}"
    else:
        sources = DataSources.of(config.dataset).to_score().held_out
        scored = dict.fromkeys(short_name(source.config.path or "") for source in sources)
        model = config.export.run or config.lora.start_from or config.model.name_or_path
        title = f"{short_name(model)}, scored on {', '.join(scored)}"
        state = f"{model}, at step {lines[-1]['step']:,}" if config.export.run else model
    changed = public_setting(changed_values(config, Config(output_dir=config.output_dir)))
    saved = public_setting(yaml.safe_load((folder / "config.yaml").read_bytes()))
    settings = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changed.items()]
    write_page(
        folder / "report.html",
        "run.html",
        title=title,
        state=state,
        headline=headline(config, lines),
        findings=findings,
        when=f", held out, at step {findings.step:,}" if trained else "",
        when_last=f", at step {last['step']:,}" if trained and last else "",
        by_set=set_table(config, last),
        fields=field_table(config, last),
        matrix=matrix,
        shown=3 if trained else 10,
        images=line_charts(_charts(config, lines)) if trained else {},
        answers=json.loads(answers.read_bytes()) if finished and answers.exists() else [],
        summary=summary(config, lines) | spent(folder) if trained else {},
        settings=settings,
        config=yaml.safe_dump(saved, allow_unicode=True, sort_keys=False),
    )


def _charts(config: Config, lines: list[Line]) -> Charts:
    speeds = [
        {"step": line["step"], "throughput": line["tokens"] / line["seconds"], "saved": 100 * share_saved([line])}
        for line in lines
        if "loss" in line
    ]
    held_out = dict.fromkeys(key for line in lines for key in line if key.partition("/")[0] == "eval_loss")
    losses = {"training": "loss"}
    losses |= {key.replace("eval_loss", "held out").replace("/", ": ", 1): key for key in held_out}
    # An objective's own metrics are logged at each step. Each gets a chart, as does a score that is not a share.
    stepped = dict.fromkeys(key for line in lines if "loss" in line for key in line)
    terms = [name for name in stepped if name not in _STEP_FIGURES]
    scores = [key for key in main_keys(lines) if key.removeprefix("eval_") not in terms]
    scores += ["eval_token_accuracy", "eval_stop_rate"]
    scores += [monitored] if is_detail(monitored := Monitor.of(config.evaluation).key) else []
    curves = {key: series(lines, key) for key in scores}
    shares = [key for key in scores if is_share(key, config) or all(0 <= value <= 1 for value in curves[key][1])]
    charts = {"Loss": {label: series(lines, key) for label, key in losses.items()}}
    for start in range(0, len(shares), _CURVES):
        title = "Held-out metrics" + (f" ({start // _CURVES + 1})" if start else "")
        charts[title] = {title_of(key, config): curves[key] for key in shares[start : start + _CURVES]}
    charts |= {f"Held out: {title_of(key, config)}": {"": curves[key]} for key in scores if key not in shares}
    for name in terms:
        title = name.replace("_", " ").capitalize()
        charts[title] = {"training": series(lines, name), "held out": series(lines, f"eval_{name}")}
    return charts | {
        "Gradient norm, before clipping": {"": series(lines, "grad_norm")},
        "Learning rate": {"": series(lines, "lr")},
        "Tokens a second": {"": series(speeds, "throughput")},
        "Tokens saved by sharing, less padding (%)": {"": series(speeds, "saved")},
        "MoE auxiliary loss": {"": series(lines, "balance_loss")},
        "The busiest expert's load over the mean": {"": series(lines, "expert_load")},
    }
