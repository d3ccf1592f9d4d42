"""A job on generated records, for a model of a real shape whose weights are on no disk."""

import random
from collections.abc import Sequence
from pathlib import Path

from app.cli.composition import compose_config
from app.config.resolved import resolve
from app.launch.job import prepare_job
from app.training.job import Job
from benchmarks.models import Shape, config_of, word_tokenizer
from benchmarks.workloads import Workload, stand_in_template, write_records


def make_job(folder: Path, shape: Shape, workload: Workload, overrides: Sequence[str] = (), steps: int = 1) -> Job:
    """Write the model's config, a tokenizer and the records to the folder, and prepare them for one rank in bf16."""
    config_of(shape).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    rng = random.Random(0)
    path = write_records(folder / "data.jsonl", (workload.look_alike(rng) for _ in range(steps * workload.records)))
    (folder / "template.jinja").write_text(stand_in_template(workload))
    settings = f"""model.name_or_path={folder} dataset=chat dataset.path={path} dataset.cache_dir={folder}
        dataset.chat_template={folder}/template.jinja dataset.max_length={workload.max_length}
        train.batch_size={workload.records} train.precision=bf16 parallel.dp=1"""
    return prepare_job(resolve(compose_config([*settings.split(), *overrides], str(folder))))
