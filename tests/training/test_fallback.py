"""A chosen setting that fails gives way to a cheaper one, and the steps stay the same."""

import functools
import itertools
import re
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf

from app.messages import UserError
from app.model.forward import ModelWithLoss
from app.planning import planner
from app.training.proving import Proving
from tests.helpers import ORDERS, metrics, train
from tests.training.cases import CASES, Bench, assert_matches_stock, matrix
from tests.training.failing_rank import with_failure
from tests.training.kernel_rank import inject

PLACES = ["forward", "backward", "last-backward", "evaluation"]
FAILING = {
    f"{place}:{case}": CASES[case]
    for place, case in [
        *itertools.product(PLACES, ["shared-qwen3", "dpo-thd"]),
        ("last-backward", "recomputed-thd"),
        ("backward", "qwen3_moe-bshd"),
        ("forward", "lora-lonely"),
        *itertools.product(["forward", "backward"], ["distilled"]),
        ("evaluation", "baselined"),
        *itertools.product(["forward", "backward"], ["hybrid-delta"]),
    ]
}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("failing"), "fp32", "cpu", FAILING, with_failure)


@pytest.mark.parametrize(("layout", "case"), matrix(["one", "dp2", "cp2", "dp2-fsdp", "hsdp"], FAILING, quick=["one"]))
@pytest.mark.quick_every(8)
def test_after_one_rank_runs_out_of_memory_all_have_the_stock_models_gradient(bench, layout, case):
    assert_matches_stock(bench, case, bench.results(layout, case))


@pytest.fixture
def job(tmp_path, qwen):
    """Runs three steps, and gives their losses and the saved config."""

    def run(name, *overrides):
        settings = f"model.name_or_path={qwen} dataset=chat dataset.path={ORDERS} train.max_steps=3 optimizer.lr=1e-2"
        train(tmp_path / name, settings, *overrides)
        return [line["loss"] for line in metrics(tmp_path / name)[0]], OmegaConf.load(tmp_path / name / "config.yaml")

    return run


def limit_memory(monkeypatch, fits):
    """After the first, a training pass of more than a few tokens needs `fits(tokens, recomputed)`."""
    forward, passes = ModelWithLoss.forward, itertools.count()

    def limited(self, batch, **options):
        tokens = batch.input_ids.numel()
        if (
            torch.is_grad_enabled()
            and next(passes)
            and tokens > 8
            and not fits(tokens, self.layers.memory.activation_checkpointing)
        ):
            raise torch.OutOfMemoryError("injected")
        return forward(self, batch, **options)

    monkeypatch.setattr(ModelWithLoss, "forward", limited)


@pytest.mark.long
def test_a_run_falls_back_until_it_fits_and_saves_what_it_ended_with(job, monkeypatch, capsys):
    expected, first = job("whole")
    limit_memory(monkeypatch, lambda tokens, recomputed: tokens <= 200)
    losses, last = job("limited")
    assert losses == pytest.approx(expected, rel=1e-5)
    assert last.collator.max_tokens < first.collator.max_tokens
    said = [line for line in capsys.readouterr().err.splitlines() if "ran out of memory" in line][-1]
    assert f"collator.max_tokens={last.collator.max_tokens}" in said


@pytest.mark.long
def test_a_given_budget_holds_while_the_checkpointing_gives_way(job, monkeypatch):
    limit_memory(monkeypatch, lambda tokens, recomputed: recomputed)
    _, saved = job("out", "collator.max_tokens=500")
    assert (saved.collator.max_tokens, saved.train.activation_checkpointing) == (500, True)


@pytest.mark.long
def test_given_values_do_not_give_way(job, monkeypatch):
    limit_memory(monkeypatch, lambda tokens, recomputed: recomputed)
    with pytest.raises(torch.OutOfMemoryError):
        job("out", "collator.max_tokens=500 train.activation_checkpointing=false")


def without_a_compiler():
    def broken(*_):
        raise OSError("no compiler")

    return mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=broken))


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (without_a_compiler, "it raised OSError: no compiler"),
        (lambda: inject("compile", "crashes"), "it raised RuntimeError: injected"),
        (lambda: inject("compile", "halves"), r"its gradient of [\w .]+ is off by 50.0%"),
    ],
)
@pytest.mark.long
def test_a_chosen_compile_that_fails_is_turned_off_and_a_given_one_is_refused(job, monkeypatch, capsys, fault, problem):
    expected, _ = job("eager")
    monkeypatch.setattr(planner._Planner, "repays_compiling", lambda *_: True)
    torch.compiler.reset()
    with fault():
        losses, saved = job("chosen")
        with pytest.raises(UserError, match=f"{problem}.*Add train.compile=false"):
            job("given", "train.compile=true")
    [line] = saved.routes.problems
    assert re.fullmatch(f"train.compile=true failed its start-up proof: {problem}. Using train.compile=false.", line)
    assert capsys.readouterr().err.count(line) == 1
    assert losses == pytest.approx(expected, rel=1e-5) and saved.train.compile is False


@pytest.mark.long
def test_a_compiler_that_fails_only_in_a_step_is_turned_off_too(job, monkeypatch, capsys):
    expected, _ = job("eager")
    monkeypatch.setattr(planner._Planner, "repays_compiling", lambda *_: True)
    monkeypatch.setattr(Proving, "settle_layers", lambda _: None)
    torch.compiler.reset()
    with without_a_compiler():
        losses, saved = job("chosen")
    assert losses == pytest.approx(expected, rel=1e-5) and saved.train.compile is False
    assert "no compiler" in capsys.readouterr().err
