"""Token accuracy, each record's loss and the metrics that generate, against a plain transformers loop."""

import html
import math

import pytest
import torch

from app import api
from app.generation.base import Sampling
from app.messages import UserError
from app.planning.fitting import fitted
from app.training.job import Setup
from tests.helpers import (
    FAMILIES,
    OTHER_FAMILIES,
    SHRUNK,
    chat,
    engine_on_one_rank,
    evaluate,
    load,
    metrics,
    pairs,
    read_lines,
    reference_loss,
    resolved,
    save_tiny,
    stock_model,
    tiny_model,
    tiny_tokenizer,
    train,
    write_lines,
)

CALL = {"content": "", "tool_calls": [{"name": "pour", "arguments": {"cups": 2, "of": "tea"}}]}
LEARNT = [chat("Two teas", CALL), chat("Hi", "Yes", "One soup for me", "1x soup"), chat("A latte, please", "1x latte")]
HELD_OUT = [
    *LEARNT,
    chat("Hi", "<b>No</b>"),
    chat("Two teas", CALL | {"tool_calls": [{"name": "pour", "arguments": {}}]}),
]
LEFT_OUT = ("qwen3_5", "dory")  # one is listed already, and transformers cannot generate with the other in eager mode
OWN_METRIC = """
def as_long(record, expected, generated):
    assert "messages" in record
    return len(generated) == len(expected)

def fussy(record, expected, generated):
    return 1 / (generated == expected)
"""


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """A run that knows `LEARNT` by heart, and its settings for the data."""
    folder = tmp_path_factory.mktemp("learnt")
    (folder / "scores.py").write_text(OWN_METRIC)
    write_lines(folder / "train.jsonl", LEARNT)
    held_out = f"""dataset=chat dataset.eval_path={write_lines(folder / "held.jsonl", HELD_OUT)}
        evaluation.metrics=[exact_match,tool_call,{folder}/scores.py:as_long]"""
    base = save_tiny(folder / "base", chat="appending")
    train(
        folder,
        f"model.name_or_path={base} dataset.path={folder}/train.jsonl",
        held_out,
        "train.epochs=60 optimizer.lr=1e-2",
    )
    return folder, held_out


def plain_answers(folder):
    model, tokenizer = stock_model(folder), tiny_tokenizer()
    for row in HELD_OUT:
        for at in range(1, len(row["messages"]), 2):
            prompt = tokenizer.apply_chat_template(
                row["messages"][:at], add_generation_prompt=True, return_tensors="pt"
            )
            output = model.generate(**prompt, max_new_tokens=80, do_sample=False, eos_token_id=tokenizer.eos_token_id)
            yield tokenizer.decode(output[0, prompt["input_ids"].shape[1] : -1])


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "dataset.rendering=single dataset.train_on.reasoning=false collator=bshd evaluation.batch_size=1",
        pytest.param("parallel.dp=2 evaluation.batch_size=2", marks=pytest.mark.long),
        pytest.param("parallel.cp=2 parallel.shard=true evaluation.batch_size=2", marks=pytest.mark.long),
    ],
)
@pytest.mark.quick_every(4)
def test_evaluate_gives_what_a_plain_loop_does(tmp_path, learnt, layout):
    folder, held_out = learnt
    result = evaluate(tmp_path, f"model.name_or_path={folder}/model", held_out, layout)
    answers = [answer for line in result.records for answer in line.get("answers", [line])]
    assert [answer["generated"] for answer in answers] == list(plain_answers(folder / "model"))
    assert [answer["exact_match"] for answer in answers] == [1, 1, 1, 1, 0, 0]
    assert [line["tool_call"] for line in result.records] == [1, 1, 1, 1, 0]
    expected = {"eval_exact_match": 4 / 6, "eval_tool_call": 5 / 6, "eval_as_long": 4 / 6, "eval_stop_rate": 1}
    details = {"with_call": 1 / 2, "names": 1, "arguments": 1 / 2, "without_call": 1}
    expected |= {f"eval_tool_call_{name}": value for name, value in details.items()}

    model, samples = stock_model(folder / "model"), pairs(load(folder / "held.jsonl").train)
    losses = [reference_loss(model, [sample]).item() for sample in samples]
    assert [(line["record"], line["loss"]) for line in result.records] == [
        (at, pytest.approx(loss, rel=1e-3, abs=1e-6)) for at, loss in enumerate(losses)
    ]
    guesses = [
        (model(torch.tensor([ids])).logits[0, :-1].argmax(-1), torch.tensor(labels[1:])) for ids, labels in samples
    ]
    expected["eval_token_accuracy"] = torch.cat([(a == b)[b != -100] for a, b in guesses]).float().mean().item()
    expected["eval_loss"] = reference_loss(model, samples).item()
    assert read_lines(tmp_path / "metrics.jsonl") == [pytest.approx({"step": 0} | expected, rel=1e-5)]
    assert metrics(folder)[1][-1] == pytest.approx({"step": 60} | expected, rel=1e-5)
    assert not (tmp_path / "model").exists() and not (tmp_path / "checkpoints").exists()

    for page in (tmp_path / "report.html", folder / "report.html"):
        text = page.read_text()
        assert "<b>No</b>" not in text and "<b>No</b>" in html.unescape(text) and "66.7%" in text
        assert "Tool calls right<strong>50.0%" in text
        assert "held.jsonl:4" in text.partition("Wrong answers")[2].partition("highest loss")[0]


