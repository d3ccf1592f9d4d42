import re
from dataclasses import fields, is_dataclass

import pytest
from hydra.core.config_store import ConfigStore
from hydra.errors import ConfigCompositionException

from app.cli.catalogue import CONF, RECIPES
from app.config import Config, Layout, OptimizerConfig, Precision, Schedule
from app.launch.devices import fit_to_devices
from app.messages import UserError
from app.training.optimizer import learning_rate
from tests.helpers import ROOT, configure

CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml"))]
CHOICES += [f"+recipe={path.stem}" for path in sorted(RECIPES.glob("*.yaml"))]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_shipped_choice_composes(choice):
    assert configure(choice, "dataset.path=x.jsonl").dataset.path == "x.jsonl"


def test_the_command_line_beats_a_recipe():
    config = configure("+recipe=qwen_thd")
    assert (config.model.name_or_path, config.collator.layout) == ("Qwen/Qwen3-0.6B", Layout.thd)
    config = configure("+recipe=qwen_thd", "model=smollm2_135m", "collator=bshd", "dataset=chat", "dataset.path=x")
    assert "SmolLM2" in config.model.name_or_path and config.collator.layout is Layout.bshd
    assert config.dataset.eval_split is None


def test_a_misspelt_key_is_an_error():
    ConfigStore.instance().store(group="recipe", name="typo", node={"train": {"max_step": 3}}, package="_global_")
    with pytest.raises(ConfigCompositionException, match="max_step"):
        configure("+recipe=typo")
    with pytest.raises(UserError, match="Did you mean max_steps"):
        configure("+train.max_step=3")


@pytest.mark.parametrize(
    ("overrides", "mend"),
    [
        ("+recipe=qwen_packed train.batch_size=4", "train.batch_tokens=null"),
        ("collator=packed collator.max_tokens=512", "dataset.max_length=512"),
        ("collator=packed train.batch_tokens=3000", "train.batch_tokens=4096"),
        ("collator.padding_side=left", "collator=bshd"),
        ("collator=bshd collator.pad_to_length=128", "dataset.max_length=128"),
        ("dataset.columns.prompt=q dataset.path=x", "dataset=prompt_completion"),
        ("objective.beta=0.5", "objective=dpo"),
        ("dataset=chat dataset.path=x dataset.plain_text=true", "dataset=indexed"),
        ("dataset.streaming=true", "dataset.shuffle_seed=null"),
        ("dataset=preference dataset.path=x dataset.overlong=truncate", "dataset.overlong=drop"),
        ("dataset=text dataset.path=x objective=prefix_lm", "objective=semi_causal"),
        ("train.batch_tokens=4096 train.batch_multiple=2", "train.bucket_records=4096"),
        ("lora.alpha=4", "lora.rank=16"),
        ("checkpoint.keep_best=true", "train.eval_every=100"),
        ("logger.project=mine", "logger=wandb"),
        ("dataset.eval_split=null train.eval_every=5", "train.eval_every=null"),
    ],
)
def test_a_refusal_names_an_override_that_mends_it(overrides, mend):
    with pytest.raises(UserError, match=re.escape(mend)):
        configure(*overrides.split())
    configure(*overrides.split(), mend)


@pytest.mark.parametrize(
    "override", ["parallel.cp=0", "optimizer.lr=nan", "train.epochs=-1", "version=2", "dataset=chat"]
)
def test_impossible_values_are_refused(override):
    with pytest.raises(UserError):
        configure(override)


def test_degrees_and_precision_follow_the_devices():
    on_gpus, on_cpu = (fit_to_devices(configure("parallel.cp=2"), gpus, bf16=gpus > 0) for gpus in (8, 0))
    assert (on_gpus.parallel.dp, on_gpus.train.precision) == (4, Precision.bf16)
    assert (on_cpu.parallel.dp, on_cpu.train.precision) == (1, Precision.fp32)
    with pytest.raises(UserError, match="needs 8 GPUs; there are 4. Add parallel.dp=2"):
        fit_to_devices(configure("parallel.cp=2", "parallel.dp=4"), 4, bf16=True)


@pytest.mark.parametrize(
    ("schedule", "floor", "expected"),
    [
        (Schedule.constant, 0, [1, 2, 2, 2, 2]),
        (Schedule.linear, 0, [1, 2, 2, 4 / 3, 2 / 3]),
        (Schedule.cosine, 0.5, [1, 2, 2, 1.75, 1.25]),
    ],
)
def test_schedules(schedule, floor, expected):
    config = OptimizerConfig(lr=2, schedule=schedule, warmup_steps=2, min_lr_ratio=floor)
    assert [learning_rate(step, 5, config) for step in range(1, 6)] == pytest.approx(expected)


def keys(section, prefix=""):
    for field in fields(section):
        yield from keys(field.type, f"{prefix}{field.name}.") if is_dataclass(field.type) else [prefix + field.name]


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    listed = set(re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\| (`.*?) \|", manual, re.M))))
    assert set(keys(Config)) - listed == set()
