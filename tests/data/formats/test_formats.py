import json

import pytest

from app.config import AlpacaWording, Columns, DatasetKind, Overlong, TrainOn
from app.messages import UserError
from tests.helpers import chat, tiny_tokenizer

PLAIN, ALPACA = {"kind": DatasetKind.prompt_completion}, {"kind": DatasetKind.alpaca}
TOOL = {"name": "look", "parameters": {"type": "object"}}
CALL = {"name": "look", "arguments": {"x": 1}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


OPENAI = {
    "messages": [
        turn("system", "s"),
        turn("user", "q"),
        turn("assistant", None, tool_calls=[{"id": "c", "type": "function", "function": CALL}]),
        turn("tool", "r", tool_call_id="c"),
        turn("assistant", "a"),
    ],
    "tools": [{"type": "function", "function": TOOL}],
}
SAME_AS_OPENAI = {
    "legacy functions": {
        "messages": [
            turn("system", "s"),
            turn("user", "q"),
            {"role": "assistant", "function_call": {"name": "look", "arguments": '{"x":1}'}},
            turn("function", "r", name="look"),
            turn("assistant", "a"),
        ],
        "functions": [TOOL],
    },
    "sharegpt": {
        "conversations": [
            {"from": role, "value": value}
            for role, value in [("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "r"), ("gpt", "a")]
        ],
        "system": "s",
        "tools": json.dumps([TOOL]),
    },
    "typed parts, in another case": {
        "Messages": [
            {"Role": "System", "Content": [{"type": "text", "text": "s"}]},
            turn("USER", [{"type": "text", "value": "q"}]),
            turn("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}]),
            turn("tool", [{"type": "text", "text": "r"}]),
            turn("assistant", [{"type": "text", "text": ""}, {"type": "text", "text": "a"}], tool_calls=None),
        ],
        "Tools": [TOOL],
    },
}


@pytest.mark.parametrize("name", SAME_AS_OPENAI)
def test_chat_formats_give_the_same_sample(masks, name):
    expected, found = masks(OPENAI, SAME_AS_OPENAI[name])
    assert found == expected
    assert '«<tool_call>look {"x": 1}</tool_call><|im_end|>»' in found and '"name": "look"' in found


@pytest.mark.parametrize(
    ("wraps", "prompt", "completion", "expected"),
    [
        (None, "Q:", " a", "Q:« a<|im_end|>»"),
        ("<s> $A", "Q:", " a", "<s>Q:« a<|im_end|>»"),
        ("<s> $A <|im_end|>", "<s>Q:", " a<|im_end|>", "<s>Q:« a<|im_end|>»"),
        (None, "Q: ", 42, "Q: «42<|im_end|>»"),
    ],
)
def test_a_plain_completion_gets_one_bos_at_most_and_exactly_one_eos(masks, wraps, prompt, completion, expected):
    tokenizer = tiny_tokenizer(None, wraps=wraps)
    assert masks({"prompt": prompt, "completion": completion}, tokenizer=tokenizer, **PLAIN) == [expected]
    assert masks.data.train.stop_ids == [tokenizer.eos_token_id] == [tokenizer.pad_token_id]


def test_a_template_that_plain_text_skips_is_reported(masks):
    assert masks({"prompt": "Q", "completion": "z"}, chat_template="{{ messages }}", **PLAIN) == ["Q«z<|im_end|>»"]
    assert masks.issues == {"NO_TEMPLATE": 1}


def test_a_cut_completion_gets_no_eos(masks):
    row = {"prompt": "Q", "completion": "zzzzzz"}
    assert masks(row, max_length=4, overlong=Overlong.truncate, **PLAIN) == ["Q«zzz»"]


def test_train_on_applies_to_plain_completions(masks):
    row, train_on = {"prompt": "QZ", "completion": "<think>r</think>a"}, TrainOn(prompts=True, reasoning=False)
    assert masks(row, train_on=train_on, **PLAIN) == ["Q«Z»<think>r</think>«a<|im_end|>»"]


def test_columns_and_as_chat(masks):
    columns = Columns(prompt="question", completion="answer")
    assert masks({"question": "q", "answer": "a"}, columns=columns, as_chat=True, **PLAIN) == masks(chat("q", "a"))


def test_only_the_completion_of_a_conversational_pair_is_trained(masks):
    row = {"prompt": chat("q1", "a1", "q2")["messages"], "completion": [turn("assistant", "a2")]}
    assert masks(row, **PLAIN) == masks(chat("q1", {"content": "a1", "weight": 0}, "q2", "a2"))


def test_alpaca(masks):
    rows = [{"instruction": "do {input}", "output": "o"} | extra for extra in ({"input": "i"}, {"input": " "}, {})]
    wording = AlpacaWording(with_input="{instruction}|{input}>", without_input="{instruction}>")
    expected = ["do {input}|i>«o<|im_end|>»"] + ["do {input}>«o<|im_end|>»"] * 2
    assert masks(*rows, alpaca=wording, **ALPACA) == expected
    assert masks(*rows[:2], as_chat=True, **ALPACA) == masks(chat("do {input}\n\ni", "o"), chat("do {input}", "o"))
    with_history = rows[2] | {"history": [["q", "a"]], "system": "s"}
    assert masks(with_history, as_chat=True, **ALPACA) == masks(chat("q", "a", "do {input}", "o", system="s"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"dialog": []}, "no `messages`, only: dialog.*dataset.columns.messages=NAME"),
        ({"prompt": "q", "completion": "a"}, "Add dataset=prompt_completion"),
        ({"instruction": "q", "output": "a"}, "Add dataset=alpaca"),
        ({"messages": None}, "`messages` is null"),
        ({"messages": [turn("narrator", "x")]}, "message 1 .* role 'narrator'"),
        ({"messages": [{"role": "user", "text": "x"}]}, "no `content`"),
        (chat({"content": [{"type": "image_url", "image_url": "x"}]}, "a"), "the model reads none"),
        (chat("q", "a") | {"videos": ["x.mp4"]}, "`videos`"),
        (chat("q", "a") | {"images": ["x.png"]}, "`images`"),
        (chat("q", {"content": "a", "weight": -0.5}), "weight is -0.5"),
        (chat("q", {"content": "a", "loss": 0.5}), "loss is 0.5"),
        (chat("q", "a") | {"sample_weight": float("nan")}, "weight is nan"),
        (chat("q", {"tool_calls": [{"name": "f", "arguments": "{oops"}]}), "argument list of f is not valid JSON"),
        (chat("q\ud83d", "a"), "U\\+D83D"),
        (chat("q") | {"chosen": "a"}, "preference pair"),
        (chat("q", "a") | {"template_kwargs": {"chat_template": "x"}}, "cannot set `chat_template`"),
    ],
)
def test_a_bad_record_names_its_line_and_can_be_skipped(masks, row, message):
    good = chat("q", "a")
    with pytest.raises(UserError, match=f"data.jsonl:2: .*{message}"):
        masks(good, row)
    assert len(masks(good, row, good, skip_bad_records=True)) == 2
    assert masks.issues == {"BAD_RECORD": 1}


def test_drops_and_doubtful_records_are_counted_and_printed(masks, capsys):
    assert len(masks(chat("q"), chat(" ", ""), chat("q", "a") | {"label": False})) == 2
    assert masks.issues == {"NO_ANSWER": 1, "EMPTY_ANSWER": 1, "EMPTY_PROMPT": 1, "UNDESIRABLE": 1}
    assert "1 x record dropped: it has no tokens to train on" in capsys.readouterr().err
