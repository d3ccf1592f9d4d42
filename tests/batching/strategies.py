import numpy as np
from hypothesis import strategies as st

from app.batching.batcher import Batcher
from app.data.sample import Sample


@st.composite
def families(draw, least=0, most=8):
    """Samples of tokens from 1 on, of which later ones may begin as an earlier one does, or be the same."""
    documents = []
    for _ in range(draw(st.integers(least, most))):
        parent = draw(st.sampled_from([[], *documents]))
        ids = parent[: draw(st.integers(0, 40))] + draw(st.lists(st.integers(1, 300), max_size=24))
        documents.append([*ids, 1, 2][: max(min(len(ids), 48), 2)])
    firsts = [draw(st.integers(1, len(ids) - 1)) for ids in documents]
    return [
        Sample(np.array(ids, np.int32), np.arange(len(ids)) >= at) for ids, at in zip(documents, firsts, strict=True)
    ]


def collate(samples, config, cp, pad_id, share_prefixes=False):
    return Batcher(config, pad_id, cp=cp).collate(samples, share_prefixes)


class ListCorpus:
    """What the batcher reads of a corpus."""

    group_size = 1
    has_images = False

    def __init__(self, samples):
        self.sample = samples.__getitem__
        self.lengths = np.array([len(sample) for sample in samples])
        self.supervised = np.array([sample.supervised.sum() for sample in samples])
