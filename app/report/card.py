"""This module writes an export's model card. A card may be published, so it names local files without folders."""

import json
import re
from pathlib import Path

import yaml
from transformers import PreTrainedModel

from app.config import DEFAULT_BATCH_SIZE, Config, DatasetConfig, Optimizer, TrainVision
from app.config.sources import DataSources
from app.messages import printable, without_secrets
from app.model.adapters.notes import serving_advice
from app.model.description import ModelDescription
from app.model.score_head import HEAD_RECORD, ScoreHead
from app.report.findings import Findings
from app.report.metrics import Line, read_metrics
from app.report.results import data_names, short_name, summary

_OPTIMIZERS = {Optimizer.adamw: "AdamW", Optimizer.adamw8bit: "8-bit AdamW", Optimizer.muon: "Muon with AdamW"}
_VISION = {
    TrainVision.none: "the vision tower and its projector were frozen",
    TrainVision.projector: "the projector was trained, and the vision tower frozen",
    TrainVision.all: "the vision tower and its projector were trained",
}


def write_card(
    export: Path, config: Config, run: Path, step: int, adapter: PreTrainedModel | None, base: ModelDescription
) -> None:
    """Write README.md into `export`, which holds this step of the run in the folder `run`.

    If the export is an adapter alone, `adapter` is the model that has it.
    """
    lines = read_metrics(run / "metrics.jsonl")[0] if (run / "metrics.jsonl").exists() else []
    lines = [line for line in lines if line["step"] <= step] or [{"step": step}]
    card = without_secrets(_card(config, lines, Findings.read(run), adapter is not None, base))
    if base.score_head is not None:
        card += f"\n## How to score with it\n\n{_scoring_advice(base.score_head, adapter is not None)}\n"
    elif adapter is not None and (advice := serving_advice(adapter)):
        card += f"\n## How to serve it\n\n{advice}\n"
    (export / "README.md").write_text(card, encoding="utf-8")


def _card(config: Config, lines: list[Line], findings: Findings, adapter: bool, description: ModelDescription) -> str:
    model, dataset, train, optimizer = config.model, config.dataset, config.train, config.optimizer
    base = short_name(model.name_or_path)
    images = description.reads_images
    task = "text-classification" if description.score_head else "image-text-to-text" if images else "text-generation"
    header = {"library_name": "peft" if adapter else "transformers", "pipeline_tag": task}
    if not Path(model.name_or_path).expanduser().exists() and not model.random_init:
        header["base_model"] = model.name_or_path
    records = train.batch_size or DEFAULT_BATCH_SIZE
    batch = f"{train.batch_tokens:,} tokens" if train.batch_tokens else f"{records} records"
    # The sources of a blend may each have their own split and length.
    split = "" if dataset.split is None else f"; split {_code(dataset.split)}"
    length = "" if dataset.max_length is None else f", each sample of up to {dataset.max_length:,} tokens"
    settings = {
        "Base model": f"{_code(base)}, with random weights" if model.random_init else _code(base),
        "Data": f"{', '.join(map(_code, data_names(config)))}, as {dataset.kind}{split}",
        "Objective": _name(config.objective._target_, config.objective.name),
        "Trained": _trained(config),
        "A step": batch + length,
        "Optimizer": f"{_name(optimizer._target_, _OPTIMIZERS[optimizer.name])}, learning rate {optimizer.lr:g}, "
        f"{optimizer.schedule} schedule, weight decay {optimizer.weight_decay:g}",
        "Precision and seed": f"{train.precision}, {train.seed}",
    }
    if images:
        options = f"; the processor has {_code(_json(dataset.image_options))}" if dataset.image_options else ""
        settings["Images"] = _VISION[model.train_vision] + options
    text = f"---\n{yaml.safe_dump(header)}tags:\n- spanloom\n---\n\n# {_code(base)}, fine-tuned with Spanloom\n"
    for title, rows in (("Settings", settings), ("Results", summary(config, lines))):
        text += f"\n## {title}\n\n" + "".join(f"- **{name}:** {value}\n" for name, value in rows.items())
    if usage := [*filter(None, [findings.prompt_form]), *_additions(dataset), *_template_variables(dataset)]:
        text += "\n## How to prompt it\n" + "".join(f"\n{paragraph}\n" for paragraph in usage)
    if findings.warnings:
        text += "\n## Warnings about the data\n\n" + "".join(f"- {_code(warning)}\n" for warning in findings.warnings)
    return text


