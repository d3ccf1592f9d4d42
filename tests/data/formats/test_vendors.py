"""One exchange with a tool, as each API and library writes it, and the other forms that people bring."""

import json

import pytest

from app.config import Columns, DatasetKind, Overlong, TrainOn
from app.messages import UserError
from tests.helpers import ROOT, chat, tiny_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "rain", "description": "Rainfall", "parameters": SCHEMA}
OSLO, RIGA = {"city": "Oslo"}, {"city": "Riga"}
ASK, DONE = {"role": "user", "content": "Wet?"}, {"role": "assistant", "content": "Both."}
EXPECTED = [
    f"<|im_start|>system\nTools: {json.dumps([{'type': 'function', 'function': TOOL}])}<|im_end|>\n"
    "<|im_start|>user\nWet?<|im_end|>\n<|im_start|>assistant\n"
    '«Looking.<tool_call>rain {"city": "Oslo"}</tool_call><tool_call>rain {"city": "Riga"}</tool_call><|im_end|>»\n'
    "<|im_start|>user\n<tool_response>\n4 mm\n</tool_response><|im_end|>\n"
    "<|im_start|>user\n<tool_response>\n9 mm\n</tool_response><|im_end|>\n<|im_start|>assistant\n«Both.<|im_end|>»"
]
CALLS = [("a", OSLO, "4 mm"), ("b", RIGA, "9 mm")]
USES = [{"type": "tool_use", "id": i, "name": "rain", "input": given} for i, given, _ in CALLS]
LANGCHAIN = [
    {"type": "human", "content": "Wet?", "additional_kwargs": {}, "response_metadata": {}},
    {
        "type": "ai",
        "content": [{"type": "text", "text": "Looking."}, *USES],
        "tool_calls": [{"name": "rain", "args": given, "id": i, "type": "tool_call"} for i, given, _ in CALLS],
        "invalid_tool_calls": [],
    },
    *({"type": "tool", "content": result, "tool_call_id": i, "status": "success"} for i, _, result in CALLS),
    {"type": "ai", "content": "Both."},
]
CLASSES = {"human": "HumanMessage", "ai": "AIMessage", "tool": "ToolMessage"}
FORMS = {
    "a message for each call": {
        "tools": [TOOL],
        "messages": [
            ASK,
            {"role": "assistant", "content": "Looking."},
            *({"role": "tool_call", "content": json.dumps({"name": "rain", "arguments": a})} for _, a, _ in CALLS),
            *({"role": "tool_response", "content": result} for *_, result in CALLS),
            DONE,
        ],
    },
    "anthropic": {
        "tools": [{"name": "rain", "description": "Rainfall", "input_schema": SCHEMA}],
        "messages": [
            ASK,
            {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, *USES]},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "a", "content": "4 mm"},
                    {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "9 mm"}]},
                ],
            },
            DONE,
        ],
    },
    "responses": {
        "tools": [{"type": "function", **TOOL}],
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Wet?"}]},
            {"type": "reasoning", "id": "rs", "summary": []},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            *({"type": "function_call", "call_id": i, "name": "rain", "arguments": json.dumps(a)} for i, a, _ in CALLS),
            *({"type": "function_call_output", "call_id": i, "output": result} for i, _, result in CALLS),
        ],
        "output": [DONE | {"status": "completed"}],
    },
    "langchain": {"tools": [TOOL], "messages": LANGCHAIN},
    "langchain's dicts": {"tools": [TOOL], "messages": [{"type": m["type"], "data": m} for m in LANGCHAIN]},
    "langchain's dumps": {
        "tools": [TOOL],
        "messages": [{"lc": 1, "type": "constructor", "id": ["x", CLASSES[m["type"]]], "kwargs": m} for m in LANGCHAIN],
    },
    "langchain, with OpenAI's calls": {
        "tools": [TOOL],
        "messages": [
            LANGCHAIN[0],
            {
                "type": "ai",
                "content": "Looking.",
                "tool_calls": [],
                "additional_kwargs": {
                    "tool_calls": [{"id": i, "function": {"name": "rain", "arguments": a}} for i, a, _ in CALLS]
                },
            },
            *LANGCHAIN[2:],
        ],
    },
}
PAIRS, COMPLETIONS = {"kind": DatasetKind.preference}, {"kind": DatasetKind.prompt_completion}


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return "<|im_end|>\n".join(f"<|im_start|>{role}\n{text}" for role, text in zip(roles, texts, strict=False))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_one_turn_with_its_text_its_calls_and_one_stop_token(masks, form):
    assert masks(FORMS[form]) == EXPECTED
    assert set(masks.issues) <= {"BOOKKEEPING"}


