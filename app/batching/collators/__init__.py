"""A collator decides which of a step's samples share a micro-batch, and where their tokens lie. Each is one module."""

from app import plugins
from app.batching.collators.base import Collator
from app.batching.collators.bshd import Bshd
from app.batching.collators.packed import Packed
from app.batching.collators.thd import Thd
from app.batching.costs import Costs
from app.config import CollatorConfig
from app.messages import UserError

__all__ = ["Collator", "build_collator"]

_BUILT_IN: tuple[type[Collator], ...] = (Bshd, Thd, Packed)


def build_collator(config: CollatorConfig, dp: int, cp: int, costs: Costs) -> Collator:
    """Build the collator that `collator._target_` names, or else the built-in one for `collator.layout`."""
    built_in = next(kind for kind in _BUILT_IN if kind.layout is config.layout)
    kind = built_in if config._target_ is None else plugins.load(config._target_, "collator._target_")
    if not (isinstance(kind, type) and issubclass(kind, Collator)):
        raise UserError("collator._target_ must name a subclass of app.batching.collators.Collator.")
    if kind.layout is not config.layout:
        raise UserError(f"{kind.__name__} makes {kind.layout} batches. Add collator={kind.layout}.")
    return plugins.construct(kind, "collator", config, dp, cp, costs, **config.options)
