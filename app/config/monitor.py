"""The held-out metric that `checkpoint.keep_best`, early stopping and a sweep follow."""

import math
import re
from dataclasses import dataclass

from app.config.schema import EvaluationConfig, Mode

BUILT_IN_METRICS = ("exact_match", "tool_call")


def metric_name(spec: str) -> str:
    """Of an entry of `evaluation.metrics`, as it is logged after `eval_`."""
    return re.split("[:.]", spec)[-1]


@dataclass(frozen=True)
class Monitor:
    key: str = "eval_loss"
    maximized: bool = False

    @classmethod
    def of(cls, config: EvaluationConfig) -> "Monitor":
        name = config.monitor.removeprefix("eval_")
        is_loss = name.partition("/")[0].endswith("loss")
        return cls(f"eval_{name}", not is_loss if config.mode is None else config.mode is Mode.max)

    def cost(self, value: float | None) -> float:
        """Lower is better. A value that is missing or not finite is the worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.maximized else value

    def improves(self, value: float, best: float | None) -> bool:
        return self.cost(value) < self.cost(best)
