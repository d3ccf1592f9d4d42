"""This module tokenizes a job's data, and checks all that can be checked before the weights load."""

from dataclasses import replace

import numpy as np
from torch import nn

from app.arithmetic import round_up
from app.batching.batcher import Batcher
from app.batching.prefix_tree import added_lengths
from app.checkpoint.earlier_start import resumes
from app.checkpoint.fingerprint import RunFingerprint, fingerprint_run
from app.checkpoint.side_files import fetch_side_files
from app.compat.distributed import fsdp_takes_integers
from app.config import Layout, Optimizer, TrainVision
from app.config.batches import BatchSettings
from app.config.resolved import ResolvedConfig
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.digests import content_digests
from app.data.prepare import require_trainable
from app.extras import require_extra
from app.generation.direction import find_monitor
from app.generation.prompts import prepare_prompts, require_monitored_metric
from app.launch.data import load_data
from app.launch.frozen_models import require_loadable, with_frozen_models
from app.launch.score_head import with_score_head
from app.messages import UserError, say, warn
from app.model.adapters.notes import describe_adapter
from app.model.build import why_loaded_whole
from app.model.score_head import require_scorer_class
from app.model.support import require_embeddings, require_language_model
from app.model.traits import ModelTraits
from app.model.vocabulary import NewTokens
from app.model.weights.loading import generation_stop_ids, load_tokenizer
from app.model.weights.quantize_nf4 import count_parameters
from app.model.weights.stored import quantization, weight_files
from app.planning.fitting import check_model, fitted, limited_sources
from app.training.job import Job, Setup
from app.training.optimizer import build_optimizer

_TOKENS_SHOWN = 20


def prepare_job(config: ResolvedConfig, with_vision: bool = False) -> Job:
    """`with_vision` builds the vision tower even for data without images, as a checkpoint that holds one needs."""
    setup = Setup.of(config)
    model, objective = setup.model, setup.objective
    objective.check_kinds({source.config.kind for source in (*config.data.train, *config.data.held_out)})
    objective.check_dataset(config.data.common)
    config.data.require_split()
    _check_components(setup)
    require_monitored_metric(config, objective)
    require_language_model(model.config, model.given, may_score=objective.scores_samples)
    if objective.scores_samples:
        require_scorer_class(model.config, model.given.name_or_path)
    require_loadable(setup)
    base = model.source
    config = replace(config, data=limited_sources(config.given, config.data, model))
    setup = replace(setup, config=config)
    tokenizer, data = load_data(base, config.data, objective, config.model.seed)
    tokenizer_changed = config.data.common.chat_template is not None or base.add_tokens
    original = load_tokenizer(base) if tokenizer_changed else tokenizer
    tokens = NewTokens.find(original, tokenizer, data.inspected.stop_ids, generation_stop_ids(base))

    if objective.scores_samples:
        model, objective = with_score_head(model, objective, data, config.given, bool(config.data.train))
        setup = replace(setup, model=model, objective=objective)
        require_monitored_metric(config, objective)  # now with the scores of each class
    if with_vision or data.processor is not None:
        model = model.with_vision()
        setup = replace(setup, model=model, processor=data.processor)
    _check_vision(setup)
    setup = with_frozen_models(setup, tokenizer, data)
    setup = replace(setup, execution=fitted(setup.execution, model, data.longest, setup.frozen_models.values()))
    check_model(setup, data.longest)
    if not tokens.added:  # otherwise the embeddings grow to fit the tokenizer
        require_embeddings(model.config, max(part.store.largest_id for part in data.inspected_parts))
    for corpus in (data.inspected, *data.held_out.values()):
        objective.check_weights(corpus)
    if config.collator.layout is Layout.packed:
        _check_packed_rows(config, data)
    prompts = prepare_prompts(config, data, tokenizer, objective)
    digests = {} if config.given.train.dry_run else content_digests(config.data, data)
    job = Job(**vars(replace(setup, tokens=tokens)), data=data, tokenizer=tokenizer, prompts=prompts, digests=digests)
    if not config.data.train:
        if (adapter := config.given.lora.start_from) is not None and config.given.export.run is None:
            say(f"Scoring the adapter in {adapter}, on its base {base.name_or_path}.")
        return job
    if not resumes(config.given.output_dir):  # a run that has begun goes on with the data that it had
        require_trainable(data)
    job = replace(job, monitor=find_monitor(config.evaluation, prompts, tokenizer))
    _check_step_size(config.batches, data.inspected)
    if summary := objective.describe(data.inspected):
        say(summary)
    if objective.extra_passes and config.batches.records == 1:
        warn("This objective compares a step's records with each other, and a step has one. Raise train.batch_size.")
    if job.processor is not None:
        say(f"The model reads the images, and model.train_vision is {base.train_vision}.")
    if config.model.lora is not None:
        _describe_adapter(job)
    elif base.freeze:
        _describe_freezing(job)
    return job


