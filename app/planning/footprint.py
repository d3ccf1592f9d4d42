"""This module estimates a rank's memory and traffic from a model's shape. benchmarks/footprint.py checks it on runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from app.batching.microbatch import MicroBatch
from app.config import Optimizer
from app.config.execution import MemorySettings, Routes
from app.model.experts.function import DEQUANTIZED_AT_ONCE
from app.model.traits import Architecture, ModelTraits
from app.model.weights.quantize_nf4 import count_parameters
from app.planning.activations import Activations, ImageActivations
from app.training.adam8bit import state_bytes
from app.training.job import Job, Setup
from app.training.muon import workspace_bytes
from app.training.optimizer import muon_matrices

# The size of Python and the libraries on a CPU is measured. Those of the CUDA context and NCCL's buffers are guesses.
_RUNTIME, _NCCL = {"cpu": 0.5 * 2**30, "cuda": 2**30}, 2**30


@dataclass(frozen=True)
class RankLoad:
    """A load describes one rank's part of one step. `tokens`, `targets` and `keys` are those of its largest pass."""

    micro_batches: int
    tokens: int
    targets: int
    keys: int
    """Attention gathers this many keys at once, from a shared prefix or another rank."""
    sent: int
    """The rank sends the keys and values of this many tokens, over all of its micro-batches."""
    all_tokens: int = 0
    """The rank computes this many tokens, over all of its micro-batches."""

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
    trained: int
    """The trained parameters are counted in elements."""
    frozen: int
    """The frozen parameters are counted in bytes, as they are stored."""

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> "_Weights":
        own = set(parameters)
        return cls(sum(p.numel() for p in own if p.requires_grad), sum(p.nbytes for p in own if not p.requires_grad))

    def gathered(self, value_bytes: int) -> int:
        """Return the bytes that the parameters take when they are gathered for the forward pass."""
        return value_bytes * self.trained + self.frozen


