"""The settings that change a step's speed and memory but not its result, and what to do when they fail."""

from dataclasses import dataclass, replace
from enum import Enum

from app.config.schema import Config, Layout

MAX_TOKENS, CHECKPOINTING, COMPILE = "collator.max_tokens", "train.activation_checkpointing", "train.compile"
OFFLOAD, TILING = "train.offload_activations", "train.tile_mlp"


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


@dataclass(frozen=True)
class Execution:
    memory: MemorySettings
    compile: bool
    open_keys: frozenset[str] = frozenset()
    """The settings that the user left to Spanloom. Any other is the same in every fallback."""
    cheaper: tuple[MemorySettings, ...] = ()
    """What to fall back to, in turn, on running out of memory."""

    @classmethod
    def given(cls, config: Config) -> "Execution":
        """The config's own values, the plainest for any that it leaves null, and no fallback."""
        collator, train = config.collator, config.train
        is_open = {
            # The row length of `packed` decides the steps, so it is never chosen.
            MAX_TOKENS: collator.max_tokens is None and collator.layout is not Layout.packed,
            CHECKPOINTING: train.activation_checkpointing is None and not train.offload_activations,
            OFFLOAD: train.offload_activations is None,
            TILING: train.tile_mlp is None,
            COMPILE: train.compile is None,
        }
        offload = bool(train.offload_activations)
        memory = MemorySettings(
            collator.budget, train.activation_checkpointing or offload, offload, bool(train.tile_mlp)
        )
        return cls(memory, bool(train.compile), frozenset(key for key in is_open if is_open[key]))

    def after(self, failure: Failure) -> "Execution | None":
        """None if there is nothing to fall back to."""
        if failure is Failure.memory:
            return replace(self, memory=self.cheaper[0], cheaper=self.cheaper[1:]) if self.cheaper else None
        return replace(self, compile=False) if self.compile and COMPILE in self.open_keys else None

    def overrides(self) -> list[str]:
        """The open settings, as they would be typed. Offloading and tiling are named only when they are on."""
        values = {
            MAX_TOKENS: self.memory.max_tokens,
            CHECKPOINTING: self.memory.activation_checkpointing,
            COMPILE: self.compile,
        }
        values |= {key: True for key, on in ((OFFLOAD, self.memory.offload), (TILING, self.memory.tiled)) if on}
        return [f"{key}={str(value).lower()}" for key, value in values.items() if key in self.open_keys]
