"""app.chat, on a tiny model, and how it shows an answer that is still growing."""

import signal
from unittest import mock

import pytest
from transformers import AutoProcessor

from app.api import UserError
from app.config import DatasetConfig
from app.data.chat.replies import ReplyReader
from app.data.record import Message, ToolCall
from app.generation.display import Display
from app.generation.encoding import AnswerReader
from app.generation.sampler import LocalSampler
from app.messages import printable
from tests.generation.sampling import Stock, asked, converse, stopping_model
from tests.helpers import chat, save_tiny, tiny_tokenizer
from tests.vision import picture, save_tiny_vision

GREEDY = ("generation.temperature=0", "generation.max_new_tokens=8")


def shown(*answers):
    return "".join(f"{printable(answer.strip())}\n" for answer in answers)


@pytest.fixture
def prompts():
    """The text of each prompt that the model is given."""
    texts, stream = [], LocalSampler.stream

    def noted(self, request, *others):
        texts.append(request.tokenized.text)
        return stream(self, request, *others)

    with mock.patch.object(LocalSampler, "stream", noted):
        yield texts


def test_a_chat_keeps_its_history_and_obeys_its_commands(tmp_path, capsys, prompts):
    model = stopping_model(tmp_path)
    lines = [
        "Tea?",
        "",
        "/system Be brief.",
        "And soup",
        "/nothing",
        "/image absent.png",
        "/reset",
        "//etc",
        "/quit",
        "No",
    ]
    with pytest.raises(UserError, match="2 line"):
        converse(lines, f"model.name_or_path={model}", *GREEDY)
    said, stock = capsys.readouterr(), Stock(model)
    first = stock.answer(asked("Tea?")["messages"], 8)
    turns = [chat("Tea?"), chat("Tea?", first, "And soup", system="Be brief."), chat("/etc", system="Be brief.")]
    assert prompts == [stock.tokenizer.decode(stock.prompt(own["messages"])["input_ids"][0]) for own in turns]
    assert said.out == shown(*(stock.answer(own["messages"], 8) for own in turns))
    assert "there is no command /nothing" in said.err and "absent.png: there is no file" in said.err


def test_ctrl_c_ends_an_answer_and_not_the_chat(tmp_path, capsys, prompts):
    model, so_far = save_tiny(tmp_path, chat="appending"), AnswerReader.so_far

    def interrupted(self, request, ids):
        if request.number == 0 and len(ids) == 4:
            signal.raise_signal(signal.SIGINT)
        return so_far(self, request, ids)

    with mock.patch.object(AnswerReader, "so_far", interrupted):
        converse(["Tea?", "Soup"], f"model.name_or_path={model}", *GREEDY)
    said, stock = capsys.readouterr(), Stock(model)
    begun = stock.answer(asked("Tea?")["messages"], 3).rstrip("\ufffd")
    assert said.out == shown(begun, stock.answer(chat("Tea?", begun, "Soup")["messages"], 8))
    assert "was interrupted" in said.err and "cut short" in said.err


def test_without_a_template_each_line_is_a_plain_prompt(tmp_path, capsys, prompts):
    converse(["Tea is", "Soup is"], f"model.name_or_path={save_tiny(tmp_path, chat=None)}", *GREEDY)
    assert prompts == ["Tea is", "Soup is"] and "plain text" in capsys.readouterr().err


@pytest.mark.long
def test_an_image_goes_with_the_next_turn(tmp_path, capsys):
    model, image = save_tiny_vision(tmp_path / "model", "qwen3_vl"), picture(0, 32, 32)
    image.save(tmp_path / "a cup.png")
    converse([f"/image {tmp_path}/a cup.png", "What?"], f"model.name_or_path={model}", *GREEDY)
    processor, parts = AutoProcessor.from_pretrained(model), [{"type": "image"}, {"type": "text", "text": "What?"}]
    text = processor.apply_chat_template(asked(parts)["messages"], add_generation_prompt=True)
    expected = Stock(model).greedy(processor(text=[text], images=[[image]], return_tensors="pt"), 8)[0]
    assert capsys.readouterr().out == shown(expected)


CALL = '<tool_call>pour {"cups": 2}</tool_call>'


@pytest.mark.parametrize(
    ("reply", "message", "output"),
    [
        (" a < b\x1b]0;x\x07\r\x9b", Message("assistant", " a < b\x1b]0;x\x07\r\x9b"), "a < b\\x1b]0;x\\x07\\r\\x9b\n"),
        ("<think>\nHm.\n</think>\n\nYes", Message("assistant", "Yes", "Hm."), "[reasoning]\nHm.\n[answer]\nYes\n"),
        ("<think>Hm", Message("assistant", "", "Hm"), "[reasoning]\nHm\n"),
        (
            f"Now. {CALL}",
            Message("assistant", "Now.", "", (ToolCall("pour", {"cups": 2}),)),
            'Now.\n[tool call] pour {"cups": 2}\n',
        ),
        (f"Now. {CALL[:19]}", Message("assistant", f"Now. {CALL[:19]}"), f"Now. {CALL[:19]}\n"),
    ],
)
def test_an_answer_that_comes_a_letter_at_a_time_is_shown_once_with_its_parts_apart(capsys, reply, message, output):
    reader, display = ReplyReader(tiny_tokenizer("appending"), DatasetConfig(), [2]), Display()
    for end in range(len(reply) + 1):
        display(reader.message_so_far(reply[:end], ""))
    assert reader.message(reply, "") == message
    display(message)
    display.close()
    assert capsys.readouterr().out == output
