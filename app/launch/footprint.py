"""A rank's memory and traffic, estimated from a model's shape. benchmarks/footprint.py compares it with real runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from app.batching.microbatch import MicroBatch
from app.config import Optimizer
from app.config.execution import MemorySettings
from app.config.resolved import ResolvedConfig
from app.config.routes import Routes
from app.launch.activations import Activations
from app.model.experts.function import DEQUANTIZED_AT_ONCE
from app.model.nf4 import count_parameters
from app.model.traits import Architecture, ModelTraits
from app.training.adam8bit import state_bytes
from app.training.build import route_candidates

# Python and the libraries on a CPU, as measured. The CUDA context and NCCL's buffers are guesses.
_RUNTIME, _NCCL = {"cpu": 0.5 * 2**30, "cuda": 2**30}, 2**30


@dataclass(frozen=True)
class RankLoad:
    """One rank's part of one step."""

    micro_batches: int
    tokens: int
    """In its largest micro-batch, as are the next two."""
    targets: int
    keys: int
    """Gathered at once for attention, from a shared prefix or another rank."""
    sent: int
    """Tokens whose keys and values it sends, in all of its micro-batches."""
    all_tokens: int = 0
    """In all of its micro-batches."""

    @classmethod
    def of(cls, passes: Sequence[Sequence[MicroBatch]]) -> "RankLoad":
        plans = [batch.plan for batches in passes for batch in batches]
        return cls(
            micro_batches=len(plans),
            tokens=max(sum(batch.input_ids.numel() for batch in batches) for batches in passes),
            targets=max(sum(len(batch.targets.tokens) for batch in batches) for batches in passes),
            keys=max(0 if plan.self_contained else call.key_count for plan in plans for call in plan.calls),
            sent=sum(sum(plan.exchange.send_counts) for plan in plans if plan.exchange),
            all_tokens=sum(batch.input_ids.numel() for batches in passes for batch in batches),
        )


@dataclass(frozen=True)
class _Weights:
    """The size of some parameters."""

    trained: int
    """In values."""
    frozen: int
    """In bytes, as they are held."""

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> "_Weights":
        own = set(parameters)
        return cls(sum(p.numel() for p in own if p.requires_grad), sum(p.nbytes for p in own if not p.requires_grad))

    def gathered(self, value_bytes: int) -> int:
        """As the forward pass uses them."""
        return value_bytes * self.trained + self.frozen


