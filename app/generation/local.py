"""`LocalGenerator` generates with the model that the ranks already hold, and spreads the batches over them."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import GenerationConfig

from app.arithmetic import round_up
from app.data.images.processor import ImageProcessor
from app.generation.base import Ids, Images, Sampling
from app.generation.decoding import Decoder
from app.model.forward import ModelWithLoss
from app.model.traits import Architecture, ModelTraits
from app.parallel.mesh import Mesh
from app.progress import ProgressBar

# A batch may have this many times a micro-batch's tokens, since nothing is kept for a backward pass.
_BUDGETS_IN_A_BATCH = 4
_SHORTEST_SHARED = 32  # a shared prefix needs its own forward pass, which a shorter one does not repay


@dataclass(frozen=True)
class LocalGenerator:
    """Every rank calls `generate` with the same prompts, and gets all answers."""

    loss_model: ModelWithLoss
    mesh: Mesh
    computing: Callable[[], AbstractContextManager[None]]
    pad_id: int
    processor: ImageProcessor | None = None

    def generate(
        self, prompts: Sequence[Ids], sampling: Sampling, batch_size: int, images: Sequence[Images] = ()
    ) -> list[list[int]]:
        own: dict[int, list[int]] = {}
        mesh = self.mesh
        images = images or [()] * len(prompts)
        memory = self.loss_model.layers.memory
        tokens = memory.max_tokens * (1 if memory.activation_checkpointing else _BUDGETS_IN_A_BATCH)
        turns = self.own_batches(prompts, images, sampling.max_new_tokens, batch_size, tokens)
        turns = turns if mesh.topology.sharded else list(filter(None, turns))
        shared = self.shared_length(prompts, sampling.max_new_tokens)
        with self.computing(), ProgressBar("Generating", len(turns), transient=True, shown=mesh.is_main) as bar:
            for batch in bar.over(turns):
                given = [prompts[at] for at in batch] or [prompts[0][: shared + 2]]
                settings = sampling if batch else replace(sampling, max_new_tokens=1)
                replies = self.continued(given, [images[at] for at in batch], shared, settings)
                own |= dict(zip(batch, replies, strict=False))
        found = {at: ids for rank in mesh.all_gather_object(own) for at, ids in rank.items()}
        return [found[at] for at in range(len(prompts))]

    def own_batches(
        self, prompts: Sequence[Ids], images: Sequence[Images], limit: int, size: int, tokens: int
    ) -> list[list[int]]:
        """Batch prompts of similar length. Where padding could change a result, batch only equal lengths.

        Every rank gets as many batches, so its last one may be empty. A sharded model must run even for that one,
        since the ranks gather weights together.
        """
        model = self.loss_model.model
        can_pad = self.loss_model.options.planned_attention and ModelTraits(model).ignores_left_padding
        batches: list[list[int]] = []
        for at in sorted(range(len(prompts)), key=lambda at: (not images[at], -len(prompts[at]))):
            width = len(prompts[batches[-1][0]]) if batches else 0
            has_room = bool(batches) and len(batches[-1]) < min(size, tokens // (width + limit))
            alike = width == len(prompts[at]) or (can_pad and width + limit <= Architecture(model.config).safe_width)
            if has_room and alike and bool(images[at]) == bool(images[batches[-1][0]]):
                batches[-1].append(at)
            else:
                batches.append([at])
        batches += [[]] * (round_up(len(batches), self.mesh.size) - len(batches))
        return batches[self.mesh.rank :: self.mesh.size]

    def shared_length(self, prompts: Sequence[Ids], limit: int) -> int:
        """Return the length of the prefix that all prompts have, such as tool schemas, or 0 if it cannot be shared."""
        model, lengths = self.loss_model.model, [len(prompt) for prompt in prompts]
        can_share = self.loss_model.options.planned_attention and ModelTraits(model).ignores_inner_padding
        if not (can_share and len(prompts) > 1 and max(lengths) + limit <= Architecture(model.config).safe_width):
            return 0
        shared = min(len(os.path.commonprefix([list(prompt) for prompt in prompts])), min(lengths) - 1)
        return shared if shared >= _SHORTEST_SHARED else 0

    def continued(
        self,
        prompts: Sequence[Ids],
        images: Sequence[Images],
        shared: int,
        sampling: Sampling,
        decoder: Decoder | None = None,
    ) -> list[list[int]]:
        """Continue one batch, with transformers' own loop unless a `decoder` is given."""
        width, architecture = max(map(len, prompts)), Architecture(self.loss_model.model.config)
        limit, stops = sampling.max_new_tokens, sampling.stop_ids
        random = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
        settings = GenerationConfig(
            # Learned position embeddings end at the context length. RoPE has no such limit.
            max_new_tokens=limit if architecture.has_rope else max(min(limit, architecture.context - width), 1),
            eos_token_id=list(stops) or None,
            pad_token_id=self.pad_id,
            use_cache=bool(shared or decoder) or self.loss_model.model.generation_config.use_cache,
            **(random if sampling.temperature else {"do_sample": False}),
        )

        def padded(rows: Sequence[Ids], filler: int) -> Tensor:
            filled = [[*row[:shared], *[filler] * (width - len(row)), *row[shared:]] for row in rows]
            return torch.tensor(filled, device=self.mesh.device)

        input_ids, mask = padded(prompts, self.pad_id), padded([[1] * len(prompt) for prompt in prompts], 0)
        pixels = self.processor.generation_inputs(input_ids.cpu(), images) if self.processor and any(images) else None
        synced = self.mesh.topology.sharded
        output = self.loss_model.generate(input_ids, mask, settings, synced, shared, pixels, decoder).tolist()
        return [ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), None)] for ids in output]