def _additions(dataset: DatasetConfig) -> list[str]:
    """Return paragraphs that say what the run added to its records' prompts. The export does not add it."""
    configs = [source.config for source in DataSources.of(dataset).train]
    systems = dict.fromkeys(_code(_json(own.system)) for own in configs if own.system)
    templates = dict.fromkeys(_code(_json(own.prompt_template)) for own in configs if own.prompt_template)
    return [
        *(f"A record with no system message was given this one, so send it too: {text}" for text in systems),
        *(f"A prompt was made from a record's columns by this template, so write it alike: {t}" for t in templates),
    ]


def _scoring_advice(head: ScoreHead, is_adapter: bool) -> str:
    text = (
        "Load it with `AutoModelForSequenceClassification`. Give it a conversation as `apply_chat_template` renders "
        "it, with no generation prompt, or plain text as the tokenizer encodes it. It scores the last token that is "
        f"not the pad token, whose id is {head.pad_id}."
    )
    if is_adapter:
        text += (
            f" Load the base with `num_labels={len(head.labels)}`, set its text config's `pad_token_id`, and add this "
            f"adapter with peft's `PeftModel.from_pretrained`. {HEAD_RECORD} has the labels."
        )
    return text


def _template_variables(dataset: DatasetConfig) -> list[str]:
    """Return paragraphs that give the chat template's variables. The export's template does not hold them."""
    sources = {source.name: source.config.template_kwargs for source in DataSources.of(dataset).train}
    if not (first := next(filter(None, sources.values()), None)):
        return []
    if all(variables == first for variables in sources.values()):
        given = _code(_json(first))
    else:
        given = ", ".join(f"{_code(_json(variables))} for {_code(name)}" for name, variables in sources.items())
    call = f"tokenizer.apply_chat_template(messages, add_generation_prompt=True, **{first})"
    field = f'"chat_template_kwargs": {_json(first)}'
    return [
        f"The chat template was given these variables in training: {given}. Give it the same when you serve the model.",
        f"- **transformers:** {_code(call)}\n- **vLLM, SGLang or llama.cpp:** add {_code(field)} to each request",
    ]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _name(target: str | None, built_in: str) -> str:
    return built_in if target is None else _code(Path(target).name)


def _trained(config: Config) -> str:
    model, lora = config.model, config.lora
    if lora.rank is None:
        return f"all weights but {', '.join(map(_code, model.freeze))}" if model.freeze else "all weights"
    parts = [f"a {'DoRA' if lora.use_dora else 'LoRA'} adapter of rank {lora.rank}"]
    parts += ["rank-stabilized"] if lora.use_rslora else []
    parts += [f"with {', '.join(map(_code, lora.modules_to_save))} trained in full"] if lora.modules_to_save else []
    parts += ["on the experts too"] if lora.experts else []
    parts += [f"continued from {_code(short_name(lora.start_from))}"] if lora.start_from else []
    parts += ["over NF4 weights; a merged model has it added to the base's unquantized ones"] if model.quantize else []
    return ", ".join(parts)


def _code(text: str) -> str:
    """Return the text as a Markdown code span, in which nothing is read as markup."""
    fence, line = "`" * max(map(len, re.findall("`+", text)), default=0), " ".join(printable(text).split())
    return f"{fence}` {line} `{fence}" if fence else f"`{line}`"