def test_a_checkpoint_is_scored_as_its_run_scored_it(tmp_path, learnt):
    folder, held_out = learnt
    for number, model in enumerate([f"export.run={folder}", f"model.name_or_path={folder}/checkpoints/step-00000060"]):
        assert evaluate(tmp_path / str(number), model, held_out).metrics == pytest.approx(
            metrics(folder)[1][-1], rel=1e-5
        )


@pytest.mark.long
def test_an_answer_that_the_limit_cuts_is_wrong(tmp_path, learnt, capsys):
    """The model answers "1x latte", and the limit leaves it just the expected "1x"."""
    folder, _ = learnt
    path = write_lines(tmp_path / "d.jsonl", [chat("A latte, please", "1x")])
    limit = len(tiny_tokenizer().encode("1x"))
    settings = f"dataset.eval_path={path} evaluation.metrics=[exact_match] evaluation.max_new_tokens={limit}"
    [record] = evaluate(tmp_path / "out", f"model.name_or_path={folder}/model", settings).records
    assert (record["generated"], record["stopped"], record["exact_match"]) == ("1x", False, 0)
    assert f"The longest takes {limit + 1} tokens" in capsys.readouterr().err


def test_a_run_ends_by_saying_its_metrics_before_and_after(tmp_path, learnt, capsys):
    folder, held_out = learnt
    train(tmp_path, f"model.name_or_path={folder}/model dataset.path={folder}/train.jsonl optimizer.lr=1", held_out)
    assert "On held-out data:\n  Exact match: 66.7% at step 0; 0.0% at step 1\n" in capsys.readouterr().out


def test_without_held_out_data_the_source_is_scored_and_its_records_keep_their_places(tmp_path, qwen):
    path = write_lines(tmp_path / "d.jsonl", [chat("none"), *HELD_OUT[1:4]])
    for number, source in enumerate(
        [f"dataset=chat dataset.path={path} dataset.shuffle_seed=3", f"dataset.eval_path={path}"]
    ):
        records = evaluate(tmp_path / str(number), f"model.name_or_path={qwen}", source).records
        assert [(line["record"], line["origin"]) for line in records] == [(at, f"{path}:{at + 1}") for at in (1, 2, 3)]
    with pytest.raises(UserError, match="would be overwritten"):
        evaluate(tmp_path / "0", f"model.name_or_path={qwen}", source)


@pytest.mark.long
def test_each_pair_of_a_dpo_run_has_its_own_loss(tmp_path, qwen):
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": p, "chosen": " a", "rejected": " bb"} for p in ("Q", "Zq")])
    data = f"dataset=preference objective=dpo dataset.path={path} dataset.eval_path={path}"
    train(tmp_path, f"model.name_or_path={qwen} lora.rank=2 optimizer.lr=1e-2", data)
    result = evaluate(tmp_path / "scored", f"export.run={tmp_path}", data)
    assert result.eval_loss == pytest.approx(metrics(tmp_path)[1][-1]["eval_loss"]) and result.eval_loss < math.log(2)
    assert sum(line["loss"] for line in result.records) / 2 == pytest.approx(result.eval_loss)
    for page in (tmp_path / "report.html", tmp_path / "scored" / "report.html"):
        text = page.read_text()
        assert (
            "reward accuracy<strong>" in text and "Chosen</b><pre>a&lt;" in text and "Rejected</b><pre>bb&lt;" in text
        )


