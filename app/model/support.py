"""The checks that need only a model's config. They run before any weights load."""

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from app.config import CollatorConfig, Layout, ModelConfig
from app.messages import UserError, warn
from app.model.forward import ForwardOptions
from app.model.traits import Architecture

OWN_ATTENTION = "Add collator=bshd parallel.cp=1, which runs the model's own attention for any causal objective."


def require_supported(config: PreTrainedConfig, base: ModelConfig, options: ForwardOptions) -> None:
    name, architecture = base.name_or_path, Architecture(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not base.trust_remote_code:
        raise UserError(f"{name} is a {config.model_type} model, not a causal language model.")
    if options.planned_attention and architecture.other_mixers:
        raise UserError(
            f"{name} has {', '.join(sorted(architecture.other_mixers))} layers, which Spanloom cannot yet pack or "
            f"split over CP ranks: one sample would leak into the next. {OWN_ATTENTION}"
        )
    if options.aux_loss and architecture.aux_loss_weight is None:
        raise UserError(
            f"{name} has no auxiliary loss: it is not an MoE, or it balances its experts in another way. "
            "Add objective.balance_weight=0."
        )
    if architecture.asks_for_aux_loss and not options.aux_loss:
        warn(
            f"{name}'s config turns on the MoE auxiliary loss, which is off here. To train with it, add "
            f"objective.balance_weight={architecture.aux_loss_weight}."
        )


def require_embeddings(config: PreTrainedConfig, largest_id: int) -> None:
    if largest_id >= (vocabulary := Architecture(config).vocabulary):
        raise UserError(
            f"The data has token id {largest_id}, and the model has only {vocabulary} embeddings. "
            "Set model.tokenizer to the model's own tokenizer."
        )


def require_positions(config: PreTrainedConfig, longest: int, collator: CollatorConfig, cp: int) -> None:
    """`collator.max_tokens` is None where it is still to be chosen."""
    architecture = Architecture(config)
    for kind, limit in architecture.rope_limits.items():
        if longest <= limit:
            continue
        fix = f"Add dataset.max_length={limit}"
        if kind == "longrope":
            within = collator.max_tokens is None or collator.max_tokens <= limit
            if cp == 1 and collator.layout is not Layout.packed and within:
                continue  # each sample past the limit is alone in its micro-batch
            fix += f", or collator=thd parallel.cp=1 collator.max_tokens={limit}"
        raise UserError(
            f"Past {limit} tokens, {kind} RoPE makes a sample's result depend on the other samples in its batch, "
            f"and the longest here has {longest}. {fix}."
        )
    if longest > (context := architecture.context):
        problem = f"The longest sample has {longest} tokens, and the model's context is {context}."
        if not architecture.has_rope:
            raise UserError(f"{problem} Add dataset.max_length={context}.")
        warn(f"{problem} To keep within it, add dataset.max_length={context}.")
