"""`optimizer=muon` against torch.optim.Muon and torch.optim.AdamW, on whole matrices in one process."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from app.config import Optimizer, OptimizerConfig, ParallelConfig
from app.config.resolved import resolve
from app.config.topology import Hardware
from app.model.weights.reading import gathered
from app.parallel.mesh import Mesh
from app.planning.footprint import Footprint
from app.training.build import build_engine
from app.training.job import Setup
from app.training.optimizer import Updater
from tests.helpers import (
    ORDERS,
    configure,
    exported,
    load,
    pairs,
    reference_loss,
    resolved,
    save_tiny,
    stock_model,
    tiny_model,
    tiny_tokenizer,
    train,
    whole_step,
)
from tests.processes import Ranks

LR, DECAY = 0.01, 0.1
SETTINGS = f"optimizer=muon optimizer.lr={LR} optimizer.weight_decay={DECAY}"
DATA = f"dataset=chat dataset.path={ORDERS} dataset.max_length=512"
EXPERTS = re.compile(r"experts\.(gate_up|down)_proj(_lora_[AB])?$")
MATRICES = re.compile(r"(_proj|\.c_attn|\.c_fc|\.w[123]|\.gate|\.router)(\.lora_[AB]\.default)?\.weight$")


class Reference:
    """Each expert's matrix is a parameter of its own, as [out, in] even where the family stores its transpose."""

    def __init__(self, weights, transposed=False, eps=1e-8):
        self.weights = {name: weight.detach().clone() for name, weight in weights.items()}
        self._transposed = transposed
        self._parts = {name: self._split(name, weight) for name, weight in self.weights.items()}
        muon, decayed, vectors = [], [], []
        for name, parts in self._parts.items():
            is_muon = EXPERTS.search(name) or MATRICES.search(name)
            (muon if is_muon else decayed if parts[0].ndim > 1 else vectors).extend(parts)
        groups = [{"params": decayed}, {"params": vectors, "weight_decay": 0.0}]
        self._optimizers = [
            torch.optim.Muon(muon, lr=LR, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(groups, lr=LR, weight_decay=DECAY, eps=eps),
        ]

    def _split(self, name, tensor):
        if not EXPERTS.search(name):
            return [tensor]
        return list(tensor.mT if self._transposed else tensor)

    def step(self, gradients):
        for name, parts in self._parts.items():
            for part, gradient in zip(parts, self._split(name, gradients[name]), strict=True):
                part.grad = gradient.clone()
        for optimizer in self._optimizers:
            optimizer.step()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("gpt_oss", {}),  # transposed experts, with a stack of biases
        ("gpt2", {}),  # transposed linear layers, and a table of positions
        ("cohere", {"use_qk_norm": True}),  # gains with a row for each head
        ("lfm2", {}),  # convolutions
        ("qwen2_moe/shared", {}),  # a gate with one row
    ],
)
def test_the_update_is_torchs_own(family, changes):
    model = tiny_model(family, **changes)
    parameters = dict(model.named_parameters())
    reference = Reference(parameters, transposed=family == "gpt_oss")
    updater = Updater(model, OptimizerConfig(name=Optimizer.muon, weight_decay=DECAY), "fused", None)
    for norm in (0.5, 4.0, 1.0):
        for parameter in parameters.values():
            parameter.grad = torch.randn_like(parameter)
        factor = 1 / (norm + 1e-6) if norm > 1 else 1
        reference.step({name: parameter.grad * factor for name, parameter in parameters.items()})
        updater.step(LR, grad_norm=norm)
    torch.testing.assert_close(parameters, reference.weights, rtol=0, atol=1e-6)


def test_the_planner_counts_one_moment_for_each_matrix(qwen):
    footprint = Footprint(Setup.of(resolved(f"model.name_or_path={qwen}", "optimizer=muon")), "cpu")
    model = stock_model(qwen)
    updater = Updater(model, OptimizerConfig(name=Optimizer.muon), "torch", None)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    updater.step(LR, grad_norm=1.0)
    moments = [value for state in updater.optimizer.state.values() for value in state.values() if value.ndim]
    assert footprint.checkpoint() == sum(tensor.nbytes for tensor in [*model.parameters(), *moments])


