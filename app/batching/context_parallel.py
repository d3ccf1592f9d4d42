"""This module decides which rank of a context-parallel group holds each token of a batch."""

import numpy as np

from app.batching.batch import Batch
from app.batching.costs import Costs
from app.batching.packing import balanced
from app.batching.prefix_tree import Ints
from app.config import Layout

# Documents stay whole for as long as the busiest rank has at most this much more work than the mean.
_IMBALANCE = 0.02


def zigzag(slots: Ints, cp: int) -> Ints:
    """A slot is cut into 2·cp chunks, and rank r takes r and 2·cp-1-r, which evens out causal attention.

    Where a slot does not divide evenly, the ranks take turns at the spare tokens.
    """
    ranks = np.concatenate([np.arange(cp), np.arange(cp)[::-1]])
    first_spare = (np.cumsum(slots) - slots)[:, None]
    held = slots[:, None] // cp + ((np.arange(cp) - first_spare) % cp < slots[:, None] % cp)
    chunks = np.concatenate([held // 2, (held - held // 2)[:, ::-1]], axis=1)
    return np.repeat(np.tile(ranks, len(slots)), chunks.ravel())


def token_to_cp_rank(batch: Batch, cp: int, costs: Costs) -> Ints:
    """Return each token's rank. Only the costliest documents are cut, since a whole one needs no exchange of keys."""
    slots = np.diff(batch.cu_seqlens_padded)
    if cp == 1 or batch.layout is Layout.bshd:
        return zigzag(slots, cp)
    work = slots.astype(np.float64)
    lengths = np.array([len(path) for path in batch.paths], dtype=np.int64)
    work[: len(lengths)] = costs.of_tokens(lengths - slots[: len(lengths)], lengths)
    order = np.argsort(-work, kind="stable")

    cut = 0
    while cut < len(slots):
        whole = order[cut:]
        homes = np.full(len(slots), -1)
        for rank, members in enumerate(balanced(work[whole].tolist(), cp)):
            homes[whole[members]] = rank
        loads = np.bincount(homes[whole], work[whole], cp)
        if loads.max() - loads.mean() <= _IMBALANCE * work.sum() / cp:
            cp_ranks = np.repeat(homes, slots)
            cp_ranks[cp_ranks < 0] = zigzag(slots[homes < 0], cp)
            if np.bincount(cp_ranks, minlength=cp).all():
                return cp_ranks
        cut += 1 + cut // 2
    return zigzag(slots, cp)
