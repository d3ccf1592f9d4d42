"""What Spanloom chooses where the config leaves it open. No weights are loaded."""

import random
import re

import pytest
from omegaconf import OmegaConf

from app.batching.batcher import Batcher
from app.batching.sampler import epoch_steps
from app.config.execution import Execution
from app.config.resolved import resolve
from app.config.topology import Hardware
from app.launch.job import prepare_job
from app.planning.decision import plan_execution
from app.planning.devices import Device, find_device
from benchmarks.models import SHAPES, config_of, word_tokenizer
from benchmarks.workloads import REASONING_TEMPLATE, agent_episode, chat, tool_request, words
from tests.helpers import ORDERS, configure, pairs, tiny_config, train, write_lines

LOOK_ALIKES = {
    "episodes": agent_episode,
    "tools": tool_request,
    "documents": lambda rng: chat(words(rng, 8), words(rng, 15000, 0)),
    "chats": lambda rng: chat(words(rng, 10, 0), words(rng, 30, 0)),
}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """The execution, the job and its batch settings, by default for Qwen3-0.6B on an 80 GB card."""
    folder, rng = tmp_path_factory.mktemp("planner"), random.Random(0)
    (folder / "template.jinja").write_text(REASONING_TEMPLATE)
    word_tokenizer().save_pretrained(folder)
    for name, record in LOOK_ALIKES.items():
        write_lines(folder / f"{name}.jsonl", [record(rng) for _ in range(16)])

    def choose(records, overrides="", steps=1, device="cuda", gib=79, model=None):
        (model or config_of(SHAPES["Qwen3-0.6B"])).save_pretrained(folder)
        settings = f"""model.name_or_path={folder} dataset=chat dataset.path={folder / records}.jsonl
            dataset.chat_template={folder}/template.jinja dataset.max_length=16384 {overrides}"""
        job = prepare_job(resolve(configure(*settings.split()), Hardware(bf16=device == "cuda")))
        batches = job.config.batches
        execution = plan_execution(job, Device(device, gib * 2**30), batches, steps)
        return execution, job, batches

    return choose


def repetition(execution, job, batches):
    """The tokens in the micro-batches of the first step, over the nodes of its samples' prefix tree."""
    corpus, collator = job.data.train, execution.collator(job.config.collator)
    batcher, step = Batcher(collator, 0, cp=job.config.topology.cp), next(epoch_steps(corpus, batches, 1))
    computed = sum(batch.input_ids.size for [batch] in batcher.batches(step, batcher.assign(step), 0))
    nodes = {}
    for input_ids, _ in pairs(corpus, step.samples):
        node = None
        for token in input_ids:
            node = nodes.setdefault((node, token), len(nodes))
    return computed / len(nodes)


@pytest.mark.parametrize("records", ["episodes", "tools"])
@pytest.mark.parametrize(("overrides", "gib"), [("", 79), ("", 24), ("parallel.cp=2", 24)])
@pytest.mark.quick_every(3)
def test_the_chosen_budget_keeps_the_sharing(plan, capsys, records, overrides, gib):
    assert repetition(*plan(records, overrides, gib=gib)) <= 1.25
    assert "max_tokens" not in capsys.readouterr().err


def test_a_given_budget_that_loses_the_sharing_holds_and_a_better_one_is_named(plan, capsys):
    execution, job, batches = plan("episodes", "collator.max_tokens=2048")
    assert {settings.max_tokens for settings in (execution.memory, *execution.cheaper)} == {2048}
    times, better = re.search(r"so ([\d.]+) times .* add (collator.max_tokens=\d+)", capsys.readouterr().err).groups()
    assert float(times) == pytest.approx(repetition(execution, job, batches), abs=0.1) and float(times) > 2
    assert repetition(*plan("episodes", better)) <= 1.25


@pytest.mark.long
def test_layers_are_recomputed_only_where_a_sample_would_not_fit(plan, capsys):
    assert not plan("documents")[0].memory.activation_checkpointing
    assert plan("documents", gib=24)[0].memory.activation_checkpointing
    assert "may not fit" not in capsys.readouterr().err
    given = "train.activation_checkpointing=false train.tile_mlp=false"
    assert not plan("documents", given, gib=24)[0].memory.activation_checkpointing
    assert "may not fit" in capsys.readouterr().err


@pytest.mark.long
def test_the_less_memory_there_is_the_more_is_recomputed_and_attention_last(plan):
    chosen = [plan("documents", gib=gib)[0].memory for gib in (79, 30, 25, 20, 17)]
    shares = [memory.recomputed_share(28) for memory in chosen]
    assert shares[0] == 0 < shares[1] < shares[2] < shares[3] <= shares[4], chosen
    assert all(memory.keeps_attention for memory in chosen[1:4])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("train.activation_checkpointing=true", (None, False)),
        ("train.recompute_layers=3", (3, False)),
        ("train.recompute_attention=false train.activation_checkpointing=true", (None, True)),
    ],
)
def test_what_the_user_asked_to_recompute_holds_and_config_yaml_repeats_it(plan, given, expected):
    execution, job, _ = plan("chats", given)
    for memory in (execution.memory, *execution.cheaper):
        assert memory.activation_checkpointing and (memory.recomputed_layers, memory.keeps_attention) == expected
    assert Execution.given(job.as_config(execution), bidirectional=False).memory == execution.memory


@pytest.mark.parametrize(
    ("device", "steps", "overrides", "compiles"),
    [
        ("cuda", 1000, "routes.norm=stock routes.activation=stock", True),
        ("cuda", 1000, "routes.norm=stock routes.activation=stock train.tile_mlp=true", False),
        ("cuda", 1000, "routes.norm=liger routes.activation=liger", False),
        ("cuda", 1000, "train.kernels=false", False),
        ("cuda", 3, "routes.norm=stock routes.activation=stock", False),
        ("cpu", 1000, "", False),
        ("cuda", 1000, "train.compile=false", False),
        ("cpu", 3, "train.compile=true", True),
    ],
)
@pytest.mark.quick_every(3)
def test_only_a_long_run_on_a_gpu_without_fused_kernels_is_compiled_unasked(plan, device, steps, overrides, compiles):
    assert plan("episodes", overrides, steps, device)[0].compile is compiles


def test_packed_keeps_its_rows_of_2048(plan):
    execution, *_ = plan("chats", "collator=packed dataset.max_length=2048")
    assert {settings.max_tokens for settings in (execution.memory, *execution.cheaper)} == {2048}


def test_the_budget_stays_within_longropes_original_context(plan):
    """Past it, a long sample would change the frequencies for the short ones beside it."""
    execution, *_ = plan("episodes", model=tiny_config("phi3/longrope", original_max_position_embeddings=2048))
    assert execution.memory.max_tokens == 2048


def test_device_memory_stands_for_a_card_that_is_not_here():
    config = configure("train.dry_run=true", "train.precision=bf16", "train.device_memory=24")
    assert find_device(config.train, ranks_per_node=1) == Device("cuda", 24 * 2**30)


@pytest.mark.long
def test_a_run_says_its_choice_in_one_line_and_saves_it(tmp_path, qwen, capsys):
    train(tmp_path, f"model.name_or_path={qwen} dataset=chat dataset.path={ORDERS} train.max_steps=1")
    [line] = re.findall(r"^Chose (.*) \(an estimated", capsys.readouterr().out, re.MULTILINE)
    chosen, saved = OmegaConf.from_dotlist(line.split()), OmegaConf.load(tmp_path / "config.yaml")
    assert len(line.split()) == 3 and OmegaConf.merge(saved, chosen) == saved
