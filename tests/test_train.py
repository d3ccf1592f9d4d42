"""`python -m app.train`, run as a user runs it."""

import re

import pytest
import torch
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from app import api
from app.cli.composition import to_config
from tests.helpers import ORDERS, TEMPLATES, load, metrics, pairs, reference_loss, run, template, tiny_tokenizer

STEP_KEYS = {"step", "epoch", "loss", "grad_norm", "lr", "records", "tokens", "supervised_tokens"}
STEP_KEYS |= {"computed_tokens", "seconds"}


@pytest.mark.no_shortcuts
def test_the_main_recipe_trains_a_tiny_qwen3(tmp_path, qwen):
    result = run("train", "+recipe=qwen_thd", f"model.name_or_path={qwen}", "train.max_steps=3", cwd=tmp_path)
    [folder] = tmp_path.glob("outputs/*/*")
    steps, evaluations = metrics(folder)
    assert [set(line) for line in steps] == [STEP_KEYS] * 3
    assert all(line["tokens"] > line["computed_tokens"] > line["supervised_tokens"] for line in steps)
    assert [line["step"] for line in evaluations] == [0, 3] and evaluations[1]["eval_loss"] < evaluations[0][
        "eval_loss"
    ]
    assert "Before:" in result.stdout and "After:" in result.stdout and "tokens/s" in result.stderr
    assert to_config(OmegaConf.load(folder / "config.yaml")).train.max_steps == 3

    with pytest.raises(api.UserError, match="holds a finished run"):
        api.train([f"model.name_or_path={qwen}", f"output_dir={folder}", "train.max_steps=3"])
    assert metrics(folder)[0] == steps


@pytest.mark.long
def test_the_main_recipe_trains_smollm2(tmp_path, smollm2):
    small = ["train.max_steps=2", "train.batch_size=2", "dataset.eval_split='train[:2]'", "train.show_answers=0"]
    small += ["checkpoint.every=null"]
    run("train", "+recipe=qwen_thd", "model=smollm2_135m", "output_dir=out", *small, cwd=tmp_path, HF_HUB_OFFLINE="0")
    before, after = metrics(tmp_path / "out")[1]
    assert after["eval_loss"] < before["eval_loss"]


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("+recipe=qwen_bshd parallel.dp=2", marks=pytest.mark.long),
        "+recipe=qwen_cp collator=packed collator.max_tokens=256",
    ],
)
@pytest.mark.long
def test_a_whole_run_matches_a_plain_loop(tmp_path, qwen, layout):
    """Two epochs, each with a short last step; clipping, decay, a schedule, two held-out sets and the export."""
    settings = f"""model.name_or_path={qwen} output_dir=out dataset=chat dataset.path={ORDERS} dataset.max_records=9
        dataset.max_length=256 dataset.chat_template={TEMPLATES / "other_last_stop.jinja"}
        +dataset.eval_sets.a.split='train[-5:]' +dataset.eval_sets.b.split='train[20:21]'
        train.batch_size=4 train.epochs=2 train.shuffle=false train.eval_every=4 optimizer.lr=1e-3 optimizer.eps=1e-5
        optimizer.schedule=linear optimizer.warmup_steps=2 optimizer.weight_decay=0.5 optimizer.max_grad_norm=0.5"""
    run("train", *layout.split(), *settings.split(), cwd=tmp_path)
    steps, evaluations = metrics(tmp_path / "out")

    def samples(bounds):
        return pairs(load(ORDERS, tiny_tokenizer("other_last_stop"), split=f"train[{bounds}]").train)

    model = AutoModelForCausalLM.from_pretrained(qwen)
    groups = [[p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], eps=1e-5, weight_decay=0.5
    )
    for line, bounds, rate in zip(steps, ["0:4", "4:8", "8:9"] * 2, [0.5, 1, 1, 0.75, 0.5, 0.25], strict=True):
        loss = reference_loss(model, samples(bounds))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
        assert (line["loss"], line["grad_norm"], line["lr"]) == pytest.approx(
            (loss.item(), norm, rate * 1e-3), rel=1e-5
        )
        for group in optimizer.param_groups:
            group["lr"] = rate * 1e-3
        optimizer.step()
        optimizer.zero_grad()
    assert [(line["epoch"], line["records"]) for line in steps] == [(epoch, n) for epoch in (1, 2) for n in (4, 4, 1)]

    a, b = samples("-5:"), samples("20:21")
    losses = {key: reference_loss(model, held).item() for key, held in {"": a + b, "/a": a, "/b": b}.items()}
    assert [line["step"] for line in evaluations] == [0, 4, 6]
    assert {key: evaluations[-1][f"eval_loss{key}"] for key in losses} == pytest.approx(losses, rel=1e-5)

    folder = tmp_path / "out" / "model"
    exported, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    torch.testing.assert_close(exported.state_dict(), model.state_dict())
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert tokenizer.chat_template == template("other_last_stop")
    assert tokenizer.convert_tokens_to_ids("<|done|>") in GenerationConfig.from_pretrained(folder).eos_token_id


@pytest.mark.long
def test_a_sweep_over_cp_and_precision_with_wandb(tmp_path, qwen, wandb_runs):
    sweep = ["--multirun", "parallel.cp=1,2", "train.precision=fp32,bf16", "output_dir=out", "logger=wandb"]
    small = ["train.batch_tokens=512", "collator.max_tokens=256", "dataset.max_length=256", "train.max_steps=2"]
    result = run("train", *sweep, "+recipe=qwen_packed", f"model.name_or_path={qwen}", *small, cwd=tmp_path)
    folders = [tmp_path / "out" / str(job) for job in range(4)]
    losses = [[line["loss"] for line in metrics(folder)[0]] for folder in folders]
    assert losses[2] == pytest.approx(losses[0], rel=1e-5)
    for half in (losses[1], losses[3]):
        assert half == pytest.approx(losses[0], rel=0.01) and half != losses[0]

    ranked = sorted(range(4), key=lambda job: metrics(folders[job])[1][-1]["eval_loss"])
    [page] = tmp_path.glob("multirun/*/*/sweep.html")
    assert re.findall(r"^(\d) +\d\.\d{4} ", result.stdout, re.M) == list(map(str, ranked))
    assert re.findall(r"<tr><td[^>]*>(\d)", page.read_text()) == list(map(str, ranked))

    runs = [wandb_runs(folder) for folder in folders]
    assert [(found["exit_code"], found["losses"]) for [found] in runs] == [(0, curve) for curve in losses]
    assert len({found["id"] for [found] in runs}) == 4
    assert len({found["group"] for [found] in runs}) == 1 and runs[0][0]["group"]
