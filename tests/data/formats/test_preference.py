import pytest

from app.config import DatasetKind, Overlong, Rendering
from app.messages import UserError
from tests.helpers import chat

PAIRS = {"kind": DatasetKind.preference}
PROMPT = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
ASKED = chat("Q", system="S")["messages"]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Yes", "No"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"prompt": ASKED, "chosen": "Yes", "rejected": "No"},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "Q", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        {"prompt": "Q", "system": "S", "chosen": GOOD, "rejected": BAD},
        {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {
            "conversations": [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_each_form_gives_the_same_two_samples(masks, row):
    assert masks(row, **PAIRS) == [f"{PROMPT}«Yes<|im_end|>»", f"{PROMPT}«No<|im_end|>»"]


@pytest.mark.parametrize(
    "row",
    [{"prompt": "It is", "chosen": " blue", "rejected": " black"}, {"chosen": "It is blue", "rejected": "It is black"}],
)
def test_plain_sides_part_between_words(masks, row):
    assert masks(row, **PAIRS) == ["It is« blue<|im_end|>»", "It is« black<|im_end|>»"]


def test_answers_in_the_prompt_are_not_scored(masks):
    earlier = chat("A", "B", "Q")["messages"]
    for sample in masks({"chosen": earlier + GOOD, "rejected": earlier + BAD}, **PAIRS):
        assert sample.count("«") == 1 and "assistant\nB<|im_end|>" in sample


def test_a_pair_is_dropped_whole_and_counted(masks):
    rows = [{"prompt": "Q", "chosen": good, "rejected": bad} for good, bad in [("a", "z" * 40), ("a", "a"), ("a", "b")]]
    assert masks(*rows, max_length=30, **PAIRS) == ["Q«a<|im_end|>»", "Q«b<|im_end|>»"]
    assert masks.issues == {"PAIR_TOO_LONG": 1, "EQUAL_SIDES": 1}
    with pytest.raises(UserError, match="data.jsonl:1: .*over dataset.max_length=30"):
        masks(*rows, max_length=30, overlong=Overlong.error, **PAIRS)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Other", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "do not both begin with"),
        ({"chosen": chat("A", "x")["messages"], "rejected": chat("B", "y")["messages"]}, "no prompt"),
        ({"prompt": "Q", "chosen": "a"}, "no `rejected`"),
        ({"prompt": ASKED, "chosen": [], "rejected": BAD}, "no messages"),
    ],
)
def test_a_pair_without_one_prompt_is_refused(masks, row, message):
    with pytest.raises(UserError, match=f"data.jsonl:1: .*{message}"):
        masks(row, **PAIRS)


def test_a_side_that_the_template_takes_apart_names_the_way_out(masks):
    side = chat("Q", {"content": "a", "reasoning_content": "hm"}, "More", "b")["messages"][1:]
    row = {"prompt": ASKED, "chosen": side, "rejected": BAD}
    with pytest.raises(UserError, match="dataset.rendering=single"):
        masks(row, template="forgetful", **PAIRS)
    assert len(masks(row, template="forgetful", rendering=Rendering.single, **PAIRS)) == 2
