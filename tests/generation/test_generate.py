"""What app.generate reads, keeps and writes, and how it resumes."""

import json
import os
import signal
import subprocess
import time
from unittest import mock

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from app.api import UserError
from app.config import DatasetKind, Keep
from app.data.record import Completion, Message
from app.generation import journal
from app.generation.base import Answer, Request
from app.generation.selection import kept_lines
from app.generation.summary import Totals
from app.messages import printable
from tests.generation.sampling import QUESTIONS, Stock, answers, asked, converse, generate, stopping_model
from tests.helpers import (
    chat,
    command,
    environment,
    evaluate,
    load,
    marked,
    pairs,
    stock_model,
    tiny_config,
    tiny_tokenizer,
    train,
    write_lines,
)

GREEDY = ("generation.temperature=0", "generation.max_new_tokens=8")
SAMPLED = ("generation.samples=4", "generation.max_new_tokens=8")
LENGTH = """
def length(record, expected, generated):
    assert expected is None
    return len(generated) - record["least"]
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return stopping_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def model(base):
    return f"model.name_or_path={base}"


@pytest.fixture
def length(tmp_path):
    (tmp_path / "reward.py").write_text(LENGTH)
    return f"generation.reward={tmp_path}/reward.py:length"


def scorer(folder, labels=1):
    torch.manual_seed(1)
    config = tiny_config("llama", num_labels=labels, pad_token_id=0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny_tokenizer("forgetful").save_pretrained(folder)
    return folder


USER, EARLIER = asked("Tea?")["messages"], chat("Hi", "Hello", "Tea?")["messages"]
BRIEF = [{"role": "system", "content": "Be brief."}, *USER]
FORMS = {
    "bare chat": ({"messages": EARLIER}, [], EARLIER),
    "answered chat": (chat("Hi", "Hello", "Tea?", "Yes"), [], EARLIER),
    "bare prompt": ({"prompt": "Tea?"}, ["dataset.system=Be brief."], BRIEF),
    "template": ({"drink": "Tea"}, ["dataset.prompt_template={drink}?"], USER),
    "plain": ({"prompt": "Tea?", "completion": "Yes"}, ["dataset=prompt_completion"], "Tea?"),
    "alpaca": ({"instruction": "Tea?"}, ["dataset=alpaca"], "### Instruction:\nTea?\n\n### Response:\n"),
    "pair": ({"prompt": USER, "chosen": "Yes", "rejected": "No"}, ["dataset=preference"], USER),
    "text": ({"text": "Tea is"}, ["dataset=text"], "Tea is"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.quick_every(3)
def test_each_form_of_row_is_prompted_as_it_would_be_trained(tmp_path, base, model, form):
    row, settings, prompt = FORMS[form]
    stock = Stock(base)
    inputs = stock.tokenizer(prompt, return_tensors="pt") if isinstance(prompt, str) else stock.prompt(prompt)
    result = generate(tmp_path, [row | {"id": 7}], model, *GREEDY, *settings)
    [line], expected = result.generations, stock.greedy(inputs, 8)[0]
    assert answers(result) == [expected] and line["id"] == 7 and not line.keys() & {"chosen", "instruction", "text"}
    assert line.get("drink") == row.get("drink")

    kind = DatasetKind.prompt_completion if isinstance(prompt, str) else DatasetKind.chat
    [sample] = pairs(load(result.path, kind=kind).train)
    assert marked(stock.tokenizer, *sample) == f"{stock.tokenizer.decode(inputs['input_ids'][0])}«{expected}<|im_end|>»"


def test_the_best_and_the_pairs_are_chosen_from_all_answers_and_train_as_they_are(tmp_path, model, length, capsys):
    rows = [asked(question, least=at * 3) for at, question in enumerate(QUESTIONS)]
    every, best, paired = (
        generate(tmp_path, rows, model, *SAMPLED, length, f"generation.keep={keep}", f"output_dir={tmp_path / keep}")
        for keep in ("all", "best", "pairs")
    )
    lines = every.generations
    plain = [line for line in lines if "reasoning_content" not in line["messages"][-1]]
    assert [line["reward"] + line["least"] for line in plain] == [len(own["messages"][-1]["content"]) for own in plain]
    groups = [lines[at : at + 4] for at in range(0, len(lines), 4)]
    finished = [[line for line in group if line["finish_reason"] == "stop"] for group in groups]
    tops = [max(own, key=lambda line: line["reward"]) for own in finished if own]
    assert best.generations == [line for line in tops if line["reward"] > 0] and 0 < len(best.generations) < len(tops)
    wanted = [
        (max(line["reward"] for line in own), min(line["reward"] for line in group))
        for own, group in zip(finished, groups, strict=True)
        if own
    ]
    found = [(line["chosen_reward"], line["rejected_reward"]) for line in paired.generations]
    assert found == [(top, bottom) for top, bottom in wanted if top > bottom]

    passing = [sum(line["reward"] > 0 for line in own) for own in finished]
    assert best.summary["pass@1"] == pytest.approx(sum(passing) / 24)
    assert best.summary["pass@4"] == pytest.approx(sum(map(bool, passing)) / 6)
    assert best.summary["cut_share"] == pytest.approx(1 - sum(map(len, finished)) / 24) and best.summary["cut_share"]
    assert f"pass@4 {best.summary['pass@4']:.4f}" in capsys.readouterr().out
    assert len(load(best.path).train) == len(best.generations)
    assert len(load(paired.path, kind=DatasetKind.preference).train) == len(found)


def test_an_answer_that_was_cut_is_never_the_best():
    given = [Answer(Message("assistant", text), text, text != "cut") for text in ("cut", "good", "bad")]

    def kept(rewards, keep):
        return kept_lines(Request(Completion("?", "")), given, rewards, keep, 0.0)

    assert [line["completion"] for line in kept([9, 2, 1], Keep.best)] == ["good"]
    assert kept([9, 0, 0], Keep.best) == kept([9, 1, 1], Keep.pairs) == []
    assert [(line["chosen"], line["rejected"]) for line in kept([0, 2, 0], Keep.pairs)] == [("good", "bad")]
    assert kept([-1, 2, 0], Keep.pairs)[0]["rejected_finish_reason"] == "length"
    summary = Totals.of(given, [9, 2, 0], 0.0, 1).summary()
    assert [summary[f"pass@{k}"] for k in (1, 2, 3)] == pytest.approx([1 / 3, 2 / 3, 1])


def test_a_built_in_metric_compares_with_the_rows_own_answer(tmp_path, base, model):
    stock = Stock(base)
    found = {question: stock.greedy(stock.prompt(asked(question)["messages"]), 30) for question in QUESTIONS}
    question, right = next((key, text) for key, (text, stopped) in found.items() if stopped and text.strip())
    rows = [chat(question, "Another"), chat(question, right)]
    result = generate(tmp_path, rows, model, "generation.temperature=0", "generation.reward=exact_match")
    assert [line["reward"] for line in result.generations] == [0, 1]


def test_a_reward_model_scores_the_conversation_in_its_own_template(tmp_path, model):
    folder = scorer(tmp_path / "scorer")
    result = generate(tmp_path, map(asked, QUESTIONS[:2]), model, *SAMPLED, f"generation.reward={folder}")
    stock, tokenizer = stock_model(folder), tiny_tokenizer("forgetful")
    plain = [line for line in result.generations if "<" not in line["messages"][-1]["content"]]
    expected = [
        stock(**tokenizer.apply_chat_template(line["messages"], return_tensors="pt")).logits.item() for line in plain
    ]
    assert len(set(expected)) >= 4 and [line["reward"] for line in plain] == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
def test_pairs_train_a_reward_model_whose_export_scores_the_next_round(tmp_path, model, length):
    rows, run = [{"prompt": question, "least": 0} for question in QUESTIONS], tmp_path / "run"
    plain = [model, *SAMPLED, "dataset=prompt_completion"]
    paired = generate(tmp_path, rows, *plain, length, "generation.keep=pairs")
    train(run, model, f"dataset=preference dataset.path={paired.path} objective=reward train.max_steps=1")
    scored = generate(
        tmp_path, rows[:2], *plain, f"generation.reward={run / 'model'}", f"output_dir={tmp_path / 'next'}"
    )
    stock, tokenizer = stock_model(run / "model"), tiny_tokenizer()
    lines = [line for line in scored.generations if "<" not in line["completion"]]
    texts = [line["prompt"] + line["completion"] for line in lines]
    expected = [stock(**tokenizer(text, return_tensors="pt")).logits.item() for text in texts]
    assert len(set(expected)) >= 4 and [line["reward"] for line in lines] == pytest.approx(expected, rel=1e-3)
    with pytest.raises(UserError, match="generates no text"):
        generate(tmp_path, rows, f"export.run={run}")


@pytest.mark.long
def test_an_interrupted_job_goes_on_with_no_prompt_lost_or_repeated(tmp_path, model, capsys):
    rows, settings = [*map(asked, QUESTIONS * 2)], [model, *SAMPLED, "generation.batch_size=4"]
    whole = generate(tmp_path, rows, *settings, f"output_dir={tmp_path / 'whole'}")
    save = journal._save

    def failing(folder, progress):
        if progress.done > 5:
            raise KeyboardInterrupt  # the lines are written, and the state is not
        save(folder, progress)

    with mock.patch.object(journal, "_save", failing), pytest.raises(KeyboardInterrupt):
        generate(tmp_path, rows, *settings)
    path = tmp_path / "out" / "generations.jsonl"
    written = path.read_bytes()
    assert 0 < json.loads((path.parent / "generation.json").read_text())["size"] < len(written)
    with pytest.raises(UserError, match=r"another job.*train.seed \(was 0, is 1\)"):
        generate(tmp_path, rows, *settings, "train.seed=1")
    with pytest.raises(UserError, match="another job.*the prompts"):
        generate(tmp_path, rows[::-1], *settings)
    path.write_bytes(written.replace(b"Tea", b"Tee"))
    with pytest.raises(UserError, match="has been changed"):
        generate(tmp_path, rows, *settings)

    path.write_bytes(written + b'{"messages": [{"ro')
    resumed = generate(tmp_path, rows, *settings)
    assert path.read_bytes() == whole.path.read_bytes() and resumed.summary == whole.summary
    with mock.patch("app.training.sampling.build_engine", side_effect=AssertionError):
        assert generate(tmp_path, rows, *settings).summary == whole.summary
    assert "12 of the 12 prompts have their answers already" in capsys.readouterr().out


@pytest.mark.long
def test_the_command_resumes_after_a_kill(tmp_path, model):
    """The reward function holds the job at its seventh prompt, until the test has killed it."""
    (tmp_path / "hold.py").write_text(
        "import os, time\ndef hold(record, expected, generated):\n"
        "    time.sleep(300 * (record['id'] == 6 and 'HOLD' in os.environ))\n    return 1\n"
    )
    rows = [asked("Tea?", id=at) for at in range(9)]
    settings = [model, *SAMPLED, "generation.batch_size=4", f"generation.reward={tmp_path}/hold.py:hold"]
    words = [f"dataset.path={write_lines(tmp_path / 'prompts.jsonl', rows)}", f"output_dir={tmp_path / 'out'}"]
    path = tmp_path / "out" / "generations.jsonl"
    options = {"cwd": tmp_path, "env": environment(HOLD="1"), "start_new_session": True}
    with subprocess.Popen(command("generate", *words, *settings), **options) as job:
        while job.poll() is None and not (path.exists() and path.read_text().count("\n") == 24):
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGKILL)
    assert [line["id"] for line in generate(tmp_path, rows, *settings).generations] == sorted([*range(9)] * 4)


def test_a_file_of_the_users_is_not_overwritten(tmp_path, model):
    (tmp_path / "out").mkdir()
    mine = write_lines(tmp_path / "out" / "generations.jsonl", [{"mine": 1}])
    with pytest.raises(UserError, match="would be overwritten"):
        generate(tmp_path, [asked("Tea?")], model)
    (tmp_path / "out" / "generation.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="has version 2"):
        generate(tmp_path, [asked("Tea?")], model)
    assert mine.read_text() == '{"mine": 1}\n'


def test_what_is_left_out_is_reported(tmp_path, model, capsys):
    rows = [asked("Tea?", note="\x9b\u2028\ud800"), asked("Tea " * 50), {"messages": []}]
    result = generate(
        tmp_path, rows, model, *GREEDY, "dataset.max_length=40", "dataset.skip_bad_records=true", "optimizer.lr=1"
    )
    said = capsys.readouterr()
    assert "1 x prompt left out: it fills dataset.max_length" in said.err and "1 x bad record skipped" in said.err
    assert "not given to the model: note" in said.out and "optimizer.lr has no effect" in said.err
    assert [line["note"] for line in result.generations] == [rows[0]["note"]] and "\x9b" not in result.path.read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("generation.keep=best", "needs rewards"),
        ("generation.keep=pairs generation.reward=json", "generation.samples=4"),
        ("generation.temperature=0 generation.samples=2", "only one answer"),
        ("generation.top_p=0", "above 0"),
        ("generation.concurrency=2", "is for a server"),
        ("generation.server=localhost:1", "a URL such as"),
        ("generation.server=http://me:secret@127.0.0.1:1", "holds a secret"),
        ("evaluation.max_new_tokens=5", "Set generation.max_new_tokens"),
        ("train.dry_run=true", "does not apply to app.generate"),
        ("generation.reward=exact", "no such metric or folder"),
        ("generation.reward=number", "prompts.jsonl:1 has no answer"),
        ("generation.reward={classifier}", "one label.*with 2 labels"),
        ("generation.reward={base}", "one label.*Qwen3ForCausalLM"),
        ("model.name_or_path={classifier}", "generates no text"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(tmp_path, base, model, settings, message):
    classifier = scorer(tmp_path / "classifier", labels=2) if "classifier" in settings else None
    with (
        mock.patch("app.training.sampling.build_engine", side_effect=AssertionError),
        pytest.raises(UserError, match=message),
    ):
        generate(tmp_path, [asked("Tea?")], model, *settings.format(classifier=classifier, base=base).split())


def test_an_evaluation_refuses_the_settings_of_generation(tmp_path, model):
    with pytest.raises(UserError, match="generation.temperature does not apply to app.evaluate"):
        evaluate(tmp_path, model, "generation.temperature=0.5")


@pytest.mark.long
@pytest.mark.parametrize("form", ["chat", "plain"])
def test_a_runs_checkpoint_adapter_and_export_are_prompted_as_it_trained(tmp_path, form, capsys):
    base, run = stopping_model(tmp_path / "base", chat="forgetful"), tmp_path / "run"
    data = write_lines(tmp_path / "train.jsonl", [{"prompt": question, "completion": "Yes"} for question in QUESTIONS])
    settings = [f"model.name_or_path={base}", "dataset=prompt_completion", f"dataset.path={data}", "lora.rank=2"]
    if form == "chat":
        settings += ["dataset.as_chat=true", "dataset.system=Brief", "+dataset.template_kwargs.enable_thinking=false"]
    train(run, *settings, "optimizer.lr=3e-3 train.max_steps=2 train.show_answers=0 export.dtype=fp32")
    stock = Stock(base, PeftModel.from_pretrained(stock_model(base), run / "adapter").merge_and_unload())
    if form == "chat":
        prompts = [stock.prompt(chat(own, system="Brief")["messages"], enable_thinking=False) for own in QUESTIONS]
    else:
        prompts = [stock.tokenizer(question, return_tensors="pt") for question in QUESTIONS]
    expected = [stock.greedy(prompt, 8)[0] for prompt in prompts]
    assert expected != [Stock(base).greedy(prompt, 8)[0] for prompt in prompts]

    places = [f"export.run={run}", *(f"model.name_or_path={run / own}" for own in ("model", "adapter"))]
    for at, place in enumerate(places):
        rows = [{"prompt": question} for question in QUESTIONS]
        assert (
            answers(
                generate(
                    tmp_path,
                    rows,
                    place,
                    *GREEDY,
                    f"train.kernels={'false' if at == 1 else 'null'}",
                    f"output_dir={tmp_path / str(at)}",
                )
            )
            == expected
        )
    capsys.readouterr()
    converse(QUESTIONS[1:2], f"model.name_or_path={run / 'checkpoints' / 'step-00000002'}", *GREEDY)
    assert capsys.readouterr().out == f"{printable(expected[1].strip())}\n"
