"""What a step minimises. An objective is one module; base.py says what it declares."""

from typing import Any

from app import config, plugins
from app.data.sample import Sample, SpanRule
from app.messages import UserError
from app.objectives.base import Objective
from app.objectives.bidirectional import PrefixLm, SemiCausal
from app.objectives.dpo import Dpo
from app.objectives.sft import CrossEntropy

__all__ = ["Objective", "build_objective", "span_rule"]

_BUILT_IN: dict[config.Objective, type[Objective]] = {
    config.Objective.sft: CrossEntropy,
    config.Objective.dpo: Dpo,
    config.Objective.prefix_lm: PrefixLm,
    config.Objective.semi_causal: SemiCausal,
}
# Keys of the schema, which any objective receives if its constructor names them.
_SETTINGS = ("beta", "label_smoothing", "sft_weight", "span_length", "span_share")


def build_objective(settings: config.ObjectiveConfig) -> Objective:
    """That of `objective._target_` if it is set, and otherwise of `objective.name`."""
    target = settings._target_
    kind = _BUILT_IN[settings.name] if target is None else plugins.load(target, "objective._target_")
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise UserError("objective._target_ must name a subclass of app.objectives.Objective.")
    options = plugins.accepted_settings(kind, settings, _SETTINGS, "objective") | settings.options
    return plugins.construct(kind, "objective", **options)


def span_rule(settings: config.ObjectiveConfig, seed: int, eos: int | None) -> SpanRule | None:
    """What gives the data the objective's bidirectional spans, if it has any."""
    rule = _SpanRule(settings, seed, eos)
    return rule if rule.objective.bidirectional else None


class _SpanRule:
    def __init__(self, settings: config.ObjectiveConfig, seed: int, eos: int | None) -> None:
        self._settings, self._seed, self._eos = settings, seed, eos
        self.objective = build_objective(settings)

    def __call__(self, sample: Sample, epoch: int) -> Sample:
        return self.objective.with_spans(sample, self._seed, epoch, self._eos)

    def __reduce__(self) -> tuple[Any, ...]:
        """A rank builds the objective again, since a class from the user's file cannot be unpickled."""
        return _SpanRule, (self._settings, self._seed, self._eos)