class Footprint:
    """All sizes are in bytes. The model may be on the meta device."""

    def __init__(self, setup: Setup, device: str) -> None:
        model, config = setup.shape, setup.config
        spec, topology, optimizer = config.model, config.topology, config.optimizer.name
        traits = ModelTraits(model)
        routes = setup.route_candidates(model, torch.device(device)).fastest
        self.routes = Routes(**routes)
        """The run takes these routes if all of them pass their proofs."""
        self.plans_attention = "attention" in routes
        self._topology, self._device, self._sizes = topology, device, Architecture(model.config).sizes
        self._bytes = 2 if spec.bf16 else 4
        self.activations = Activations(setup, device, self.routes)
        self._images = ImageActivations(setup) if isinstance(setup, Job) and setup.processor else None
        self._frozen_models = sum(Footprint(own, device).when_frozen() for own in setup.frozen_setups().values())
        self.trained, frozen = count_parameters(model)
        self.total = self.trained + frozen

        split = {p for experts in traits.experts.values() for p in experts.parameters() if topology.ep > 1}
        layers = [set(layer.parameters()) for layer in traits.decoder_layers] or [set()]
        largest = max(layers, key=lambda own: sum(p.numel() for p in own))
        self._all, self._experts = _Weights.of(model.parameters()), _Weights.of(split)
        self._root = _Weights.of(set(model.parameters()).difference(*layers))
        self._layer, self._layer_experts = _Weights.of(largest - split), _Weights.of(largest & split)
        self._trained_in_layer = self._layer.trained + self._layer_experts.trained / topology.ep
        self._moe_layers = len(traits.experts)

        trained = (p for p in model.parameters() if p.requires_grad)
        self._state = sum(map(state_bytes, trained)) if optimizer is Optimizer.adamw8bit else 8 * self.trained
        matrices = muon_matrices(model, config.optimizer)
        self._state -= 4 * sum(p.numel() for p in matrices)  # Muon has one moment, where Adam has two
        self._updating = max((workspace_bytes(p, topology.shards) for p in matrices), default=0)
        self._dequantized = self._bytes * _dequantized_at_once(model)
        widened = 4 * self._sizes.vocabulary * self._sizes.hidden + 2 * self._whole_layer() if spec.bf16 else 0
        widened += 4 * sum(p.numel() for p in traits.vision_parameters) if spec.bf16 else 0
        # A layer's proof holds its fp32 weights, a working copy, and the route's and the reference's gradients.
        self._checking = max(widened, 4 / self._bytes * self._whole_layer() + 12 * self._trained_in_layer)

    def memory(self, load: RankLoad, settings: MemorySettings) -> dict[str, float]:
        """Return the rank's memory at the peak of a step, broken down by use."""
        shards = self._topology.shards
        gradients = 4 * self.trained / shards
        transient = self.activations.on_device(load.tokens, load.targets, load.keys, settings)
        if load.micro_batches == 1:
            # The only backward pass frees activations as it makes gradients.
            freed = sum(transient.values())
            if settings.activation_checkpointing:  # but the first layer is recomputed when nearly all gradients exist
                one_layer = replace(settings, offload=True, recomputed_layers=None, keeps_attention=False)
                freed -= self.activations.on_device(load.tokens, load.targets, load.keys, one_layer)["activations"]
            gradients = max(gradients - freed, 0)
        return {
            "weights": (4 * self.trained + self._all.frozen) / shards,
            "the objective's frozen models": self._frozen_models,
            "optimizer": self._state / shards + self._updating,
            "gradients": gradients,
            **transient,
            "images": self._images.memory(load.tokens, settings) if self._images else 0,
            "working copies of weights": self._copies() + self._dequantized,
            "runtime": self._runtime(),
        }

    def start_up(self) -> float:
        """Return the peak of the start-up check, which holds the head or one layer in fp32 before step 1."""
        weights = (4 * self.trained + self._all.frozen) / self._topology.shards
        return weights + self._copies() + self._checking + 2 * self._dequantized + self._runtime() + self._frozen_models

    def when_frozen(self) -> float:
        """Return what a frozen model holds beside the trained one. Under FSDP, that includes its whole output layer."""
        head = self._sizes.vocabulary * self._sizes.hidden * self._bytes if self._topology.sharded else 0
        return self._all.frozen / self._topology.shards + self._copies() + head

    def checkpoint(self) -> float:
        return 4 * self.trained + self._state

    def traffic(self, load: RankLoad, recomputed_share: float = 0) -> dict[str, float]:
        """Return the bytes that the rank sends in a step, and so also receives, assuming ring collectives."""
        sizes, topology, ep = self._sizes, self._topology, self._topology.ep
        copies = topology.world_size // topology.shards
        # A rank needs this share of each tensor from other ranks.
        others, of_experts = 1 - 1 / topology.shards, 1 / ep - 1 / topology.shards
        experts = self._experts.gathered(self._bytes)
        # Each pass gathers the weights twice, except the root's, which stay gathered from forward to backward.
        gathered = others * (2 * (self._all.gathered(self._bytes) - experts) - self._root.gathered(self._bytes))
        scattered = others * (self.trained - self._experts.trained) + of_experts * self._experts.trained
        if self._device == "cpu":
            scattered *= 2  # gloo's reduce-scatter gives every rank the whole sum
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
        return self._root.gathered(self._bytes) + 2 * self._whole_layer() + (self._bytes + 4) * self._trained_in_layer


def _dequantized_at_once(model: PreTrainedModel) -> int:
    """Return the most values that are dequantized at once: those of one linear layer, or of a few experts."""
    codes = [parameter for name, parameter in model.named_parameters() if name.endswith("_codes")]
    return max((min(2 * p.numel(), DEQUANTIZED_AT_ONCE) if p.ndim == 3 else 2 * p.numel() for p in codes), default=0)
