"""An MoE's auxiliary loss, and its recipe."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from app.config.batches import BatchSettings
from app.launch.job import prepare_job
from app.messages import UserError
from tests.helpers import (
    ORDERS,
    engine_on_one_rank,
    exported,
    load,
    metrics,
    pairs,
    read_lines,
    reference_loss,
    resolved,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
    train,
    whole_step,
)


@pytest.mark.parametrize(
    "layout",
    [
        "collator=thd",
        "collator=thd collator.share_prefixes=false model.head=stock",
        "collator=packed train.activation_checkpointing=true",
        "collator=bshd collator.pad_to_length=256 dataset.max_length=256",
    ],
)
def test_the_balancing_loss_is_transformers_own_over_the_real_tokens(layout):
    data, model, stock = load(ORDERS, max_records=4), tiny_model("qwen3_moe"), tiny_model("qwen3_moe")
    engine = engine_on_one_rank(model, "objective.balance_weight=0.5", *layout.split())
    values = whole_step(engine, data.train, BatchSettings())

    samples = pairs(data.train)
    routed = [stock.model(torch.tensor([ids]), output_router_logits=True).router_logits for ids, _ in samples]
    expected = (
        reference_loss(stock, samples),
        load_balancing_loss_func(tuple(map(torch.cat, zip(*routed, strict=True))), 4, 2),
    )
    (expected[0] + 0.5 * expected[1]).backward()
    assert (values["loss"], values["balance_loss"]) == pytest.approx([value.item() for value in expected], rel=1e-5)
    for found, wanted in zip(model.parameters(), stock.parameters(), strict=True):
        assert (found.grad - wanted.grad).norm() / wanted.grad.norm() < 1e-5


def test_a_dense_model_has_nothing_to_balance(qwen):
    with pytest.raises(UserError, match="objective.balance_weight=0"):
        prepare_job(resolved(f"model.name_or_path={qwen}", "objective.balance_weight=0.01"))


@pytest.mark.long
def test_the_recipe_trains_a_tiny_mixture_on_a_stand_in_for_the_hub_set(tmp_path, capsys):
    model, hub = save_tiny(tmp_path / "model", "qwen3_moe"), tmp_path / "hub"
    hub.mkdir()
    rows = [{"id": f"row{at}", "source": "orders"} | row for at, row in enumerate(read_lines(ORDERS)[:140])]
    pq.write_table(pa.Table.from_pylist(rows), hub / "rows.parquet")
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: rows.parquet\n---\n"
    (hub / "README.md").write_text(card)
    train(tmp_path / "out", f"+recipe=qwen_moe_tulu model.name_or_path={model} dataset.path={hub} train.show_answers=0")

    [step], (before, after) = metrics(tmp_path / "out")
    corpus = load(ORDERS, tiny_tokenizer("forgetful"), split="train[:140]").train
    order = np.random.default_rng(42).permutation(140).tolist()
    held, rest = ([at for record in part for at in corpus.samples_of(record)] for part in (order[:128], order[128:]))
    stock = tiny_model("qwen3_moe")
    assert step["records"] == 12 and step["balance_loss"] >= 2 and "overlap" not in capsys.readouterr().err
    assert step["loss"] == pytest.approx(reference_loss(stock, pairs(corpus, rest)).item(), rel=1e-5)
    assert before["eval_loss"] == pytest.approx(reference_loss(stock, pairs(corpus, held)).item(), rel=1e-5)
    stock.load_state_dict(exported(tmp_path / "out" / "model"))
    assert after["eval_loss"] == pytest.approx(reference_loss(stock, pairs(corpus, held)).item(), rel=1e-5)
