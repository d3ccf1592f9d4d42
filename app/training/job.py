"""What the launcher hands to its ranks."""

from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from app.checkpoint.fingerprint import RunFingerprint
from app.checkpoint.resume import StartState
from app.config.resolved import ResolvedConfig
from app.data.dataset import Data
from app.model.vocabulary import NewTokens
from app.training.evaluation.generation import Questions


@dataclass(frozen=True)
class Job:
    """What is trained. Each node prepares its own."""

    config: ResolvedConfig
    data: Data
    tokenizer: PreTrainedTokenizerBase
    tokens: NewTokens
    questions: dict[str, Questions] = field(default_factory=dict)
    """For `evaluation.metrics`, by held-out set."""


@dataclass(frozen=True)
class RankPayload:
    job: Job
    fingerprint: RunFingerprint
    """For checking that all nodes have the same job."""
    start: StartState | None
    """Only rank 0's counts. The other nodes have none."""
