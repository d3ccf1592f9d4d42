"""This module counts what was generated. Its totals do not grow with the number of prompts."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from app.generation.base import Answer

Summary = dict[str, float]


@dataclass
class Totals:
    counts: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    """This many answers have each number of tokens."""
    passes: Counter[int] = field(default_factory=Counter)
    """This many prompts have each number of answers that pass."""
    reward: float = 0.0

    @classmethod
    def of(cls, answers: Sequence[Answer], rewards: Sequence[float] | None, min_reward: float, kept: int) -> "Totals":
        """Count one prompt. An answer passes if it has stopped, and its reward is above `min_reward`."""
        if not answers:
            return cls(Counter(skipped=1))
        cut = sum(not answer.stopped for answer in answers)
        counts = Counter(prompts=1, answers=len(answers), cut=cut, kept=kept)
        counts["characters"] = sum(len(answer.text) for answer in answers)
        lengths = Counter(answer.tokens for answer in answers if answer.tokens is not None)
        if rewards is None:
            return cls(counts, lengths)
        passed = sum(answer.stopped and reward > min_reward for answer, reward in zip(answers, rewards, strict=True))
        return cls(counts, lengths, Counter([passed]), math.fsum(rewards))

    def add(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        self.lengths.update(other.lengths)
        self.passes.update(other.passes)
        self.reward += other.reward

    def summary(self) -> Summary:
        counts = self.counts
        summary: Summary = {name: counts[name] for name in ("prompts", "skipped", "answers", "kept")}
        if not counts["answers"]:
            return summary
        summary["cut_share"] = counts["cut"] / counts["answers"]
        summary["mean_characters"] = counts["characters"] / counts["answers"]
        if self.lengths.total() == counts["answers"]:
            summary["mean_tokens"] = statistics.fmean(self.lengths.keys(), self.lengths.values())
            summary |= {"median_tokens": _median(self.lengths), "max_tokens": max(self.lengths)}
        if self.passes:
            samples = counts["answers"] // counts["prompts"]
            summary["mean_reward"] = self.reward / counts["answers"]
            for k in [*(2**power for power in range((samples - 1).bit_length())), samples]:
                chances = [1 - math.comb(samples - passed, k) / math.comb(samples, k) for passed in self.passes]
                summary[f"pass@{k}"] = statistics.fmean(chances, self.passes.values())
        return summary


def _median(counts: Counter[int]) -> int:
    """Return the lower median."""
    remaining = counts.total() / 2
    return next(value for value in sorted(counts) if (remaining := remaining - counts[value]) <= 0)
