"""An objective and an optimizer from outside app/, chosen by `_target_`, through whole runs."""

import shutil

import pytest
import torch
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM

from app.cli.composition import to_config
from app.config import DatasetKind
from app.launch.job import prepare_job
from app.messages import UserError
from tests.helpers import (
    ORDERS,
    ROOT,
    exported,
    load,
    metrics,
    pairs,
    read_lines,
    reference_simpo,
    resolved,
    tiny_tokenizer,
    train,
    train_config,
    write_lines,
)

# It keeps a plain number in its state and another in its groups, as some published optimizers do.
OPTIMIZER = """
import torch

class Slowing(torch.optim.Optimizer):
    def __init__(self, groups, lr, power):
        super().__init__(groups, {"lr": lr, "power": power, "steps": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                parameter -= group["lr"] * parameter.grad / (group["steps"] * state["count"]) ** group["power"]
"""
PLAIN = "optimizer.schedule=constant optimizer.warmup_steps=0 optimizer.max_grad_norm=null train.show_answers=0"


@pytest.mark.long
def test_simpo_with_sgd_under_cp_matches_a_plain_loop_and_resumes_from_its_saved_config(tmp_path, qwen, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows = [row["messages"] for row in read_lines(ORDERS)[:6]]
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": r[:-1], "chosen": r[-1:], "rejected": "No"} for r in rows])
    out, sgd = tmp_path / "out", "optimizer._target_=torch.optim.SGD optimizer.momentum=0.9 optimizer.lr=0.01"
    settings = f"""+recipe=examples/simpo.yaml model.name_or_path={qwen} dataset.path={path} {sgd} {PLAIN}
        train.batch_size=2 train.shuffle=false objective.gamma=0.3"""
    train(out, settings, "train.max_steps=2 parallel.cp=2 parallel.shard=true")
    more = {"train": {"max_steps": 3}, "parallel": {"cp": 1, "shard": False}}
    train_config(to_config(OmegaConf.merge(OmegaConf.load(out / "config.yaml"), more)))

    model = AutoModelForCausalLM.from_pretrained(qwen)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    samples = pairs(load(path, tiny_tokenizer("forgetful"), kind=DatasetKind.preference).train)
    for line, at in zip(metrics(out)[0], (0, 4, 8), strict=True):
        loss = reference_simpo(model, samples[at : at + 4], beta=2.0, gamma=0.3)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5) and "reward_accuracy" in line
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(exported(out / "model"), model.state_dict())
    assert "simpo.py:SimPO" in (out / "model" / "README.md").read_text()
    with pytest.raises(UserError, match="optimizer._target_"):
        train(out, settings.replace(sgd, ""), "train.max_steps=4")


@pytest.mark.long
def test_an_optimizers_plain_numbers_survive_a_resume(tmp_path, qwen):
    (tmp_path / "own.py").write_text(OPTIMIZER)
    settings = f"""model.name_or_path={qwen} optimizer._target_={tmp_path}/own.py:Slowing optimizer.power=0.5
        optimizer.lr=0.1 train.max_steps=4 checkpoint.every=2 dataset.eval_split=null {PLAIN}"""
    train(tmp_path / "unbroken", settings)
    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed", ignore=shutil.ignore_patterns("model", "step-*4"))
    train(tmp_path / "resumed", settings)
    torch.testing.assert_close(*(exported(tmp_path / run / "model") for run in ("resumed", "unbroken")), rtol=0, atol=0)


@pytest.mark.long
def test_a_stream_exports_a_stop_token_that_only_later_records_train(tmp_path, qwen):
    """The last answer of this template ends on <|done|>, or on <|end|> if the record says so."""
    template = (
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
        "{{ '<|done|>' if rare and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    (tmp_path / "chat.jinja").write_text(template)
    rows = [row | {"template_kwargs": {"rare": at == 2}} for at, row in enumerate(read_lines(ORDERS)[:8])]
    settings = f"""model.name_or_path={qwen} dataset=chat dataset.path={write_lines(tmp_path / "d.jsonl", rows)}
        dataset.chat_template={tmp_path}/chat.jinja dataset.streaming=true dataset.shuffle_buffer=2 train.batch_size=2
        train.shuffle=false train.show_answers=0"""
    for steps in (2, 4):  # the second start does not see that record again
        train(tmp_path / "out", settings, f"train.max_steps={steps}")
        stops = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model").generation_config.eos_token_id
        assert {"<|end|>", "<|done|>"} <= set(tiny_tokenizer().convert_ids_to_tokens(stops))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer._target_=torch.optim.SGD optimizer.momentun=1", "unexpected keyword argument 'momentun'"),
        ("optimizer._target_=torch.optim.SGD optimizer.eps=0.1", "optimizer.eps is set, but SGD has no such"),
        ("optimizer._target_=torch.optim.SGD optimizer.momentum=-1", "SGD refuses.*momentum"),
        ("optimizer._target_=torch.optim.Sgd", "no function or class named Sgd"),
        ("objective._target_=torch.optim.SGD", "subclass of app.objectives.Objective"),
        ("objective._target_=examples/simpo.py:SimPO", "missing a required argument: 'gamma'"),
        ("objective._target_=examples/simpo.py:SimPO objective.gamma=1", "Add dataset=preference"),
        ("objective._target_=examples/simpo.py:SimPO objective=dpo", "both set"),
        ("+recipe=examples/aligned.yaml collator=packed", "Add collator=thd"),
        ("+optimizer.options.momentum=1", "Set optimizer._target_"),
    ],
)
@pytest.mark.quick_every(2)
def test_a_mistake_is_refused_before_anything_is_loaded(monkeypatch, overrides, message):
    monkeypatch.chdir(ROOT)
    with pytest.raises(UserError, match=message):
        prepare_job(resolved("model.name_or_path=absent", *overrides.split()))
