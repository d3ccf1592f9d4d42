"""What data preparation would lose is refused, or shown with the greatest loss first."""

import itertools

import pytest

from app import preview
from app.config import DatasetConfig, DatasetKind, Overlong, Rendering, TrainOn
from app.config.sources import DataSources
from app.data.prepare import prepare_data, require_trainable
from app.messages import UserError
from app.report.audit import histogram, whole_lengths
from tests.helpers import chat, configure, load, tiny_tokenizer, write_lines

STREAM = {"streaming": True, "shuffle_buffer": 4}
CALL = {"tool_calls": [{"name": "f"}]}
NO_CALLS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
NO_CALLS += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
WAYS_OUT = "cannot write the tool calls.*calls.jsonl:.*\n.*dataset.chat_template.*dataset.train_on.tool_calls=false"


@pytest.mark.parametrize("streaming", [False, True])
def test_calls_that_the_template_cannot_write_are_refused_in_any_source(tmp_path, streaming):
    files = {"plain": [chat("q", "a")], "calls": [chat("q", "a"), chat("q", CALL)]}
    blend = {
        name: {"path": str(write_lines(tmp_path / f"{name}.jsonl", rows)), "weight": 1} for name, rows in files.items()
    }

    def data(**settings):
        config = DatasetConfig(blend=blend, **settings | (STREAM if streaming else {}))
        return prepare_data(DataSources.of(config), tiny_tokenizer())

    with pytest.raises(UserError, match=WAYS_OUT):
        require_trainable(data(chat_template=NO_CALLS))
    require_trainable(data())
    require_trainable(without := data(chat_template=NO_CALLS, train_on=TrainOn(tool_calls=False)))
    assert "LOST_CONTEXT_CALLS" in without.inspected.issue_counts.counts


def test_a_stream_stops_at_later_calls_that_the_template_cannot_write(tmp_path):
    path = write_lines(tmp_path / "calls.jsonl", [chat("q", "a")] * 9 + [chat("q", CALL | {"content": "a"})])
    data = load(path, chat_template=NO_CALLS, **STREAM)
    assert len(list(data.records())) == 10
    require_trainable(data)
    buffers = data.train.buffers(4, seed=None)
    assert len(list(itertools.islice(buffers, 2))) == 2
    with pytest.raises(UserError, match=WAYS_OUT):
        next(buffers)


def test_a_pair_that_differs_only_in_unwritten_calls_is_refused(tmp_path):
    sides = [[{"role": "assistant", "content": "a", "tool_calls": [{"name": name}]}] for name in "fg"]
    rows = [{"prompt": "q", "chosen": chosen, "rejected": rejected} for chosen, rejected in (sides, "ab")]
    data = load(write_lines(tmp_path / "calls.jsonl", rows), kind=DatasetKind.preference, chat_template=NO_CALLS)
    with pytest.raises(UserError, match=WAYS_OUT):
        require_trainable(data)


def test_calls_that_are_only_context_are_counted_when_the_template_drops_them(masks):
    masks(chat("q", CALL | {"weight": 0}, "r", "a"), chat_template=NO_CALLS)
    assert masks.issues["LOST_CONTEXT_CALLS"] == 1


CHATS = [chat("q", "a"), chat("q" * 99, "a"), chat("q", "a", "r" * 60, "b", "s", "c", "t", "d" * 30)]


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (CHATS, {}),
        (CHATS, {"overlong": Overlong.truncate}),
        (CHATS, {"overlong": Overlong.truncate_left}),
        (CHATS, {"rendering": Rendering.single}),
        (
            [{"prompt": "q", "chosen": "a" * size, "rejected": "b"} for size in (3, 99)],
            {"kind": DatasetKind.preference},
        ),
        ([{"text": "q" * size} for size in (3, 99)], {"kind": DatasetKind.text}),
        ([{"text": "q" * size} for size in (3, 99)], {"kind": DatasetKind.text, "overlong": Overlong.truncate}),
    ],
)
def test_the_histogram_has_the_lengths_that_the_samples_have_without_a_limit(tmp_path, rows, settings):
    path = write_lines(tmp_path / "d.jsonl", rows)
    limited, whole = (load(path, max_length=limit, **settings).train for limit in (40, 4000))
    assert limited.longest <= 40 < whole.longest
    assert sorted(whole_lengths(limited)) == sorted(whole.lengths) and histogram(limited) == histogram(whole)


def test_the_warning_that_loses_the_most_comes_first(tmp_path):
    rows = [chat("", "a") | {"gist": "g"}] * 9 + [{"messages": 1}] + [chat("q" * 99, "a")] * 3
    held_out = str(write_lines(tmp_path / "held.jsonl", [chat("q", "a")] + [chat("q")] * 2))
    data = load(write_lines(tmp_path / "d.jsonl", rows), max_length=40, skip_bad_records=True, eval_path=held_out)
    expected = ["3 x record dropped", "Held out: 2 x record dropped", "1 x bad record", "`gist`", "empty prompt"]
    assert all(words in warning for words, warning in zip(expected, data.warnings(), strict=True))


def test_the_form_of_plain_prompts_is_said_only_for_a_chat_model(tmp_path):
    path, kind = write_lines(tmp_path / "d.jsonl", [{"prompt": "q", "completion": "a"}]), DatasetKind.prompt_completion
    for streaming in (False, True):
        form = load(path, kind=kind, streaming=streaming).prompt_form
        assert "without the chat template" in form and "dataset.as_chat=true" in form
    assert "through the chat template" in load(path, kind=kind, as_chat=True).prompt_form
    assert load(path, tiny_tokenizer(None), kind=kind).prompt_form is None
    assert load(write_lines(path, [chat("q", "a")])).prompt_form is None


@pytest.mark.long
def test_the_preview_shows_the_prompt_form_and_the_dropped_samples(tmp_path, qwen, capsys):
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "q" * size, "completion": "a"} for size in (1, 97)])
    settings = f"model.name_or_path={qwen} dataset=prompt_completion dataset.path={path} dataset.max_length=20"
    preview.main(configure(*settings.split(), f"preview.html={tmp_path / 'page.html'}"))
    terminal = " ".join(capsys.readouterr().out.split())
    assert "93 to 99" in terminal
    for view in (terminal, (tmp_path / "page.html").read_text()):
        assert "dataset.as_chat=true" in view and "The longest has 99 tokens" in view
