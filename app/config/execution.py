"""The settings that change a step's speed and memory but not its result, and what to do when they fail."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from app.config.schema import Config, Layout

MAX_TOKENS, CHECKPOINTING, COMPILE = "collator.max_tokens", "train.activation_checkpointing", "train.compile"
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
    """Whether the layers' inputs, which checkpointing keeps, wait in host memory."""
    tiled: bool = False
    """Whether the MLPs, the norms and the loss head take a few tokens at a time."""
    recomputed_layers: int | None = None
    """How many of the first layers checkpointing covers. None is all of them."""
    keeps_attention: bool = False
    """Whether a checkpointed layer keeps attention's output, and recomputes only the rest."""

    def recomputes(self, layer: int) -> bool:
        return self.activation_checkpointing and (self.recomputed_layers is None or layer < self.recomputed_layers)

    def recomputed_share(self, layers: int) -> float:
        """Return the share of a model's layers that are recomputed."""
        return min((self.recomputed_layers or layers) / layers, 1) if self.activation_checkpointing else 0


@dataclass(frozen=True)
class Execution:
    memory: MemorySettings
    compile: bool
    open_keys: frozenset[str] = frozenset()
    """The settings that the user left to Spanloom. Any other is the same in every fallback."""
    cheaper: tuple[MemorySettings, ...] = ()
    """What to fall back to, in turn, on running out of memory."""
    routes: Mapping[str, str] = field(default_factory=dict)
    """The route of each part that the run has. The ranks settle these, as they do the next."""
    problems: tuple[str, ...] = ()
    """A line for each route that failed its proof, or could not be proved."""

    @classmethod
    def given(cls, config: Config) -> "Execution":
        """The config's own values, the plainest for any that it leaves null, and no fallback."""
        collator, train = config.collator, config.train
        implied = bool(train.offload_activations or train.recompute_layers)
        checkpointing = implied if train.activation_checkpointing is None else train.activation_checkpointing
        may_checkpoint = train.activation_checkpointing is None and not implied
        is_open = {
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
        return cls(memory, bool(train.compile), frozenset(key for key in is_open if is_open[key]))

    def after(self, failure: Failure) -> "Execution | None":
        """None if there is nothing to fall back to."""
        may_stop_compiling = self.compile and COMPILE in self.open_keys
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
        """Return the open settings, as they would be typed. The rarer ones are named only where they have an effect."""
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
        named = (key for key in values if key in self.open_keys and values[key] is not None)
        return [f"{key}={str(values[key]).lower()}" for key in named]