class Footprint:
    """In bytes. The model may be on the meta device."""

    def __init__(self, model: PreTrainedModel, config: ResolvedConfig, device: str) -> None:
        spec, topology, optimizer = config.model, config.topology, config.optimizer.name
        traits = ModelTraits(model)
        routes = route_candidates(model, config, torch.device(device)).fastest
        self.routes = Routes(**routes)
        """The routes that the run takes if all pass their proofs."""
        self.plans_attention = "attention" in routes
        self._topology, self._device, self._sizes = topology, device, Architecture(model.config).sizes
        self._bytes = 2 if spec.bf16 else 4
        self.activations = Activations(model, spec, device, self.routes)
        self.trained, frozen = count_parameters(model)
        self.total = self.trained + frozen

        split = {p for experts in traits.experts.values() for p in experts.parameters() if topology.ep > 1}
        layers = [set(layer.parameters()) for layer in traits.decoder_layers] or [set()]
        largest = max(layers, key=lambda own: sum(p.numel() for p in own))
        self._all, self._experts = _Weights.of(model.parameters()), _Weights.of(split)
        self._root = _Weights.of(set(model.parameters()).difference(*layers))
        self._layer, self._layer_experts = _Weights.of(largest - split), _Weights.of(largest & split)
        self._moe_layers = len(traits.experts)

        trained = (p for p in model.parameters() if p.requires_grad)
        self._state = sum(map(state_bytes, trained)) if optimizer is Optimizer.adamw8bit else 8 * self.trained
        self._dequantized = self._bytes * _dequantized_at_once(model)
        widened = 4 * self._sizes.vocabulary * self._sizes.hidden + 2 * self._whole_layer() if spec.bf16 else 0
        # A layer's proof holds its fp32 weights, a working copy, and the route's and the reference's gradients.
        trained_in_layer = self._layer.trained + self._layer_experts.trained / topology.ep
        self._checking = max(widened, 4 / self._bytes * self._whole_layer() + 12 * trained_in_layer)

    def memory(self, load: RankLoad, settings: MemorySettings) -> dict[str, float]:
        """At a step's peak, by use."""
        shards = self._topology.shards
        gradients = 4 * self.trained / shards
        passing = self.activations.on_device(load.tokens, load.targets, load.keys, settings)
        if load.micro_batches == 1:
            # The only backward pass frees activations as it makes gradients.
            freed = sum(passing.values())
            if settings.activation_checkpointing:  # but the first layer is recomputed when nearly all gradients exist
                one_layer = replace(settings, offload=True, recomputed_layers=None, keeps_attention=False)
                freed -= self.activations.on_device(load.tokens, load.targets, load.keys, one_layer)["activations"]
            gradients = max(gradients - freed, 0)
        return {
            "weights": (4 * self.trained + self._all.frozen) / shards,
            "optimizer": self._state / shards,
            "gradients": gradients,
            **passing,
            "working copies of weights": self._copies() + self._dequantized,
            "runtime": self._runtime(),
        }

    def start_up(self) -> float:
        """Return the peak of the start-up check, which holds the head or one layer in fp32 before step 1."""
        weights = (4 * self.trained + self._all.frozen) / self._topology.shards
        return weights + self._copies() + self._checking + 2 * self._dequantized + self._runtime()

    def checkpoint(self) -> float:
        return 4 * self.trained + self._state

    def traffic(self, load: RankLoad, recomputed_share: float = 0) -> dict[str, float]:
        """What the rank sends in a step, and so also receives, with ring collectives."""
        sizes, topology, ep = self._sizes, self._topology, self._topology.ep
        copies = topology.world_size // topology.shards
        # Of each tensor, the part that a rank needs and other ranks hold.
        others, of_experts = 1 - 1 / topology.shards, 1 / ep - 1 / topology.shards
        experts = self._experts.gathered(self._bytes)
        # For each pass. The root's stay between its forward and its backward half.
        gathered = others * (2 * (self._all.gathered(self._bytes) - experts) - self._root.gathered(self._bytes))
        scattered = others * (self.trained - self._experts.trained) + of_experts * self._experts.trained
        if self._device == "cpu":
            scattered *= 2  # gloo scatters a sum by giving every rank all of it
        # A token goes to each of its experts and comes back, as does its gradient.
        journeys = (4 + 2 * recomputed_share) * self._moe_layers * sizes.experts * (1 - 1 / ep)
        return {
            "weights": load.micro_batches * (gathered + 2 * of_experts * experts),
            "gradients": 4 * load.micro_batches * scattered + 8 * self.trained * (1 - 1 / copies) / topology.shards,
            # Keys and values go out, go out again for the backward pass, and come back as gradients.
            "keys and values": 3 * load.sent * sizes.layers * 2 * sizes.keys * self._bytes,
            "tokens, to their experts": journeys * load.all_tokens * sizes.hidden * self._bytes,
        }

    def _runtime(self) -> float:
        return _RUNTIME[self._device] + (_NCCL if self._device == "cuda" and self._topology.world_size > 1 else 0)

    def _whole_layer(self) -> float:
        return self._layer.gathered(self._bytes) + self._layer_experts.gathered(self._bytes) / self._topology.ep

    def _copies(self) -> float:
        if not self._topology.sharded:
            return 2 * self.trained if self._bytes == 2 else 0
        # The root, this layer and the next are whole, as is one layer's gradient, before and after its cast.
        trained = self._layer.trained + self._layer_experts.trained / self._topology.ep
        return self._root.gathered(self._bytes) + 2 * self._whole_layer() + (self._bytes + 4) * trained


def _dequantized_at_once(model: PreTrainedModel) -> int:
    """The most values: those of one linear layer, or of a few experts."""
    codes = [parameter for name, parameter in model.named_parameters() if name.endswith("_codes")]
    return max((min(2 * p.numel(), DEQUANTIZED_AT_ONCE) if p.ndim == 3 else 2 * p.numel() for p in codes), default=0)
