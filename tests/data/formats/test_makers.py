"""Gemini's, Bedrock's and ms-swift's records give the samples of their OpenAI form, and dotted names reach inside."""

import json

import pytest

from app.config import Columns, DatasetKind
from app.messages import UserError
from tests.helpers import chat, template

PAIRS, COMPLETIONS = {"kind": DatasetKind.preference}, {"kind": DatasetKind.prompt_completion}
SCHEMA = {"type": "object", "properties": {"type": {"type": "array", "items": {"type": "string", "enum": ["STRING"]}}}}
CAPITALS = {
    "type": "OBJECT",
    "properties": {"type": {"type": "ARRAY", "items": {"type": "STRING", "enum": ["STRING"]}}},
}
TIDE = {"name": "tide", "description": "High water."}
GIVEN, RESULT = {"type": ["spring"]}, {"at": "06:12"}
OPENAI = {
    "tools": [{"type": "function", "function": TIDE | {"parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"id": "t", "name": "tide", "arguments": GIVEN}]},
        {"role": "tool", "tool_call_id": "t", "content": json.dumps(RESULT)},
        {"role": "assistant", "content": "A"},
    ],
}


def gemini(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def bedrock(role, *parts):
    return {"role": role, "content": gemini(role, *parts)["parts"]}


THOUGHT = {"text": "Hm.", "thought": True}
FORMS = {
    "gemini": {
        "systemInstruction": gemini("user", "S"),
        "tools": [{"functionDeclarations": [TIDE | {"parameters": CAPITALS}]}],
        "contents": [
            gemini("user", "Q"),
            gemini("model", THOUGHT, {"functionCall": {"name": "tide", "args": GIVEN}, "thoughtSignature": "x"}),
            {"parts": [{"functionResponse": {"name": "tide", "response": RESULT}}]},
            gemini("model", "A"),
        ],
    },
    "gemini's SDK": {
        "system_instruction": "S",
        "tools": [{"google_search": None, "function_declarations": [TIDE | {"parameters_json_schema": SCHEMA}]}],
        "contents": [
            {"role": None, "parts": {"text": "Q", "inline_data": None}},
            gemini("model", THOUGHT, {"text": None, "function_call": {"id": "t", "name": "tide", "args": GIVEN}}),
            gemini("tool", {"function_response": {"id": "t", "name": "tide", "response": RESULT}}),
            gemini("model", "A", {"thought_signature": "x"}),
        ],
    },
    "bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}, {"cachePoint": {"type": "default"}}],
        "toolConfig": {"tools": [{"toolSpec": TIDE | {"inputSchema": {"json": SCHEMA}}}, {"cachePoint": {}}]},
        "messages": [
            bedrock("user", {"guardContent": {"text": {"text": "Q"}}}),
            bedrock(
                "assistant",
                {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}},
                {"toolUse": {"toolUseId": "t", "name": "tide", "input": GIVEN}},
            ),
            bedrock("user", {"toolResult": {"toolUseId": "t", "content": [{"json": RESULT}], "status": "success"}}),
            bedrock("assistant", {"citationsContent": {"content": [{"text": "A"}]}}),
        ],
    },
    "ms-swift": {
        "tools": json.dumps(OPENAI["tools"]),
        "messages": [
            *OPENAI["messages"][:2],
            {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n"},
            {"role": "tool_call", "content": json.dumps({"name": "tide", "arguments": GIVEN})},
            {"role": "tool_response", "content": json.dumps(RESULT)},
            {"role": "assistant", "content": "A"},
        ],
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_a_tool_exchange_gives_the_samples_of_its_openai_form(masks, form):
    reasoning = r"('<think>\n' + m.reasoning + '\n</think>\n\n' if m.reasoning else '')"
    writes_all = template("appending").replace("m.content }}", f"{reasoning} + m.content }}}}")
    [expected] = masks(OPENAI, chat_template=writes_all)
    assert "«<think>\nHm.\n</think>\n\n<tool_call>tide" in expected
    assert masks(FORMS[form], chat_template=writes_all) == [expected] and set(masks.issues) <= {"BOOKKEEPING"}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "conversation": [{"human": "p", "assistant": "b"}, {"human": "q", "assistant": "a"}]},
        {"system": "S", "history": [["p", "b"]], "query": "q", "response": "a"},
    ],
)
def test_ms_swifts_other_forms(masks, row):
    assert masks(chat("p", "b", "q", "a", system="S")) == masks(row) and masks.issues == {}


ASKED = chat("p", "b", "q", system="S")["messages"]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Yes", "No"))
GEMINI_PAIR = {
    "system_instruction": {"parts": [{"text": "S"}]},
    "contents": [gemini("user", "p"), gemini("model", "b"), gemini("user", "q")],
    "completions": [{"score": score, "completion": gemini("model", text)} for score, text in enumerate(["No", "Yes"])],
}
CANDIDATES = [
    {"content": [{"text": text}], "preferenceLabel": label}
    for text, label in [("No", "non-preferred"), ("Yes", "preferred")]
]
BEDROCK_PAIR = {"messages": [*ASKED, {"role": "assistant", "candidates": CANDIDATES}]}
WHOLE_SIDES = {"messages": ASKED + GOOD, "rejected_messages": ASKED + BAD}


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (WHOLE_SIDES, {}),
        (WHOLE_SIDES, {"chosen": "messages", "rejected": "rejected_messages"}),
        ({"messages": ASKED + GOOD, "rejected_messages": BAD}, {}),
        ({"messages": ASKED + GOOD, "rejected_response": "No"}, {}),
        ({"messages": ASKED + GOOD, "worse": "No"}, {"rejected": "worse"}),
        ({"system": "S", "history": [["p", "b"]], "query": "q", "response": "Yes", "rejected_response": "No"}, {}),
        (GEMINI_PAIR, {}),
        (BEDROCK_PAIR, {}),
        (
            {"input": {"turns": ASKED}, "both": ["Yes", "No"]},
            {"prompt": "input.turns", "chosen": "both.0", "rejected": "both.-1"},
        ),
    ],
)
def test_a_pair_gives_the_samples_of_its_explicit_form(masks, row, columns):
    expected = masks({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, **PAIRS)
    assert masks(row, columns=Columns(**columns), **PAIRS) == expected and masks.issues == {}


def test_sides_that_differ_in_a_call_are_scored_with_the_text_before_it(masks):
    def side(name):
        return [*chat("q", "Looking.")["messages"], {"role": "tool_call", "content": json.dumps({"name": name})}]

    row = {
        "messages": side("f"),
        "rejected_messages": side("g"),
        "tools": [{"name": "f"}],
        "rejected_tools": [{"name": "g"}],
    }
    for name, sample in zip("fg", masks(row, **PAIRS), strict=True):
        assert (
            sample.endswith(f"«Looking.<tool_call>{name} {{}}</tool_call><|im_end|>»") and f'"name": "{name}"' in sample
        )


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({"contents": [gemini("user", {"fileData": {"fileUri": "x"}})]}, {}, "part of type 'fileData'"),
        ({"messages": [bedrock("user", {"audio": {"format": "wav"}})]}, {}, "part of type 'audio'"),
        ({"messages": [bedrock("user", {"toolResult": {"content": [{"video": {}}]}})]}, {}, "part of type 'video'"),
        (chat("q", "a") | {"tools": [{"googleSearch": {}}]}, {}, "`googleSearch` runs inside its maker's API"),
        (GEMINI_PAIR, {}, "Add dataset=preference objective=dpo"),
        (BEDROCK_PAIR, {}, "Add dataset=preference objective=dpo"),
        (GEMINI_PAIR | {"completions": GEMINI_PAIR["completions"][:1] * 2}, PAIRS, "two different numbers"),
        ({"messages": [*ASKED, {"role": "assistant", "candidates": CANDIDATES * 2}]}, PAIRS, "4 `candidates`"),
        ({"messages": ASKED, "rejected_response": "No"}, PAIRS, "does not end with an answer"),
        (WHOLE_SIDES | {"rejected_images": ["x.png"]}, PAIRS, "the model reads none"),
        ({"messages": ASKED, "chosen": "Yes"}, PAIRS, "no `rejected`.*dataset.columns.rejected=NAME"),
        ({"log": {"turns": []}}, {"columns": Columns(messages="log.turn")}, "no `log.turn`, only: log.turns"),
    ],
)
def test_a_refusal_gives_its_true_cause(masks, row, settings, cause):
    with pytest.raises(UserError, match=cause):
        masks(row, **settings)


def test_what_a_makers_record_holds_beside_its_text_is_named(masks):
    redacted = bedrock("assistant", {"reasoningContent": {"redactedContent": "x"}}, "a")
    masks({"messages": [bedrock("user", "q"), redacted], "rejected_response": "z"})
    assert "`redactedContent` is not read" in masks.said and "add dataset=preference objective=dpo" in masks.said


@pytest.mark.parametrize(
    "row",
    [
        {"info": {"Answer": "a", "persona": "S", "hint": "h"}},
        {"info": json.dumps({"answer": "a", "persona": "S", "hint": "h"})},
        {"info.answer": "a", "info.persona": "S", "info.hint": "h"},
    ],
)
def test_any_column_takes_a_dotted_name(masks, row):
    expected = masks(chat("q", "a", system="S"))
    columns = Columns(prompt="asked.0.text", completion="info.answer", system="info.persona")
    assert masks(row | {"asked": [{"text": "q"}]}, columns=columns, as_chat=True, **COMPLETIONS) == expected
    assert masks.issues == {"UNREAD": 1} and "column `info.hint` is not read" in masks.said
