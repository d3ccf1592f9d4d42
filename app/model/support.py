"""These checks refuse unsupported models and settings before any weights are loaded."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig, PreTrainedModel

from app.config import CollatorConfig, Layout, ModelConfig
from app.messages import UserError, warn
from app.model.forward import ForwardOptions
from app.model.score_head import AS_SCORER
from app.model.traits import Architecture, ModelTraits, expert_count
from app.model.vision.towers import auto_class
from app.model.weights.loading import ITS_SOURCE

OWN_ATTENTION = "Add collator=bshd parallel.cp=1, which runs the model's own attention for any causal objective."
_OTHER_HEAD = re.compile(r"For\w*(Classification|Regression|Reward|Scor|QuestionAnswering|MultipleChoice|Retrieval)")


def require_language_model(config: PreTrainedConfig, base: ModelConfig, may_score: bool = False) -> None:
    """Refuse any other model than a causal one. With `may_score`, its head may be a classifier's."""
    is_scorer = Architecture(config).is_scorer
    has_vocabulary = hasattr(config.get_text_config(), "vocab_size")
    if not has_vocabulary or (auto_class(config) is None and not base.trust_remote_code):
        raise UserError(f"{base.name_or_path} is a {config.model_type} model, not a causal language model.")
    named = next(filter(_OTHER_HEAD.search, config.architectures or ()), None)
    if named and not (base.random_init or (may_score and is_scorer)):
        raise UserError(
            f"{base.name_or_path} is a {named}, such as a classifier or a reward model. Its head gives scores, and "
            f"it has no trained head that predicts tokens. {ITS_SOURCE}" + f" {AS_SCORER}" * is_scorer
        )
    if setting := Architecture(config).bidirectional_setting:
        raise UserError(
            f"{base.name_or_path} is not causal: with {setting} in its config, a token sees the one that it predicts."
        )


@contextmanager
def about_frozen(name: str) -> Iterator[None]:
    """Say that a refusal is about one of the objective's frozen models, whose place is not `model.name_or_path`."""
    try:
        yield
    except UserError as error:
        text = str(error).replace("model.name_or_path", f"objective.{name}")
        text = re.sub(r" [^.]*\bmodel\.(head|tokenizer|random_init)\b[^.]*\.", f" Choose another {name}.", text)
        raise UserError(f"The objective's {name} cannot be used. {text}") from None


def planned_obstacle(model: PreTrainedModel, longest: int) -> str | None:
    """Return why samples this long cannot share a row or be split over CP ranks, if so. A meta model will do."""
    architecture, traits = Architecture(model.config), ModelTraits(model)
    if unknown := traits.unknown_mixers:
        return f"has {', '.join(sorted(unknown))} layers, through which one sample would leak into the next"
    if not traits.has_replaceable_attention:
        return "does not support transformers' custom attention functions"
    if traits.counts_own_positions:
        return "takes no position ids"
    if (chunk := architecture.attention_chunk) is not None and longest > chunk:
        return f"attends in chunks of {chunk} tokens, and a sample may be longer"
    return None


def require_supported(
    model: PreTrainedModel, base: ModelConfig, options: ForwardOptions, longest: int, spans: bool
) -> None:
    """Refuse options that the model cannot run. `spans` says whether the objective has bidirectional spans."""
    name, architecture, traits = base.name_or_path, Architecture(model.config), ModelTraits(model)
    if architecture.is_wrapper and traits.head is None:
        raise UserError(f"{name} is a {model.config.model_type} model, which has no language model's head to train.")
    if options.planned_attention and (obstacle := planned_obstacle(model, longest)):
        raise UserError(f"{name} {obstacle}. {OWN_ATTENTION}")
    if spans and traits.is_recurrent:
        raise UserError(f"{name} has recurrent layers, which cannot read a span bidirectionally. Add objective=sft.")
    if options.left_padded and not options.planned_attention and architecture.scales_queries_by_index:
        raise UserError(f"{name} scales each query by its index in the row. Add collator.padding_side=right.")
    if options.chunked_head and (outside := traits.outside_chunked_head):
        raise UserError(f"{name}'s head has parameters of its own, such as {outside[0]}. Add model.head=stock.")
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


def require_divisible_experts(model: PreTrainedModel, base: ModelConfig, ep: int) -> None:
    layers = ModelTraits(model).experts.values()
    if not layers or any(list(child.parameters()) for experts in layers for child in experts.children()):
        raise UserError(f"{base.name_or_path} has no fused experts that can be divided over ranks. Add parallel.ep=1.")
    if (count := math.gcd(*map(expert_count, layers))) % ep:
        raise UserError(
            f"parallel.ep={ep} does not divide the {count} experts of a layer. Add parallel.ep={math.gcd(count, ep)}."
        )


def require_embeddings(config: PreTrainedConfig, largest_id: int) -> None:
    if largest_id >= (vocabulary := Architecture(config).vocabulary):
        raise UserError(
            f"The data has token id {largest_id}, and the model has only {vocabulary} embeddings. "
            "Set model.tokenizer to the model's own tokenizer."
        )


def require_positions(config: PreTrainedConfig, longest: int, collator: CollatorConfig, cp: int) -> None:
    """Check the longest sample against RoPE's limits and the context. `max_tokens` is None until it is chosen."""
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
