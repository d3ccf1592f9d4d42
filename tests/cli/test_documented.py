"""The `python -m app…` commands in the README and the manual, taken from their text."""

import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from transformers import AutoModelForCausalLM

from app import api
from app.cli.arguments import flags_last, quoted
from app.cli.composition import for_hydra
from app.config.validation.run import validate_training
from app.conformance.__main__ import build_parser
from app.convert.__main__ import build_parser as convert_parser
from tests.helpers import (
    ORDERS,
    ROOT,
    chat,
    configure,
    evaluate,
    exported,
    load,
    metrics,
    read_lines,
    reference_loss,
    run,
    tiny_model,
    tiny_tokenizer,
    train_config,
    write_lines,
)
from tests.helpers import pairs as token_pairs

# In a code block or in inline code. Square brackets after the command are a synopsis, not a command.
_COMMAND = re.compile(r"(?:python -m app\.|^spanloom )(\w+)(?!\w| +\[)([^`\n]*)", re.M)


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


def test_the_code_in_the_manual_is_that_of_the_examples():
    manual = (ROOT / "docs" / "extending.md").read_text()
    examples = "".join(path.read_text() for path in (ROOT / "examples").iterdir() if path.is_file())
    for block in re.findall(r"```(?:python|yaml)\n(.*?)```", manual, re.S):
        assert all(line.partition("   #")[0] in examples for line in block.splitlines()), block


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}, anchor


def test_the_commands_are_found():
    assert len(README) >= 3 and len(MANUAL) >= 20 and any("--multirun" in words for _, words in README)


@pytest.mark.parametrize(("name", "words"), README + MANUAL, ids=lambda value: "".join(value)[:60])
@pytest.mark.quick_every(9)
def test_a_command_parses_and_composes(monkeypatch, name, words):
    monkeypatch.chdir(ROOT)
    if name == "convert":
        assert convert_parser().parse_args(itertools.takewhile(lambda word: word != ">", words)).file
        return
    if name == "conformance":
        assert build_parser().parse_args(words)
        return
    assert get_args_parser().parse_args(for_hydra(words))
    parsed = get_args_parser().parse_args(quoted(flags_last(words)))  # with a recipe's file under its own name
    assert parsed.multirun or len(jobs(parsed.overrides)) == 1
    for overrides in jobs(parsed.overrides):
        config = configure(*overrides)
        if name == "train":
            validate_training(config)


@pytest.mark.long
def test_the_readmes_commands_run_in_turn_on_a_tiny_model(tmp_path, qwen):
    orders = read_lines(ORDERS)
    for at, name in enumerate(("chats", "more_chats", "test")):
        write_lines(tmp_path / f"{name}.jsonl", orders[4 * at : 4 * at + 4])
    pair = {"prompt": chat("Tea")["messages"], "chosen": "1x tea", "rejected": "No"}
    write_lines(tmp_path / "pairs.jsonl", [pair])
    (tmp_path / "corpus.txt").write_text("The kitchen reads each ticket once.\n")

    for name, words in README:
        small = [] if re.search("(path|run)=runs/", " ".join(words)) else [f"model.name_or_path={qwen}"]
        small += ["train.max_steps=1", "train.show_answers=0"] if name == "train" else []
        before = len(list(tmp_path.glob("**/model.safetensors")))
        said = run(name, *words, *small, cwd=tmp_path).stdout
        exports = len(jobs([word for word in words if not word.startswith("-")])) if name in ("train", "export") else 0
        assert len(list(tmp_path.glob("**/model.safetensors"))) == before + exports
        assert {"preview": "TRAIN", "evaluate": "eval_exact_match"}.get(name, " is in ") in said

    torch.testing.assert_close(
        exported(tmp_path / "models/final"), exported(tmp_path / "runs/dpo/model"), rtol=0, atol=0
    )


@pytest.mark.long
def test_the_readmes_chain_on_a_bf16_base_keeps_a_small_gain_without_the_earlier_adapters(tmp_path, monkeypatch):
    """Every update is far below bf16's resolution, so rounding to the nearest would lose most of the gain."""
    monkeypatch.chdir(tmp_path)
    tiny_model("qwen3", hidden_size=256, intermediate_size=512).bfloat16().save_pretrained("base")
    tiny_tokenizer("forgetful").save_pretrained("base")
    chats = [chat(f"Order {at}", "1x tea") for at in range(8)]
    pairs = [{"prompt": row["messages"][:1], "chosen": "1x tea", "rejected": "No"} for row in chats]
    for name, rows in {"chats": chats, "more_chats": chats, "test": chats[:4], "pairs": pairs}.items():
        write_lines(Path(f"{name}.jsonl"), rows)
    Path("corpus.txt").write_text("The kitchen reads each ticket once.\n")
    text, sft, more, dpo, scoring, exporting = (words for _, words in README if "runs/" in " ".join(words))

    small = ["optimizer.lr=2e-6", "optimizer.schedule=constant", "train.max_steps=3", "train.show_answers=0"]
    for words in ([*text, "model.name_or_path=base"], sft, more, [*dpo, "dataset.eval_path=pairs.jsonl"]):
        train_config(configure(*(word for word in words if not word.startswith("optimizer.lr=")), *small))
    shutil.rmtree("runs/sft")
    shutil.rmtree("runs/more")

    last = metrics(Path("runs/dpo"))[1][-1]
    assert evaluate("again", "export.run=runs/dpo").metrics == pytest.approx(last | {"step": 3}, abs=1e-6)
    scored = evaluate("scored", *scoring).eval_loss
    api.export(exporting)
    held_out = load("test.jsonl", tiny_tokenizer("forgetful")).train
    losses = {}
    for folder in ("runs/text/model", "models/final"):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float()
        losses[folder] = reference_loss(model, token_pairs(held_out)).item()
    gain = losses["runs/text/model"] - scored
    assert gain > 0.005 and losses["runs/text/model"] - losses["models/final"] == pytest.approx(gain, rel=0.1)
    assert json.loads(Path("models/final/config.json").read_text())["dtype"] == "bfloat16"
