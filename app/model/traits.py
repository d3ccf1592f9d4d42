"""This module tells what Spanloom needs to know of a model family, and is the only one to infer it from names.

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

from app.batching.costs import ModelSizes, TowerSizes
from app.batching.images import ImageAttention
from app.compat import layers as mixers
from app.compat.models import can_replace_attention, decoder_layer_classes

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
# What a config calls the layers that a convolution or a scan mixes, alone or beside attention.
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
_FEED_FORWARD_LAYERS = {"mlp", "moe"}
SCORER_SUFFIX = "ForSequenceClassification"
SCORE_HEAD = "score"
_PER_LAYER_TABLE = ".embed_tokens_per_layer"
# Some models read the weights of these linear layers without calling them, which would bypass an adapter.
# An indexer gets no gradient.
_READ_DIRECTLY = re.compile(r"(^|\.)(mamba|router|indexer)\.|\.gate$|\.mixer\.(out|dt|x)_proj$")
# These choose experts or keys, so that a small error in them changes the result by much.
_ROUTES = re.compile(r"(^|\.)(router|indexer)(\.|$)|gate(\.base_layer)?$")
# Qwen keeps its projectors inside the vision tower, under these names.
_INNER_PROJECTOR = re.compile(r"merger|deepstack_merger_list\.\d+")


class RecurrentLayer(NamedTuple):
    width: int
    """The width is the sum of the output sizes of the mixer's projections."""
    scans: bool
    """This is true if a scan follows the convolution."""


