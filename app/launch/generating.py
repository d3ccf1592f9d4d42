"""For `app.generate`, the launcher reads and checks the prompts, starts the ranks or asks the server, and reports."""

import hashlib
import json
import os
import pickle
import shlex
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from app.checkpoint.fingerprint import Facts
from app.checkpoint.outputs import Outputs
from app.config import Config, DatasetConfig, Keep, Overlong
from app.config.resolved import resolve
from app.config.sources import DataSources
from app.config.validation.dataset import NO_DATA
from app.data.chat.date import template_date
from app.data.chat.replies import ReplyReader
from app.data.chat.template import template_text
from app.data.issues import IssueCounts
from app.data.record import Completion
from app.files import file_digests
from app.generation.base import Request
from app.generation.encoding import PromptEncoder
from app.generation.journal import GENERATIONS, Progress, read_progress
from app.generation.loop import GenerationJob, generate_all
from app.generation.requests import read_requests
from app.generation.rewards import MetricReward, RewardModel, is_reward_model
from app.generation.summary import Summary
from app.launch.cluster import locate
from app.launch.launcher import launch
from app.launch.sampled_model import connect, describe_sampling, open_model, sampling_settings
from app.messages import UserError, say, warn
from app.parallel.mesh import Mesh
from app.planning.devices import find_hardware
from app.training.sampling import SampledModel

_DECIDING = ("samples", "temperature", "top_p", "max_new_tokens", "keep", "min_reward")
_WRITTEN_COLUMNS = {"messages", "reward", "finish_reason", "prompt", "completion", "chosen", "rejected"}
_EXAMPLES = 3


def generate_job(config: Config) -> tuple[Path, Summary]:
    if not locate(config.parallel, os.environ).alone:
        raise UserError("app.generate starts its own ranks, on one node. Run it without another launcher.")
    folder = Path(config.output_dir).expanduser().absolute()
    with Outputs(folder).claimed(), tempfile.TemporaryDirectory(prefix="spanloom-") as scratch:
        spool = Path(scratch, "requests.pickle")
        start = (_with_ranks if config.generation.server is None else _with_server)(config, folder, spool)
        summary = read_progress(folder, start).totals.summary()
    _summarize(config, summary, folder / GENERATIONS)
    return folder / GENERATIONS, summary


def _with_ranks(config: Config, folder: Path, spool: Path) -> Progress:
    def has_images() -> bool:
        sources = _sources(config.dataset)
        return any(r.image_files for own in sources for r in read_requests(own, IssueCounts(), None, True))

    model, facts = open_model(config, has_images)
    config = model.setup.config.given
    date = template_date(DataSources.of(config.dataset), template_text(model.tokenizer.chat_template))
    sources = _sources(replace(config.dataset, template_date=date))
    encoders = [PromptEncoder(model.tokenizer, own, model.stop_ids, model.setup.processor) for own in sources]
    requests = _fitting(_requests(sources, encoders, model.setup.processor is not None), model)
    reward = _reward(config, model.reader().replies)
    start = _spooled(requests, reward, spool, config, facts | {"generation.server_model": None})
    model = replace(model, stop_ids=sorted(set().union(*(encoder.stop_ids for encoder in encoders))))
    if _has_work(folder, start):
        job = GenerationJob(config.generation, sampling_settings(config, model.stop_ids), spool, folder, start)
        launch((model, job), model.setup.config.topology, "app.training.sampling", saves=False)
    return start


def _with_server(config: Config, folder: Path, spool: Path) -> Progress:
    server = connect(config)
    sources = _sources(config.dataset)
    reward = _reward(config, server.replies)
    facts = {"generation.server_model": server.model, "dataset.template_kwargs": config.dataset.template_kwargs}
    start = _spooled(_requests(sources, [None] * len(sources), True), reward, spool, config, facts)
    if _has_work(folder, start):
        if isinstance(reward, RewardModel):
            hardware = find_hardware(nodes=1)
            reward.load(torch.device("cuda" if hardware.gpus else "cpu"), resolve(config, hardware).model.bf16)
        job = GenerationJob(config.generation, sampling_settings(config), spool, folder, start)
        generate_all(job, server, reward, Mesh(torch.device("cpu")))
    return start


def _sources(dataset: DatasetConfig) -> list[DatasetConfig]:
    """Return the sources that a run would train on, so that held-out records stay held out."""
    sources = DataSources.of(dataset)
    if any(source.config.path is None for source in sources.train):
        raise UserError(NO_DATA)
    if dataset.streaming:
        raise UserError("A stream has no end at which app.generate could stop. Add dataset.streaming=false.")
    sources.require_split()
    return [source.config for source in sources.train]


