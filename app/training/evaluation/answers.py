"""This module generates answers during a run, both for `evaluation.metrics` and as a few examples to show."""

import functools
import json
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import EvaluationConfig
from app.config.monitor import Monitor
from app.config.scores import BUILT_IN_METRICS, built_in_scores, is_detail
from app.data.dataset import Data
from app.data.images.image import text_with_marks
from app.data.sample import Sample
from app.generation.base import Generator, Images, Sampling
from app.generation.metrics import Scores
from app.generation.prompts import EvalPrompts, Scorer
from app.messages import UserError, say
from app.parallel.mesh import Mesh
from app.report.findings import ending
from app.training.engine import Engine
from app.training.evaluation.base import Evaluation

_ANSWER_TOKENS = 64
_TEXT_PROMPT_TOKENS = 32


class MetricFailed(UserError):
    """All ranks raise this error together, so that the run can still save a checkpoint."""


class _Answer(NamedTuple):
    scores: Scores
    details: dict[str, Any]
    """These are the answer's other fields in records.jsonl."""


class GenerationEvaluator:
    def __init__(
        self,
        generator: Generator,
        mesh: Mesh,
        prompts: dict[str, EvalPrompts],
        config: EvaluationConfig,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Callable[[], Sequence[int]],
        monitor: Monitor,
    ) -> None:
        self._prompts = prompts
        self._monitor = monitor
        self._generator, self._mesh, self._config, self._stop_ids = generator, mesh, config, stop_ids
        self._asked = [(name, exchange) for name, own in prompts.items() for exchange in own.exchanges]
        self._scorers = {name: Scorer(own, config, tokenizer) for name, own in prompts.items() if mesh.is_main}

    def __call__(self) -> Evaluation:
        config, mesh, stops = self._config, self._mesh, self._stop_ids()
        longest = max(len(exchange.answer) for _, exchange in self._asked)
        limit = config.max_new_tokens or longest + longest // 4 + 16
        prompts = [exchange.prompt for _, exchange in self._asked]
        images = [exchange.images for _, exchange in self._asked]
        replies = self._generator.generate(prompts, Sampling(limit, stops), config.batch_size, images)
        found, problem = Evaluation(), None
        try:
            found = self._scored(replies, stops) if mesh.is_main else found  # the user's function runs only once
        except UserError as error:
            problem = str(error)
        found.metrics, problem = mesh.broadcast_object((found.metrics, problem))
        if problem is not None:
            raise MetricFailed(problem)
        return found

    def _scored(self, replies: Sequence[list[int]], stops: Sequence[int]) -> Evaluation:
        answers: dict[tuple[str, int], list[_Answer]] = {}
        values: dict[str, list[float]] = {}
        classes: dict[str, list[tuple[str, str]]] = {}
        labels = next(iter(self._prompts.values())).labels
        for (name, exchange), reply in zip(self._asked, replies, strict=True):
            scorer = self._scorers[name]
            stopped = bool(reply) and reply[-1] in stops
            attempt, scores = scorer(exchange, reply[:-1] if stopped else reply, stopped)
            details: dict[str, Any] = {"stopped": stopped}
            if labels is not None:
                details["label"], details["predicted"], counted = scorer.classifier.read(attempt)
                classes.setdefault(name, []).append((details["label"], counted))
            details |= {"prompt": attempt.prompt, "expected": attempt.expected, "generated": attempt.generated}
            answers.setdefault((name, exchange.record), []).append(_Answer(scores, details))
            for suffix in ("", f"/{name}") if name else ("",):
                for metric, score in (scores | {"stop_rate": stopped}).items():
                    values.setdefault(f"eval_{metric}{suffix}", []).append(score)

        lower = lower_is_better(self._config, self._prompts, self._monitor)
        records = {key: _of_record(own, self._config.metrics, lower) for key, own in answers.items()}
        found = Evaluation({key: fmean(own) for key, own in values.items()}, records)
        if labels is not None:
            found.add_classes(classes, labels.labels)
        if self._monitor.generated and self._monitor.key not in found.metrics:
            raise UserError(
                f"evaluation.monitor is {self._config.monitor}, and your function gave that score to no generated "
                "answer. Have it give the score to wrong answers too."
            )
        return found


