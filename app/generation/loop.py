"""The loop of `app.generate` answers, scores, keeps and writes. Every rank runs it, or for a server the launcher."""

import itertools
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from app.config import GenerationConfig
from app.generation.base import Request, Sampler, Sampling
from app.generation.journal import Journal, Progress
from app.generation.rewards import Reward
from app.generation.selection import kept_lines
from app.generation.summary import Totals
from app.parallel.mesh import Mesh
from app.progress import ProgressBar


@dataclass(frozen=True)
class GenerationJob:
    config: GenerationConfig
    sampling: Sampling
    requests: Path
    """This file holds the requests, pickled one after another, so that memory does not grow with their number."""
    folder: Path
    start: Progress


def generate_all(job: GenerationJob, sampler: Sampler, reward: Reward | None, mesh: Mesh) -> None:
    """Each rank scores the answers that it has generated, and the main rank writes."""
    config = job.config
    with ExitStack() as stack:
        journal = stack.enter_context(Journal.open(job.folder, job.start)) if mesh.is_main else None
        done = mesh.broadcast_object(journal.progress.done if journal else 0)
        bar = stack.enter_context(ProgressBar("Prompts", job.start.total, done, shown=mesh.is_main))
        for answered in sampler.sample(itertools.islice(_unpickled(job.requests), done, None), job.sampling):
            own = {}
            for request, answers in answered:
                rewards = reward(request, answers) if reward and answers else None
                lines = kept_lines(request, answers, rewards, config.keep, config.min_reward)
                own[request.number] = lines, Totals.of(answers, rewards, config.min_reward, len(lines))
            results = {number: result for rank in mesh.all_gather_object(own) for number, result in rank.items()}
            if journal is not None:
                journal.add(results)
            for _ in results:
                bar.advance()


def _unpickled(path: Path) -> Iterator[Request]:
    with path.open("rb") as file, suppress(EOFError):
        while True:
            yield pickle.load(file)
