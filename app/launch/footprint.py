"""A rank's memory and traffic, estimated from a model's shape. benchmarks/footprint.py compares it with real runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from app.batching.microbatch import MicroBatch
from app.config import Head
from app.config.resolved import ModelSpec
from app.config.topology import Topology
from app.model.head import chunk_logits
from app.model.traits import Architecture, ModelTraits

# Python and the libraries on a CPU, as measured; the CUDA context and NCCL's buffers on a GPU, as a guess.
_RUNTIME = {"cpu": 0.5 * 2**30, "cuda": 2 * 2**30}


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

    @classmethod
    def of(cls, passes: Sequence[Sequence[MicroBatch]]) -> "RankLoad":
        plans = [batch.plan for batches in passes for batch in batches]
        return cls(
            micro_batches=len(plans),
            tokens=max(sum(batch.input_ids.numel() for batch in batches) for batches in passes),
            targets=max(sum(len(batch.targets.tokens) for batch in batches) for batches in passes),
            keys=max(0 if plan.self_contained else call.key_count for plan in plans for call in plan.calls),
            sent=sum(sum(plan.exchange.send_counts) for plan in plans if plan.exchange),
        )


class Footprint:
    """In bytes. The model may be on the meta device."""

    def __init__(self, model: PreTrainedModel, spec: ModelSpec, topology: Topology, device: str) -> None:
        traits = ModelTraits(model)
        self._spec, self._device, self._sizes = spec, device, Architecture(model.config).sizes
        self._ranks, self.shards = topology.world_size, topology.shards
        self.trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self.total = sum(p.numel() for p in model.parameters())
        layers = [sum(p.numel() for p in layer.parameters()) for layer in traits.decoder_layers]
        self._layer, self._root = max(layers, default=0), self.total - sum(layers)
        self._has_qk_norm, self._trains_head = traits.has_qk_norm, traits.trains_head
        self._bytes = 2 if spec.bf16 else 4

    def memory(self, load: RankLoad, recompute: bool) -> dict[str, float]:
        """At the peak, by use."""
        gradients = 4 * self.trained / self.shards
        frozen = self._bytes * (self.total - self.trained) / self.shards
        passing = {"activations": self.activations(load, recompute), "loss head": self._head(load)}
        if load.micro_batches == 1:
            # The only backward pass frees activations as it makes gradients.
            gradients = max(gradients - sum(passing.values()), 0)
        return {
            "weights": 4 * self.trained / self.shards + frozen,
            "optimizer": 8 * self.trained / self.shards,
            "gradients": gradients,
            **passing,
            "working copies of weights": self._copies(),
            "runtime": _RUNTIME[self._device],
        }

    def checkpoint(self) -> float:
        return 12 * self.trained

    def traffic(self, load: RankLoad) -> dict[str, float]:
        """What the rank sends in a step, and so also receives, with ring collectives."""
        copies, others = self._ranks // self.shards, 1 - 1 / self.shards
        gathered = self._bytes * (2 * self.total - self._root)  # for each pass; the root's stay between the two
        # Keys and values go out, go out again for the backward pass, and come back as gradients.
        exchanged = 3 * load.sent * self._sizes.layers * 2 * self._sizes.keys * self._bytes
        scattered = others * (2 if self._device == "cpu" else 1)  # gloo scatters a sum by giving every rank all of it
        return {
            "weights": load.micro_batches * others * gathered,
            "gradients": 4 * self.trained * (load.micro_batches * scattered + 2 * (1 - 1 / copies) / self.shards),
            "keys and values": exchanged,
        }

    def activations(self, load: RankLoad, recompute: bool) -> float:
        """What autograd keeps of a pre-norm layer with a gated MLP."""
        sizes, value_bytes = self._sizes, self._bytes
        norm = 4 + (value_bytes if self._spec.lora is None else 0)
        attended = 4 if self._device == "cpu" else value_bytes
        layer = sizes.hidden * (2 * norm + 2 * value_bytes)
        layer += (sizes.queries + sizes.keys) * ((norm if self._has_qk_norm else 0) + 2 * attended)
        if self._device == "cpu":
            layer += sizes.queries * value_bytes  # the segments' outputs, before they are joined
        layer += value_bytes * (4 * sizes.inner + 2 * sizes.hidden * sizes.experts)
        kept = layer * sizes.layers
        if recompute:
            kept = sizes.hidden * value_bytes * sizes.layers + layer
        # The backward pass of one layer has its own results, and the gathered keys with their gradients.
        return load.tokens * (kept + layer / 2) + load.keys * sizes.keys * (4 * value_bytes + 8)

    def _head(self, load: RankLoad) -> float:
        sizes = self._sizes
        matrix = sizes.vocabulary * sizes.hidden if self._trains_head else 0
        if self._spec.base.head is Head.stock:
            return sizes.vocabulary * (2 * self._bytes * load.tokens + 8 * load.targets) + 4 * matrix
        logits = min(load.targets * sizes.vocabulary, chunk_logits(self._device, compiled=False))
        return 8 * logits + (4 + self._bytes) * matrix + 8 * load.targets * sizes.hidden

    def _copies(self) -> float:
        if self.shards == 1:
            return 2 * self.trained if self._bytes == 2 else 0
        # The root, this layer and the next are whole, as is one layer's gradient, before and after its cast.
        share = self.trained / self.total
        return self._bytes * (self._root + 2 * self._layer) + (self._bytes + 4) * share * self._layer
