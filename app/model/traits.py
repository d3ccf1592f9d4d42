"""What Spanloom needs to know of a model family. This is the only module that infers it from names.

`Architecture` needs only the config, so it is known before any weights load. `ModelTraits` looks at the modules.
"""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from app.compat import mixers
from app.compat.models import can_replace_attention, decoder_layer_classes

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
# What a config calls the layers that a convolution or a scan mixes, alone or beside attention.
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
_FEED_FORWARD_LAYERS = {"mlp", "moe"}
# Some models read the weights of these linear layers without calling them, which would bypass an adapter.
# An indexer gets no gradient.
_READ_DIRECTLY = re.compile(r"(^|\.)(mamba|router|indexer)\.|\.gate$|\.mixer\.(out|dt|x)_proj$")
# These choose experts or keys, so that a small error in them changes the result by much.
_ROUTES = re.compile(r"(^|\.)(router|indexer)(\.|$)|gate(\.base_layer)?$")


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


class RecurrentLayer(NamedTuple):
    width: int
    """The outputs of all of its mixer's projections."""
    scans: bool
    """Whether a scan follows the convolution."""


class Architecture:
    def __init__(self, config: PreTrainedConfig) -> None:
        self._text = config.get_text_config()  # the language model's, inside any multimodal wrapper
        self.is_wrapper = self._text is not config

    @property
    def sizes(self) -> ModelSizes:
        def size(name: str, otherwise: int) -> int:
            value = self._largest(name)
            return value if isinstance(value, int) and value > 0 else otherwise

        hidden, heads = size("hidden_size", 1024), size("num_attention_heads", 1)
        head_dim, inner = size("head_dim", hidden // heads), size("intermediate_size", 4 * hidden)
        experts = size("num_experts_per_tok", 0)
        shared = size("shared_expert_intermediate_size", size("n_shared_experts", 0) * size("moe_intermediate_size", 0))
        return ModelSizes(
            layers=size("num_hidden_layers", 1),
            hidden=hidden,
            queries=head_dim * heads,
            keys=head_dim * size("num_key_value_heads", heads),
            inner=experts * size("moe_intermediate_size", inner) + shared if experts else inner,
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
        return self._largest("sliding_window") or None

    @property
    def attention_chunk(self) -> int | None:
        """If any layer attends only within chunks."""
        return self._largest("attention_chunk_size") if "chunked_attention" in self._mixers else None

    @property
    def selects_keys(self) -> bool:
        """Whether an indexer picks the keys that each query sees."""
        return bool(self._largest("index_topk"))

    @property
    def scales_queries_by_index(self) -> bool:
        return bool(getattr(self._text, "attn_temperature_tuning", False))

    @property
    def bidirectional_setting(self) -> str | None:
        """The setting that lets a text token see later ones, if there is one."""
        if getattr(self._text, "is_causal", None) is False:
            return "is_causal=false"
        both_ways = getattr(self._text, "use_bidirectional_attention", None)
        return f"use_bidirectional_attention={both_ways}" if both_ways in (True, "all") else None

    @property
    def context(self) -> int:
        return max(getattr(self._text, "max_position_embeddings", None) or 0, 0) or sys.maxsize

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
        names = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        return next(filter(None, (getattr(self._text, name, None) for name in names)), None)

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

    def _largest(self, name: str) -> Any:
        """A setting that may differ from layer to layer, in which case the config refuses to give it."""
        try:
            return getattr(self._text, name, None)
        except (RuntimeError, ValueError):
            return max(getattr(layer, name, None) or 0 for layer in self._text.per_layer_config)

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
        """From token ids to the last hidden states. In a wrapper, that is the language model's own."""
        if not Architecture(self.model.config).is_wrapper:
            return self.model.base_model
        embeddings, models = self.embeddings, (m for m in self.model.modules() if isinstance(m, PreTrainedModel))
        return [model for model in models if any(module is embeddings for module in model.modules())][-1]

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
    def outside_chunked_head(self) -> list[str]:
        """The trained parameters that neither the backbone nor a plain linear head has."""
        head = getattr(self.head, "original_module", self.head)
        known = {*self.backbone.parameters(), getattr(head, "weight", None), getattr(head, "bias", None)}
        return [name for name, p in self.model.named_parameters() if p.requires_grad and p not in known]

    @property
    def is_recurrent(self) -> bool:
        """Whether a convolution or a scan mixes tokens in any layer."""
        has_convolution = any(isinstance(module, nn.Conv1d) for module in self.backbone.modules())
        return has_convolution and self._defines(mixers.CONVOLUTION)

    @property
    def recurrent_layers(self) -> list[RecurrentLayer]:
        found = []
        for mixer in self.backbone.modules():
            if any(isinstance(child, nn.Conv1d) for child in mixer.children()):
                linear = [getattr(child, "base_layer", child) for child in mixer.children()]
                width = sum(getattr(layer, "out_features", 0) for layer in linear)
                scans = any(name.endswith(("A_log", "dt_bias")) for name, _ in mixer.named_parameters())
                found.append(RecurrentLayer(width, scans))
        return found

    @property
    def unknown_mixers(self) -> set[str]:
        """The kinds of layer that cannot follow a segment tree."""
        architecture = Architecture(self.model.config)
        unknown = architecture.other_mixers - (_RECURRENT_LAYERS if self.is_recurrent else set())
        if self.is_recurrent and self._defines(mixers.MAMBA1_SCAN):
            unknown.add("Mamba 1")
        return unknown | ({"indexed attention"} if architecture.selects_keys and not unknown else set())

    @property
    def has_replaceable_attention(self) -> bool:
        """Or none at all, beside its recurrent layers."""
        return self.is_only_recurrent or can_replace_attention(self.backbone)

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in inspect.signature(self.model.forward).parameters

    @property
    def counts_own_positions(self) -> bool:
        """Whether it takes a token's position from its index in the row."""
        return not self.takes_positions and not self.is_only_recurrent

    @property
    def ignores_left_padding(self) -> bool:
        """In transformers' `generate`, for a model that can follow a segment tree."""
        return not Architecture(self.model.config).scales_queries_by_index

    @property
    def ignores_inner_padding(self) -> bool:
        """The same for padding after a prefix. A window would count it, and a wrapper may keep its own positions."""
        architecture = Architecture(self.model.config)
        sees_all_keys = not (architecture.sliding_window or architecture.attention_chunk or self.is_recurrent)
        return self.ignores_left_padding and self.takes_positions and sees_all_keys and not architecture.is_wrapper

    @property
    def is_only_recurrent(self) -> bool:
        return self.is_recurrent and not any("Attention" in type(m).__name__ for m in self.backbone.modules())

    def _defines(self, function: str) -> bool:
        return any(hasattr(file, function) for file in mixers.modeling_files(self.backbone))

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
        return _outermost(marked or self.decoder_layers)

    @property
    def can_recompute(self) -> bool:
        return bool(self.model.supports_gradient_checkpointing and self.outermost_layers)

    @property
    def linear_layers(self) -> list[str]:
        """The names of all but the head and, in a wrapper, those outside the language model."""
        inside = set((self.backbone if Architecture(self.model.config).is_wrapper else self.model).modules())
        linear = {module for module in inside if isinstance(module, nn.Linear | Conv1D)}
        linear -= set(self.head.modules() if self.head else ())
        return [name for name, module in self.model.named_modules() if module in linear]

    @property
    def adaptable_layers(self) -> list[str]:
        """LoRA's default targets."""
        return [name for name in self.linear_layers if not _READ_DIRECTLY.search(name) and self.can_adapt(name)]

    def can_adapt(self, name: str) -> bool:
        """Some routers and grouped projections derive from Linear, and compute something else."""
        kind = type(self.model.get_submodule(name))
        return kind.forward in (nn.Linear.forward, Conv1D.forward) or not re.search("Router|Gat|Grouped", kind.__name__)

    @property
    def has_fused_experts(self) -> bool:
        return any(parameter.ndim == 3 and "experts" in name for name, parameter in self.model.named_parameters())

    @property
    def experts(self) -> dict[str, nn.Module]:
        """By name, each layer's fused experts, if they take a registered experts function. Llama 4's do not."""
        modules = self.model.named_modules()
        return {name: module for name, module in modules if {"has_gate", "is_transposed"} <= vars(module).keys()}

    @property
    def quantizable_weights(self) -> dict[nn.Module, list[str]]:
        """The frozen weights of the linear layers and the experts. Routers and tied weights keep their precision."""
        holders = Counter(parameter for _, parameter in self.model.named_parameters(remove_duplicate=False))
        linear, found = {name for name in self.linear_layers if not _ROUTES.search(name) and self.can_adapt(name)}, {}
        for path, module in self.model.named_modules():
            dimensions = 2 if path in linear else 3 if "Experts" in type(module).__name__ else None
            own = module.named_parameters(recurse=False)
            if names := [n for n, p in own if p.ndim == dimensions and not p.requires_grad and holders[p] == 1]:
                found[module] = names
        return found

    @property
    def tokenwise_modules(self) -> list[nn.Module]:
        """The layers' MLPs, experts and RMS norms, whose result for each token depends on that token alone."""

        def is_tokenwise(module: nn.Module) -> bool:
            name, dimensions = type(module).__name__, max((p.ndim for p in module.parameters()), default=0)
            is_plain = name.endswith("MLP") and dimensions < 3 and not _has_router(module)
            has_one_input = len(inspect.signature(type(module).forward).parameters) == 2
            return has_one_input and (is_plain or (name.endswith("RMSNorm") and dimensions < 2))

        inside = [module for layer in self.outermost_layers for module in layer.modules() if is_tokenwise(module)]
        return _outermost([*inside, *self.experts.values()])

    @property
    def has_qk_norm(self) -> bool:
        return any(".q_norm." in name for name, _ in self.model.named_parameters())

    @property
    def trains_head(self) -> bool:
        return any(parameter.requires_grad for parameter in self.head.parameters())


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {module for outer in modules for module in outer.modules() if module is not outer}
    return [module for module in dict.fromkeys(modules) if module not in inner]


def _has_router(module: nn.Module) -> bool:
    return any(re.search("router|expert", name) for name, _ in module.named_modules())


def expert_projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_count(experts: nn.Module) -> int:
    """On all ranks together."""
    return next(experts.parameters(recurse=False)).shape[0]


def query_scale(attention: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """From positions to the factor by which Llama 4's layers without RoPE multiply their queries."""
    layer: Any = attention
    if not getattr(layer, "attn_temperature_tuning", False) or layer.use_rope:
        return None
    return lambda positions: 1 + layer.attn_scale * torch.log1p((positions + 1) // layer.floor_scale)


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Group tensor names by decoder layer. Those that transformers may fuse or split stay together."""
    groups: dict[str, list[str]] = {}
    for name in names:
        number = re.search(r"(?:^|\.)(\d+)\.", name)
        groups.setdefault(number[1] if number else "", []).append(name)
    return list(groups.values())