def lower_is_better(config: EvaluationConfig, prompts: Mapping[str, EvalPrompts], monitor: Monitor) -> list[str]:
    """Return the generated scores that count mistakes. For a user's monitored score, the monitor decides."""
    names = {name for own in prompts.values() for name in own.lower_is_better}
    names |= {"outside_labels"} if "classification" in config.metrics else set()
    monitored = monitor.key.removeprefix("eval_").partition("/")[0]
    if monitor.generated and monitored not in built_in_scores(config.metrics):
        names = names - {monitored} if monitor.maximized else names | {monitored}
    return sorted(names)


def main_scores(scores: Mapping[str, float], specs: Sequence[str]) -> Scores:
    """Return the scores that say whether an answer is right, without the details of the built-in metrics."""
    details = {"stop_rate", *(name for spec in specs for name in BUILT_IN_METRICS.get(spec, ())[1:])}
    return {name: score for name, score in scores.items() if name not in details and not is_detail(name)}


def shortfalls(scores: Mapping[str, float], lower: Collection[str]) -> list[float]:
    """Return by how much each score misses 1, or exceeds 0 where lower is better."""
    return [score if name in lower else 1 - score for name, score in scores.items()]


def _of_record(answers: list[_Answer], specs: Sequence[str], lower: Collection[str]) -> dict[str, Any]:
    """Return a record's results. Several answers give their mean scores, the worst one's texts, and a list of all."""
    if len(answers) == 1:
        return answers[0].scores | answers[0].details
    names = dict.fromkeys(name for answer in answers for name in answer.scores)
    means = {name: fmean(answer.scores[name] for answer in answers if name in answer.scores) for name in names}
    worst = max(answers, key=lambda answer: shortfalls(main_scores(answer.scores, specs), lower))
    listed = [{key: value for key, value in (own.scores | own.details).items() if key != "prompt"} for own in answers]
    return means | worst.details | {"answers": listed}


class Answers:
    """The model answers the first `count` held-out samples as examples, or training samples if none are held out."""

    def __init__(self, engine: Engine, data: Data, tokenizer: PreTrainedTokenizerBase, count: int) -> None:
        if count and (obstacle := engine.objective.generation_obstacle):
            count = 0
            if engine.mesh.is_main and not engine.objective.scores_samples:
                say(f"No sample answers are shown: {obstacle}.")
        self._engine, self._tokenizer = engine, tokenizer
        self._prompts: list[list[int]] = []
        self._images: list[Images] = []
        self._texts: list[dict[str, str]] = []
        corpus = next(iter(data.held_out.values()), data.inspected)
        for index in range(min(count, len(corpus.lengths))):
            sample = corpus.sample(index)
            prompt, answer = _first_exchange(sample)
            self._images.append([image.ref for image in sample.images if image.end <= len(prompt)])
            shown = ending(text_with_marks(tokenizer, sample.input_ids, sample.images, end=len(prompt)))
            self._prompts.append(prompt)
            self._texts.append({"prompt": shown, "expected": tokenizer.decode(answer[:_ANSWER_TOKENS])})

    def generate(self, when: str, stop_ids: list[int]) -> None:
        replies = self._engine.generator.generate(self._prompts, Sampling(_ANSWER_TOKENS, stop_ids), 1, self._images)
        for reply, texts in zip(replies, self._texts, strict=True):
            texts[when] = self._tokenizer.decode(reply)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self._texts, indent=1), encoding="utf-8")

    def show(self) -> None:
        for texts in self._texts:
            for title, text in texts.items():
                say(f"\n{title.capitalize()}:\n{textwrap.indent(text.strip(), '    ')}")


def sample_texts(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """Return the text before the sample's first supervised token, and the text from that token on."""
    start = int(sample.supervised.argmax())
    start = 0 if start == 1 else start  # plain text
    text = functools.partial(text_with_marks, tokenizer, sample.input_ids, sample.images)
    return text(end=start), text(start=start)


def _first_exchange(sample: Sample) -> tuple[list[int], list[int]]:
    """Return the prompt and the first run of supervised tokens. For plain text, the opening tokens are the prompt."""
    start = int(sample.supervised.argmax())
    end = start + int(np.append(sample.supervised[start:], False).argmin())
    if start == 1:
        start, end = min(max(len(sample) // 2, 1), _TEXT_PROMPT_TOKENS), len(sample)
    return sample.input_ids[:start].tolist(), sample.input_ids[start:end].tolist()
