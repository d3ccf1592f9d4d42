"""What a model's config alone says about the layouts that it can train in. Runs before weights load."""

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from app.config import Config, Layout
from app.messages import UserError, warn
from app.model.forward import ForwardOptions
from app.model.positions import rope_limits

OWN_ATTENTION = "Add collator=bshd parallel.cp=1, which runs the model's own attention for any causal objective."
_PLANNED_LAYERS = {"attention", "full_attention", "sliding_attention"}


def check_support(model: PreTrainedConfig, config: Config, longest: int, largest_id: int) -> None:
    name, text = config.model.name_or_path, model.get_text_config()
    if type(model) not in MODEL_FOR_CAUSAL_LM_MAPPING and not config.model.trust_remote_code:
        raise UserError(f"{name} is a {model.model_type} model, not a causal language model.")
    if largest_id >= text.vocab_size:
        raise UserError(
            f"The data has token id {largest_id}, and {name} has only {text.vocab_size} embeddings. "
            "Set model.tokenizer to the model's own tokenizer."
        )
    if ForwardOptions.of(config).planned_attention and (others := _layer_types(text) - _PLANNED_LAYERS):
        raise UserError(
            f"{name} has {', '.join(sorted(others))} layers, which would carry one document into the next "
            f"under collator={config.collator.layout} parallel.cp={config.parallel.cp}. {OWN_ATTENTION}"
        )
    own_weight = getattr(text, "router_aux_loss_coef", None)
    if config.objective.balance_weight and own_weight is None:
        raise UserError(f"{name} has no experts that a loss keeps in balance. Add objective.balance_weight=0.")
    if getattr(text, "output_router_logits", False) and not config.objective.balance_weight:
        warn(f"{name}'s config asks for a balancing loss. To train with it, add objective.balance_weight={own_weight}.")
    _check_positions(text, config, longest)


def configured_window(config: PreTrainedConfig) -> int | None:
    """The sliding window, if any layer uses one."""
    kinds = _layer_types(config)
    if (kinds and "sliding_attention" not in kinds) or not getattr(config, "use_sliding_window", True):
        return None
    return getattr(config, "sliding_window", None) or None


def _layer_types(config: PreTrainedConfig) -> set[str]:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or []
    return set(kinds) - {"mlp", "moe"}


def largest_budget(model: PreTrainedConfig, longest: int) -> int | None:
    """The most tokens that a micro-batch may have, where a sample past RoPE's limit has to be alone in its own."""
    return min((limit for limit in rope_limits(model.get_text_config()).values() if longest > limit), default=None)


def _check_positions(text: PreTrainedConfig, config: Config, longest: int) -> None:
    context = getattr(text, "max_position_embeddings", None) or longest
    for kind, limit in rope_limits(text).items():
        if longest <= limit:
            continue
        fix = f"Add dataset.max_length={limit}"
        if kind == "longrope":
            collator = config.collator
            within = collator.max_tokens is None or collator.max_tokens <= limit
            if config.parallel.cp == 1 and collator.layout is not Layout.packed and within:
                continue  # each sample past the limit is alone in its micro-batch
            fix += f", or collator=thd parallel.cp=1 collator.max_tokens={limit}"
        raise UserError(
            f"Past {limit} tokens, {kind} RoPE makes a sample's result depend on the other samples, "
            f"and the longest here has {longest}. {fix}."
        )
    if longest > context:
        problem = f"The longest sample has {longest} tokens, and the model's context is {context}."
        if not getattr(text, "rope_parameters", None):
            raise UserError(f"{problem} Add dataset.max_length={context}.")
        warn(f"{problem} To keep within it, add dataset.max_length={context}.")
