"""The settings that change a step's speed and memory but not its result, and what to do when they fail."""

from dataclasses import dataclass, replace
from enum import Enum

from app.config import Config


class Failure(Enum):
    memory = "ran out of memory"
    compiler = "could not compile the model"


@dataclass(frozen=True)
class MemorySettings:
    max_tokens: int
    activation_checkpointing: bool


@dataclass(frozen=True)
class Execution:
    """A value that the user gave is the same in every fallback."""

    memory: MemorySettings
    compile: bool
    cheaper: tuple[MemorySettings, ...] = ()
    """What to fall back to, in turn, on running out of memory."""
    compile_is_optional: bool = False

    @classmethod
    def given(cls, config: Config) -> "Execution":
        """Without a plan: the config's own values, the plainest for any that it leaves null, and no fallback."""
        train = config.train
        return cls(MemorySettings(config.collator.budget, bool(train.activation_checkpointing)), bool(train.compile))

    def after(self, failure: Failure) -> "Execution | None":
        """None if there is nothing to fall back to."""
        if failure is Failure.memory:
            return replace(self, memory=self.cheaper[0], cheaper=self.cheaper[1:]) if self.cheaper else None
        return replace(self, compile=False) if self.compile and self.compile_is_optional else None

    def applied_to(self, config: Config) -> Config:
        collator = replace(config.collator, max_tokens=self.memory.max_tokens)
        recompute = self.memory.activation_checkpointing
        train = replace(config.train, activation_checkpointing=recompute, compile=self.compile)
        return replace(config, collator=collator, train=train)

    def overrides(self) -> dict[str, str]:
        """Each key, with its override as it would be typed."""
        values = {
            "collator.max_tokens": self.memory.max_tokens,
            "train.activation_checkpointing": self.memory.activation_checkpointing,
            "train.compile": self.compile,
        }
        return {key: f"{key}={str(value).lower()}" for key, value in values.items()}
