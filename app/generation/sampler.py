"""`LocalSampler` answers requests with the model that the ranks hold."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import psutil
import torch

from app.data.record import Message
from app.generation.base import Answer, Answered, Request, Sampling, Tokenized
from app.generation.decoding import Decoder
from app.generation.encoding import AnswerReader
from app.generation.local import LocalGenerator
from app.model.traits import Architecture

_ROWS = {"cpu": 64, "cuda": 256}
_BATCHES_SORTED_TOGETHER = 4
_CACHE_SHARE = 0.4  # of the free memory; the rest is for activations and for the copies that a growing cache makes


@dataclass(frozen=True)
class LocalSampler:
    generator: LocalGenerator
    reader: AnswerReader
    batch_size: int | None = None
    """This many answers are generated at once. With None, the number follows from the device and its free memory."""

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[list[Answered]]:
        generator = self.generator
        remaining = iter(requests)
        most_rows = self.batch_size or _ROWS.get(generator.mesh.device.type, _ROWS["cpu"])
        at_once = _BATCHES_SORTED_TOGETHER * generator.mesh.size * max(most_rows // sampling.samples, 1)
        limit = sampling.max_new_tokens
        with generator.computing():
            room = self._cache_tokens()
            while window := list(itertools.islice(remaining, at_once)):
                prompts = [request.tokenized.ids for request in window]
                images = [request.tokenized.images for request in window]
                longest = max(map(len, prompts)) + limit
                rows = self.batch_size or min(most_rows, max(room // longest, 1))
                together = min(sampling.samples, rows)
                shared = generator.shared_length(prompts, limit)
                for batch in generator.own_batches(prompts, images, limit, rows // together, rows * longest):
                    if batch:
                        yield self._answered([window[at] for at in batch], sampling, together, shared)
                        continue
                    if generator.mesh.topology.sharded:
                        short = replace(window[0], tokenized=Tokenized(prompts[0][: shared + 2]))
                        self._answered([short], replace(sampling, max_new_tokens=1), together, shared)
                    yield []

    def stream(self, request: Request, sampling: Sampling, show: Callable[[Message], None]) -> Answer:
        ids: list[int] = []

        def on_tokens(tokens: list[int]) -> None:
            ids.extend(token for token in tokens if token not in sampling.stop_ids)
            show(self.reader.so_far(request, ids))

        prompt = request.tokenized
        decoder = Decoder([(sampling.seed, request.number, 0)], selects_rows=False, on_tokens=on_tokens)
        with self.generator.computing():
            [reply] = self.generator.continued([prompt.ids], [prompt.images], 0, sampling, decoder)
        show(self.reader.answer(request, reply, sampling.stop_ids, calls_apart=True).message)
        return self.reader.answer(request, reply, sampling.stop_ids)

    def _answered(self, batch: Sequence[Request], sampling: Sampling, together: int, shared: int) -> list[Answered]:
        """Generate `together` samples of each request at a time."""
        generator, mesh = self.generator, self.generator.mesh
        # Only a model that can follow a segment tree is known to keep all of its state in its cache.
        selects_rows = generator.loss_model.options.planned_attention
        on_any_rank = (lambda own: bool(mesh.all_reduce_max(own))) if mesh.topology.sharded else bool
        answered: list[Answered] = [(request, []) for request in batch]
        for first in range(0, sampling.samples, together):
            samples = range(sampling.samples)[first : first + together]
            seeds = [(sampling.seed, request.number, sample) for request in batch for sample in samples]
            given = [request.tokenized for request in batch for _ in range(1 if selects_rows else len(samples))]
            decoder = Decoder(seeds, selects_rows, on_any_rank)
            replies = generator.continued([p.ids for p in given], [p.images for p in given], shared, sampling, decoder)
            for at, reply in enumerate(replies):
                request, answers = answered[at // len(samples)]
                answers.append(self.reader.answer(request, reply, sampling.stop_ids))
        return answered

    def _cache_tokens(self) -> int:
        """Return for how many tokens' keys and values every rank has room."""
        loss_model, mesh = self.generator.loss_model, self.generator.mesh
        if mesh.device.type == "cuda":
            free = torch.cuda.mem_get_info(mesh.device)[0]
        else:
            free = psutil.virtual_memory().available // mesh.size
        sizes = Architecture(loss_model.model.config).sizes
        token_bytes = 2 * sizes.layers * sizes.keys * (2 if loss_model.bf16 else 4)
        return -mesh.all_reduce_max(-int(_CACHE_SHARE * free / token_bytes))
