"""The evaluator that generates each held-out answer from its true context, and scores it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, EvaluationConfig
from app.data.chat.replies import ReplyReader
from app.data.corpus import Corpus
from app.data.exchanges import Exchange
from app.messages import UserError
from app.training.engine import Engine
from app.training.evaluation.base import Evaluation, pooled
from app.training.evaluation.generating import generate
from app.training.evaluation.metrics import Attempt, build_metrics


class MetricFailed(UserError):
    """On all ranks alike, so that the run can still be saved."""


@dataclass(frozen=True)
class Questions:
    """What is generated for one held-out set."""

    corpus: Corpus
    dataset: DatasetConfig
    exchanges: Sequence[Exchange]


class Scorer:
    """For one held-out set."""

    def __init__(self, questions: Questions, config: EvaluationConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.reader = ReplyReader(tokenizer, questions.dataset, questions.corpus.stop_ids)
        self._metrics, self._corpus, self._tokenizer = build_metrics(config, self.reader), questions.corpus, tokenizer

    def __call__(self, exchange: Exchange, generated: Sequence[int]) -> tuple[Attempt, dict[str, float]]:
        prompt = self._text(exchange.prompt)
        expected, reply = (self._after(exchange.prompt, ids) for ids in (exchange.answer, generated))
        attempt = Attempt(self._corpus.origin(exchange.record), exchange.fields, prompt, expected, reply)
        return attempt, {name: metric(attempt) for name, metric in self._metrics.items()}

    def _text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _after(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Decoded alone, an answer may lose the space that it begins with."""
        before, both = self._text(prompt[-1:]), self._text([*prompt[-1:], *ids])
        return both[len(before) :] if both.startswith(before) else self._text(ids)


class GenerationEvaluator:
    def __init__(
        self,
        engine: Engine,
        questions: dict[str, Questions],
        config: EvaluationConfig,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: Callable[[], Sequence[int]],
    ) -> None:
        self._engine, self._config, self._stop_ids = engine, config, stop_ids
        self._asked = [(name, exchange) for name, own in questions.items() for exchange in own.exchanges]
        self._scorers = {name: Scorer(own, config, tokenizer) for name, own in questions.items() if engine.mesh.is_main}

    def __call__(self) -> Evaluation:
        config, mesh, stops = self._config, self._engine.mesh, self._stop_ids()
        longest = max(len(exchange.answer) for _, exchange in self._asked)
        limit = config.max_new_tokens or longest + longest // 4 + 16
        replies = generate(
            self._engine, [exchange.prompt for _, exchange in self._asked], limit, stops, config.batch_size
        )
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
        answers: dict[tuple[str, int], list[dict[str, Any]]] = {}
        totals: dict[str, Any] = {}
        for (name, exchange), reply in zip(self._asked, replies, strict=True):
            stopped = bool(reply) and reply[-1] in stops
            attempt, scores = self._scorers[name](exchange, reply[:-1] if stopped else reply)
            texts = {"prompt": attempt.prompt, "expected": attempt.expected, "generated": attempt.generated}
            answers.setdefault((name, exchange.record), []).append(scores | {"stopped": stopped} | texts)
            totals[name] = totals.get(name, 0) + np.array([1, *scores.values(), stopped], dtype=np.float64)

        found = Evaluation(records={key: _of_record(own, list(scores)) for key, own in answers.items()})
        for suffix, (count, *sums) in pooled(totals).items():
            named = zip([*scores, "stop_rate"], sums, strict=True)
            found.metrics |= {f"eval_{metric}{suffix}": float(total / count) for metric, total in named}
        return found


def _of_record(answers: list[dict[str, Any]], metrics: list[str]) -> dict[str, Any]:
    """With several answers: their mean scores, the texts of the lowest-scoring one, and all of them in a list."""
    if len(answers) == 1:
        return answers[0]
    means = {name: sum(answer[name] for answer in answers) / len(answers) for name in metrics}
    listed = [{key: value for key, value in answer.items() if key != "prompt"} for answer in answers]
    return min(answers, key=lambda answer: [answer[name] for name in metrics]) | means | {"answers": listed}
