"""An objective is what a training step minimises. Each has a module here, and base.py defines their interface."""

import inspect
from dataclasses import replace
from typing import Any

from app import config, migrations, plugins
from app.config.suggestions import unknown_key
from app.data.fields import FIELD_TYPES
from app.messages import UserError
from app.objectives.base import Objective
from app.objectives.bidirectional import PrefixLm, SemiCausal
from app.objectives.classify import Classify
from app.objectives.distill import Distill
from app.objectives.dpo import Dpo
from app.objectives.forward_pass import ForwardPass, TargetRows
from app.objectives.ipo import Ipo
from app.objectives.kto import Kto
from app.objectives.orpo import Orpo
from app.objectives.reward import Reward
from app.objectives.sft import CrossEntropy
from app.objectives.simpo import Simpo

__all__ = ["ForwardPass", "Objective", "TargetRows", "build_objective"]

_BUILT_IN: dict[config.Objective, type[Objective]] = {
    config.Objective.sft: CrossEntropy,
    config.Objective.dpo: Dpo,
    config.Objective.prefix_lm: PrefixLm,
    config.Objective.semi_causal: SemiCausal,
    config.Objective.distill: Distill,
    config.Objective.kto: Kto,
    config.Objective.simpo: Simpo,
    config.Objective.orpo: Orpo,
    config.Objective.ipo: Ipo,
    config.Objective.reward: Reward,
    config.Objective.classify: Classify,
}


def build_objective(given: config.ObjectiveConfig) -> Objective:
    """Build the objective that `objective._target_` names if that is set, and otherwise that of `objective.name`."""
    kind = _BUILT_IN[given.name] if given._target_ is None else plugins.load(given._target_, "objective._target_")
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise UserError("objective._target_ must name a subclass of app.objectives.Objective.")
    parameters = inspect.signature(kind).parameters
    options = migrations.objective_options(given.options, parameters)
    for key in options.keys() - parameters.keys() if given._target_ is None else ():
        if owners := "|".join(name for name, other in _BUILT_IN.items() if key in _defaults(other)):
            raise UserError(f"objective.{key} does not apply to {given.name}. Add objective={owners}, or remove it.")
        raise UserError(unknown_key(f"objective.{key}", [f"objective.{name}" for name in parameters]))
    # A parameter that has no default of its own takes that of a built-in objective's setting of the same name.
    built_in = _defaults(Dpo) | _defaults(SemiCausal)
    required = [key for key in built_in if key in parameters and parameters[key].default is inspect.Parameter.empty]
    settings = {key: built_in[key] for key in required} | _defaults(kind) | options
    objective = plugins.construct(kind, "objective", **settings)
    if not set(objective.fields.values()) <= FIELD_TYPES.keys():
        raise UserError(f"Each type in {kind.__name__}.fields must be float, int, bool or str.")
    vars(objective)["built_from"] = replace(given, options=settings)  # a plug-in may be a frozen dataclass
    return objective


def _defaults(kind: type) -> dict[str, Any]:
    """Return the constructor's default values, leaving out any of a type that a config cannot hold."""
    parameters = inspect.signature(kind).parameters.values()
    return {own.name: own.default for own in parameters if type(own.default) in (bool, int, float, str, type(None))}
