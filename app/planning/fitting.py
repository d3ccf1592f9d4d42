"""Before any weights load, this module picks the settings that the model needs, or refuses a run that cannot work."""

from collections.abc import Iterable
from dataclasses import replace

from app.config import Config
from app.config.batches import longest_allowed
from app.config.execution import HEAD, LAYOUT, Execution
from app.config.sources import DataSources
from app.messages import UserError, say, warn
from app.model.description import ModelDescription
from app.model.support import (
    about_frozen,
    planned_obstacle,
    require_divisible_experts,
    require_language_model,
    require_positions,
    require_supported,
)
from app.training.job import Setup


def limited_sources(config: Config, sources: DataSources, model: ModelDescription) -> DataSources:
    """Settle an open `dataset.max_length` from the model's context."""
    if config.dataset.max_length is not None:
        return sources
    return sources.with_length_limit(longest_allowed(config, model.architecture.context))


def limited_for_tokenizing(config: Config) -> tuple[Config, DataSources]:
    """Settle the split and the length limit as a run would, for a command that needs only the model's tokenizer."""
    sources = DataSources.of(config.dataset)
    try:
        sources = limited_sources(config, sources, ModelDescription(config.model))
    except UserError as error:
        warn(f"The model's context is not known, so dataset.max_length is {config.dataset.length_limit}. {error}")
    return replace(config, dataset=sources.common), sources


def fitted(
    execution: Execution, model: ModelDescription, longest: int, frozen: Iterable[ModelDescription] = ()
) -> Execution:
    """Where the user has chosen no collator or head, and only one can work with the models, take that one."""
    require_language_model(model.config, model.given, may_score=model.score_head is not None)
    for own in (model, *frozen):
        if LAYOUT in execution.auto_keys and (obstacle := planned_obstacle(own.model, longest)):
            say(f"Using collator=bshd, since {own.given.name_or_path} {obstacle}.")
            execution = execution.with_own_attention()
    if HEAD in execution.auto_keys and (outside := model.traits.outside_chunked_head):
        say(f"Using model.head=stock, since the model's head has parameters of its own, such as {outside[0]}.")
        execution = replace(execution, chunked_head=False)
    return execution


def check_model(setup: Setup, longest: int) -> None:
    """Refuse settings that the model, or one of the objective's frozen models, cannot run."""
    model, base, topology = setup.model, setup.model.given, setup.config.topology
    require_language_model(model.config, base, may_score=model.score_head is not None)
    require_supported(model.model, base, setup.forward_options, longest, setup.objective.bidirectional)
    if topology.ep > 1 and (model.traits.experts or not setup.config.model.frozen):
        require_divisible_experts(model.model, base, topology.ep)
    require_positions(model.config, longest, replace(setup.config.collator, layout=setup.execution.layout), topology.cp)
    for name, frozen in setup.frozen_setups().items():
        with about_frozen(name):
            check_model(frozen, longest)
