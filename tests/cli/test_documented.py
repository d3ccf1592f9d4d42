"""The `python -m app…` commands in the README and the manual, taken from their text."""

import itertools
import re
import shlex

import pytest
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser

from app.cli.command import for_hydra
from app.config.validation.run import validate_training
from app.conformance.__main__ import build_parser
from tests.helpers import ORDERS, ROOT, configure, read_lines, run, write_lines

# In a code block or in inline code. Square brackets after the command are a synopsis, not a command.
_COMMAND = re.compile(r"python -m app\.(\w+)(?!\w| +\[)([^`\n]*)")


def commands(page):
    text = page.read_text().replace("\\\n", " ").replace("…", "")
    return [(name, shlex.split(rest, comments=True)) for name, rest in _COMMAND.findall(text)]


README = commands(ROOT / "README.md")
MANUAL = [command for page in sorted((ROOT / "docs").glob("*.md")) for command in commands(page)]


def jobs(overrides):
    """The overrides of each job of a sweep. An interval gives its start."""
    choices = []
    for text, override in zip(overrides, OverridesParser.create().parse_overrides(overrides), strict=True):
        key = override.get_key_element()
        if override.is_interval_sweep():
            choices.append([f"{key}={override.value().start}"])
        elif override.is_sweep_override():
            choices.append([f"{key}={value}" for value in override.sweep_string_iterator()])
        elif not key.startswith(("hydra/sweeper", "hydra.sweeper")):  # a plug-in, which the tests do not install
            choices.append([text])
    return list(itertools.product(*choices))


def test_the_commands_are_found():
    assert len(README) >= 3 and len(MANUAL) >= 20 and any("--multirun" in words for _, words in README)


@pytest.mark.parametrize(("name", "words"), README + MANUAL, ids=lambda value: "".join(value)[:60])
def test_a_command_parses_and_composes(monkeypatch, name, words):
    monkeypatch.chdir(ROOT)
    if name == "conformance":
        assert build_parser().parse_args(words)
        return
    parsed = get_args_parser().parse_args(for_hydra(words))
    assert parsed.multirun or len(jobs(parsed.overrides)) == 1
    for overrides in jobs(parsed.overrides):
        config = configure(*overrides)
        if name == "train":
            validate_training(config)


@pytest.mark.parametrize(("name", "words"), README, ids=lambda value: "".join(value)[:60])
def test_a_command_of_the_readme_runs_on_a_tiny_model(tmp_path, qwen, name, words):
    write_lines(tmp_path / "chats.jsonl", read_lines(ORDERS)[:8])
    small = [f"model.name_or_path={qwen}", "train.max_steps=1", "train.show_answers=0"]
    said = run(name, *words, *small, cwd=tmp_path).stdout
    if name == "preview":
        assert "TRAIN" in said
    else:
        sweep = jobs([word for word in words if not word.startswith("-")])
        assert len(list(tmp_path.glob("**/model/model.safetensors"))) == len(sweep)
