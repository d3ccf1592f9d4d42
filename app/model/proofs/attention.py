"""This module proves an attention route against an explicit masked softmax."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from app.batching.batch import Batch
from app.batching.batcher import Batcher
from app.config import CollatorConfig
from app.config.execution import Routes
from app.data.sample import Sample
from app.model.kernels.switch import Example, using
from app.model.mixers.context import MixerContext, following
from app.model.proofs.comparison import Results, backward_pass, gradients_of, random_values, require_agreement

# The longest sample is longer than any kernel's block, and on a GPU long enough for cuDNN. It ends inside a block.
_LENGTHS = {"cpu": 555, "cuda": 1111}
_PAST_WINDOW = 211
_KV_HEADS = 2  # a kernel depends on the size of a head and of a group of heads, but not on the number of groups
_QUERY_BLOCK = 512


def prove_attention(example: Example, routes: Routes, longest: int, spans: bool) -> None:
    """Prove one kind of layer, for samples of at most `longest` tokens that may have bidirectional `spans`."""
    device, window = example.args[0].device, example.kwargs["sliding_window"]
    length = _LENGTHS["cpu" if device.type == "cpu" else "cuda"]
    if window is not None and window < longest:
        length = max(length, window + _PAST_WINDOW)
    batcher = Batcher(CollatorConfig(), pad_id=0)
    for samples in _layouts(length, spans):
        batch = batcher.collate(samples, share_prefixes=True)
        _prove_layout(example, routes, batch, MixerContext(batcher.shard(batch, 0).to(device)))


def _layouts(length: int, spans: bool) -> Iterator[list[Sample]]:
    """Yield samples that share nothing, samples that branch off a long prefix, and samples with spans."""

    def sample(*runs: tuple[int, int], spans: tuple[tuple[int, int], ...] = ()) -> Sample:
        ids = np.concatenate([np.full(count, token, dtype=np.int32) for token, count in runs])
        return Sample(ids, np.zeros(len(ids), dtype=np.bool_), spans)

    yield [sample((1, length)), sample((2, 37)), sample((3, 2))]
    yield [sample((1, length)), sample((1, length - 77), (2, 150)), sample((1, 9), (3, 20)), sample((4, 30))]
    if spans:
        yield [sample((1, length), spans=((0, 140), (length - 90, length - 20))), sample((2, 37), spans=((0, 11),))]


def _prove_layout(example: Example, routes: Routes, batch: Batch, context: MixerContext) -> None:
    query, key, value = example.args
    kv_heads = min(key.shape[1], _KV_HEADS)
    heads = query.shape[1] // key.shape[1] * kv_heads
    scale = example.kwargs["scaling"] or query.shape[-1] ** -0.5
    sinks, softcap = example.kwargs["s_aux"], example.kwargs["softcap"]
    spread = max(2, (softcap or 0) / 10)  # scores vary enough for each key to matter, and for a soft cap to show

    def inputs(in_fp32: bool) -> dict[str, Tensor]:
        """Return random queries, keys and values of [tokens, heads, dim], and the sinks if the layer has any."""
        found = {}
        templates = [("the queries", query, heads), ("the keys", key, kv_heads), ("the values", value, kv_heads)]
        for seed, (name, like, count) in enumerate(templates):
            values = random_values(batch.input_ids.size, count, like.shape[-1], device=like.device, seed=seed)
            if like is query:
                values = (values * spread / (scale * like.shape[-1] ** 0.5)).bfloat16().float()
            found[name] = (values if in_fp32 else values.to(like.dtype)).requires_grad_()
        if sinks is not None:
            values = 3 + torch.arange(heads, device=sinks.device) % 3
            found["the sinks"] = values.to(torch.float32 if in_fp32 else sinks.dtype).requires_grad_()
        return found

    def route() -> Results:
        own = inputs(in_fp32=False)
        heads_first = (tensor.transpose(0, 1)[None] for tensor in itertools.islice(own.values(), 3))
        with using(routes), following(context):
            output, _ = example.function(None, *heads_first, **example.kwargs | {"s_aux": own.get("the sinks")})
            return backward_pass(output) | gradients_of(own)

    def reference() -> Results:
        own = inputs(in_fp32=True)
        scoring = scale, softcap, example.kwargs["sliding_window"]
        return backward_pass(_written_out(list(own.values()), batch, *scoring)) | gradients_of(own)

    require_agreement(route, reference, value.dtype)


def _written_out(
    inputs: Sequence[Tensor], batch: Batch, scale: float, softcap: float | None, window: int | None
) -> Tensor:
    """Attend sample by sample. This shares no code with the attention plan or with any kernel."""
    query, key, value, *sinks = inputs
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))

    def attend(path: Tensor, places: Tensor, ends: Tensor) -> Tensor:
        """Attend from the `places` of one sample. Each query sees the sample's keys before its entry in `ends`."""
        scores = torch.einsum("qhd,khd->hqk", query[path[places]], key[path]) * scale
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        key_places = torch.arange(len(path), device=path.device)
        hidden = key_places >= ends[:, None]
        if window is not None:
            hidden |= places[:, None] - key_places >= window
        scores = scores.masked_fill(hidden, -torch.inf)
        scores = torch.cat([scores, *(sink[:, None, None].expand(-1, len(places), 1) for sink in sinks)], dim=-1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1)[..., : len(path)], value[path])

    outputs = []
    for sample, tokens, added in zip(batch.samples, batch.paths, np.diff(batch.cu_seqlens).tolist(), strict=True):
        path = torch.from_numpy(tokens).to(query.device)
        places = torch.arange(len(path), device=query.device)
        ends = places + 1
        for start, end in sample.spans:
            ends[start:end] = end
        for block in places[len(path) - added :].split(_QUERY_BLOCK):
            outputs.append(checkpoint(attend, path, block, ends[block], use_reentrant=False))
    return torch.cat(outputs)