@pytest.mark.long
def test_a_run_with_no_matrix_for_muon_says_so(tmp_path, qwen, capsys):
    train(tmp_path, f"model.name_or_path={qwen} lora.rank=1 train.max_steps=1 train.show_answers=0", DATA, SETTINGS)
    assert "updates every parameter with AdamW" in capsys.readouterr().err


def steps_on_a_rank(config, data):
    """Return the first weights, each step's gradients and the last weights, all whole."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    mesh = Mesh.over_world(torch.device("cpu"), config.topology)
    engine = build_engine(Setup.of(config), mesh, data.pad_id)
    updater = Updater(engine.model, config.optimizer, engine.routes.optimizer, engine.parallel, mesh.loss_group)
    trained = {name: parameter for name, parameter in engine.model.named_parameters() if parameter.requires_grad}
    first = {name: gathered(parameter).clone() for name, parameter in trained.items()}
    gradients = []
    losses = []
    for _ in range(3):
        losses.append(whole_step(engine, data.train, config.batches)["loss"])
        gradients.append({name: gathered(parameter.grad).clone() for name, parameter in trained.items()})
        updater.step(LR, grad_norm=1.0)
    assert losses[-1] < losses[0]  # so the passes compute with the updated weights
    return first, gradients, {name: gathered(parameter) for name, parameter in trained.items()}


@pytest.mark.long
def test_every_layout_makes_the_same_update_of_its_gradients(tmp_path):
    """An adapter of rank 5 has 2, 2, 1 and 0 rows on the four ranks."""
    adapter = "lora.rank=5 lora.experts=true"
    cases = [
        ("qwen3_moe", "", ParallelConfig(dp=4)),
        ("qwen3_moe", "train.precision=bf16", ParallelConfig(dp=2, cp=2, shard=True)),
        ("qwen3_moe", "", ParallelConfig(dp=4, shard=True, shard_within_machine=True)),
        ("qwen3_moe", adapter, ParallelConfig(dp=4, shard=True, ep=4)),
        ("gpt_oss", "", ParallelConfig(dp=4, shard=True, ep=2)),
    ]
    folders = {family: save_tiny(tmp_path / family, family) for family in ("qwen3_moe", "gpt_oss")}
    data = load(ORDERS, max_records=4)
    ranks = Ranks(4, preloaded=True)
    try:
        for family, own, parallel in cases:
            given = configure(f"model.name_or_path={folders[family]}", *f"{DATA} {SETTINGS} {own}".split())
            hardware = Hardware(nodes=2 if parallel.shard_within_machine else 1)
            results = ranks.call(steps_on_a_rank, resolve(replace(given, parallel=parallel), hardware), data)
            first, gradients, _ = results[0]
            reference = Reference(first, transposed=family == "gpt_oss")
            for step in gradients:
                reference.step(step)
            for *_, last in results:
                torch.testing.assert_close(last, reference.weights, rtol=0, atol=1e-6)
    finally:
        ranks.end()


@pytest.mark.long
def test_a_run_that_resumes_on_other_ranks_follows_the_stock_model(tmp_path, qwen):
    """Muon's iteration is in bf16, and magnifies the gradients' rounding to a few percent of an update."""
    settings = f"""model.name_or_path={qwen} {DATA} {SETTINGS} dataset.max_records=12 train.batch_size=4
        train.shuffle=false train.show_answers=0 optimizer.schedule=constant optimizer.warmup_steps=0
        optimizer.max_grad_norm=null optimizer.eps=1e-5 checkpoint.every=2"""
    train(tmp_path, settings, "parallel.dp=2 parallel.shard=true")
    sharded = exported(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000003")
    train(tmp_path, settings)

    model = stock_model(qwen)
    parameters = dict(model.named_parameters())
    first = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    reference = Reference(parameters, eps=1e-5)
    corpus = load(ORDERS, tiny_tokenizer("forgetful"), max_records=12).train
    for at in (0, 4, 8):
        model.zero_grad()
        samples = [sample for record in range(at, at + 4) for sample in corpus.samples_of(record)]
        reference_loss(model, pairs(corpus, samples)).backward()
        reference.step({name: parameter.grad for name, parameter in parameters.items()})
        model.load_state_dict(reference.weights, strict=False)
    for ours in (sharded, exported(tmp_path / "model")):
        errors = {n: (ours[n] - wanted).norm() / (wanted - first[n]).norm() for n, wanted in reference.weights.items()}
        print(max(errors.values()))
        assert max(errors.values()) < 0.1, errors
