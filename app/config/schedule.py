"""These settings place things in a run: its end, its evaluations and checkpoints, and the learning rate's phases."""

import math
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from app.arithmetic import ceil_div
from app.config.schema import OptimizerConfig, Schedule
from app.messages import UserError

EPOCH = "epoch"


def epoch_count(value: object) -> int | Fraction:
    """Read `train.epochs`."""
    if (epochs := _positive_number(value)) is None:
        raise UserError(f"train.epochs is {_shown(value)}. Set it to a positive number, such as 3 or 0.5.")
    return epochs


@dataclass(frozen=True)
class Interval:
    length: int | Fraction | None
    """The length is a number of steps, a share of the run, or None for an epoch."""

    @classmethod
    def of(cls, value: object, key: str = "The interval") -> "Interval | None":
        """Read `train.eval_every` or `checkpoint.every`."""
        if value is None:
            return None
        if value == EPOCH:
            return cls(None)
        length = _positive_number(value)
        # 1.0 could mean every step or the whole run.
        if length is None or (isinstance(length, Fraction) and length >= 1):
            raise UserError(
                f"{key} is {_shown(value)}. Set it to a whole number of steps such as 100, to {EPOCH}, to a share of "
                "the run below 1 such as 0.25, or to null."
            )
        return cls(length)

    def is_due(self, step: int, steps: int, ends_epoch: bool) -> bool:
        """Tell whether an interval ends with this step, in a run of `steps`."""
        return ends_epoch if self.length is None else step % _in_steps(self.length, steps) == 0

    def count(self, steps: int, epochs: int) -> int:
        """Return the number of intervals in a run, of which the last may be short."""
        return epochs if self.length is None else ceil_div(steps, _in_steps(self.length, steps))


@dataclass(frozen=True)
class Phases:
    """The learning rate rises through step `warmup`, stays at its peak through step `stable`, and then decays."""

    warmup: int
    stable: int

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int, first_steps: int | None = None) -> "Phases":
        """`first_steps` is the length that the run began with, if the warm-up is to stay a share of that."""
        by_ratio = math.ceil(config.warmup_ratio * (first_steps or steps))
        warmup = by_ratio if config.warmup_steps is None else config.warmup_steps
        if config.schedule is not Schedule.wsd:
            return cls(warmup, warmup)
        return cls(warmup, max(warmup, steps - decay_steps(config, steps)))


def decay_steps(config: OptimizerConfig, steps: int) -> int:
    return _in_steps(Fraction(str(config.decay_ratio)), steps)


def _in_steps(length: int | Fraction, steps: int) -> int:
    return math.ceil(length * steps) if isinstance(length, Fraction) else length


def _positive_number(value: object) -> int | Fraction | None:
    """Read a number exactly, since in floats 0.07 of 100 steps is more than 7. `${oc.env:NAME}` gives it as text."""
    text = str(value)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(text) if text.isdecimal() else Fraction(text)
    return None


def _shown(value: object) -> str:
    return "null" if value is None else repr(value)