def _requests(
    sources: Sequence[DatasetConfig], encoders: Sequence[PromptEncoder | None], reads_images: bool
) -> Iterator[Request]:
    """Yield the requests of all sources, and report on each source at its end."""
    for source, encoder in zip(sources, encoders, strict=True):
        issues, counts, others = IssueCounts(), Counter[str](), dict[str, None]()
        for request in read_requests(source, issues, encoder, reads_images):
            counts.update(all=1, expected=request.expected is not None, plain=isinstance(request.record, Completion))
            others |= dict.fromkeys(request.other_columns if len(others) < 100 else ())
            yield request
        say(
            f"Prompts: {source.split_or_train} of {source.path}, {counts['all']:,} records, {counts['expected']:,} "
            "with an answer of their own."
        )
        if counts["plain"]:
            say(
                f"{counts['plain']:,} are plain text, given without a chat template. For one, add dataset.as_chat=true."
            )
        if copied := [name for name in others if name not in _WRITTEN_COLUMNS]:
            say(f"Copied to the output, and not given to the model: {', '.join(copied):.300}.")
        if replaced := sorted(others.keys() & _WRITTEN_COLUMNS):
            warn(f"Where the output has a column of the same name, it replaces the data's: {', '.join(replaced)}.")
        for line in issues.lines():
            warn(line)


def _fitting(requests: Iterable[Request], model: SampledModel) -> Iterator[Request]:
    """Leave out each prompt that has no room for an answer. A cut prompt would ask another question."""
    dataset, context = model.setup.config.given.dataset, model.setup.model.architecture.context
    limit = dataset.max_length or context
    limit = limit if model.setup.model.architecture.has_rope else min(limit, context)
    key = "the model's context" if limit == context else "dataset.max_length"
    count, origins = 0, list[str]()
    for request in requests:
        if len(request.tokenized.ids) < limit:
            yield request
        elif dataset.overlong is Overlong.error:
            raise UserError(
                f"{request.origin}: the prompt has {len(request.tokenized.ids):,} tokens, and {key} is {limit:,}. To "
                "leave such prompts out, add dataset.overlong=drop."
            )
        else:
            count += 1
            origins = [*origins, request.origin][:_EXAMPLES]
    if count:
        warn(f"{count:,} x prompt left out: it fills {key}, {limit:,} tokens (at {'; '.join(origins)})")


def _reward(config: Config, reader: ReplyReader) -> MetricReward | RewardModel | None:
    if (spec := config.generation.reward) is None:
        return None
    if is_reward_model(spec):
        return RewardModel(spec, config.dataset, config.model.trust_remote_code)
    return MetricReward(spec, config.evaluation.pattern, reader)


def _spooled(
    requests: Iterable[Request], reward: MetricReward | RewardModel | None, spool: Path, config: Config, facts: Facts
) -> Progress:
    """Number and check the requests, write them to the spool, and return the job's start."""
    digest, total = hashlib.sha256(), 0
    with spool.open("wb") as file:
        for request in requests:
            if reward is not None:
                reward.check(request)
            pickle.dump(replace(request, number=total), file)
            images = [image.digest for image in request.image_files]
            digest.update(ascii((request.record, request.tokenized.ids, images, request.row)).encode())
            total += 1
    if not total:
        raise UserError("No prompt is left to answer. The warnings above say why.")
    say(describe_sampling(config))
    facts = facts | {f"generation.{key}": getattr(config.generation, key) for key in _DECIDING}
    facts |= {"train.seed": config.train.seed, "evaluation.pattern": config.evaluation.pattern}
    facts |= {"the prompts": digest.hexdigest(), "the reward": _reward_identity(config.generation.reward)}
    return Progress(json.loads(json.dumps(facts)), total)


def _reward_identity(spec: str | None) -> object:
    """A function is known by its name alone, so that one that has failed can be mended, and the job resumed."""
    if spec is None or not is_reward_model(spec):
        return spec
    return file_digests(sorted(Path(spec).expanduser().glob("*.safetensors")))


def _has_work(folder: Path, start: Progress) -> bool:
    if done := read_progress(folder, start).done:
        say(f"{done:,} of the {start.total:,} prompts have their answers already.")
    if done < start.total:
        say(f"If this job is stopped, it goes on from there with {shlex.quote(f'output_dir={folder}')}")
    return done < start.total


def _summarize(config: Config, summary: Summary, path: Path) -> None:
    settings = config.generation
    say(f"\n{summary['answers']:,} answer(s) to {summary['prompts']:,} prompt(s).")
    if skipped := summary["skipped"]:
        warn(f"The server refused {skipped:,} prompt(s), which have no answers.")
    if summary["answers"]:
        lengths = ", ".join(f"{key} {summary[key]:.0f}" for key in summary if key.endswith(("_tokens", "_characters")))
        say(f"Lengths: {lengths}. {summary['cut_share']:.1%} were cut short.")
    if "mean_reward" in summary:
        passes = ", ".join(f"{key} {value:.4f}" for key, value in summary.items() if key.startswith("pass@"))
        say(f"Mean reward {summary['mean_reward']:.4f}. With a reward above {settings.min_reward:g}: {passes}.")
    say(f"{summary['kept']:,} {'pair(s)' if settings.keep is Keep.pairs else 'answer(s)'} are kept in {path}")
    if summary["answers"] and not summary["kept"]:
        lacking = "answers of unequal reward" if settings.keep is Keep.pairs else "a reward above generation.min_reward"
        warn(f"The file is empty, since no prompt has {lacking}, with a best answer that stopped.")
    elif summary.get("cut_share") and settings.keep is Keep.all:
        say("To train without the answers that were cut short, add 'dataset.filter=finish_reason == \"stop\"'.")
