"""The model card of an export. It may be published, so it names local files without their folders."""

import re
from pathlib import Path

import yaml

from app.config import DEFAULT_BATCH_SIZE, Config, Optimizer
from app.messages import printable
from app.report.findings import Findings
from app.report.metrics import Line, read_metrics
from app.report.results import data_names, short_name, summary

_OPTIMIZERS = {Optimizer.adamw: "AdamW", Optimizer.adamw8bit: "8-bit AdamW"}


def write_card(export: Path, config: Config, run: Path, step: int, adapter: bool) -> None:
    """For the export of this step of the run in the folder `run`."""
    lines = read_metrics(run / "metrics.jsonl")[0] if (run / "metrics.jsonl").exists() else []
    card = _card(
        config, [line for line in lines if line["step"] <= step] or [{"step": step}], Findings.read(run), adapter
    )
    (export / "README.md").write_text(card, encoding="utf-8")


def _card(config: Config, lines: list[Line], findings: Findings, adapter: bool) -> str:
    model, dataset, train, optimizer = config.model, config.dataset, config.train, config.optimizer
    base = short_name(model.name_or_path)
    header = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "text-generation"}
    if not Path(model.name_or_path).expanduser().exists() and not model.random_init:
        header["base_model"] = model.name_or_path
    batch = (
        f"{train.batch_tokens:,} tokens" if train.batch_tokens else f"{train.batch_size or DEFAULT_BATCH_SIZE} records"
    )
    settings = {
        "Base model": f"{_code(base)}, with random weights" if model.random_init else _code(base),
        "Data": f"{', '.join(map(_code, data_names(config)))}, as {dataset.kind}; split {_code(dataset.split)}",
        "Objective": _name(config.objective._target_, config.objective.name),
        "Trained": _trained(config),
        "A step": f"{batch}, each sample of up to {dataset.max_length:,} tokens",
        "Optimizer": f"{_name(optimizer._target_, _OPTIMIZERS[optimizer.name])}, learning rate {optimizer.lr:g}, "
        f"{optimizer.schedule} schedule, weight decay {optimizer.weight_decay:g}",
        "Precision and seed": f"{train.precision}, {train.seed}",
    }
    text = f"---\n{yaml.safe_dump(header)}tags:\n- spanloom\n---\n\n# {_code(base)}, fine-tuned with Spanloom\n"
    for title, rows in (("Settings", settings), ("Results", summary(config, lines))):
        text += f"\n## {title}\n\n" + "".join(f"- **{name}:** {value}\n" for name, value in rows.items())
    if findings.warnings:
        text += "\n## Warnings about the data\n\n" + "".join(f"- {_code(warning)}\n" for warning in findings.warnings)
    return text


def _name(target: str | None, built_in: str) -> str:
    return built_in if target is None else _code(Path(target).name)


def _trained(config: Config) -> str:
    model, lora = config.model, config.lora
    if lora.rank is None:
        return f"all weights but {', '.join(map(_code, model.freeze))}" if model.freeze else "all weights"
    parts = [f"a LoRA adapter of rank {lora.rank}"]
    parts += ["on the experts too"] if lora.experts else []
    parts += [f"continued from {_code(short_name(lora.start_from))}"] if lora.start_from else []
    parts += ["over NF4 weights; a merged model has it added to the base's unquantized ones"] if model.quantize else []
    return ", ".join(parts)


def _code(text: str) -> str:
    """A span of code, in which nothing is markup."""
    fence, line = "`" * max(map(len, re.findall("`+", text)), default=0), " ".join(printable(text).split())
    return f"{fence}` {line} `{fence}" if fence else f"`{line}`"
