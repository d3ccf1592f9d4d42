"""Each rank of `app.generate` runs this module. `app.chat` builds its model here too, in its own process."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.checkpoint.state import load_weights
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.tokenize.documents import plain_sample
from app.generation.encoding import AnswerReader
from app.generation.loop import GenerationJob, generate_all
from app.generation.rewards import MetricReward, Reward, RewardModel, is_reward_model
from app.generation.sampler import LocalSampler
from app.messages import UserError, first_line
from app.parallel.mesh import Mesh
from app.training.build import build_engine
from app.training.checks import check_start
from app.training.engine import Engine
from app.training.failures import is_out_of_memory
from app.training.job import Setup
from app.training.rank import run_rank

_PROBE = "The kitchen reads each ticket once. It makes the drinks first, and then calls the name that is on the ticket."


@dataclass(frozen=True)
class SampledModel:
    setup: Setup
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    checkpoint: Path | None = None
    """If a checkpoint is given, its weights take the place of the model's own."""

    def reader(self) -> AnswerReader:
        return AnswerReader(self.tokenizer, self.setup.config.given.dataset, self.stop_ids)

    def load(self, mesh: Mesh) -> LocalSampler:
        engine = build_engine(self.setup, mesh, pad_id=min(self.stop_ids, default=0))
        if self.setup.config.kernels is not False:
            self._prove_routes(engine)
        if self.checkpoint is not None:
            load_weights(engine.model, self.checkpoint)
        return LocalSampler(engine.generator, self.reader(), self.setup.config.given.generation.batch_size)

    def _prove_routes(self, engine: Engine) -> None:
        """Run the start-up check on a text. Images take the model's own code here, so they need no check."""
        ids = np.array(self.tokenizer.encode(_PROBE), dtype=np.int32)
        data = Data(Corpus.of_samples([plain_sample(ids)]), {}, engine.batcher.pad_id)
        engine.setup = replace(engine.setup, processor=None)
        check_start(engine, data)
        engine.setup = replace(engine.setup, processor=self.setup.processor)


def sample(model: SampledModel, job: GenerationJob, mesh: Mesh) -> None:
    config, spec = model.setup.config.given, job.config.reward
    try:
        sampler = model.load(mesh)
        reward: Reward | None = None
        if spec is not None and is_reward_model(spec):
            reward = RewardModel(spec, config.dataset, config.model.trust_remote_code)
            reward.load(mesh.device, model.setup.config.model.bf16)
        elif spec is not None:
            reward = MetricReward(spec, config.evaluation.pattern, sampler.reader.replies)
        generate_all(job, sampler, reward, mesh)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"Rank {mesh.rank} ran out of memory: {first_line(error)}\nSet generation.batch_size lower, or add "
            "parallel.shard=true. The same output_dir goes on from where it stopped."
        ) from None
    mesh.barrier()


def _launched(payload: tuple[SampledModel, GenerationJob]) -> None:
    model, job = payload
    sample(model, job, Mesh.join(model.setup.config.topology))


if __name__ == "__main__":
    run_rank(_launched)
