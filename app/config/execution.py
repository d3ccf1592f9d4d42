"""The execution record holds all that the planner and the ranks choose for a run, and what to do if a choice fails.

These choices change a step's speed and memory, but not its result. config.yaml shows them beside the user's settings.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum

from app.config.schema import CollatorConfig, Config, Head, Layout

MAX_TOKENS, CHECKPOINTING, COMPILE = "collator.max_tokens", "train.activation_checkpointing", "train.compile"
LAYOUT, HEAD = "collator.layout", "model.head"
OFFLOAD, TILING = "train.offload_activations", "train.tile_mlp"
RECOMPUTE_LAYERS, RECOMPUTE_ATTENTION = "train.recompute_layers", "train.recompute_attention"


class Failure(Enum):
    memory = "ran out of memory"
    compiler = "could not compile the model"


@dataclass(frozen=True)
class MemorySettings:
    max_tokens: int
    activation_checkpointing: bool
    offload: bool = False
    """Offloading moves the layers' inputs, which checkpointing keeps, to host memory."""
    tiled: bool = False
    """Tiling runs the MLPs, the norms and the loss head on a few tokens at a time."""
    recomputed_layers: int | None = None
    """Checkpointing covers this many of the first layers. None means all of them."""
    keeps_attention: bool = False
    """If true, a checkpointed layer keeps attention's output, and recomputes only the rest."""

    def recomputes(self, layer: int) -> bool:
        return self.activation_checkpointing and (self.recomputed_layers is None or layer < self.recomputed_layers)

    def recomputed_share(self, layers: int) -> float:
        """Return the share of a model's layers that are recomputed."""
        return min((self.recomputed_layers or layers) / layers, 1) if self.activation_checkpointing else 0


@dataclass(frozen=True)
class Execution:
    memory: MemorySettings
    compile: bool
    layout: Layout
    chunked_head: bool
    auto_keys: frozenset[str] = frozenset()
    """The user left these settings to Spanloom. Any other setting is the same in every fallback."""
    cheaper: tuple[MemorySettings, ...] = ()
    """A run that is out of memory falls back to these settings, in turn."""
    routes: Mapping[str, str] = field(default_factory=dict)
    """Each part that the run has maps to its route. The ranks fill this in, and `problems` too."""
    problems: tuple[str, ...] = ()
    """Each line names a route that failed its proof, or could not be proved."""

    @classmethod
    def given(cls, config: Config, bidirectional: bool) -> "Execution":
        """Take the config's own values, and the plainest for any that it leaves null.

        A `bidirectional` objective rules out the model's own attention, so the layout cannot fall back to `bshd`.
        """
        collator, train = config.collator, config.train
        implied = bool(train.offload_activations or train.recompute_layers)
        checkpointing = implied if train.activation_checkpointing is None else train.activation_checkpointing
        may_checkpoint = train.activation_checkpointing is None and not implied
        wants_plain_head = train.kernels is False and config.routes.head is None
        head = config.model.head or (Head.stock if wants_plain_head else None)
        is_plain_thd = collator.layout is Layout.thd and collator._target_ is None and config.parallel.cp == 1
        is_auto = {
            LAYOUT: collator.fallback and is_plain_thd and not bidirectional,
            HEAD: head is None,
            # The row length of `packed` decides the steps, so it is never chosen.
            MAX_TOKENS: collator.max_tokens is None and collator.layout is not Layout.packed,
            CHECKPOINTING: may_checkpoint,
            RECOMPUTE_LAYERS: may_checkpoint,
            RECOMPUTE_ATTENTION: may_checkpoint and train.recompute_attention is None,
            OFFLOAD: train.offload_activations is None,
            TILING: train.tile_mlp is None,
            COMPILE: train.compile is None and train.kernels is not False,
        }
        memory = MemorySettings(
            max_tokens=collator.budget,
            activation_checkpointing=checkpointing,
            offload=bool(train.offload_activations),
            tiled=bool(train.tile_mlp),
            recomputed_layers=train.recompute_layers,
            keeps_attention=checkpointing and train.recompute_attention is False,
        )
        auto_keys = frozenset(key for key in is_auto if is_auto[key])
        return cls(memory, bool(train.compile), collator.layout, head is not Head.stock, auto_keys)

    def collator(self, given: CollatorConfig) -> CollatorConfig:
        """Return the user's collator settings with the chosen layout and token budget."""
        share_prefixes = given.share_prefixes and self.layout is not Layout.bshd
        return replace(given, layout=self.layout, share_prefixes=share_prefixes, max_tokens=self.memory.max_tokens)

    def with_own_attention(self) -> "Execution":
        return replace(self, layout=Layout.bshd, auto_keys=self.auto_keys - {LAYOUT})

    def after(self, failure: Failure) -> "Execution | None":
        """Return the execution to try after this failure, or None if there is no fallback."""
        may_stop_compiling = self.compile and COMPILE in self.auto_keys
        if failure is Failure.compiler:
            return replace(self, compile=False) if may_stop_compiling else None
        if not self.cheaper:
            return None
        memory, *cheaper = self.cheaper
        compile = self.compile and not (memory.tiled and may_stop_compiling)  # tiles would break a layer's graph
        return replace(self, memory=memory, cheaper=tuple(cheaper), compile=compile)

    def without_checkpointing(self) -> "Execution":
        def plain(memory: MemorySettings) -> MemorySettings:
            return MemorySettings(memory.max_tokens, activation_checkpointing=False, tiled=memory.tiled)

        return replace(self, memory=plain(self.memory), cheaper=tuple(dict.fromkeys(map(plain, self.cheaper))))

    def overrides(self) -> list[str]:
        """Return the auto settings as command-line overrides. The rarer ones are named only where they take effect."""
        memory = self.memory
        values = {
            MAX_TOKENS: memory.max_tokens,
            CHECKPOINTING: memory.activation_checkpointing,
            RECOMPUTE_LAYERS: memory.recomputed_layers,
            RECOMPUTE_ATTENTION: False if memory.keeps_attention else None,
            COMPILE: self.compile,
            OFFLOAD: memory.offload or None,
            TILING: memory.tiled or None,
        }
        named = (key for key in values if key in self.auto_keys and values[key] is not None)
        return [f"{key}={str(values[key]).lower()}" for key in named]


@dataclass(frozen=True)
class Routes:
    """A run takes one route for each part. The defaults are the plainest, which `train.kernels=false` takes.

    The parts are proved in this order, each together with the routes that were settled before it.
    """

    linear: str = "stock"
    adapter: str = "stock"
    norm: str = "stock"
    activation: str = "stock"
    rope: str = "stock"
    attention: str = "sdpa"
    scan: str = "torch"
    experts: str = "loop"
    head: str = "torch"
    optimizer: str = "torch"


PLAIN = Routes()
PARTS = tuple(part.name for part in fields(Routes))

ROUTES = {
    "linear": ("onednn", "fused", "stock"),
    "adapter": ("fused", "stock"),
    "norm": ("liger", "fused", "stock"),
    "activation": ("liger", "stock"),
    "rope": ("liger", "fused", "stock"),
    "attention": ("flex", "flash3", "flash4", "cudnn", "flash2", "cpu_blocked", "cpu_flash", "sdpa"),
    "scan": ("fla", "stock", "torch"),
    "experts": ("grouped", "loop"),
    "head": ("triton", "torch"),
    "optimizer": ("triton", "fused", "compiled", "torch"),
}
"""Each part's routes are listed from the fastest to the plainest."""

ONLY_ON_REQUEST = {("attention", "flex")}
"""Spanloom does not choose these by itself, since they have not been shown to be faster."""
