"""Work that must not grow with the square of its input. It is counted, not timed."""

import gzip
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.config import DatasetConfig, Overlong, Rendering
from app.data.chat.template import Renderer
from app.data.issues import DataIssue
from app.data.row_tokenizer import RowTokenizer
from app.data.sources.files import read_rows
from tests.helpers import chat, tiny_tokenizer

# Keeps the reasoning of the answers since the user's last message, as Qwen3's does.
AGENT = """{% set last = messages | map(attribute='role') | reverse | list %}{% for m in messages %}<|{{ m.role }}|>
{%- if m.reasoning and 'user' not in last[:loop.revindex] %}<think>{{ m.reasoning }}</think>{% endif %}
{{- m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""
TOKENIZER = tiny_tokenizer()
TOKENIZER.chat_template = AGENT


def episode(exchanges):
    """Each exchange is the lengths of its answers' reasoning. Tool results lie between those answers."""
    messages = []
    for lengths in exchanges:
        for number, length in enumerate(lengths):
            messages.append({"role": "tool" if number else "user", "content": "q"})
            messages.append({"role": "assistant", "content": "a", "reasoning": "z" * length})
    return {"messages": messages}


def test_a_gzipped_text_is_decompressed_once(tmp_path, monkeypatch):
    text = "".join(f"line {random.Random(number).random()}\n" for number in range(20_000))
    (path := tmp_path / "d.txt.gz").write_bytes(gzip.compress(text.encode()))
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda _: pytest.fail("it was read again from its start"))
    blocks = [row.payload["text"] for row in read_rows(path, path.name, None)]
    assert "".join(block.text for block in blocks) == text and len(blocks) > 4
    assert [(block.opens, block.closes) for block in blocks[1:-1]] == [(False, False)] * (len(blocks) - 2)
    assert blocks[0].opens and blocks[-1].closes


@pytest.mark.parametrize("rendering", Rendering)
@pytest.mark.parametrize(
    "build", [lambda n: chat(*"qa" * n), lambda n: episode([[3] * n]), lambda n: episode([[3] * 20] * (n // 20))]
)
def test_turns_past_the_limit_are_not_rendered(monkeypatch, rendering, build):
    calls, render = [], Renderer.render
    monkeypatch.setattr(Renderer, "render", lambda *given, **more: calls.append(1) or render(*given, **more))
    counts = []
    for answers in (40, 200):
        calls.clear()
        result = RowTokenizer(TOKENIZER, DatasetConfig(max_length=60, rendering=rendering), [])(build(answers))
        kept = sum(
            int((s.input_ids[s.supervised] == TOKENIZER.convert_tokens_to_ids("<|end|>")).sum()) for s in result.samples
        )
        assert kept and kept + result.issues[DataIssue.TURN_TOO_LONG] == answers
        counts.append(len(calls))
    assert counts[0] == counts[1]


@given(st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=4), min_size=1, max_size=5), st.integers(20, 90))
@pytest.mark.long
def test_every_answer_that_fits_is_still_trained(exchanges, limit):
    """A prompt can be shorter than the one before, since the template drops earlier reasoning."""

    def answers(max_length):
        config = DatasetConfig(max_length=max_length, overlong=Overlong.drop)
        for sample in RowTokenizer(TOKENIZER, config, [])(episode(exchanges)).samples:
            ends = sample.supervised & (sample.input_ids == TOKENIZER.convert_tokens_to_ids("<|end|>"))
            yield from (sample.input_ids[: end + 1].tolist() for end in ends.nonzero()[0])

    assert list(answers(limit)) == [ids for ids in answers(10**6) if len(ids) <= limit]
