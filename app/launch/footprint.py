"""A rank's memory and traffic, estimated from a model's shape. benchmarks/footprint.py compares it with real runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from app.batching.microbatch import MicroBatch
from app.config import Config, Head, Precision
from app.model.costs import ModelSizes
from app.model.head import chunk_logits
from app.model.layers import decoder_layers
from app.parallel.parallelize import count_shards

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
            keys=max(0 if plan.self_contained else len(call.keys) for plan in plans for call in plan.calls),
            sent=sum(sum(plan.exchange.send_counts) for plan in plans if plan.exchange),
        )


class Footprint:
    """In bytes. The model may be on the meta device. The config's degrees and precision must be settled."""

    def __init__(self, model: PreTrainedModel, config: Config, machines: int, device: str) -> None:
        self._config, self._device, self._widths = config, device, ModelSizes.of(model.config)
        self._ranks = (config.parallel.dp or 1) * config.parallel.cp
        self.shards = count_shards(config.parallel, self._ranks, machines)
        self.trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self.total = sum(p.numel() for p in model.parameters())
        layers = [sum(p.numel() for p in layer.parameters()) for layer in decoder_layers(model)]
        self._layer, self._root = max(layers, default=0), self.total - sum(layers)
        self._normed_heads = any(".q_norm." in name for name, _ in model.named_parameters())
        self._trains_head = config.lora.rank is None or any(
            "trainable_tokens" in n for n, _ in model.named_parameters()
        )
        self._bytes = 2 if config.train.precision is Precision.bf16 else 4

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
        exchanged = 3 * load.sent * self._widths.layers * 2 * self._widths.keys * self._bytes
        scattered = others * (2 if self._device == "cpu" else 1)  # gloo scatters a sum by giving every rank all of it
        return {
            "weights": load.micro_batches * others * gathered,
            "gradients": 4 * self.trained * (load.micro_batches * scattered + 2 * (1 - 1 / copies) / self.shards),
            "keys and values": exchanged,
        }

    def activations(self, load: RankLoad, recompute: bool) -> float:
        """What autograd keeps of a pre-norm layer with a gated MLP."""
        widths, size = self._widths, self._bytes
        norm = 4 + (size if self._config.lora.rank is None else 0)
        attended = 4 if self._device == "cpu" else size
        layer = widths.hidden * (2 * norm + 2 * size)
        layer += (widths.queries + widths.keys) * (norm * self._normed_heads + 2 * attended)
        layer += widths.queries * size * (self._device == "cpu")  # the segments' outputs, before they are joined
        layer += size * (4 * widths.inner + 2 * widths.hidden * widths.experts)
        kept = layer * widths.layers
        if recompute:
            kept = widths.hidden * size * widths.layers + layer
        # The backward pass of one layer has its own results, and the gathered keys with their gradients.
        return load.tokens * (kept + layer / 2) + load.keys * widths.keys * (4 * size + 8)

    def _head(self, load: RankLoad) -> float:
        widths = self._widths
        matrix = widths.vocabulary * widths.hidden * self._trains_head
        if self._config.model.head is Head.stock:
            return widths.vocabulary * (2 * self._bytes * load.tokens + 8 * load.targets) + 4 * matrix
        logits = min(load.targets * widths.vocabulary, chunk_logits(self._device, compiled=False))
        return 8 * logits + (4 + self._bytes) * matrix + 8 * load.targets * widths.hidden

    def _copies(self) -> float:
        if self.shards == 1:
            return 2 * self.trained if self._bytes == 2 else 0
        # The root, this layer and the next are whole, as is one layer's gradient, before and after its cast.
        share = self.trained / self.total
        return self._bytes * (self._root + 2 * self._layer) + (self._bytes + 4) * share * self._layer
