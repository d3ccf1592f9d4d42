"""A job's tokens, and all that can be checked before the weights load."""

from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.batching.prefix_tree import shared_lengths
from app.batching.sampler import BatchSettings
from app.checkpoint.fingerprint import RunFingerprint
from app.config import Config, Layout
from app.data.dataset import Data
from app.messages import UserError, say, warn
from app.model.build import adapt, trained_tokens, why_whole
from app.model.loading import empty_model, generation_stop_ids, load_config, load_data, load_tokenizer
from app.model.support import check_support
from app.model.vocabulary import NewTokens
from app.model.weights import weight_files


@dataclass(frozen=True)
class Job:
    """Each machine makes its own. Its degrees and precision are settled; the leader's plan settles the rest."""

    config: Config
    data: Data
    tokenizer: PreTrainedTokenizerBase
    tokens: NewTokens


def prepare_job(config: Config) -> Job:
    model_config = load_config(config.model)
    tokenizer, data = load_data(config)
    changed = config.dataset.chat_template is not None or config.model.add_tokens
    original = load_tokenizer(config.model) if changed else tokenizer
    tokens = NewTokens.find(original, tokenizer, data.stop_ids, generation_stop_ids(config.model))
    check_support(model_config, config, data.longest, 0 if tokens.added else data.largest_id)
    _check_step_size(config, int(data.train.record_lengths.max()))
    _check_pairs(config, data)
    job = Job(config, data, tokenizer, tokens)
    if config.lora.rank is not None:
        _check_adapter(job)
    return job


def model_shape(job: Job) -> PreTrainedModel:
    """The model that the job trains, on the meta device."""
    model = empty_model(job.config.model, load_config(job.config.model))
    adapt(model, job.config, job.tokens)
    return model


def identify(job: Job) -> RunFingerprint:
    """Fetches the weights, so that the ranks find them at hand."""
    config = job.config
    files = weight_files(config.model)
    sharded = config.parallel.shard and (config.parallel.dp or 1) * config.parallel.cp > 1
    if sharded and (reason := why_whole(config.model, load_config(config.model), files)):
        warn(f"Each rank first builds the whole model in host memory, because {reason}.")
    return RunFingerprint.of(config, job.tokenizer, job.data, files, trained_tokens(config, job.tokens))


def _check_pairs(config: Config, data: Data) -> None:
    collator = config.collator
    if not data.train.paired or collator.layout is not Layout.packed:
        return
    longest = 0
    for corpus in (data.train, *data.held_out.values()):
        for record in np.flatnonzero(corpus.record_lengths > collator.budget).tolist():
            shared = shared_lengths([*map(corpus.sample, corpus.samples_of(record))])[1] * collator.share_prefixes
            longest = max(longest, corpus.record_lengths[record] - shared)
    if longest > collator.budget:
        raise UserError(
            f"Both sides of a pair go in one row, and the longest pair takes {longest} tokens. "
            f"Add collator.max_tokens={longest}, or collator=thd."
        )


def _check_adapter(job: Job) -> None:
    config, tokenizer, tokens, model = job.config, job.tokenizer, job.tokens, model_shape(job)
    sizes = [sum(p.numel() for p in model.parameters() if p.requires_grad is wanted) for wanted in (True, False)]
    say(f"LoRA trains {sizes[0]:,} parameters beside {sizes[1]:,} frozen ones.")
    if any(p.ndim == 3 and "experts" in name for name, p in model.named_parameters()):
        warn("The model's experts are fused tensors, not linear layers, so they get no adapter and stay frozen.")
    if rows := trained_tokens(config, tokens):
        say(f"It also trains the embeddings of {' '.join(tokenizer.convert_ids_to_tokens(list(rows)))}")
    elif tokens.untrained:
        warn("The template's tokens are new to the model. With lora.train_tokens=false, it may never learn to stop.")


def _check_step_size(config: Config, longest_record: int) -> None:
    settings = BatchSettings.of(config)
    if settings.tokens is None:
        return
    if longest_record > settings.tokens:
        warn(
            f"A record has {longest_record} tokens, more than train.batch_tokens={settings.tokens}. "
            "Such a record makes a longer step."
        )
    if config.collator.layout is Layout.packed:
        rows, dp = settings.tokens // config.collator.budget, config.parallel.dp or 1
        if rows % dp:
            warn(
                f"{rows} rows a step leave some of {dp} data-parallel ranks idle. To fill them, add "
                f"train.batch_tokens={(rows + -rows % dp) * config.collator.budget}."
            )
        if not settings.shuffle:
            warn("Packing the epoch ahead groups records by length, in spite of train.shuffle=false.")
