import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from app.batching.costs import Costs
from app.batching.microbatch import shard
from app.config import CollatorConfig, Layout
from app.data.sample import Sample
from tests.batching.strategies import collate, families


def test_the_worked_example():
    rows = [[*range(8), 8], [*range(8), 9], [30]]
    documents = [Sample(np.array(row, np.int32), np.zeros(len(row), bool)) for row in rows]
    tree = shard(collate(documents, CollatorConfig(), 1, 0, share_prefixes=True), 0, 1, Costs()).tree
    assert [list(column) for column in tree.segments] == [[0, 8, 9, 10], [8, 1, 1, 1], [-1, 0, 0, -1], [0, 1, 1, 0]]
    assert tree.with_predecessors(1)[0].tolist() == [-1, *range(9), 7, 9, -1, 10]


@given(families(), st.sampled_from(Layout), st.integers(1, 3), st.integers(0, 12))
def test_a_scan_and_a_convolution_see_each_tokens_own_past(documents, layout, cp, reach):
    batch = collate(documents, CollatorConfig(layout, 401), cp, pad_id=0, share_prefixes=layout is not Layout.bshd)
    tree, ids = shard(batch, 0, cp, Costs()).tree, batch.input_ids.ravel()
    (order, levels), states, pasts = tree.levels(), [], {}
    tokens = iter(order.tolist())
    for level in levels:  # a scan whose state is all that it has seen
        states = [list(states[parent]) for parent in level.parents] or [[] for _ in level.lengths]
        for state, length in zip(states, level.lengths, strict=True):
            for _ in range(length):
                state.append(ids[token := next(tokens)])
                pasts[token] = list(state)
    sequence, places = tree.with_predecessors(reach)
    assert sorted(pasts) == sequence[places].tolist() == list(range(len(ids)))
    for sample, path in zip(batch.samples, batch.paths, strict=True):
        padded = [-1] * reach + path.tolist()
        for at, token in enumerate(path.tolist()):
            assert pasts[token] == sample.input_ids[: at + 1].tolist()
            assert sequence[places[token] - reach : places[token]].tolist() == padded[at : at + reach]
