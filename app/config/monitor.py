"""A monitor names the held-out metric that `checkpoint.keep_best`, early stopping and a sweep follow."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from app.config.schema import EvaluationConfig, Mode
from app.config.scores import is_error


class Evaluation(NamedTuple):
    step: int
    value: float
    """This is the monitored metric."""
    loss: float | None = None
    """The held-out loss breaks ties."""


@dataclass(frozen=True)
class Monitor:
    key: str = "eval_loss"
    maximized: bool = False
    generated: bool = field(default=False, compare=False)
    """The launcher sets this if the metric scores generated answers."""

    @classmethod
    def of(cls, config: EvaluationConfig) -> "Monitor":
        name = config.monitor.removeprefix("eval_")
        lower = is_error(name.partition("/")[0], config.metrics)
        return cls(f"eval_{name}", not lower if config.mode is None else config.mode is Mode.max)

    def cost(self, value: float | None) -> float:
        """Return the metric as a cost, where lower is better. A value that is missing or not finite is the worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.maximized else value

    def evaluations(self, lines: Iterable[Mapping[str, float]]) -> list[Evaluation]:
        """Return the evaluations among the lines of metrics.jsonl that measured this metric."""
        return [
            Evaluation(int(line["step"]), line[self.key], line.get("eval_loss")) for line in lines if self.key in line
        ]

    def order(self, evaluation: Evaluation) -> tuple[float, float]:
        """Return a key that sorts evaluations from the best. A tie goes to the lower held-out loss."""
        return self.cost(evaluation.value), Monitor().cost(evaluation.loss)

    def best(self, lines: Iterable[Mapping[str, float]]) -> Mapping[str, float] | None:
        """Return the best evaluation among the lines of metrics.jsonl, and of equal ones the first."""
        measured = (line for line in lines if self.key in line)
        return min(measured, key=lambda line: self.order(*self.evaluations([line])), default=None)

    def improves(self, evaluation: Evaluation, best: Evaluation | None) -> bool:
        return math.isfinite(evaluation.value) and (best is None or self.order(evaluation) < self.order(best))