def test_a_reasoning_item_belongs_to_the_answer_after_it(masks):
    summary = [{"type": "summary_text", "text": text} for text in ("One.", "Two.")]
    row = {"instructions": "S", "input": "Wet?", "output": [{"type": "reasoning", "summary": summary}, DONE]}
    expected = (
        f"<|im_start|>system\nS<|im_end|>\n{turns('Wet?', '«<think>')}\nOne.\n\nTwo.\n</think>\n\nBoth.<|im_end|>»"
    )
    assert masks(row, template="forgetful") == [expected]


def test_text_is_not_trained_to_stop_where_its_calls_are_skipped(masks):
    call = {"role": "assistant", "tool_calls": [{"name": "rain"}], "weight": 0}
    result = {"role": "tool", "content": "1"}
    [sample] = masks({"tools": [TOOL], "messages": [ASK, {"role": "assistant", "content": "Hm."}, call, result, DONE]})
    assert sample.count("«") == 1 and sample.endswith("«Both.<|im_end|>»") and masks.issues == {"PARTLY_SKIPPED": 1}
    assert masks({"messages": [ASK, DONE, DONE]})[0].count("«") == 2 and masks.issues == {"CONSECUTIVE": 1}


@pytest.mark.parametrize(
    "flag", [{"train": False}, {"training": 0}, {"trainable": "false"}, {"masked": True}, {"step_loss_mask": 0}]
)
def test_a_flag_skips_its_turn(masks, flag):
    assert masks(chat("q", {"content": "5", **flag}, "r", "4")) == [turns("q", "5", "r", "«4<|im_end|>»")]
    assert masks.issues == {}


def test_a_records_own_weight(masks):
    rows = [chat("q", str(weight)) | {"loss_weight": weight} for weight in (0, "0", 1, 0.5, "heavy")]
    assert masks(*rows) == [turns("q", f"«{weight}<|im_end|>»") for weight in (1, 0.5, "heavy")]
    assert masks.issues == {"ZERO_WEIGHT": 2, "OTHER_WEIGHT": 1}


@pytest.mark.parametrize("history", [[["p", "b"]], chat("p", "b")["messages"], '[["p", "b"]]'])
def test_history_comes_before_the_prompt(masks, history):
    context = turns("p", "b", "q", "")
    assert masks({"history": history, "prompt": "q", "completion": "a"}, as_chat=True, **COMPLETIONS) == [
        context + "«a<|im_end|>»"
    ]
    pair = {"history": history, "instruction": "q", "chosen": "a", "rejected": "z"}
    assert masks(pair, as_chat=True, **PAIRS) == [f"{context}«{answer}<|im_end|>»" for answer in "az"]
    whole = masks(chat("p", "b", "q", "a"))
    assert (
        masks(chat("q", "a") | {"history": history}) == whole == masks(chat("p", "b", "q", "a") | {"history": history})
    )


