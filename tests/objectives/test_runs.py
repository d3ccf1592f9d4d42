"""Whole runs of DPO and of a stream, each against a plain loop, and resumed in another layout."""

import itertools
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from app.batching.sampler import all_steps
from app.config import DatasetKind
from app.config.batches import BatchSettings
from app.config.resolved import resolve
from app.config.validation.run import validate_training
from app.launch.job import prepare_job
from app.messages import UserError
from tests.helpers import (
    ORDERS,
    configure,
    exported,
    load,
    masked_logits,
    metrics,
    pairs,
    read_lines,
    reference_dpo,
    reference_logps,
    save_tiny,
    tiny_tokenizer,
    train,
    write_lines,
)

PLAIN = """optimizer.lr=1e-3 optimizer.eps=1e-5 optimizer.schedule=constant optimizer.warmup_steps=0
    optimizer.max_grad_norm=null train.show_answers=0"""


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5, weight_decay=0)


@pytest.fixture
def preferences(tmp_path):
    rows = [row["messages"] for row in read_lines(ORDERS)[:8]]
    pairs = [{"prompt": messages[:-1], "chosen": messages[-1:], "rejected": "No idea"} for messages in rows]
    return write_lines(tmp_path / "pairs.jsonl", pairs)


@pytest.mark.long
def test_dpo_keeps_the_original_weights_as_its_reference(tmp_path, preferences, capfd):
    folder = save_tiny(tmp_path / "model", attention_dropout=0.5)
    out, settings = (
        tmp_path / "out",
        f"""+recipe=qwen_dpo model.name_or_path={folder} dataset.path={preferences} {PLAIN}
        dataset.split='train[:6]' dataset.eval_split='train[6:]' dataset.cache_dir={tmp_path / "cache"}
        train.batch_size=2 train.shuffle=false""",
    )
    train(out, settings, "train.max_steps=2 parallel.cp=2 parallel.shard=true")
    assert capfd.readouterr().out.count("The reference model's log-probabilities took") == 2
    # The third step's pairs were not reached before, and the held-out ones are known.
    train(out, settings, "train.max_steps=4 collator=bshd")
    assert capfd.readouterr().out.count("The reference model's log-probabilities took") == 1
    steps, evaluations = metrics(out)
    assert (steps[0]["loss"], evaluations[0]["eval_loss"]) == pytest.approx([math.log(2)] * 2, abs=1e-7)

    model = AutoModelForCausalLM.from_pretrained(folder)
    samples, optimizer = (
        pairs(load(preferences, tiny_tokenizer("forgetful"), kind=DatasetKind.preference).train),
        adam(model),
    )
    original = reference_logps(model, samples).detach()
    for line, at in zip(steps, (0, 4, 8, 0), strict=True):
        loss, margins = reference_dpo(model, samples[at : at + 4], original[at : at + 4])
        assert (line["loss"], line["reward_margin"]) == pytest.approx((loss.item(), margins.mean().item()), abs=1e-5)
        assert line["step"] == 1 or line["reward_accuracy"] == (margins > 0).float().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    loss, margins = reference_dpo(model, samples[12:], original[12:])
    found = evaluations[-1]["eval_loss"], evaluations[-1]["eval_reward_margin"]
    assert found == pytest.approx((loss.item(), margins.mean().item()), abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "mend"),
    [
        ("dataset=preference", "objective=dpo"),
        ("dataset=chat objective=dpo", "dataset=preference"),
        ("dataset=text dataset.streaming=true", "train.max_steps"),
        ("+recipe=qwen_dpo collator=packed collator.max_tokens=100 dataset.max_length=100", r"max_tokens=1\d\d"),
    ],
)
def test_what_cannot_train_is_refused_at_the_start(tmp_path, qwen, overrides, mend):
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Q", "chosen": "z" * 60, "rejected": "j" * 60}])
    with pytest.raises(UserError, match=mend):
        validate_training(config := configure(*overrides.split(), f"model.name_or_path={qwen}", f"dataset.path={path}"))
        prepare_job(resolve(config))


@pytest.mark.long
def test_a_stream_saves_at_a_lost_shard_and_goes_on_in_another_layout(tmp_path, qwen, capfd):
    """Semi-causal, so that the spans too must be the same after a resume."""
    (folder := tmp_path / "shards").mkdir()
    texts = [{"text": row["messages"][1]["content"]} for row in read_lines(ORDERS)[:12]]
    for name, rows in (("a", texts[:6]), ("c", texts[6:])):
        write_lines(folder / f"{name}.jsonl", rows)
    (folder / "b.jsonl.gz").write_bytes(b"not gzip")
    out, settings = (
        tmp_path / "out",
        f"""model.name_or_path={qwen} dataset=text dataset.path={folder} {PLAIN}
        dataset.streaming=true dataset.shuffle_buffer=4 objective=semi_causal train.batch_size=2 train.max_steps=8
        train.shuffle=false""",
    )
    with pytest.raises(UserError, match="b.jsonl.gz.*dataset.skip_missing_shards=true"):
        train(out, settings, "parallel.dp=2 collator=bshd")
    assert [path.name for path in out.glob("checkpoints/*")] == ["step-00000002"]
    shutil.move(folder / "b.jsonl.gz", tmp_path)
    with pytest.raises(UserError, match="shards are missing, such as b.jsonl.gz"):
        train(out, settings)
    train(out, settings, "dataset.skip_missing_shards=true")
    assert "Resuming after step 2" in capfd.readouterr().out

    config, model = (
        configure(*settings.split()),
        AutoModelForCausalLM.from_pretrained(qwen, attn_implementation="eager"),
    )
    steps, optimizer = all_steps(prepare_job(resolve(config)).data.train, BatchSettings.of(config)), adam(model)
    for line, step in zip(metrics(out)[0], itertools.islice(steps, 8), strict=True):
        samples = list(map(step.corpus.sample, step.samples))
        logits = torch.cat([masked_logits(model, s.input_ids.tolist(), s.spans)[:-1] for s in samples])
        labels = torch.cat([torch.tensor(s.labels[1:].tolist()) for s in samples])
        loss = torch.nn.functional.cross_entropy(logits, labels)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5) and line["supervised_tokens"] == (labels >= 0).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert line["epoch"] == 2
    torch.testing.assert_close(exported(out / "model"), model.state_dict())
