"""A user's metric is monitored in the direction in which the expected answer beats an empty one."""

import pytest

from app.config import Mode
from app.config.monitor import Monitor
from app.launch.job import prepare_job
from app.messages import UserError
from tests.helpers import chat, resolved, write_lines

METRICS = """
def error_rate(record, expected, generated):
    return generated != expected

def no_loss(record, expected, generated):
    return generated == expected

def rudeness(record, expected, generated):
    return "fool" in generated

def first_word(record, expected, generated):
    return generated.split()[0] == expected.split()[0]
"""

pytestmark = pytest.mark.long


@pytest.fixture
def job_monitoring(tmp_path, qwen):
    (tmp_path / "own.py").write_text(METRICS)
    path = write_lines(tmp_path / "d.jsonl", [chat("Hi", "Yes"), chat("Tea?", "No")])
    data = f"model.name_or_path={qwen} dataset=chat dataset.path={path} dataset.eval_path={path}"

    def job(name, *others):
        metric = f"evaluation.metrics=[{tmp_path}/own.py:{name}] evaluation.monitor={name}"
        return prepare_job(resolved(*data.split(), *metric.split(), *others))

    return job


@pytest.mark.parametrize(("name", "maximized"), [("error_rate", False), ("no_loss", True)])
def test_the_direction_is_measured_whatever_the_name(job_monitoring, name, maximized):
    job = job_monitoring(name)
    assert job.monitor == Monitor(f"eval_{name}", maximized)
    assert job.as_config(job.execution).evaluation.mode is (Mode.max if maximized else Mode.min)


@pytest.mark.parametrize(("name", "reason"), [("rudeness", "as it does the expected"), ("first_word", "cannot score")])
def test_the_mode_is_asked_for_where_an_empty_answer_does_not_tell(job_monitoring, name, reason):
    with pytest.raises(UserError, match=f"{reason}.*evaluation.mode=max or evaluation.mode=min"):
        job_monitoring(name)
    assert job_monitoring(name, "evaluation.mode=min").monitor == Monitor(f"eval_{name}", maximized=False)
