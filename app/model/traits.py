"""What Spanloom needs to know of a model family. This is the only module that infers it from names.

`Architecture` needs only the config, so it is known before any weights load. `ModelTraits` looks at the modules.
"""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from app.compat.models import decoder_layer_classes

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
_FEED_FORWARD_LAYERS = {"mlp", "moe"}
# Some models read the weights of these linear layers without calling them, which would bypass an adapter.
_READ_DIRECTLY = re.compile(r"(^|\.)(mamba|mixer|router)\.|\.gate$")


@dataclass(frozen=True)
class ModelSizes:
    """What one token passes through. An error here costs time or spoils an estimate, but never accuracy."""

    layers: int
    hidden: int
    queries: int
    keys: int
    inner: int
    """Of the MLP, or of all the experts that a token goes to."""
    experts: int
    """That a token goes to. 0 in a dense model."""
    vocabulary: int


class Architecture:
    def __init__(self, config: PreTrainedConfig) -> None:
        self._text = config.get_text_config()  # the language model's, inside any multimodal wrapper

    @property
    def sizes(self) -> ModelSizes:
        def size(name: str, otherwise: int) -> int:
            value = getattr(self._text, name, None)
            return value if isinstance(value, int) and value > 0 else otherwise

        hidden, heads = size("hidden_size", 1024), size("num_attention_heads", 1)
        head_dim, inner = size("head_dim", hidden // heads), size("intermediate_size", 4 * hidden)
        experts = size("num_experts_per_tok", 0)
        return ModelSizes(
            layers=size("num_hidden_layers", 1),
            hidden=hidden,
            queries=head_dim * heads,
            keys=head_dim * size("num_key_value_heads", heads),
            inner=experts * size("moe_intermediate_size", inner) if experts else inner,
            experts=experts,
            vocabulary=self.vocabulary,
        )

    @property
    def vocabulary(self) -> int:
        return self._text.vocab_size

    @property
    def other_mixers(self) -> set[str]:
        """The types of layer that mix tokens by anything but full or sliding-window attention."""
        return self._mixers - _ATTENTION_LAYERS

    @property
    def sliding_window(self) -> int | None:
        """If any layer uses one."""
        if self._mixers and "sliding_attention" not in self._mixers:
            return None
        if not getattr(self._text, "use_sliding_window", True):
            return None
        return getattr(self._text, "sliding_window", None) or None

    @property
    def context(self) -> int:
        return getattr(self._text, "max_position_embeddings", None) or sys.maxsize

    @property
    def has_rope(self) -> bool:
        return bool(getattr(self._text, "rope_parameters", None))

    @property
    def rope_limits(self) -> dict[str, int]:
        """The kinds of RoPE that choose their frequencies by the largest position in a call, and past which length."""
        rope, limits = getattr(self._text, "rope_parameters", None) or {}, {}
        for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
            if parameters.get("rope_type") == "dynamic":
                limits["dynamic"] = self.context
            elif parameters.get("rope_type") == "longrope":
                limits["longrope"] = parameters.get("original_max_position_embeddings", self.context)
        return limits

    @property
    def safe_width(self) -> int:
        """The widest row whose padding may take the positions after its sample's without changing the result."""
        return min([self.context, *self.rope_limits.values()])

    def largest_budget(self, longest: int) -> int | None:
        """The most tokens in a micro-batch, where a sample past RoPE's limit has to be alone in its own."""
        return min((limit for limit in self.rope_limits.values() if longest > limit), default=None)

    @property
    def logit_scale(self) -> float:
        def factor(name: str) -> float:
            return getattr(self._text, name, None) or 1.0

        return factor("logit_scale") * factor("lm_head_multiplier") / factor("logits_scaling")

    @property
    def logit_softcap(self) -> float | None:
        return getattr(self._text, "final_logit_softcapping", None)

    @property
    def caps_attention_scores(self) -> bool:
        return bool(getattr(self._text, "attn_logit_softcapping", None))

    @property
    def aux_loss_weight(self) -> float | None:
        """The vendor's weight for an MoE's auxiliary load-balancing loss. None if the model has no such loss."""
        return getattr(self._text, "router_aux_loss_coef", None)

    @property
    def asks_for_aux_loss(self) -> bool:
        return bool(getattr(self._text, "output_router_logits", False))

    @property
    def _mixers(self) -> set[str]:
        kinds = getattr(self._text, "layer_types", None) or getattr(self._text, "layers_block_type", None) or []
        return set(kinds) - _FEED_FORWARD_LAYERS


@dataclass(frozen=True)
class ModelTraits:
    """Each is looked up when asked for, since an adapter replaces some of the modules."""

    model: PreTrainedModel

    @property
    def backbone(self) -> nn.Module:
        """From token ids to the last hidden states."""
        return self.model.base_model

    @property
    def embeddings(self) -> nn.Embedding:
        return self.model.get_input_embeddings()

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    @property
    def head_bias(self) -> Tensor | None:
        return getattr(self.head, "original_module", self.head).bias  # peft wraps a head that has trained rows

    @property
    def token_tables(self) -> set[str]:
        """The names of the tensors that have a row for each token."""
        modules = (
            (path, module) for path, module in self.model.named_modules() if module in (self.embeddings, self.head)
        )
        return {f"{path}.{name}" for path, module in modules for name, _ in module.named_parameters()}

    @property
    def decoder_layers(self) -> list[nn.Module]:
        classes = decoder_layer_classes(self.model)
        return [module for module in self.model.modules() if type(module).__name__ in classes]

    @property
    def outermost_layers(self) -> list[nn.Module]:
        """Those that transformers marks for checkpointing or, in a model that marks none, the decoder layers."""
        marked = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        layers = marked or self.decoder_layers
        inner = {module for layer in layers for module in layer.modules() if module is not layer}
        return [layer for layer in layers if layer not in inner]

    @property
    def can_recompute(self) -> bool:
        return bool(self.model.supports_gradient_checkpointing and self.outermost_layers)

    @property
    def linear_layers(self) -> list[str]:
        """The names of all but the head."""
        head, named = self.head, self.model.named_modules()
        return [name for name, module in named if isinstance(module, nn.Linear | Conv1D) and module is not head]

    @property
    def adaptable_layers(self) -> list[str]:
        """LoRA's default targets."""
        return [name for name in self.linear_layers if not _READ_DIRECTLY.search(name)]

    @property
    def has_fused_experts(self) -> bool:
        return any(parameter.ndim == 3 and "experts" in name for name, parameter in self.model.named_parameters())

    @property
    def has_qk_norm(self) -> bool:
        return any(".q_norm." in name for name, _ in self.model.named_parameters())

    @property
    def trains_head(self) -> bool:
        return any(parameter.requires_grad for parameter in self.head.parameters())


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Group tensor names by decoder layer. Those that transformers may fuse or split stay together."""
    groups: dict[str, list[str]] = {}
    for name in names:
        number = re.search(r"(?:^|\.)(\d+)\.", name)
        groups.setdefault(number[1] if number else "", []).append(name)
    return list(groups.values())
