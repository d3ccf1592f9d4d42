"""Tokenizes a job's data, and checks all that can be checked before the weights load."""

from dataclasses import replace

import numpy as np
from torch import nn
from transformers import PreTrainedConfig

from app.arithmetic import round_up
from app.batching.batcher import Batcher
from app.batching.prefix_tree import added_lengths
from app.checkpoint.fingerprint import RunFingerprint, fingerprint_run
from app.checkpoint.side_files import fetch_side_files
from app.compat.recovery import fsdp_takes_integers
from app.config import Layout, Optimizer
from app.config.batches import BatchSettings
from app.config.resolved import ResolvedConfig
from app.config.validation.run import require_matching_records
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.extras import require_extra
from app.launch.data import load_data
from app.launch.questions import prepare_questions, require_monitored_metric
from app.messages import UserError, say, warn
from app.model.build import model_shape, why_loaded_whole
from app.model.loading import empty_model, generation_stop_ids, load_config, load_tokenizer
from app.model.nf4 import count_parameters
from app.model.stored import quantization, weight_files
from app.model.support import (
    require_divisible_experts,
    require_embeddings,
    require_language_model,
    require_positions,
    require_supported,
)
from app.model.traits import ModelTraits
from app.model.vocabulary import NewTokens
from app.objectives import build_objective
from app.training.build import forward_options
from app.training.job import Job
from app.training.optimizer import build_optimizer


def prepare_job(config: ResolvedConfig) -> Job:
    base, objective = config.model.base, build_objective(config.objective)
    _check_components(config)
    require_monitored_metric(config, objective)
    model_config = load_config(base)
    tokenizer, data = load_data(base, config.data, config.objective, config.model.seed)
    tokenizer_changed = config.data.common.chat_template is not None or base.add_tokens
    original = load_tokenizer(base) if tokenizer_changed else tokenizer
    tokens = NewTokens.find(original, tokenizer, data.inspected.stop_ids, generation_stop_ids(base))

    check_model(config, model_config, data.longest)
    if not tokens.added:  # otherwise the embeddings grow to fit the tokenizer
        require_embeddings(model_config, max(part.store.largest_id for part in data.inspected_parts))
    for corpus in (data.inspected, *data.held_out.values()):
        objective.check_weights(corpus)
    if config.collator.layout is Layout.packed:
        _check_packed_rows(config, data)
    if data.template_date is not None:
        dataset = replace(config.given.dataset, template_date=data.template_date)
        config = replace(config, given=replace(config.given, dataset=dataset))
    job = Job(config, data, tokenizer, tokens, prepare_questions(config, data, tokenizer, objective))
    if not config.data.train:
        return job
    _check_step_size(config.batches, data.inspected)
    if config.model.lora is not None:
        _describe_adapter(job)
    elif base.freeze:
        _describe_freezing(job)
    return job


def check_model(config: ResolvedConfig, model_config: PreTrainedConfig, longest: int) -> None:
    base, objective = config.model.base, build_objective(config.objective)
    require_language_model(model_config, base)
    options = forward_options(config, objective)
    model = empty_model(base, model_config)
    require_supported(model, base, options, longest, objective.bidirectional)
    if config.topology.ep > 1:
        require_divisible_experts(model, base, config.topology.ep)
    require_positions(model_config, longest, config.given.collator, config.topology.cp)


def fingerprint_job(job: Job) -> RunFingerprint:
    """Downloads the weights, so that the ranks do not each have to."""
    config, base = job.config, job.config.model.base
    files = weight_files(base)
    fetch_side_files(base)
    if quantized := quantization(base):
        say(f"{base.name_or_path} is in {quantized.name}. It is dequantized as it is read, and exported unquantized.")
    if (config.topology.sharded or base.quantize) and (reason := why_loaded_whole(base, load_config(base), files)):
        warn(f"Each rank first builds the whole model in host memory, because {reason}.")
    return fingerprint_run(config, job.tokenizer, job.data, files, job.tokens.trained_beside(config.model.lora))


def _check_components(config: ResolvedConfig) -> None:
    """Any of them may be the user's own code, so each is built once here, where a mistake is reported only once."""
    require_matching_records(config.data.paired, takes_pairs=build_objective(config.objective).group_size == 2)
    Batcher(config.collator, pad_id=0).collate([])
    build_optimizer(nn.Linear(1, 1, bias=False), config.optimizer)
    if config.given.train.dry_run:
        return
    if config.model.base.quantize is not None:
        require_extra("bitsandbytes", "nf4", "model.quantize=nf4")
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
    if not config.data.paired:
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
    model = model_shape(job.config.model, job.tokens)
    trained, frozen = count_parameters(model)
    say(f"model.freeze leaves {trained:,} parameters to train beside {frozen:,} frozen ones.")
    traits = ModelTraits(model)
    if job.tokens.untrained and not (traits.trains_head and traits.embeddings.weight.requires_grad):
        warn("The template's tokens are new to the model. With their embeddings frozen, it may never learn to stop.")


def _describe_adapter(job: Job) -> None:
    spec = job.config.model
    model = model_shape(spec, job.tokens)
    trained, frozen = count_parameters(model)
    if spec.lora is not None and spec.lora.start_from is not None:
        say(f"Going on with the adapter in {spec.lora.start_from}, on its base {spec.base.name_or_path}.")
    say(f"LoRA trains {trained:,} parameters beside {frozen:,} frozen ones.")
    if spec.base.quantize is not None:
        say("The frozen layers are held in NF4. A merged export adds the adapter to the base's unquantized weights.")
    if spec.lora is not None and not spec.lora.experts and (traits := ModelTraits(model)).has_fused_experts:
        fix = " To adapt them too, add lora.experts=true." if traits.experts and not spec.lora.start_from else ""
        warn(f"The model's experts are fused tensors, not linear layers, so they get no adapter and stay frozen.{fix}")
    if job.config.model.base.config:
        warn(
            "The adapter does not hold the settings of model.config, so on the plain base it gives other results. "
            "Use the merged model (lora.merge=true), or load the base with the same settings."
        )
    if rows := job.tokens.trained_beside(job.config.model.lora):
        say(f"It also trains the embeddings of {' '.join(job.tokenizer.convert_ids_to_tokens(list(rows)))}")
        warn("vLLM does not load an adapter that has trained token rows. Serve the merged model (lora.merge=true).")
    elif job.tokens.untrained:
        warn("The template's tokens are new to the model. With lora.train_tokens=false, it may never learn to stop.")
