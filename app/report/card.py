"""The model card of an export. It may be published, so it names local files without their folders."""

import re
from pathlib import Path

import yaml

from app.config import DEFAULT_BATCH_SIZE, Config
from app.messages import printable
from app.report.metrics import Line
from app.report.run import results


def model_card(config: Config, lines: list[Line], adapter: bool) -> str:
    """`lines` are the metrics up to the exported step."""
    model, dataset, train, optimizer = config.model, config.dataset, config.train, config.optimizer
    paths = [entry.get("path", dataset.path) for entry in dataset.blend.values()] or [dataset.path]
    base = _short(model.name_or_path)
    header = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": "text-generation"}
    if not Path(model.name_or_path).expanduser().exists() and not model.random_init:
        header["base_model"] = model.name_or_path
    batch = (
        f"{train.batch_tokens:,} tokens" if train.batch_tokens else f"{train.batch_size or DEFAULT_BATCH_SIZE} records"
    )
    settings = {
        "Base model": f"{_code(base)}, with random weights" if model.random_init else _code(base),
        "Data": f"{', '.join(map(_code, map(_short, paths)))}, as {dataset.kind}; split {_code(dataset.split)}",
        "Objective": _name(config.objective._target_, config.objective.name),
        "Trained": f"a LoRA adapter of rank {config.lora.rank}" if config.lora.rank else "all weights",
        "A step": f"{batch}, each sample of up to {dataset.max_length:,} tokens",
        "Optimizer": f"{_name(optimizer._target_, 'AdamW')}, learning rate {optimizer.lr:g}, "
        f"{optimizer.schedule} schedule, weight decay {optimizer.weight_decay:g}",
        "Precision and seed": f"{train.precision}, {train.seed}",
    }
    text = f"---\n{yaml.safe_dump(header)}tags:\n- spanloom\n---\n\n# {_code(base)}, fine-tuned with Spanloom\n"
    for title, rows in (("Settings", settings), ("Results", results(lines))):
        text += f"\n## {title}\n\n" + "".join(f"- **{name}:** {value}\n" for name, value in rows.items())
    return text


def _name(target: str | None, built_in: str) -> str:
    return built_in if target is None else _code(Path(target).name)


def _short(name: str) -> str:
    path = Path(name).expanduser()
    return name if re.fullmatch(r"[\w.:-]+(/[\w.-]+)?", name) and not path.exists() else path.absolute().name


def _code(text: str) -> str:
    """A span of code, in which nothing is markup."""
    fence, line = "`" * max(map(len, re.findall("`+", text)), default=0), " ".join(printable(text).split())
    return f"{fence}` {line} `{fence}" if fence else f"`{line}`"
