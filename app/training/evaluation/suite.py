"""This module builds a job's evaluators, and turns their per-record results into findings and records.jsonl."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.files import published_file
from app.messages import warn
from app.model.weights.loading import as_ids
from app.report.findings import Example, Findings, ending, opening
from app.report.matrix import NO_LABEL
from app.report.thumbnails import thumbnails
from app.training.engine import Engine
from app.training.evaluation.answers import GenerationEvaluator, lower_is_better, main_scores, sample_texts, shortfalls
from app.training.evaluation.base import Evaluation, Evaluator, RecordKey
from app.training.evaluation.loss import LossEvaluator
from app.training.job import Job

_EXAMPLES = 20


def build_evaluators(job: Job, engine: Engine, trained_stops: Callable[[], Sequence[int]]) -> list[Evaluator]:
    def stop_ids() -> list[int]:
        """Return every token that the exported model would stop on, and the tokens that end the held-out answers."""
        held_out = (stop for corpus in job.data.held_out.values() for stop in corpus.stop_ids)
        return sorted({*trained_stops(), *held_out, *as_ids(engine.model.generation_config.eos_token_id)})

    evaluators: list[Evaluator] = [LossEvaluator(engine, job.data.held_out)]
    if job.prompts:
        settings = job.config.evaluation
        evaluators.append(
            GenerationEvaluator(
                engine.generator, engine.mesh, job.prompts, settings, job.tokenizer, stop_ids, job.monitor
            )
        )
    return evaluators


def findings_of(job: Job, evaluation: Evaluation, step: int, vocabulary: str | None = None) -> Findings:
    lower = lower_is_better(job.config.evaluation, job.prompts, job.monitor)
    names = [key.removeprefix("eval_") for key in evaluation.metrics if "/" not in key] if job.prompts else []
    return Findings(
        warnings=job.data.warnings(),
        step=step,
        worst=_worst_records(job, evaluation),
        wrong=_wrong_answers(job, evaluation, lower),
        prompt_form=job.data.prompt_form,
        confusion=evaluation.confusion,
        lower_is_better=lower,
        generated_scores=[name for name in names if name not in job.objective.evaluated],
        vocabulary=vocabulary,
    )


def _worst_records(job: Job, evaluation: Evaluation) -> list[Example]:
    examples = []
    for (name, record), results in sorted(evaluation.records.items(), key=lambda item: -item[1]["loss"])[:_EXAMPLES]:
        corpus = job.data.held_out[name]
        shown = {key: results[key] for key in ("loss", *job.objective.evaluated) if key in results}
        prompt, answer, rejected = _texts(job, (name, record))
        example = Example(corpus.origin(record), shown, prompt, answer, rejected=rejected)
        examples.append(_completed(example, job, (name, record), results))
    return examples


def _wrong_answers(job: Job, evaluation: Evaluation, lower: Sequence[str]) -> list[Example]:
    """Return the worst generated answers, among those that score below 1, or above 0 where lower is better."""
    wrong = []
    for key, own in evaluation.records.items():
        if "generated" in own:
            scores = {name: own[name] for name in job.prompts[key[0]].scores if name in own}
            scores = main_scores(scores, job.config.evaluation.metrics)
            if max(misses := shortfalls(scores, lower), default=0) > 0:
                wrong.append((misses, key, scores, own))
    examples = []
    for _, key, scores, own in sorted(wrong, key=lambda item: item[0], reverse=True)[:_EXAMPLES]:
        origin = job.data.held_out[key[0]].origin(key[1])
        example = Example(origin, scores, own["prompt"], own["expected"], own["generated"])
        examples.append(_completed(example, job, key, own))
    return examples


def _completed(example: Example, job: Job, key: RecordKey, results: dict[str, Any]) -> Example:
    """Add the record's images and any label to an example, and shorten its texts."""
    corpus = job.data.held_out[key[0]]
    images = thumbnails(image.ref for image in corpus.images(corpus.answers_of(key[1])[-1]))
    if isinstance(results.get("label"), str):  # a user's metric of this name gives a number
        predicted = results["predicted"] or NO_LABEL if "predicted" in results else None
        example = replace(example, label=results["label"], predicted=predicted)
    return replace(example, images=images).shortened()


def _texts(job: Job, key: RecordKey) -> tuple[str, str, str | None]:
    """Return a record's prompt, its answer, and the last answer of a pair or a larger group."""
    name, record = key
    corpus = job.data.held_out[name]
    indices = [corpus.answers_of(record)[-1]]
    if corpus.group_size > 1:
        indices.append(corpus.samples_of(record)[-1])
    sides = [sample_texts(corpus.sample(index), job.tokenizer) for index in indices]
    if corpus.spec.is_scored:  # the whole text is read, so a pair's prompt is what its sides have in common
        texts = ["".join(side) for side in sides]
        common = os.path.commonprefix(texts)
        shared = common[: max(map(common.rfind, " \n")) + 1] if sides[1:] else common
        sides = [(shared, text.removeprefix(shared)) for text in texts]
    return *sides[0], sides[1][1] if sides[1:] else None


def write_records(job: Job, evaluation: Evaluation, path: Path) -> None:
    """Write a line for each record, set by set, with each set in the order of its source."""
    if path.exists() and not _holds_results(path):
        warn(f"{path} is not Spanloom's, so each record's results are not written. Move it to have them.")
        return
    lines = [_line(job, key, results) for key, results in evaluation.records.items()]
    order = list(job.data.held_out)
    lines.sort(key=lambda line: (order.index(line.get("set", "")), line["record"]))
    with published_file(path) as partial:
        partial.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


def _line(job: Job, key: RecordKey, results: dict[str, Any]) -> dict[str, Any]:
    name, record = key
    corpus = job.data.held_out[name]
    line: dict[str, Any] = {"set": name} if name else {}
    line |= {"record": corpus.source_index(record), "origin": corpus.origin(record)}
    if name in job.digests:
        line["content_digest"] = job.digests[name][record]
    if "generated" in results:
        return line | results | {"prompt": ending(results["prompt"])}
    prompt, answer, rejected = _texts(job, key)
    line |= results | {"prompt": ending(prompt), "target_text": opening(answer)}
    return line if rejected is None else line | {"rejected_text": opening(rejected)}


def _holds_results(path: Path) -> bool:
    """A user may keep data of the same name in a run's folder."""
    try:
        with path.open("rb") as file:
            return {"record", "origin", "loss"} <= json.loads(file.readline()).keys()
    except (OSError, ValueError, AttributeError):
        return False
