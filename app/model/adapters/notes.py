"""This module says what an adapter leaves frozen, how its merge differs from the base, and how to serve it."""

from transformers import PreTrainedModel

from app.config import LoraConfig
from app.config.adapters import MERGE_FIRST
from app.messages import UserError, say, warn
from app.model.adapters.layout import AdapterLayout, layout_of
from app.model.adapters.lora import require_mergeable
from app.model.traits import ModelTraits


def describe_adapter(model: PreTrainedModel, lora: LoraConfig) -> None:
    """Print the notes for a run that trains this adapter, and refuse a merge that could not be made at its end."""
    layout: AdapterLayout = model.adapter_layout
    traits = ModelTraits(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"The adapter in {layout.folder} has nothing for the language model to train. {MERGE_FIRST}")
    if lora.merge:
        require_mergeable(layout, model, layout.layers)
    trains_experts = any(
        own.ndim == 3 and own.requires_grad for name, own in model.named_parameters() if "experts" in name
    )
    if traits.has_fused_experts and not trains_experts:
        fix = " To adapt them too, add lora.experts=true." if traits.experts and not lora.start_from else ""
        warn(f"The model's experts are fused tensors, not linear layers, so they get no adapter and stay frozen.{fix}")
    if layout.dora:
        say(
            "DoRA takes the norms of each adapted weight in every pass, and has no fused route. It is slower than LoRA."
        )
    if layout.has_towers:
        say("The adapter's part for images or audio is not trained, and is exported as it is.")
    if layout.folder is not None and any(parameter.requires_grad for parameter in traits.vision_parameters):
        say("The adapter has a part for images, which trains with the rest of it.")
    if layout.untied:
        say("The adapter trains the tied head apart from the embeddings, so a merged model has a head of its own.")
    if advice := serving_advice(model):
        warn(advice)


def serving_advice(model: PreTrainedModel) -> str | None:
    """Return how to serve an adapter of which vLLM would ignore or refuse a part, or None if it takes all of it."""
    if (layout := layout_of(model)) is None:
        return None
    sizes = {*layout.layers.values(), *layout.parameters.values()}
    obstacles = {
        "does not load a DoRA adapter": layout.dora,
        "does not load an adapter that has trained token rows": layout.rows,
        "loads an adapter on kv_b_proj and never applies it": any(
            name.endswith(".kv_b_proj") for name in layout.layers
        ),
        "reads peft's layout for fused experts in only some model classes": layout.parameters,
        "takes no whole tensors or biases from an adapter": (
            layout.whole_modules or layout.replaced or layout.lora_bias or layout.bias != "none"
        ),
        "scales every layer alike, whatever rank_pattern and alpha_pattern say": (
            any(layout.scaling(size) != layout.scaling(layout.usual) for size in sizes)
        ),
    }
    if not (found := [obstacle for obstacle, applies in obstacles.items() if applies]):
        return None
    return f"vLLM {', and '.join(found)}. Serve the merged model (lora.merge=true), and not the adapter."
