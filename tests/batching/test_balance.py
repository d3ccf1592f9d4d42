import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.batching.balance import fitting_groups
from app.batching.batcher import Batcher
from app.batching.collators.bshd import by_length
from app.batching.costs import Costs
from app.batching.prefix_tree import PrefixOrder
from app.batching.sampler import Step
from app.config import CollatorConfig, Layout
from app.data.sample import Sample
from tests.batching.strategies import ListCorpus, families


def lay_out(documents, collator, dp=1, costs=None):
    """Each rank's batches, for one step of all the documents."""
    corpus, batcher = ListCorpus(documents), Batcher(collator, 0, dp, costs=costs or Costs())
    assignment = batcher.assign(step := Step(corpus, (), tuple(range(len(documents)))))
    return [[batch for [batch] in batcher.batches(step, assignment, rank)] for rank in range(dp)]


def document(*runs):
    """Of (token, count) runs."""
    ids = np.concatenate([np.full(count, token, np.int32) for token, count in runs])
    return Sample(ids, np.arange(len(ids)) > 0)


def computed(ranks):
    return sum(batch.input_ids.size for rank in ranks for batch in rank)


@given(families(least=1, most=14), st.sampled_from(Layout), st.integers(1, 4), st.booleans())
def test_each_sample_reaches_one_rank_once_within_the_budget(documents, layout, dp, share):
    budget = 48 if layout is Layout.packed else 40
    ranks = lay_out(documents, CollatorConfig(layout, budget, share), dp)
    batches = [batch for rank in ranks for batch in rank]
    assert sorted(id(sample) for batch in batches for sample in batch.samples) == sorted(map(id, documents))
    assert len({len(rank) for rank in ranks}) == 1
    assert all(batch.input_ids.size <= budget or len(batch.samples) == 1 for batch in batches)


def test_bshd_groups_by_length():
    assert sorted(map(sorted, by_length([10, 500, 11, 490, 12], 4096, dp=1))) == [[0, 2, 4], [1, 3]]


def test_a_prefix_group_is_cut_where_least_is_repeated():
    lengths = np.array([60, 70, 60, 70])
    ordered = PrefixOrder(np.arange(4), lengths, lengths, np.array([0, 50, 10, 50]), 0 * lengths, lengths)
    assert [group.ids.tolist() for group in fitting_groups(ordered, 140)] == [[0, 1], [2, 3]]


def test_a_prefix_is_computed_once_unless_it_is_too_short_to_pay():
    long, short = ([document((1, shared), (token, 10)) for token in (2, 3, 2, 4)] for shared in (100, 3))
    assert computed(lay_out(long, CollatorConfig())) == 100 + 3 * 10
    assert computed(lay_out(long, CollatorConfig(share_prefixes=False))) == 4 * 110
    assert computed(lay_out(short, CollatorConfig())) == 3 * 13


@pytest.mark.parametrize(("dp", "budget"), [(1, 150), (4, 2048)])
def test_samples_with_a_common_prefix_stay_together(dp, budget):
    documents = [document((9, 20), (family, 80), (child, 10)) for child in range(20, 24) for family in range(1, 5)]
    assert computed(lay_out(documents, CollatorConfig(max_tokens=budget), dp)) == 4 * (20 + 80 + 4 * 10)


@pytest.mark.parametrize("dp", [8, 64])
@pytest.mark.parametrize("per_rank", [4, 16])
@pytest.mark.parametrize("seed", range(3))
def test_the_slowest_rank_is_near_the_best_possible(dp, per_rank, seed):
    lengths = np.clip(np.random.default_rng(seed).lognormal(6.5, 1.0, dp * per_rank), 16, 16384).astype(int)
    documents = [document((number + 1, length)) for number, length in enumerate(lengths)]
    ranks = lay_out(documents, CollatorConfig(max_tokens=16384), dp, Costs(per_key=1 / 4000))

    def cost(length):
        return length + length * (length + 1) / 2 / 4000

    slowest = max(sum(cost(len(sample)) for batch in rank for sample in batch.samples) for rank in ranks)
    assert slowest <= 1.05 * max(cost(lengths).sum() / dp, cost(lengths.max()))