class Architecture:
    def __init__(self, config: PreTrainedConfig) -> None:
        self._text = config.get_text_config()  # the language model's, inside any multimodal wrapper
        self._config = config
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
    def is_scorer(self) -> bool:
        """Tell whether the model is a reward model or a classifier, whose head gives scores and not tokens."""
        return any(name.endswith(SCORER_SUFFIX) for name in self._config.architectures or ())

    @property
    def other_mixers(self) -> set[str]:
        """Return the layer types that mix tokens by anything but full, sliding-window or chunked attention."""
        return self._mixers - _ATTENTION_LAYERS

    @property
    def sliding_window(self) -> int | None:
        if self._mixers and "sliding_attention" not in self._mixers:
            return None
        if not getattr(self._text, "use_sliding_window", True):
            return None
        return self._largest("sliding_window") or None

    @property
    def attention_chunk(self) -> int | None:
        return self._largest("attention_chunk_size") if "chunked_attention" in self._mixers else None

    @property
    def selects_keys(self) -> bool:
        """Return whether an indexer picks the keys that each query sees."""
        return bool(self._largest("index_topk"))

    @property
    def scales_queries_by_index(self) -> bool:
        return bool(getattr(self._text, "attn_temperature_tuning", False))

    @property
    def bidirectional_setting(self) -> str | None:
        """Return the setting that lets a text token see later ones, if there is one."""
        if getattr(self._text, "is_causal", None) is False:
            return "is_causal=false"
        both_ways = getattr(self._text, "use_bidirectional_attention", None)
        return f"use_bidirectional_attention={both_ways}" if both_ways in (True, "all") else None

    @property
    def image_attention(self) -> ImageAttention:
        """The start-up check refuses a family whose images attend in another way than this says."""
        if self._config.model_type == "gemma3":
            return ImageAttention.all_layers
        both_ways = getattr(self._text, "use_bidirectional_attention", None)
        return ImageAttention.sliding_layers if both_ways == "vision" else ImageAttention.no_layers

    @property
    def context(self) -> int:
        return max(getattr(self._text, "max_position_embeddings", None) or 0, 0) or sys.maxsize

    @property
    def has_rope(self) -> bool:
        return bool(getattr(self._text, "rope_parameters", None))

    @property
    def rope_limits(self) -> dict[str, int]:
        """Map each kind of RoPE whose frequencies follow a call's largest position to the length where that begins."""
        rope, limits = getattr(self._text, "rope_parameters", None) or {}, {}
        for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
            if parameters.get("rope_type") == "dynamic":
                limits["dynamic"] = self.context
            elif parameters.get("rope_type") == "longrope":
                limits["longrope"] = parameters.get("original_max_position_embeddings", self.context)
        return limits

    @property
    def safe_width(self) -> int:
        """Return the widest row in which padding may continue its sample's positions without changing the result."""
        return min([self.context, *self.rope_limits.values()])

    def largest_budget(self, longest: int) -> int | None:
        """Return the token budget that keeps a sample past RoPE's limit alone in its micro-batch, if one is needed."""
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
        """Return the vendor's coefficient for an MoE's load-balancing loss, or None if the model has no such loss."""
        return getattr(self._text, "router_aux_loss_coef", None)

    @property
    def asks_for_aux_loss(self) -> bool:
        return bool(getattr(self._text, "output_router_logits", False))

    def _largest(self, name: str) -> Any:
        """Return a setting or, if the config refuses because it differs between layers, its largest value."""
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
    """Each trait is looked up when it is asked for, since an adapter replaces some of the modules."""

    model: PreTrainedModel

    @property
    def backbone(self) -> nn.Module:
        """Return the module that maps token ids to the last hidden states. In a wrapper it is the language model's."""
        if not Architecture(self.model.config).is_wrapper:
            return self.model.base_model
        embeddings, models = self.embeddings, (m for m in self.model.modules() if isinstance(m, PreTrainedModel))
        return [model for model in models if any(module is embeddings for module in model.modules())][-1]

    @property
    def embeddings(self) -> nn.Embedding:
        return self.model.get_input_embeddings()

    @property
    def is_scorer(self) -> bool:
        return Architecture(self.model.config).is_scorer

    @property
    def head(self) -> nn.Linear:
        return getattr(self.model, SCORE_HEAD) if self.is_scorer else self.model.get_output_embeddings()

    @property
    def _tables(self) -> tuple[nn.Module, nn.Module]:
        """Return the embeddings and the head. A scorer's head has no row for each token, so it has the first twice."""
        return self.embeddings, self.embeddings if self.is_scorer else self.head

    @property
    def head_bias(self) -> Tensor | None:
        return _unwrapped(self.head).bias

    @property
    def is_tied(self) -> bool:
        """Return whether the head and the embeddings share their weight."""
        return _table(self.embeddings) is _table(self.head)

    @property
    def outside_chunked_head(self) -> list[str]:
        """Return the names of the trained parameters that are in neither the backbone nor a plain linear head."""
        head = _unwrapped(self.head)
        known = {*self.backbone.parameters(), getattr(head, "weight", None), getattr(head, "bias", None)}
        known.update(self.vision_parameters)
        return [name for name, p in self.model.named_parameters() if p.requires_grad and p not in known]

    @property
    def vision_parts(self) -> dict[str, nn.Module]:
        """Return the vision tower and the modules that project its output, if the model was built with them."""
        return {name: self.model.get_submodule(name) for name in getattr(self.model, "vision_parts", ())}

    @property
    def vision_parameters(self) -> list[nn.Parameter]:
        return [parameter for part in self.vision_parts.values() for parameter in part.parameters()]

    @property
    def projectors(self) -> list[str]:
        """Return the names of the modules that map the tower's output to the language model's embeddings."""
        names: list[str] = []
        for path, part in self.vision_parts.items():
            inner = (f"{path}.{name}" for name, _ in part.named_modules() if _INNER_PROJECTOR.fullmatch(name))
            names += inner if isinstance(part, PreTrainedModel) else [path]
        return names

    @property
    def patch_embedding(self) -> Any:
        """Return the layer that reads an image's pixels."""
        parts = sorted(self.vision_parts.values(), key=lambda part: not isinstance(part, PreTrainedModel))
        return next(m for part in parts for m in part.modules() if isinstance(m, nn.Conv2d | nn.Conv3d | nn.Linear))

    @property
    def tower_sizes(self) -> TowerSizes | None:
        if not self.vision_parts:
            return None
        projecting = {p for name in self.projectors for p in self.model.get_submodule(name).parameters()}
        own, weight = [p for p in self.vision_parameters if p not in projecting], self.patch_embedding.weight
        trains = any(parameter.requires_grad for parameter in own)
        return TowerSizes(sum(p.numel() for p in own), weight.shape[0], weight.shape[1:].numel(), trains)

    @property
    def deepstack_layers(self) -> int:
        """Return after how many of the first decoder layers further embeddings of each image are added."""
        if "deepstack_visual_embeds" not in inspect.signature(self.backbone.forward).parameters:
            return 0
        return len(self.model.config.vision_config.deepstack_visual_indexes)

    @property
    def is_recurrent(self) -> bool:
        """Return whether a convolution or a scan mixes tokens in any layer."""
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
        """Return the kinds of layer that cannot follow a segment tree."""
        architecture = Architecture(self.model.config)
        unknown = architecture.other_mixers - (_RECURRENT_LAYERS if self.is_recurrent else set())
        if self.is_recurrent and self._defines(mixers.MAMBA1_SCAN):
            unknown.add("Mamba 1")
        return unknown | ({"indexed attention"} if architecture.selects_keys and not unknown else set())

    @property
    def has_replaceable_attention(self) -> bool:
        """A model with only recurrent layers counts too, since it has no attention to replace."""
        return self.is_only_recurrent or can_replace_attention(self.backbone)

    @property
    def takes_positions(self) -> bool:
        return "position_ids" in inspect.signature(self.model.forward).parameters

    @property
    def counts_own_positions(self) -> bool:
        """Return whether the model takes a token's position from its index in the row."""
        return not self.takes_positions and not self.is_only_recurrent

    @property
    def ignores_left_padding(self) -> bool:
        """Return whether left padding is harmless in `generate`, for a model that can follow a segment tree."""
        return not Architecture(self.model.config).scales_queries_by_index

    @property
    def ignores_inner_padding(self) -> bool:
        """Return whether padding after a shared prefix is harmless in `generate`.

        A window would count the padding, and a wrapper may keep its own positions.
        """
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
        """Return the names of the tensors that have a row for each token."""
        tables = {path: module for path, module in self.model.named_modules() if module in self._tables}
        return {f"{path}.{name}" for path, module in tables.items() for name, _ in module.named_parameters()}

    @property
    def table_names(self) -> tuple[str, str]:
        """Return the module names of the embeddings and of the head or, for a scorer, the first of them twice."""
        names = {module: name for name, module in self.model.named_modules()}
        embeddings, head = self._tables
        return names[embeddings], names[head]

    @property
    def per_layer_tables(self) -> list[str]:
        """Return the names of further embeddings that have a row for each token, as Gemma 4 has for its layers."""
        return [name for name, _ in self.model.named_modules() if name.endswith(_PER_LAYER_TABLE)]

    @property
    def all_tables(self) -> list[str]:
        return [*self.table_names, *self.per_layer_tables]

    def is_table(self, name: str) -> bool:
        """Tell whether a module is one of `all_tables`, without a walk through the whole model."""
        return name.endswith(_PER_LAYER_TABLE) or self.model.get_submodule(name) in self._tables

    def table_rows(self, name: str) -> int:
        return _table(self.model.get_submodule(name)).shape[0]

    @property
    def decoder_layers(self) -> list[nn.Module]:
        classes = decoder_layer_classes(self.model)
        return [module for module in self._outside_vision if type(module).__name__ in classes]

    @property
    def layer_matrices(self) -> list[nn.Parameter]:
        """Return the decoder layers' trained matrices, and the fused experts' stacks of them.

        Tables, convolutions' kernels, and biases or gains with a row for each head or expert are no such matrices.
        """
        classes = decoder_layer_classes(self.model)
        # FSDP gives a layer a subclass of its own class.
        layers = [m for m in self._outside_vision if any(kind.__name__ in classes for kind in type(m).__mro__)]
        found = []
        for module in (module for layer in layers for module in layer.modules()):
            kind = type(module).__name__
            for name, parameter in module.named_parameters(recurse=False):
                is_weight = name.endswith(("weight", "_lora_A", "_lora_B")) and not re.search("Norm|Embed", kind)
                is_matrix = (parameter.ndim == 2 and is_weight) or (parameter.ndim == 3 and "Experts" in kind)
                if is_matrix and parameter.requires_grad and min(parameter.shape[-2:]) > 1:
                    found.append(parameter)
        return list(dict.fromkeys(found))

    @property
    def _outside_vision(self) -> list[nn.Module]:
        """A tower's blocks are no layers to shard or recompute, since ranks call the tower unequally often."""
        inside = {module for part in self.vision_parts.values() for module in part.modules()}
        return [module for module in self.model.modules() if module not in inside]

    @property
    def outermost_layers(self) -> list[nn.Module]:
        """Return the layers that transformers marks for checkpointing or, if it marks none, the decoder layers."""
        marked = [module for module in self._outside_vision if isinstance(module, GradientCheckpointingLayer)]
        return _outermost(marked or self.decoder_layers)

    @property
    def can_recompute(self) -> bool:
        return bool(self.model.supports_gradient_checkpointing and self.outermost_layers)

    @property
    def linear_layers(self) -> list[str]:
        """Return the names of the language model's linear layers, without the head."""
        inside = set((self.backbone if Architecture(self.model.config).is_wrapper else self.model).modules())
        linear = {module for module in inside if isinstance(module, nn.Linear | Conv1D)}
        linear -= set(self.head.modules() if self.head else ())
        return [name for name, module in self.model.named_modules() if module in linear]

    @property
    def adaptable_layers(self) -> list[str]:
        """Return LoRA's default targets."""
        return [name for name in self.linear_layers if not _READ_DIRECTLY.search(name) and self.can_adapt(name)]

    def can_adapt(self, name: str) -> bool:
        """Some routers and grouped projections derive from Linear, and compute something else."""
        kind = type(self.model.get_submodule(name))
        return kind.forward in (nn.Linear.forward, Conv1D.forward) or not re.search("Router|Gat|Grouped", kind.__name__)

    @property
    def is_moe(self) -> bool:
        return _has_router(self.model)

    @property
    def has_fused_experts(self) -> bool:
        return any(parameter.ndim == 3 and "experts" in name for name, parameter in self.model.named_parameters())

    @property
    def experts(self) -> dict[str, nn.Module]:
        """Return each layer's fused experts by name, if they take a registered experts function. Llama 4's do not."""
        modules = self.model.named_modules()
        return {name: module for name, module in modules if {"has_gate", "is_transposed"} <= vars(module).keys()}

    @property
    def quantizable_weights(self) -> dict[nn.Module, list[str]]:
        """Return the frozen weights of the linear layers and experts. Routers and tied weights keep their precision."""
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
        """Return the layers' MLPs, experts and RMS norms, whose result for a token depends on that token alone."""

        def is_tokenwise(module: nn.Module) -> bool:
            name, dimensions = type(module).__name__, max((p.ndim for p in module.parameters()), default=0)
            is_plain = name.endswith("MLP") and dimensions < 3 and not _has_router(module)
            has_one_input = len(inspect.signature(type(module).forward).parameters) == 2
            return has_one_input and (is_plain or (name.endswith("RMSNorm") and dimensions < 2))

        inside = [module for layer in self.outermost_layers for module in layer.modules() if is_tokenwise(module)]
        return _outermost([*inside, *self.experts.values()])

    @property
    def has_qk_norm(self) -> bool:
        return any(".q_norm." in name for name, _ in self.backbone.named_parameters())

    @property
    def trains_head(self) -> bool:
        return any(parameter.requires_grad for parameter in self.head.parameters())


def _unwrapped(table: nn.Module) -> Any:
    """Return the stock module inside peft's wrapper for trained rows or for factors."""
    return getattr(table, "original_module", getattr(table, "base_layer", table))


def _table(module: nn.Module) -> Tensor:
    """Return the weight of the embeddings or the head, which is the module's largest parameter."""
    return max(_unwrapped(module).parameters(), key=lambda parameter: parameter.numel())


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {module for outer in modules for module in outer.modules() if module is not outer}
    return [module for module in dict.fromkeys(modules) if module not in inner]


def _has_router(module: nn.Module) -> bool:
    return any(re.search("router|expert", name) for name, _ in module.named_modules())


def expert_projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def expert_count(experts: nn.Module) -> int:
    """Return the number of a layer's experts on all ranks together."""
    return next(experts.parameters(recurse=False)).shape[0]


def query_scale(attention: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return a function from positions to the factor by which Llama 4's layers without RoPE scale their queries."""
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
