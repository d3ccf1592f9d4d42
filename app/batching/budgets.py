"""This module estimates how many tokens and forward passes each micro-batch budget would take on a run's data."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from app.arithmetic import round_up
from app.batching.batcher import Batcher
from app.batching.prefix_tree import added_lengths
from app.batching.sampler import Step, epoch_steps
from app.config import DEFAULT_ROW_TOKENS, CollatorConfig, Layout
from app.config.batches import BatchSettings
from app.data.corpus import Corpus

# A budget keeps the sharing if it computes at most this many times the tokens that no limit would.
KEEPS_SHARING = 1.2
# The survey takes at most _STEPS steps and about _SAMPLES samples, spread over about the first _RECORDS records.
_STEPS, _SAMPLES, _RECORDS = 16, 2048, 2**16
_NO_LIMIT = 2**40


@dataclass(frozen=True)
class BudgetUse:
    """Both counts are totals over the surveyed steps."""

    tokens: int
    """All ranks together compute this many tokens, padding included."""
    passes: int
    """Each rank makes this many forward passes."""


def longest_unit(corpus: Corpus) -> int:
    """Return the most tokens that must go in one pass: those of a sample, or of a whole group."""
    return int((corpus.record_lengths if corpus.group_size > 1 else corpus.lengths).max())


def sample_steps(corpus: Corpus, settings: BatchSettings, run_steps: int | None = None) -> list[Step]:
    """Return a few evenly spaced steps from the start of the first epoch, to represent the whole run."""
    steps, records, samples = [], 0, 0
    for step in itertools.islice(epoch_steps(corpus, settings, epoch=1), run_steps):
        steps.append(step)
        records, samples = records + len(step.records), samples + len(step.samples)
        if records >= _RECORDS:
            break
    count = max(min(_STEPS, len(steps), _SAMPLES * len(steps) // samples), 1)
    return [steps[at * len(steps) // count] for at in range(count)]


class BudgetSurvey:
    """A survey tries budgets on sampled steps. `packed` is surveyed as `thd`, the upper bound on its prefix sharing."""

    def __init__(self, batcher: Batcher, steps: Sequence[Step], longest: int) -> None:
        """`longest` is the whole run's `longest_unit`."""
        if batcher.config.layout is Layout.packed:
            batcher = replace(batcher, config=CollatorConfig(Layout.thd, share_prefixes=batcher.config.share_prefixes))
        self._batcher, self.steps, self.longest = batcher, steps, longest
        self.use = functools.cache(self._use)
        # This leaves room for the longest sample and some that share its prefix, even if the survey missed them.
        self.full_speed_budget = max(round_up(3 * longest // 2, 256), DEFAULT_ROW_TOKENS)

    def budgets(self) -> list[int]:
        """Return the candidate budgets, ascending from about the longest sample to one that holds any surveyed step."""
        halves = (DEFAULT_ROW_TOKENS >> shift for shift in range(1, 7))
        found = {self.full_speed_budget, *(budget for budget in halves if 2 * budget > self.longest)}
        budget, enough = DEFAULT_ROW_TOKENS, max(self._largest_micro_batch, self.full_speed_budget)
        while budget < enough:  # 2,048, 3,072, 4,096, 6,144 and so on
            found.add(budget)
            budget = 4 * budget // 3 if budget % 3 == 0 else 3 * budget // 2
        return sorted({*found, budget})

    def repetition(self, budget: int) -> float:
        """Return the ratio of the tokens computed under this budget to the tokens computed with no limit."""
        if not self._batcher.config.share_prefixes:
            return 1.0
        return self.use(budget).tokens / self.use(_NO_LIMIT).tokens

    def sharing_budget(self) -> int:
        """Return the least budget, from `full_speed_budget` up, that loses almost none of the prefix sharing."""
        budgets = self.budgets()
        return next((b for b in budgets if b >= self.full_speed_budget and self.repetition(b) <= 1.05), budgets[-1])

    @functools.cached_property
    def _largest_micro_batch(self) -> int:
        return max(size for step in self.steps for rank in self._sizes(step, _NO_LIMIT) for size in rank)

    def _use(self, budget: int) -> BudgetUse:
        sizes = [self._sizes(step, budget) for step in self.steps]
        return BudgetUse(sum(sum(rank) for ranks in sizes for rank in ranks), sum(len(ranks[0]) for ranks in sizes))

    def _sizes(self, step: Step, budget: int) -> list[list[int]]:
        """Return the number of tokens in each pass of each data-parallel rank."""
        batcher = self._batcher.with_budget(budget)
        assignment = batcher.assign(step)

        def size(members: Sequence[int]) -> int:
            samples = [step.corpus.sample(index) for index in members]
            return sum(batcher.collator.slots(added_lengths(samples, assignment.share_prefixes)))

        return [[size(members) for members in rank] for rank in assignment.ranks]