def fingerprint_job(job: Job) -> RunFingerprint:
    """Return the job's fingerprint. This also downloads the weights, so that the ranks do not each have to."""
    config, base = job.config, job.model.source
    files = weight_files(base)
    fetch_side_files(base)
    if quantized := quantization(base):
        say(f"{base.name_or_path} is in {quantized.name}. It is dequantized as it is read, and exported unquantized.")
    if (config.topology.sharded or base.quantize) and (reason := why_loaded_whole(base, job.model.config, files)):
        warn(f"Each rank first builds the whole model in host memory, because {reason}.")
    settings, rows = job.objective.built_from.options, job.tokens.trained_beside(config.model.lora)
    fingerprint = fingerprint_run(
        config, job.model, job.frozen_models, settings, job.monitor, job.tokenizer, job.data, rows
    )
    if (adapter := config.given.lora.start_from) is not None:
        fingerprint.require_base_of(adapter, base)
    return fingerprint


def _check_vision(setup: Setup) -> None:
    base = setup.model.given
    if setup.processor is None:
        if base.train_vision is not TrainVision.none and setup.config.data.train:
            raise UserError(f"model.train_vision is {base.train_vision}, but no record has an image. Remove it.")
        return
    if not setup.model.traits.vision_parts or not hasattr(setup.model.model.base_model, "get_image_features"):
        raise UserError(f"The records have images, and {base.name_or_path} has no vision tower that Spanloom can run.")


def _check_components(setup: Setup) -> None:
    """Build the collator and the optimizer here, so that a mistake in the user's own code is reported only once."""
    config = setup.config
    Batcher(config.collator, pad_id=0).collate([])
    build_optimizer(nn.Linear(1, 1, bias=False), config.optimizer)
    if config.given.train.dry_run:
        return
    if any(model.given.quantize for model in (setup.model, *setup.frozen_models.values())):
        require_extra("bitsandbytes", "nf4", "model.quantize=nf4" if config.model.base.quantize else "NF4")
        if config.topology.sharded and not fsdp_takes_integers():
            raise UserError(
                "Before torch 2.12.1, FSDP2 cannot shard NF4's codes. Upgrade torch, or add parallel.shard=false "
                "parallel.ep=1."
            )
    if config.optimizer.name is Optimizer.adamw8bit:
        require_extra("torchao", "adam8bit", "optimizer=adamw8bit")


def _check_step_size(batches: BatchSettings, corpus: Corpus) -> None:
    longest = int(corpus.record_lengths.max())
    if batches.tokens is not None and longest > batches.tokens:
        warn(f"A record has {longest} tokens, more than train.batch_tokens={batches.tokens}. Its step will be larger.")


def _check_packed_rows(config: ResolvedConfig, data: Data) -> None:
    row, batches, dp = config.collator.budget, config.batches, config.topology.dp
    if batches.tokens is not None:
        if (rows := batches.tokens // row) % dp:
            warn(
                f"{rows} rows in a step leave some of the {dp} data-parallel ranks idle. To fill them, add "
                f"train.batch_tokens={round_up(rows, dp) * row}."
            )
        if not batches.shuffle:
            warn("Packing groups records by length, so they are not in the data's order despite train.shuffle=false.")
    if not config.data.has_groups:
        return
    longest = 0
    for corpus in (data.inspected, *data.held_out.values()):
        for record in np.flatnonzero(corpus.record_lengths > row).tolist():
            sides = [corpus.sample(index) for index in corpus.samples_of(record)]
            longest = max(longest, int(added_lengths(sides, config.collator.share_prefixes).sum()))
    if longest > row:
        raise UserError(
            f"Both sides of a pair go in one packed row, and the longest pair takes {longest} tokens. "
            f"Add collator.max_tokens={longest}, or collator=thd."
        )


def _describe_freezing(job: Job) -> None:
    model = job.shape
    trained, frozen = count_parameters(model)
    say(f"model.freeze leaves {trained:,} parameters to train beside {frozen:,} frozen ones.")
    traits = ModelTraits(model)
    if job.model.new_tensors and not traits.trains_head:
        raise UserError("model.freeze matches the new score head, which would stay random. Remove that pattern.")
    if job.tokens.untrained and not (traits.trains_head and traits.embeddings.weight.requires_grad):
        warn("The template's tokens are new to the model. With their embeddings frozen, it may never learn to stop.")


def _describe_adapter(job: Job) -> None:
    spec, model = job.config.model, job.shape
    trained, frozen = count_parameters(model)
    if spec.lora is not None and spec.lora.start_from is not None:
        say(f"Going on with the adapter in {spec.lora.start_from}, on its base {spec.base.name_or_path}.")
    say(f"LoRA trains {trained:,} parameters beside {frozen:,} frozen ones.")
    if spec.base.quantize is not None:
        say("The frozen layers are held in NF4. A merged export adds the adapter to the base's unquantized weights.")
    if spec.lora is not None:
        describe_adapter(model, spec.lora)
    if job.config.model.base.config:
        warn(
            "The adapter does not hold the settings of model.config, so on the plain base it gives other results. "
            "Use the merged model (lora.merge=true), or load the base with the same settings."
        )
    if rows := job.tokens.trained_beside(job.config.model.lora):
        shown = rows[:_TOKENS_SHOWN]
        names = [job.tokenizer.convert_ids_to_tokens(row) or f"row {row}" for row in shown]
        more = f" and {len(rows) - len(shown):,} more" if len(rows) > len(shown) else ""
        say(f"It also trains the embeddings of {' '.join(names)}{more}")
    elif job.tokens.untrained:
        warn("The template's tokens are new to the model. With lora.train_tokens=false, it may never learn to stop.")
