import functools
import operator
import re

import pytest
from omegaconf import OmegaConf

from app.cli.catalogue import CONF, RECIPES, defaults
from app.config import Layout, Objective, ObjectiveConfig, OptimizerConfig, Precision, Schedule, suggestions
from app.config.peers import NAMES
from app.config.resolved import resolve
from app.config.topology import Hardware
from app.messages import UserError
from app.objectives import build_objective
from app.training.optimizer import learning_rate
from tests import shortcuts
from tests.helpers import ROOT, configure

CHOICES = [f"{path.parent.name}={path.stem}" for path in sorted(CONF.glob("*/*.yaml"))]
CHOICES += [f"+recipe={path.stem}" for path in sorted(RECIPES.glob("*.yaml"))]


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.long
def test_every_shipped_choice_composes(choice):
    assert configure(choice, "dataset.path=x.jsonl").dataset.path == "x.jsonl"


def test_the_command_line_beats_a_recipe():
    config = configure("+recipe=qwen_thd")
    assert (config.model.name_or_path, config.collator.layout) == ("Qwen/Qwen3-0.6B", Layout.thd)
    config = configure("+recipe=qwen_thd", "model=smollm2_135m", "collator=bshd", "dataset=chat", "dataset.path=x")
    assert "SmolLM2" in config.model.name_or_path and config.collator.layout is Layout.bshd
    assert config.dataset.eval_split is None


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("train.max_step", "Did you mean train.max_steps?"),
        ("optimizer.learning_rate", "Did you mean optimizer.lr?"),
        ("learning_rate", "Did you mean optimizer.lr?"),
        ("train.lr", "Did you mean optimizer.lr?"),
        ("train.num_train_epochs", "Did you mean train.epochs?"),
        ("train.gradient_checkpointing", "Did you mean train.activation_checkpointing?"),
        ("lora.r", "Did you mean lora.rank?"),
        ("dataset.max_lenght", "Did you mean dataset.max_length?"),
        ("train.gradient_accumulation_steps", "train.batch_size is the records in a step"),
        ("optimizer.nesterov", "docs/configuration.md lists the keys."),
    ],
)
@pytest.mark.long
def test_a_wrong_key_gets_advice_wherever_it_is_written(tmp_path, key, advice):
    OmegaConf.save(OmegaConf.from_dotlist([f"{key}=3"]), tmp_path / "recipe.yaml")
    for override in (f"{key}=3", f"+{key}=3", f"+recipe={tmp_path}/recipe.yaml"):
        with pytest.raises(UserError, match=re.escape(f"There is no key {key}. {advice}")):
            configure(override)


def test_every_key_that_is_suggested_exists():
    groups = {folder.name for folder in CONF.iterdir()}
    assert set(NAMES) <= set(documented_keys()) | groups


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.precision=fp8", "train.precision is 'fp8'. It must be one of: auto, fp32, bf16."),
        ("train.seed=two", "train.seed is 'two'. It must be a whole number."),
        ("train.seed=null", "train.seed is null. It must be a whole number."),
        ("model.freeze=mlp", "model.freeze is 'mlp'. It must be a list, as in [a,b]"),
        ("+dataset.eval_sets.a.overlong=cut", "dataset.eval_sets.a.overlong is 'cut'. It must be one of: drop,"),
        ("model=Qwen/Qwen3-0.6B", "write model.name_or_path=Qwen/Qwen3-0.6B"),
    ],
)
def test_a_wrong_value_gets_one_line_that_says_what_is_right(override, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        configure(override)
    assert "\n" not in str(error.value)


def test_values_take_their_keys_types():
    config = configure("optimizer.lr=1", "dataset.path=2024", "train.shuffle=no", "optimizer.betas=[0,0.5]")
    assert repr((config.optimizer.lr, config.dataset.path, config.train.shuffle)) == "(1.0, '2024', False)"
    assert repr(config.optimizer.betas) == "[0.0, 0.5]"


@pytest.mark.parametrize(
    ("overrides", "mend"),
    [
        ("+recipe=qwen_packed train.batch_size=4", "train.batch_tokens=null"),
        ("collator=packed collator.max_tokens=512 dataset.max_length=600", "dataset.max_length=512"),
        ("collator=packed train.batch_tokens=3000", "train.batch_tokens=4096"),
        ("collator.padding_side=left", "collator=bshd"),
        ("collator=bshd collator.pad_to_length=128 dataset.max_length=600", "dataset.max_length=128"),
        ("dataset.columns.prompt=q dataset.path=x", "dataset=prompt_completion"),
        ("dataset=chat dataset.path=x dataset.plain_text=true", "dataset=indexed"),
        ("dataset.streaming=true", "dataset.shuffle_seed=null"),
        ("dataset=preference dataset.path=x dataset.overlong=truncate", "dataset.overlong=drop"),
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
    "override", ["parallel.cp=0", "optimizer.lr=nan", "optimizer.eps=0", "train.epochs=-1", "version=2", "dataset=chat"]
)
def test_impossible_values_are_refused(override):
    with pytest.raises(UserError):
        configure(override)


def test_degrees_and_precision_follow_the_devices():
    on_gpus, on_cpu = (resolve(configure("parallel.cp=2"), Hardware(gpus, bf16=gpus > 0)) for gpus in (8, 0))
    assert (on_gpus.topology.dp, on_gpus.model.precision) == (4, Precision.bf16)
    assert (on_cpu.topology.dp, on_cpu.model.precision) == (1, Precision.fp32)
    with pytest.raises(UserError, match="needs 8 GPUs; there are 4. Add parallel.dp=2"):
        resolve(configure("parallel.cp=2", "parallel.dp=4"), Hardware(4, bf16=True))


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


def objective_defaults():
    """A setting that several objectives have is listed with the default of the first."""
    found = {}
    for name in Objective:
        options = {"teacher": "model"} if name is Objective.distill else {}
        found = build_objective(ObjectiveConfig(name, options=options)).built_from.options | found
    return found | {"teacher": None}


def documented_keys():
    """Each key's default and meaning, from the manual's tables."""
    manual = (ROOT / "docs" / "configuration.md").read_text().partition("## Keys")[2]
    rows = re.findall(r"^\| `(\S+)` \| (.*?) \|(.*)\|$", manual, re.M)
    return {key: (default, meaning) for key, default, meaning in rows}


def test_the_manual_lists_exactly_the_schemas_keys():
    assert sorted(documented_keys()) == sorted(
        [*suggestions.schema_keys(), *(f"objective.{name}" for name in objective_defaults())]
    )


def test_the_manual_gives_each_keys_default_and_its_meaning():
    """The defaults are the schema's, before any group's file."""
    schema = OmegaConf.to_container(defaults())
    schema["objective"] |= objective_defaults()
    for key, (default, meaning) in documented_keys().items():
        documented = OmegaConf.to_container(OmegaConf.create(f"value: {default.strip('`')}"))["value"]
        assert documented == functools.reduce(operator.getitem, key.split("."), schema), key
        assert len(meaning.split()) >= 3, key


@pytest.mark.no_shortcuts
@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "dataset=text dataset.path=~/é.txt dataset.split=train[:9%] collator=packed",
        "lora.rank=2 lora.targets=[a,b]",
    ],
)
def test_the_quick_suites_shortcut_composes_what_hydra_does(overrides):
    assert shortcuts.compose_config(overrides.split(), "unused") == configure(*overrides.split())