def test_a_pairs_prompt_may_be_its_input_or_the_start_of_a_transcript(masks):
    assert masks({"input": "q", "chosen": "It is a", "rejected": "It is z"}, **PAIRS) == [
        f"q«It is {answer}<|im_end|>»" for answer in "az"
    ]
    opening = "\n\nHuman: p\n\nAssistant: b\n\nHuman: q\n\nAssistant: It is "
    assert masks({"chosen": opening + "a", "rejected": opening + "z"}, as_chat=True, **PAIRS) == [
        turns("p", "b", "q", f"«It is {answer}<|im_end|>»") for answer in "az"
    ]
    with pytest.raises(UserError, match="cannot be divided into messages.*as_chat=false"):
        masks({"chosen": "It is a", "rejected": "It is z"}, as_chat=True, **PAIRS)


def test_messages_saved_as_text_are_read_only_where_the_prompt_is_too(masks):
    prompt, answer = (json.dumps([message]) for message in chat("q", "a")["messages"])
    assert masks({"prompt": prompt, "completion": answer}, **COMPLETIONS) == [turns("q", "«a<|im_end|>»")]
    for row in ({"prompt": "q", "completion": answer}, {"prompt": str([ASK]), "completion": str([DONE])}):
        assert masks(row, **COMPLETIONS) == [f"{row['prompt']}«{row['completion']}<|im_end|>»"]
        assert masks.issues == {"MESSAGES_AS_TEXT": 1}


@pytest.mark.parametrize(
    ("train_on", "expected"), [(TrainOn(), "«<|muse|>r<|done|>a"), (TrainOn(reasoning=False), "<|muse|>r<|done|>«a")]
)
def test_reasoning_reaches_a_template_that_takes_it_as_a_part(masks, train_on, expected):
    row = chat("q", {"content": "a", "reasoning_content": "r"})
    assert masks(row, template="reasoning_parts", train_on=train_on) == [
        f"<|user|>q<|end|><|assistant|>{expected}<|end|>»"
    ]
    assert masks.issues == {}


def test_tools_and_markers_that_the_data_has_already_are_not_written_again(masks):
    system, call = f"Use {json.dumps([TOOL])}", '<tool_call>{"name": "rain"}</tool_call>'
    results = "<tool_response>\n4 mm\n</tool_response>\n<tool_response>\n9 mm\n</tool_response>\n"
    messages = [*chat("Wet?", call, system=system)["messages"], {"role": "tool", "content": results}, DONE]
    [sample] = masks({"messages": messages, "tools": [TOOL]})
    assert sample.count("Rainfall") == 1 and sample.partition(f"{call}<|im_end|>»")[2] == EXPECTED[0].split("»", 1)[1]
    assert masks.issues == {"TOOLS_IN_SYSTEM": 1, "UNWRAPPED_RESULTS": 1}


def test_text_with_its_own_bos_and_eos_gets_one_of_each(masks):
    settings = {"kind": DatasetKind.text, "overlong": Overlong.split, "parse_special_tokens": True}
    rows = [{"text": text} for text in ("<s>a<|im_end|>", "<s>a<|im_end|>\n", "a")]
    assert masks(*rows, tokenizer=tiny_tokenizer(wraps="<s> $A"), **settings) == ["<s>«a<|im_end|>»"] * 3


def test_the_manuals_transforms(masks):
    row = {"query": "Wet?", "answers": json.dumps([{"name": "rain", "arguments": OSLO}]), "tools": json.dumps([TOOL])}
    masks(row, as_chat=True, columns=Columns(prompt="query", completion="answers"), **COMPLETIONS)
    assert masks.issues == {"CALLS_AS_TEXT": 1}
    [sample] = masks(row, transform=f"{ROOT}/examples/convert.py:calls_column")
    assert sample.endswith('«<tool_call>rain {"city": "Oslo"}</tool_call><|im_end|>»') and masks.issues == {}

    def node(role, text, *replies):
        return {"role": role, "text": text, "replies": list(replies)}

    tree = node(
        "prompter", "q", node("assistant", "a", node("prompter", "r", node("assistant", "c"))), node("assistant", "b")
    )
    assert masks({"prompt": tree}, transform=f"{ROOT}/examples/convert.py:tree") == [
        turns(*context, f"«{answer}<|im_end|>»") for *context, answer in ("qa", "qb", "qarc")
    ]
