"""`spanloom convert`, on configs in the styles of each peer's examples."""

import re
import shutil
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import yaml

from app.config import OptimizerConfig
from app.config.conversion import flat_values, typed
from app.config.peers import NAMES, Peer
from app.config.splits import Split
from app.convert.__main__ import convert, main
from app.convert.ledger import Status
from app.convert.recipe import problem_of, recipe_text
from app.messages import UserError
from app.training.optimizer import learning_rate
from tests.helpers import ROOT, chat, configure, metrics, run, train_config, write_lines

CONFIGS = Path(__file__).with_name("configs")
TRL = "model_name_or_path: base\ndataset_name: chats\n"
AXOLOTL = "base_model: base\nlearning_rate: 1e-4\ndatasets: [{path: data/alpaca.jsonl, type: alpaca}]\n"
FACTORY = "model_name_or_path: base\nstage: sft\ndataset: talks\n"
# These follow from each file and the peer's documented defaults, for two GPUs.
EXPECTED = {
    "trl_sft": """train.batch_tokens=2048 train.row_tokens=256 dataset.train_on.prompts=true dataset.overlong=truncate
        dataset.path=chats/train.jsonl dataset.eval_path=chats/test.jsonl optimizer.schedule=linear train.seed=42
        optimizer.warmup_steps=0 train.precision=fp32 optimizer.lr=0.0003""",
    "trl_qlora": """train.batch_size=8 dataset=prompt_completion lora.alpha=32 lora.dropout=0.05 model.quantize=nf4
        optimizer.min_lr_ratio=0.1 checkpoint.every=null train.eval_every=epoch dataset.max_length=1024""",
    "trl_dpo": """train.batch_size=16 objective=dpo objective.sft_weight=0.2 optimizer.lr=0.000001 lora.rank=16
        lora.dropout=0 lora.targets=[q_proj,v_proj]""",
    "axolotl_sft": """train.batch_tokens=3072 optimizer.warmup_ratio=0.03 train.eval_every=0.5 checkpoint.every=epoch
        checkpoint.keep=4 dataset.blend.sharegpt.columns.messages=conversations""",
    "axolotl_qlora": "train.batch_size=12 dataset=alpaca lora.targets=[all-linear] lora.alpha=2 train.eval_every=epoch",
    "axolotl_dpo": "train.batch_size=16 objective.beta=0.2 dataset.columns.chosen=good dataset.as_chat=true",
    "factory_sft": """train.batch_size=16 dataset.blend.kitchen.columns.instruction=prompt
        dataset.blend.talks.eval_split=train[:2] dataset.blend.talks.split=train[2:10]""",
    "factory_qlora": """train.batch_size=16 lora.rank=8 optimizer.lr=0.00005 dataset.train_on.history=false
        dataset.max_length=2048 lora.targets=[q_proj,up_proj]""",
    "factory_dpo": "train.batch_size=16 objective.beta=0.3 dataset=preference dataset.columns.rejected=bad",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working folder has the data that the configs name."""
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "chats"):
        Path(folder).mkdir()
    shutil.copy(CONFIGS / "dataset_info.json", "data")
    texts = [(f"Order {at}", f"{at}x tea") for at in range(16)]
    said = lambda who, text: {"from": who, "value": text}  # noqa: E731
    files = {
        "chats/train": [chat(*pair) for pair in texts],
        "chats/test": [chat("Coffee", "1x coffee")],
        "data/completions": [{"prompt": q, "completion": a} for q, a in texts],
        "data/alpaca": [{"instruction": q, "output": a} for q, a in texts],
        "data/sharegpt": [{"conversations": [said("human", q), said("gpt", a)]} for q, a in texts],
        "data/pairs": [{"prompt": q, "chosen": a, "rejected": "No"} for q, a in texts],
        "data/rated": [{"prompt": q, "completion": a, "label": "1" in a} for q, a in texts],
        "data/ranked": [
            {"conversations": [said("human", q)], "good": said("gpt", a), "bad": said("gpt", "No")} for q, a in texts
        ],
    }
    for name, rows in files.items():
        write_lines(Path(f"{name}.jsonl"), rows)


def converted(text, **options):
    Path("peer.yaml").write_text(text)
    return convert(Path("peer.yaml"), **options)


def composed(ledger, *overrides):
    Path("recipe.yaml").write_text(recipe_text(ledger, "peer.yaml"))
    return configure("+recipe=recipe.yaml", *overrides)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_config_keeps_its_meaning_and_every_key_is_accounted_for(name):
    ledger = convert(CONFIGS / f"{name}.yaml", gpus=2)
    expected = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in EXPECTED[name].split())}
    assert {key: ledger.settings[key] for key in expected} == expected
    assert not ledger.outcomes(Status.changes_result) and problem_of(ledger) is None
    comments = " ".join(re.findall("^#.*", recipe_text(ledger, "peer.yaml"), re.M))
    for key in yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()):
        assert re.search(rf" {key}[.,: ]", comments), key
    own_names = {own for names in NAMES.values() for own in names.of(ledger.peer)}
    plain = {key for key in ledger.outcomes(Status.translated) if "." not in key}
    assert plain <= own_names, "The table of names lacks a key that is translated."


@pytest.mark.long
@pytest.mark.shortcuts
@pytest.mark.parametrize("name", EXPECTED)
def test_the_recipe_trains(name, qwen):
    Path("base").symlink_to(qwen)
    config = composed(convert(CONFIGS / f"{name}.yaml"), "train.show_answers=0")
    train_config(config)
    steps, evaluations = metrics(Path(config.output_dir))
    assert steps and all(0 < step["loss"] < 20 and step["grad_norm"] > 0 for step in steps)
    assert bool(evaluations) == (config.train.eval_every is not None)


@pytest.mark.long
@pytest.mark.shortcuts
@pytest.mark.parametrize(
    ("data", "settings", "objective"),
    [
        ("rated", "use_peft: true\nuse_rslora: true", "kto"),
        ("pairs", "center_rewards_coefficient: 0.01", "reward"),
        ("completions", "teacher_model_name_or_path: base\nlmbda: 0", "distill"),
    ],
)
def test_the_recipes_of_trls_other_trainers_train_at_their_own_rate(data, settings, objective, qwen):
    Path("base").symlink_to(qwen)
    text = (
        TRL.replace("chats", f"data/{data}.jsonl") + f"output_dir: run\nmax_steps: 1\nlearning_rate: 3e-3\n{settings}"
    )
    config = composed(converted(text), "train.show_answers=0")
    train_config(config)
    assert (config.objective.name, metrics(Path("run"))[0][0]["lr"]) == (objective, 3e-3)


@pytest.mark.parametrize(
    ("schedule", "options"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("cosine_with_min_lr", {"min_lr": 0.0001}),
        ("warmup_stable_decay", {"num_decay_steps": 7, "decay_type": "linear"}),
    ],
)
@pytest.mark.parametrize("warmup", [0, 3])
def test_the_learning_rates_are_transformers_apart_from_the_stated_warmup(schedule, options, warmup):
    settings = {"learning_rate": 0.001, "max_steps": 30, "warmup_steps": warmup, "lr_scheduler_type": schedule}
    ledger = converted(TRL + yaml.safe_dump(settings | {"lr_scheduler_kwargs": options}))
    config = typed(OptimizerConfig, yaml.safe_load(recipe_text(ledger, ""))["optimizer"])
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.001)
    [factor] = transformers.get_scheduler(schedule, optimizer, warmup, 30, dict(options)).lr_lambdas
    ahead = 0 if schedule == "constant" else warmup
    expected = [0.001 * (step / warmup if step <= ahead else factor(step - 1)) for step in range(1, 31)]
    assert [learning_rate(step, 30, config) for step in range(1, 31)] == pytest.approx(expected, rel=1e-9)
    assert any("warm-up" in line for line in ledger.differences) == bool(ahead)


def test_the_held_out_records_are_those_that_datasets_picks():
    settings = converted(AXOLOTL + "val_set_size: 0.2\nseed: 5").settings
    parts = datasets.Dataset.from_dict({"at": range(16)}).train_test_split(0.2, seed=5)
    for key, part in (("split", "train"), ("eval_split", "test")):
        rows = Split.parse(settings[f"dataset.{key}"]).select(16, settings["dataset.shuffle_seed"])
        assert rows.tolist() == list(parts[part]["at"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TRL + "desirable_weight: 2", {"objective": "kto", "dataset": "feedback", "train.shuffle": False}),
        (TRL + "loss_type: simpo\ncpo_alpha: 0", {"objective": "simpo", "objective.beta": 0.1, "objective.gamma": 0.5}),
        (TRL + "loss_type: ipo", {"objective": "ipo", "dataset": "preference"}),
        (TRL + "center_rewards_coefficient: 0.01", {"objective.center_weight": 0.01, "optimizer.lr": 1e-4}),
        (TRL + "teacher_model_name_or_path: big\nlmbda: 0\nbeta: 1", {"objective.divergence": "reverse"}),
        (TRL + "num_processes: 4", {"train.batch_size": 32}),
        (AXOLOTL + "context_parallel_size: 2\nray_num_workers: 8", {"train.batch_size": 4, "parallel.cp": 2}),
        (
            AXOLOTL + "optimizer: muon\nwandb_project: p",
            {"optimizer": "muon", "logger": "wandb", "logger.project": "p"},
        ),
        (FACTORY.replace("sft", "dpo").replace("talks", "ranked") + "pref_loss: orpo", {"objective": "orpo"}),
        (FACTORY + "deepspeed: z3.json\npacking: true", {"parallel.shard": True, "train.batch_tokens": 8 * 2048}),
    ],
)
def test_other_methods_and_layouts(text, expected):
    ledger = converted(text)
    assert {key: ledger.settings[key] for key in expected} == expected
    assert not ledger.outcomes(Status.changes_result) and problem_of(ledger) is None


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (
            TRL + "neftune_noise_alpha: 5\nnever_heard_of: false\nload_in_8bit: false",
            "neftune_noise_alpha never_heard_of",
        ),
        (TRL + "learning_rate: ${oc.env:HOME}\noptim: lion_8bit\nbf16: perhaps", "learning_rate optim bf16"),
        (TRL + "loss_type: hinge", "loss_type"),
        (TRL + "loss_type: simpo", "cpo_alpha"),
        (TRL + "teacher_model_name_or_path: big", "lmbda"),
        (AXOLOTL.replace("alpaca}", "oasst, shards: 4}") + "rl_beta: 1", "datasets.0.type datasets.0.shards"),
        (AXOLOTL + "lr_scheduler_kwargs: {num_cycles: 2}\nplugins: [my.Own]", "lr_scheduler_kwargs.num_cycles plugins"),
        (FACTORY.replace("sft", "ppo") + "finetuning_type: freeze", "stage finetuning_type"),
        (FACTORY.replace("talks", "absent"), "dataset"),
        (FACTORY + "dataset_dir: elsewhere", "dataset"),
    ],
)
def test_what_would_change_the_result_is_named_and_fails_the_command(text, keys, monkeypatch, capsys):
    assert sorted(converted(text).outcomes(Status.changes_result)) == sorted(keys.split())
    monkeypatch.setattr(sys, "argv", ["convert", "peer.yaml"])
    with pytest.raises(SystemExit) as stop:
        main()
    assert all(key in stop.value.code for key in keys.split())
    assert "optimizer" in yaml.safe_load(capsys.readouterr().out)


def test_the_user_names_the_format_of_data_that_is_not_here():
    text = TRL.replace("chats", "someone/data")
    guessed, named = converted(text, gpus=1), converted(text, gpus=1, kind="prompt_completion")
    assert guessed.settings["dataset.train_on.prompts"] and "--format" in guessed.assumptions[-1]
    assert not named.settings["dataset.train_on.prompts"] and not named.assumptions


def test_values_stay_text():
    system = 'Pay ${oc.env:HOME} \\${x} "now"\n# é \x1b[2J \u202e \u2028'
    given = {"default_system": system, "model_revision": "1e5", "run_name": "x", "odd\nlora: {rank: 1}": "on"}
    ledger = converted(FACTORY + "finetuning_type: full\noutput_dir: 1.50\n" + yaml.safe_dump(given))
    config = composed(ledger)
    assert (config.dataset.system, config.model.revision, config.output_dir) == (system, "1e5", "1.50")
    assert config.lora.rank is None and Path("recipe.yaml").read_text().replace("\n", "").isprintable()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_recipe(encoding):
    Path("saved.yaml").write_bytes((CONFIGS / "axolotl_sft.yaml").read_text().replace("\n", "\r\n").encode(encoding))
    assert convert(Path("saved.yaml")).settings == convert(CONFIGS / "axolotl_sft.yaml").settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "mapping of settings"),
        ("a: [", "not valid YAML"),
        ("colour: red", "add --from"),
        ("a: &a [*a]", "alias inside"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "20,000 values"),
        ("#" * 200_000, "131,072 bytes"),
    ],
    ids=lambda text: text[:12],
)
def test_a_file_that_is_no_config_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        converted(text)


def test_a_pasted_config_gets_all_of_its_keys_named_at_once():
    with pytest.raises(UserError) as error:
        configure(f"+recipe={CONFIGS / 'axolotl_qlora.yaml'}")
    lines = str(error.value).splitlines()
    assert {"  val_set_size: Did you mean dataset.eval_split?", "  adapter: Did you mean lora.rank?"} < set(lines)
    assert len(lines) == 2 + len(yaml.safe_load((CONFIGS / "axolotl_qlora.yaml").read_text()).keys() - {"output_dir"})
    assert "spanloom convert" in lines[-1]
    with pytest.raises(UserError, match="lora_target_linear: Did you mean lora.targets.*\n  sample_packing: .*packed"):
        configure("lora_target_linear=true", "sample_packing=true")


def table_of_names():
    cell = lambda names: ", ".join(f"`{name}`" for name in names)  # noqa: E731
    rows = [[cell([key]), *(cell(names.of(peer)) for peer in Peer)] for key, names in NAMES.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows if any(row[1:]))


def test_the_manual_has_the_table_of_names():
    assert f"|---|---|---|---|\n{table_of_names()}\n" in (ROOT / "docs" / "migrating.md").read_text()


@pytest.mark.long
def test_the_command_prints_a_recipe_and_warns_of_what_it_leaves_out(tmp_path):
    result = run("convert", CONFIGS / "trl_sft.yaml", "--gpus", 3, cwd=tmp_path)
    Path("recipe.yaml").write_text(result.stdout)
    assert flat_values(configure("+recipe=recipe.yaml"))["train.batch_tokens"] == 2 * 2 * 3 * 256
    assert result.stderr.startswith("Warning: Not supported: push_to_hub")
