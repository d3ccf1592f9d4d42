"""Where the user has chosen no collator or head and only one can work with the model, this takes it."""

from dataclasses import replace

from app.config import Config, Head, Layout
from app.messages import say
from app.model.loading import empty_model, load_config
from app.model.support import planned_obstacle, require_language_model
from app.model.traits import ModelTraits
from app.objectives import build_objective
from app.training.build import may_fall_back


def fitted(config: Config) -> Config:
    """Needs only the model's config, so that the preview and the dry run agree with the run."""
    base, collator = config.model, config.collator
    may_switch = may_fall_back(collator, config.parallel.cp, build_objective(config.objective))
    if not may_switch and base.head is not None:
        return config
    model_config = load_config(base)
    require_language_model(model_config, base)
    model = empty_model(base, model_config)
    if may_switch and (obstacle := planned_obstacle(model, config.dataset.max_length)):
        say(f"Using collator=bshd, since {base.name_or_path} {obstacle}.")
        collator = replace(collator, layout=Layout.bshd, share_prefixes=False)
    if base.head is None and (outside := ModelTraits(model).outside_chunked_head):
        say(f"Using model.head=stock, since the model's head has parameters of its own, such as {outside[0]}.")
        base = replace(base, head=Head.stock)
    return replace(config, model=base, collator=collator)