@pytest.mark.parametrize(
    "family",
    [
        *FAMILIES,
        "qwen3_5",
        *(pytest.param(name, marks=pytest.mark.long) for name in OTHER_FAMILIES | SHRUNK if name not in LEFT_OUT),
    ],
)
@pytest.mark.quick_every(3)
def test_a_batch_generates_what_each_prompt_does_alone(tmp_path, family):
    setup = Setup.of(resolved(f"model.name_or_path={save_tiny(tmp_path, family)}"))
    layout = fitted(setup.execution, setup.model, longest=64).layout
    stock, engine = tiny_model(family).eval(), engine_on_one_rank(tiny_model(family), f"collator={layout}")
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": 1, "pad_token_id": 0}
    for common in ([], list(range(60, 93))):
        prompts = [[*common, *range(first, first + size)] for first, size in ((20, 23), (20, 3), (30, 11), (40, 11))]
        alone = [stock.generate(torch.tensor([ids]), **settings)[0, len(ids) :].tolist() for ids in prompts]
        assert engine.generator.generate(prompts, Sampling(6, [1]), batch_size=4) == alone


@pytest.mark.long
def test_ranks_with_unequal_batches_share_a_prefix_and_keep_in_step(tmp_path):
    rows = [chat("Z" * size, "a", system="Qz" * 40) for size in (1, 2, 3, 5, 9)]
    settings = f"""model.name_or_path={save_tiny(tmp_path / "base", "qwen3_moe")} evaluation.metrics=[exact_match]
        dataset.eval_path={write_lines(tmp_path / "d.jsonl", rows)}"""
    layouts = "collator=bshd", "parallel.dp=2 parallel.shard=true parallel.ep=2 evaluation.batch_size=2"
    alone, shared = (evaluate(tmp_path / str(at), settings, layout).records for at, layout in enumerate(layouts))
    assert [line["generated"] for line in shared] == [line["generated"] for line in alone]


@pytest.mark.parametrize(
    "inherited",
    [{"no_repeat_ngram_size": 1}, {"repetition_penalty": 9.0}, {"suppress_tokens": [7]}, {"do_sample": True}],
)
def test_the_bases_generation_config_plays_no_part(inherited):
    """The head's bias makes token 7 the first choice at every position."""
    model = tiny_model("llama")
    model.lm_head.bias = torch.nn.Parameter(4.0 * (torch.arange(512) == 7))
    model.generation_config.update(**inherited)
    assert engine_on_one_rank(model).generator.generate([[7, 8]], Sampling(6), batch_size=1) == [[7] * 6]
    assert {key: getattr(model.generation_config, key) for key in inherited} == inherited


def test_sampled_tokens_follow_the_models_distribution_at_that_temperature():
    model = tiny_model("llama")
    expected = (model(torch.tensor([[7, 8]])).logits[0, -1] / 0.2).softmax(-1)
    torch.manual_seed(0)
    found = engine_on_one_rank(model).generator.generate([[7, 8]] * 2000, Sampling(1, temperature=0.2), 2000)
    assert 0.1 < expected.max() < 0.9
    torch.testing.assert_close(
        torch.tensor(found).flatten().bincount(minlength=512) / 2000, expected, atol=0.03, rtol=0
    )


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_prompts_common_prefix_is_computed_once():
    engine, seen = engine_on_one_rank(tiny_model("llama")), []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    engine.generator.generate([[*range(60, 160), last] for last in (1, 2, 3)], Sampling(1), batch_size=4)
    assert sum(seen) == 100 + 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("evaluation.metrics=[accuracy]", "no metric accuracy"),
        ("evaluation.metrics=[tool_call]", "No held-out answer has a tool call"),
        ("evaluation.metrics=[exact_match] evaluation.pattern=zzz", r"finds nothing .*orders.jsonl:\d"),
        ("evaluation.monitor=exact_match", "does not measure"),
        ("evaluation.records=4", "Set evaluation.metrics"),
        ("evaluation.patience=2", "train.eval_every"),
        ("evaluation.metrics=[exact_match] objective=prefix_lm", "bidirectionally"),
        ("export.run=x", "for app.export"),
    ],
)
def test_a_mistake_is_refused_before_any_step(tmp_path, qwen, settings, message):
    with pytest.raises(UserError, match=message):
        api.train([f"output_dir={tmp_path}", f"model.name_or_path={qwen}", "dataset.max_records=4", *settings.split()])
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_run_is_saved_when_the_users_metric_fails(tmp_path, learnt):
    folder, _ = learnt
    data = f"dataset=chat dataset.path={folder}/held.jsonl dataset.eval_path={folder}/train.jsonl"
    with pytest.raises(UserError, match=r"fussy raised ZeroDivisionError.*scores.py:7.* on .*train.jsonl:\d"):
        train(
            tmp_path,
            f"model.name_or_path={folder}/model optimizer.lr=1",
            data,
            f"evaluation.metrics=[{folder}/scores.py:fussy]",
        )
    assert (tmp_path / "checkpoints" / "step-00000001").exists()
