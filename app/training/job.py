"""A job's settings fitted to the devices, its tokens, and all that can be checked before the weights load."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from app.batching.prefixes import shared_lengths
from app.batching.steps import BatchSettings
from app.cluster import Place
from app.config import Config, DatasetKind, Layout, Objective, Precision
from app.data.dataset import Data
from app.data.selection import wanted_splits
from app.messages import UserError, say, warn
from app.model.building import adapt, trained_tokens, why_whole
from app.model.loading import empty_model, generation_stop_ids, load_config, load_data, load_tokenizer
from app.model.support import check_support
from app.model.vocabulary import NewTokens
from app.model.weights import weight_files
from app.training.identity import Identity


@dataclass(frozen=True)
class Job:
    """Each machine makes its own. The config has nothing left on `auto`."""

    config: Config
    data: Data
    tokenizer: PreTrainedTokenizerBase
    tokens: NewTokens


def prepare_job(config: Config) -> Job:
    _check_objective(config)
    model_config = load_config(config.model)
    tokenizer, data = load_data(config)
    changed = config.dataset.chat_template is not None or config.model.add_tokens
    original = load_tokenizer(config.model) if changed else tokenizer
    tokens = NewTokens.find(original, tokenizer, data.stop_ids, generation_stop_ids(config.model))
    check_support(model_config, config, data.longest, 0 if tokens.added else data.largest_id)
    _check_step_size(config, int(data.train.record_lengths.max()))
    _check_pairs(config, data)
    if config.lora.rank is not None:
        _check_adapter(config, model_config, tokenizer, tokens)
    return Job(config, data, tokenizer, tokens)


def identify(job: Job) -> Identity:
    """Fetches the weights, so that the ranks find them at hand."""
    config = job.config
    files = weight_files(config.model)
    sharded = config.parallel.shard and (config.parallel.dp or 1) * config.parallel.cp > 1
    if sharded and (reason := why_whole(config.model, load_config(config.model), files)):
        warn(f"Each rank first builds the whole model in host memory, because {reason}.")
    return Identity.of(config, job.tokenizer, job.data, files, trained_tokens(config, job.tokens))


def count_gpus() -> tuple[int, bool]:
    """On this machine, and whether they compute in bf16."""
    gpus = torch.cuda.device_count()
    # Asking for the properties, unlike using a device, takes none of its memory.
    return gpus, gpus > 0 and torch.cuda.get_device_capability(0) >= (8, 0)


def fit_to_devices(config: Config, gpus: int, bf16: bool, place: Place | None = None) -> Config:
    """Settle `parallel.dp` and `train.precision=auto`. `gpus` are this machine's, and `bf16` is theirs."""
    place, parallel = place or Place(), config.parallel
    cp, machines = parallel.cp, place.machines
    dp = parallel.dp or max(gpus // cp, 1) * machines
    if place.local_rank is not None:
        dp = _launchers_dp(config, place)
    if dp % machines:
        raise UserError(
            f"parallel.dp={dp} does not divide among {machines} machines, and a CP group stays inside one. "
            f"Add parallel.dp={dp + -dp % machines}."
        )
    local = dp * cp // machines
    if 0 < gpus < local and not config.train.dry_run:
        fix = f"parallel.dp={gpus // cp * machines}" if cp <= gpus else f"parallel.cp={gpus} parallel.dp={machines}"
        fix = f"Add {fix}" if place.local_rank is None else "Start fewer ranks, and let each see all of the GPUs"
        where = " on each machine" * (machines > 1)
        raise UserError(f"parallel.dp={dp} parallel.cp={cp} needs {local} GPUs{where}; there are {gpus}. {fix}.")
    if local < gpus and parallel.dp is None and place.local_rank is None:
        warn(f"parallel.cp={cp} leaves {gpus - local} of the {gpus} GPUs idle.")
    if parallel.shard and (local if parallel.shard_within_machine else dp * cp) == 1:
        warn("parallel.shard has no effect on one rank.")
    precision = config.train.precision
    if precision is Precision.auto:
        precision = Precision.bf16 if bf16 else Precision.fp32
    elif precision is Precision.bf16 and gpus and not bf16 and not config.train.dry_run:
        raise UserError("This GPU does not compute in bf16. Add train.precision=fp32.")
    return replace(config, parallel=replace(parallel, dp=dp), train=replace(config.train, precision=precision))


def _launchers_dp(config: Config, place: Place) -> int:
    cp, ranks = config.parallel.cp, place.machines * place.local_ranks
    if place.local_ranks % cp:
        raise UserError(
            f"A CP group stays inside a machine, and parallel.cp={cp} does not divide the {place.local_ranks} "
            f"ranks that the launcher started on each. Add parallel.cp={place.local_ranks}, or start others."
        )
    if config.parallel.dp not in (None, ranks // cp):
        raise UserError(f"The launcher started {ranks} ranks. Add parallel.dp={ranks // cp}.")
    return ranks // cp


def _check_objective(config: Config) -> None:
    """Not in `validate`, since a preview needs neither the objective nor an end."""
    name, paired = config.objective.name, wanted_splits(config.dataset)[0][0].config.kind is DatasetKind.preference
    if paired != (name is Objective.dpo):
        fix = "objective=dpo" if paired else "dataset=preference"
        raise UserError(f"Preference pairs and DPO go only with each other. Add {fix}.")
    if config.dataset.streaming and config.train.max_steps is None:
        raise UserError("A stream has no end. Set train.max_steps.")


def _check_pairs(config: Config, data: Data) -> None:
    collator = config.collator
    if not data.train.paired or collator.layout is not Layout.packed:
        return
    longest = 0
    for corpus in (data.train, *data.held_out.values()):
        for record in np.flatnonzero(corpus.record_lengths > collator.max_tokens).tolist():
            shared = shared_lengths([*map(corpus.sample, corpus.samples_of(record))])[1] * collator.share_prefixes
            longest = max(longest, corpus.record_lengths[record] - shared)
    if longest > collator.max_tokens:
        raise UserError(
            f"Both sides of a pair go in one row, and the longest pair takes {longest} tokens. "
            f"Add collator.max_tokens={longest}, or collator=thd."
        )


def _check_adapter(
    config: Config, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, tokens: NewTokens
) -> None:
    model = empty_model(config.model, model_config)
    adapt(model, config, tokens)
    sizes = [sum(p.numel() for p in model.parameters() if p.requires_grad is wanted) for wanted in (True, False)]
    say(f"LoRA trains {sizes[0]:,} parameters beside {sizes[1]:,} frozen ones.")
    if any(p.ndim == 3 and "experts" in name for name, p in model.named_parameters()):
        warn("The model's experts are fused tensors, not linear layers, so they get no adapter and stay frozen.")
    if rows := trained_tokens(config, tokens):
        say(f"It also trains the embeddings of {' '.join(tokenizer.convert_ids_to_tokens(list(rows)))}")
    elif tokens.unlearnt:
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
        rows, dp = settings.tokens // config.collator.max_tokens, config.parallel.dp or 1
        if rows % dp:
            warn(
                f"{rows} rows a step leave some of {dp} data-parallel ranks idle. To fill them, add "
                f"train.batch_tokens={(rows + -rows % dp) * config.collator.max_tokens}."
            )
        if not settings.shuffle:
            warn("Packing the epoch ahead groups records by length, in spite of train.shuffle=false.")
