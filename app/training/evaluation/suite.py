"""A job's evaluators, and what their results for each record are turned into."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from app.atomic import published_file
from app.config.monitor import metric_name
from app.model.loading import as_ids
from app.report.findings import Example
from app.training.engine import Engine
from app.training.evaluation.answers import sample_texts
from app.training.evaluation.base import Evaluation, Evaluator
from app.training.evaluation.generation import GenerationEvaluator
from app.training.evaluation.loss import LossEvaluator
from app.training.job import Job

_EXAMPLES = 20


def build_evaluators(job: Job, engine: Engine, trained_stops: Callable[[], Sequence[int]]) -> list[Evaluator]:
    def stop_ids() -> list[int]:
        """All that the export would stop on, and those that end the held-out answers."""
        held_out = (stop for corpus in job.data.held_out.values() for stop in corpus.stop_ids)
        return sorted({*trained_stops(), *held_out, *as_ids(engine.model.generation_config.eos_token_id)})

    evaluators: list[Evaluator] = [LossEvaluator(engine, job.data.held_out)]
    if job.questions:
        evaluators.append(GenerationEvaluator(engine, job.questions, job.config.evaluation, job.tokenizer, stop_ids))
    return evaluators


def worst_records(job: Job, evaluation: Evaluation) -> list[Example]:
    """By their loss. A pair shows its chosen side."""
    examples = []
    for (name, record), results in sorted(evaluation.records.items(), key=lambda item: -item[1]["loss"])[:_EXAMPLES]:
        corpus = job.data.held_out[name]
        sample = corpus.sample(corpus.samples_of(record)[0 if corpus.paired else -1])
        prompt, answer = sample_texts(sample, job.tokenizer)
        examples.append(Example.of(corpus.origin(record), {"loss": results["loss"]}, prompt, answer))
    return examples


def wrong_answers(job: Job, evaluation: Evaluation) -> list[Example]:
    """The lowest-scoring of those that score below 1."""
    names = [metric_name(spec) for spec in job.config.evaluation.metrics]
    scored = [
        (key, {name: own[name] for name in names}, own) for key, own in evaluation.records.items() if "generated" in own
    ]
    wrong = sorted((item for item in scored if min(item[1].values()) < 1), key=lambda item: list(item[1].values()))
    return [
        Example.of(job.data.held_out[name].origin(record), scores, own["prompt"], own["expected"], own["generated"])
        for (name, record), scores, own in wrong[:_EXAMPLES]
    ]


def write_records(job: Job, evaluation: Evaluation, path: Path) -> None:
    """Set by set, in the order of each one's source."""
    lines: list[dict[str, Any]] = []
    for (name, record), results in evaluation.records.items():
        corpus = job.data.held_out[name]
        place = {"record": corpus.source_index(record), "origin": corpus.origin(record)}
        own = {key: value for key, value in results.items() if key != "prompt"}
        lines.append(({"set": name} if name else {}) | place | own)
    order = list(job.data.held_out)
    lines.sort(key=lambda line: (order.index(line.get("set", "")), line["record"]))
    with published_file(path) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
