"""This decoding loop computes each prompt once for all of its samples, and drops the rows that have ended.

transformers' `generate` prepares the inputs of every model family, and then calls the loop as its `custom_generate`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from app.compat.generation import next_inputs, prefill
from app.messages import UserError

UNUSED = -1
"""A row has this value after its stop token."""
# Dropping rows copies the cache, so it waits until this share of them has ended.
_ENDED_SHARE = 1 / 8


@dataclass(frozen=True)
class Decoder:
    seeds: Sequence[Sequence[int]]
    """Each answer has a seed of its own. A prompt's answers are adjacent, and every prompt has as many."""
    selects_rows: bool
    """All of the model's state is in its cache, so that rows can be repeated and dropped."""
    on_any_rank: Callable[[bool], bool] = bool
    """The ranks of a sharded model gather weights together, so each goes on while this is true for any of them."""
    on_tokens: Callable[[list[int]], None] | None = None

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        device = input_ids.device
        limit = generation_config.max_new_tokens
        stops = torch.tensor(generation_config.eos_token_id or [], dtype=torch.long, device=device)
        draws = np.stack([np.random.default_rng(seed).random(limit) for seed in self.seeds])
        quantiles = torch.tensor(1 - draws, dtype=torch.float32, device=device)
        generated = torch.full((len(self.seeds), limit), UNUSED, device=device)

        # Each open answer takes its logits from one row of the batch. At first, a prompt's answers share a row.
        answers = torch.arange(len(self.seeds), device=device)
        rows = answers // (len(self.seeds) // len(input_ids))
        prompts = input_ids[rows]
        outputs = prefill(model, input_ids, generation_config, model_kwargs)
        for step in range(limit):
            scores = logits_processor(input_ids, outputs.logits[:, -1].float())[rows]
            if scores.amax(-1).isnan().any():
                raise UserError("The model's logits are not numbers. Check its weights, or add train.precision=fp32.")
            tokens = _drawn(scores, quantiles[answers, step]) if generation_config.do_sample else scores.argmax(-1)
            generated[answers, step] = tokens
            if self.on_tokens is not None:
                self.on_tokens(tokens.tolist())
            is_open = ~torch.isin(tokens, stops)
            answers, rows, tokens = answers[is_open], rows[is_open], tokens[is_open]
            if not len(answers) or step + 1 == limit:
                break
            self.on_any_rank(True)

            model_kwargs = next_inputs(model, outputs, model_kwargs)
            if self.selects_rows and (step == 0 or len(rows) <= (1 - _ENDED_SHARE) * len(input_ids)):
                input_ids = input_ids[rows]
                model_kwargs = _selected(model_kwargs, rows)
                rows = torch.arange(len(rows), device=device)
            latest = input_ids[:, -1].index_put((rows,), tokens)  # a row that has ended repeats its last token
            input_ids = torch.cat([input_ids, latest[:, None]], dim=1)
            inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs)
            outputs = model(**inputs, return_dict=True)
        while self.on_any_rank(False):
            model(input_ids=input_ids[:1, -1:], use_cache=False)
        return torch.cat([prompts, generated], dim=1)


def _drawn(scores: Tensor, quantiles: Tensor) -> Tensor:
    """Return the token at each quantile of its row's distribution. The quantiles are above 0, and at most 1."""
    cumulative = scores.softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, quantiles[:, None] * cumulative[:, -1:])[:, 0]


def _selected(model_kwargs: dict[str, Any], rows: Tensor) -> dict[str, Any]:
    """Keep these rows of the cache and of each input that has a value for every token."""
    selected = dict(model_kwargs)
    for name, value in model_kwargs.items():
        if isinstance(value, Cache):
            value.reorder_cache(rows)
        elif value is not None and name.endswith(("attention_mask", "position_ids", "token_type_ids")):
            selected[name] = value.index_select(-2, rows)
    return selected
