"""The dry run's arithmetic against benchmarks/flops.py, and its hours against the figures that they rest on."""

import re
from types import SimpleNamespace

import pytest

from app.planning import dry_run
from app.planning.duration import describe_time
from app.planning.work import Work
from benchmarks.flops import needed_flops
from tests.helpers import chat, configure, pairs, save_tiny, tiny_config, train, write_lines


@pytest.fixture
def planned(tmp_path, qwen, monkeypatch):
    """Return a rank's FLOPs by use. `planned.job` is then the job."""
    rows = [chat(f"{at} " * (at + 5), "tea " * (20 - at)) for at in range(8)]
    chats = write_lines(tmp_path / "chats.jsonl", rows)

    def plan(overrides, path=chats):
        def keep(job, device_type, work):
            plan.job, plan.uses = job, work.by_use()
            return describe_time(job, device_type, work)

        monkeypatch.setattr(dry_run, "describe_time", keep)
        settings = f"""model.name_or_path={qwen} dataset=chat dataset.path={path} dataset.eval_path={path}
            train.epochs=3 train.batch_size=4 collator=thd collator.share_prefixes=false train.dry_run=true
            train.device_memory=80"""
        given = {word.partition("=")[0]: word for word in f"{settings} {overrides}".split()}
        train(tmp_path / "out", *given.values())
        return {use: sum(work.flops for work in works) for use, works in plan.uses.items()}

    return plan


def an_epoch(job, config=None, **options):
    return sum(needed_flops(config or tiny_config("qwen3"), [own], **options) for own in pairs(job.data.train))


def test_training_recomputation_and_evaluations_are_counted(planned, capsys):
    found = planned("train.eval_every=2 train.activation_checkpointing=true train.price_per_gpu_hour=2")
    epoch = an_epoch(planned.job)
    layers = an_epoch(planned.job, tiny_config("qwen3", vocab_size=0))
    assert found == pytest.approx({"training": 3 * epoch, "recomputation": layers, "4 evaluations": 4 * epoch / 3})
    assert re.search(
        r"Estimated time: .* on 1 H100.*Cost: .* not been measured on a GPU", capsys.readouterr().out, re.S
    )


@pytest.mark.long
def test_an_adapter_needs_no_gradient_of_the_weights_and_ranks_share_the_work(planned):
    found = planned("lora.rank=1 parallel.dp=2 evaluation.metrics=[exact_match]")
    assert found["training"] == pytest.approx(3 * an_epoch(planned.job, frozen=True) / 2, rel=0.07)
    assert found.keys() == {"training", "2 evaluations", "generated answers"}


@pytest.mark.long
def test_an_objectives_teacher_and_reference_pass_are_counted(planned, tmp_path):
    teacher = save_tiny(tmp_path / "teacher", num_hidden_layers=5)
    found = planned(f"objective=distill objective.teacher={teacher}")
    forward = an_epoch(planned.job, tiny_config("qwen3", num_hidden_layers=5)) / 3
    assert found["the objective's frozen models"] == pytest.approx((3 + 2) * forward)
    rows = [{"prompt": chat(f"Order {at}")["messages"], "chosen": "1x tea", "rejected": "No"} for at in range(8)]
    found = planned("dataset=preference objective=dpo", write_lines(tmp_path / "pairs.jsonl", rows))
    assert found["the reference pass, unless it is cached"] == pytest.approx(2 * an_epoch(planned.job) / 3)


def estimate(parameters, flops, device="cuda", gpus=1, price=None):
    given = configure(f"train.price_per_gpu_hour={price or 'null'}")
    topology = SimpleNamespace(world_size=gpus, ranks_per_node=gpus, nodes=1)
    job = SimpleNamespace(config=SimpleNamespace(given=given, topology=topology, model=SimpleNamespace(bf16=True)))
    model = SimpleNamespace(active_parameters=parameters, sizes=SimpleNamespace(hidden=8, inner=8))
    return describe_time(
        job, device, SimpleNamespace(model=model, routes=None, by_use=lambda **_: {"training": [Work(flops, 0)]})
    )


@pytest.mark.parametrize(("parameters", "slowest", "fastest"), [(0.6e9, 21_300, 53_900), (7.57e9, 8_900, 18_600)])
def test_the_range_gives_back_the_published_speeds_with_an_adapter(parameters, slowest, fastest):
    """The fastest at 8B is 57% of the peak, which was published for a smaller model."""
    said = estimate(parameters, 4 * parameters * 1e10, gpus=8, price=2.5)
    hours = [1e10 / speed / 3600 for speed in (fastest, slowest)]
    for title, times in (("Estimated time", 1), ("GPU hours", 8), ("Cost", 20)):
        ends = re.search(rf"{title}: ([\d,.]+) to ([\d,.]*\d)", said).groups()
        assert [float(end.replace(",", "")) for end in ends] == pytest.approx([times * h for h in hours], rel=0.04)


def test_on_a_cpu_the_ranks_share_what_was_measured(monkeypatch):
    monkeypatch.setattr("app.planning.duration.measure_cpu", lambda *_: (100e9, 1e10))
    said = estimate(1e8, 0.9 * 50e9 * 21, "cpu", gpus=2, price=3)
    assert "21 to 54 s, on this CPU" in said and "100 GFLOP/s" in said
    assert "GPU hours" not in said and "Cost: none" in said
