import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.batching.costs import Costs
from app.batching.microbatch import shard
from app.config import CollatorConfig, Layout, Side
from app.data.sample import Sample
from tests.batching.strategies import collate, families

X = -100


def samples(*lengths):
    """Token 100·n + p is at position p of sample n, from 1. The first half of each is masked."""
    return [
        Sample(np.arange(length, dtype=np.int32) + 100 * number, np.arange(length) >= length // 2)
        for number, length in enumerate(lengths, start=1)
    ]


def test_bshd_pads_either_side_and_tells_padding_by_length():
    right = collate(samples(3, 2), CollatorConfig(Layout.bshd), cp=1, pad_id=201)
    assert right.input_ids.tolist() == [[100, 101, 102], [200, 201, 201]]
    assert right.labels.tolist() == [[X, 101, 102], [X, 201, X]]
    assert right.attention_mask.tolist() == [[1, 1, 1], [1, 1, 0]]
    left = collate(samples(3, 2), CollatorConfig(Layout.bshd, padding_side=Side.left, pad_to_multiple=4), 1, 0)
    assert left.input_ids.tolist() == [[0, 100, 101, 102], [0, 0, 200, 201]]
    assert left.position_ids.tolist() == [[0, 0, 1, 2], [0, 0, 0, 1]]
    assert left.padding_mask.tolist() == [[True, False, False, False], [True, True, False, False]]
    assert collate(samples(3), CollatorConfig(Layout.bshd, pad_to_length=9), 1, 0).input_ids.shape == (1, 9)


def test_thd_is_one_row_without_padding():
    batch = collate(samples(5, 3), CollatorConfig(), cp=2, pad_id=0)
    assert batch.input_ids.tolist() == [[100, 101, 102, 103, 104, 200, 201, 202]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4, 0, 1, 2]] and not batch.padding_mask.any()
    assert (batch.cu_seqlens.tolist(), batch.cu_seqlens_padded.tolist(), batch.max_seqlen) == ([0, 5, 8], [0, 5, 8], 5)


@pytest.mark.parametrize("cp", [1, 2, 3])
def test_a_packed_row_has_exactly_max_tokens(cp):
    batch = collate(samples(5, 3), CollatorConfig(Layout.packed, 11), cp, 0)
    assert batch.input_ids.tolist() == [[100, 101, 102, 103, 104, 200, 201, 202, 0, 0, 0]]
    assert (batch.cu_seqlens.tolist(), batch.cu_seqlens_padded.tolist()) == ([0, 5, 8], [0, 5, 8, 11])
    assert sum(shard(batch, rank, cp, Costs()).padding_mask.sum() for rank in range(cp)) == 3


def test_zigzag():
    batch = collate(samples(8, 4), CollatorConfig(), cp=2, pad_id=0)
    first, second = (shard(batch, rank, 2, Costs()) for rank in range(2))
    assert first.input_ids.tolist() == [[100, 101, 106, 107, 200, 203]]
    assert second.input_ids.tolist() == [[102, 103, 104, 105, 201, 202]]
    assert first.input_ids[0, first.plan.exchange.send_index].tolist() == [100, 101, 200]


def test_the_plans_that_the_docs_work_through():
    batch = collate(samples(8), CollatorConfig(), cp=2, pad_id=0)
    first, second = (shard(batch, rank, 2, Costs()).plan for rank in range(2))
    assert [segment.keys.tolist() for segment in first.segments()] == [[0, 1], [0, 1, 4, 5, 6, 7, 2, 3]]
    assert [segment.keys.tolist() for segment in second.segments()] == [[4, 5, 0, 1, 2, 3]]
    rows = [[*range(8), 8, 9], [*range(8), 20, 21], [30, 31, 32]]
    documents = [Sample(np.array(row, np.int32), np.arange(len(row)) > 0) for row in rows]
    plan = shard(collate(documents, CollatorConfig(), 1, 0, share_prefixes=True), 0, 1, Costs()).plan
    assert [segment.keys.tolist() for segment in plan.segments()] == [[*range(10)], [*range(8), 10, 11], [12, 13, 14]]
    [call] = plan.calls
    assert (call.cu_queries.tolist(), call.cu_keys.tolist()) == ([0, 10, 12, 15], [0, 10, 20, 23])


def test_short_documents_stay_whole_and_exchange_nothing():
    batch = collate(samples(9, 5, 4), CollatorConfig(), cp=2, pad_id=0)
    assert [shard(batch, rank, 2, Costs()).plan.exchange for rank in range(2)] == [None, None]
    plan = shard(collate(samples(80, 5, 5), CollatorConfig(), 2, 0), 0, 2, Costs()).plan
    assert (plan.query_lengths, plan.exchange.send_counts) == ((20, 20, 5), (0, 20))


@given(families(), st.sampled_from(Layout), st.sampled_from(Side), st.integers(1, 5), st.booleans())
def test_each_token_sees_its_own_past_and_each_target_is_trained_once(documents, layout, side, cp, folded):
    bshd = layout is Layout.bshd
    collator = CollatorConfig(layout, 401, padding_side=side if bshd else Side.right)
    batch = collate(documents, collator, cp, pad_id=0, share_prefixes=folded and not bshd)
    shards = [shard(batch, rank, cp, Costs(per_key=0.01)) for rank in range(cp)]
    targets = []
    for rank, part in enumerate(shards):
        ids, plan, positions = part.input_ids.flatten().tolist(), part.plan, part.position_ids.flatten().tolist()
        assert part.padding_mask.flatten().tolist() == [token == 0 for token in ids]
        at_hand = list(ids)
        for source, other in enumerate(shards if plan.exchange else ()):
            sent = other.plan.exchange.send_index.split(list(other.plan.exchange.send_counts))[rank]
            assert len(sent) == plan.exchange.receive_counts[source]
            at_hand += other.input_ids.flatten()[sent].tolist()
        assert set(plan.key_index.tolist()) == set(range(len(at_hand)))  # nothing is sent in vain

        pasts = []
        for segment, count in zip(plan.segments(), plan.query_lengths, strict=True):
            path = [at_hand[at] for at in segment.keys]
            pasts += [path[:end] for end in range(len(path) - count + 1, len(path) + 1)]
        assert [past[-1] for past in pasts] == ids and ids
        assert all(
            len(past) == at + 1 if past[-1] else not any(past) for past, at in zip(pasts, positions, strict=True)
        )
        found = part.targets
        targets += zip(
            found.samples.tolist(), [pasts[at] for at in found.positions], found.tokens.tolist(), strict=True
        )
    assert sorted(targets) == [
        (number, document.input_ids[:at].tolist(), document.input_ids[at])
        for number, document in enumerate(documents)
        for at in np.flatnonzero(document.supervised)
    ]


def test_a_plan_for_many_spans_lists_each_key_once():
    length = 2**15
    spans = tuple((start, start + 32) for start in range(8, length - 128, 128))
    sample = Sample(np.ones(length, np.int32), np.arange(length) > 0, spans)
    plan = shard(collate([sample], CollatorConfig(), 1, 0), 0, 1, Costs()).plan
    assert len(plan.key_index) == length and len(plan.query_lengths) == 2 * len(spans) + 1
    for call in plan.calls[::40]:
        assert plan.keys_of(call).tolist() == [key for count in call.cu_keys.diff().tolist() for key in range(count)]
