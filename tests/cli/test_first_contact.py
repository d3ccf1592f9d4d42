"""What a new user types first."""

import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from hydra._internal.utils import get_args_parser

from app.cli.arguments import flags_last, quoted
from app.cli.catalogue import CONF, RECIPES, register, require_known
from app.messages import UserError
from tests.helpers import chat, configure, environment, run, write_lines

pytestmark = pytest.mark.no_shortcuts


@pytest.mark.quick_every(2)
@pytest.mark.parametrize(
    ("command", "arguments", "said"),
    [
        ("train", "--help", [path.stem for path in (*RECIPES.iterdir(), *CONF.glob("*/*"))] + ["output_dir="]),
        ("preview", "-h", ["app.preview"]),
        ("train", "+recipe=qwen_tdh", ["no recipe qwen_tdh", "qwen_thd, "]),
        ("train", "+recipe=qwen_dpo dataset.overlong=truncate dataset.path=x", ["dataset.overlong=drop"]),
        ("train", "--learning_rate 2e-5", ["no flag --learning_rate", "optimizer.lr?"]),
        ("prepare", "train.epochs=0 dataset.split=train[:10%]", ["train.epochs is 0"]),
    ],
)
def test_help_and_mistakes_do_not_import_torch(tmp_path, command, arguments, said):
    words = [sys.executable, "-X", "importtime", "-m", f"app.{command}", *arguments.split()]
    result = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert all(text in result.stdout + result.stderr for text in said) and "Traceback" not in result.stderr
    assert result.returncode == (arguments not in ("-h", "--help")) and " hydra\n" in result.stderr
    assert not any(f" {library}\n" in result.stderr for library in ("torch", "transformers", "matplotlib"))


@pytest.mark.parametrize(
    "value", ["train[:10%]", "train[128:]", "~/my data.jsonl", "données/é.csv", "a=b", "it's", "{{ a, b }}", "x\\", ";"]
)
def test_a_value_needs_no_quotes(value):
    assert configure(f"dataset.path={value}").dataset.path == value


def test_lists_and_sweeps_keep_their_commas():
    assert configure("model.add_tokens=[<|a|>,b]").model.add_tokens == ["<|a|>", "b"]
    assert quoted(["-m", "dataset.eval_split=train[:1%],null"])[1] == "dataset.eval_split='train[:1%]',null"
    untouched = ["--multirun", "optimizer.lr=interval(0,1)", "dataset.split='train[1:]'", "~a.b", "--config-path=/é"]
    assert quoted(untouched) == untouched


@pytest.mark.parametrize(
    "flag", ["-m", "--multirun", "--cfg job", "--cfg=job", "-cd a=b", "--info", "-i defaults-tree"]
)
@pytest.mark.parametrize("place", range(3))
def test_a_flag_may_stand_anywhere(flag, place):
    overrides, parse = ["a=1", "~b"], get_args_parser().parse_args
    typed = [*overrides[:place], *flag.split(), *overrides[place:]]
    assert parse(flags_last(typed)) == parse([*overrides, *flag.split()])


def test_a_misspelt_name_gets_the_right_one():
    with pytest.raises(UserError, match="no key train.epoch. Did you mean train.epochs"):
        require_known(["train.epoch=2"])
    with pytest.raises(UserError, match="no dataset chats. The choices are alpaca, chat"):
        require_known(["dataset=chat,chats"])
    require_known(["collator=thd,bshd", "dataset.blend.a.weight=2", "optimizer.betas.0=0.5", "hydra.run.dir=x", "-m"])
    assert register(["recipe=qwen_thd"]) == ["+recipe=qwen_thd"]


def test_an_unwritable_working_folder_is_a_message(tmp_path):
    (tmp_path / "outputs").touch()
    assert "add hydra.run.dir=FOLDER" in run("train", cwd=tmp_path, fails=True).stderr


def test_own_recipes_come_from_the_working_folder_or_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()
    recipe = "defaults:\n  - qwen_bshd\n  - _self_\ntrain:\n  epochs: 7\n"
    for name in ("recipes/mine.yaml", "recipes/qwen_thd.yaml", "my file.yml"):
        (tmp_path / name).write_text(recipe)
    (tmp_path / "recipes" / "broken.yaml").write_text("train: [")
    for name in ("mine", "my file.yml", "qwen_thd"):
        arguments = register([f"+recipe={name}"])
        with initialize_config_dir(str(CONF), version_base="1.3"):
            config = compose("config", arguments)
        assert (config.train.epochs, config.collator.layout) == (7, "bshd")
    assert "Using recipes/qwen_thd.yaml" in capsys.readouterr().out
    with pytest.raises(UserError, match="recipes/broken.yaml.*line 1"):
        register(["+recipe=broken"])


@pytest.mark.long
def test_an_installed_extra_adds_no_warning_to_a_run_that_does_not_use_it(tmp_path, qwen):
    said = run("train", f"model.name_or_path={qwen}", "lora.rank=2", "train.dry_run=true", cwd=tmp_path)
    assert not [word for word in ("torchao", "bitsandbytes", "triton", "Enum") if word in said.stdout + said.stderr]


@pytest.mark.parametrize("name", ["preview", pytest.param("train", marks=pytest.mark.long)])
@pytest.mark.long
def test_a_terminal_that_lacks_a_character_gets_its_escape(tmp_path, qwen, name):
    data = write_lines(tmp_path / "chats.jsonl", [chat("Tea, 5 €?", "Yes")])
    settings = [f"model.name_or_path={qwen}", "dataset=chat", f"dataset.path={data}"]
    assert "Tea, 5 \\u20ac?" in run(name, *settings, cwd=tmp_path, PYTHONIOENCODING="ascii").stdout
