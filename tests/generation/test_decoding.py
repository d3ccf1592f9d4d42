"""app.generate's answers, against stock `generate` and the stock model's probabilities."""

from collections import Counter
from unittest import mock

import pytest
import torch
from transformers import AutoProcessor, Qwen3ForCausalLM

from app.generation.encoding import AnswerReader
from tests.generation.sampling import QUESTIONS, STOPS, Stock, answers, asked, generate, stopping_model
from tests.helpers import load
from tests.vision import picture, save_tiny_vision

GREEDY = ("generation.temperature=0", "generation.max_new_tokens=10")
# So small a nucleus holds only the first choice, so each of several samples must be the greedy answer.
REPEATED = ("train.kernels=null", "generation.top_p=1e-9", "generation.samples=3", "generation.max_new_tokens=10")
SYSTEM = {"role": "system", "content": "Turn each order into a kitchen ticket, and say nothing else at all. " * 2}


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


@pytest.fixture
def generated():
    """The token ids of each answer, by its prompt's number."""
    found, read = {}, AnswerReader.answer

    def noted(self, request, ids, *others, **options):
        found.setdefault(request.number, []).append(tuple(ids))
        return read(self, request, ids, *others, **options)

    with mock.patch.object(AnswerReader, "answer", noted):
        yield found


@pytest.mark.parametrize("family", ["qwen3", *long("qwen3_moe", "qwen3_next", "gemma2", "gpt2", "mamba")])
def test_greedy_answers_are_those_of_stock_generate_one_prompt_at_a_time(tmp_path, family):
    model = stopping_model(tmp_path / "model", family, **{"initializer_range": 0.5} if family == "mamba" else {})
    rows = [{"messages": [SYSTEM, *asked(question)["messages"]]} for question in QUESTIONS]
    stock = Stock(model)
    expected = [stock.greedy(stock.prompt(row["messages"]), 10) for row in rows]
    assert len({text for text, _ in expected}) > 1

    for name, settings, times in (("greedy", GREEDY, 1), ("repeated", REPEATED, 3)):
        result = generate(tmp_path, rows, f"model.name_or_path={model}", *settings, f"output_dir={tmp_path / name}")
        stops = [line["finish_reason"] == "stop" for line in result.generations]
        assert list(zip(answers(result), stops, strict=True)) == [own for own in expected for _ in range(times)]


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "smolvlm"])
def test_an_image_model_gives_stock_answers_and_the_file_keeps_the_images(tmp_path, family):
    model = save_tiny_vision(tmp_path / "model", family)
    stock, processor = Stock(model), AutoProcessor.from_pretrained(model)
    rows, expected = [], []
    for at, question in enumerate(QUESTIONS[:4]):
        images = [picture(at, 32 + 16 * (at % 2), 32)] if at else []
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        rows.append(asked(parts, images=[f"{at}.png" for _ in images]))
        for image in images:
            image.save(tmp_path / f"{at}.png")
        text = processor.apply_chat_template(rows[-1]["messages"], add_generation_prompt=True)
        adds = not text.startswith(processor.tokenizer.bos_token or "\0")
        inputs = processor(
            text=[text], images=[images] if images else None, add_special_tokens=adds, return_tensors="pt"
        )
        expected += [stock.greedy(inputs, 10)[0]] * 3

    result = generate(tmp_path, rows, f"model.name_or_path={model}", *REPEATED)
    assert answers(result) == expected
    assert [line.get("images") for line in result.generations[2:4]] == [None, [str(tmp_path / "1.png")]]
    assert result.generations[3]["messages"][0] == rows[1]["messages"][0]


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1.0), pytest.param(0.7, 0.6, marks=pytest.mark.long)])
def test_sampled_frequencies_match_the_models_probabilities(tmp_path, generated, temperature, top_p):
    """Pairs of a first and a second token are counted, so a draw that is used twice would show."""
    model, count = stopping_model(tmp_path / "model", initializer_range=0.4), 2000
    settings = {"temperature": temperature, "top_p": top_p, "samples": count, "max_new_tokens": 2, "batch_size": 700}
    generate(
        tmp_path, [asked("Tea?")], f"model.name_or_path={model}", *(f"generation.{k}={v}" for k, v in settings.items())
    )
    stock = Stock(model)
    prompt = stock.prompt(asked("Tea?")["messages"])["input_ids"][0].tolist()

    @torch.no_grad()
    def chances(*ids):
        ranked = (
            (stock.model(torch.tensor([[*prompt, *ids]])).logits[0, -1].double() / temperature)
            .softmax(0)
            .sort(descending=True)
        )
        kept = ranked.values * (ranked.values.cumsum(0) - ranked.values < top_p)
        return {
            token: chance
            for token, chance in zip(ranked.indices.tolist(), (kept / kept.sum()).tolist(), strict=True)
            if chance
        }

    firsts, cells = chances(), {}
    for first, chance in firsts.items():
        if chance * count >= 10:
            cells |= (
                {(first,): chance}
                if first in stock.stops
                else {(first, b): chance * p for b, p in chances(first).items()}
            )
    cells = {ids: chance for ids, chance in cells.items() if chance * count >= 10}
    seen = Counter(ids if ids in cells else None for ids in generated[0])
    assert len(cells) >= 5 and seen.total() == count and {ids[0] for ids in generated[0]} <= firsts.keys()
    cells[None] = max(1 - sum(cells.values()), 1e-9)
    chi_square = sum((seen[ids] - count * chance) ** 2 / (count * chance) for ids, chance in cells.items())
    assert chi_square < len(cells) + 4 * (2 * len(cells)) ** 0.5


@pytest.mark.long
def test_a_seed_repeats_the_answers_in_any_batches(tmp_path):
    model = stopping_model(tmp_path / "model")
    common = [f"model.name_or_path={model}", "generation.samples=4", "generation.max_new_tokens=8"]
    first, again, other = (
        answers(generate(tmp_path, map(asked, QUESTIONS[:3] * 2), *common, own, f"output_dir={tmp_path / own}"))
        for own in ("train.seed=0", "generation.batch_size=3", "train.seed=1")
    )
    assert first == again != other and first[:12] != first[12:] and len(set(first)) > 12


def test_a_prompt_is_computed_once_and_an_answer_that_has_ended_is_dropped(tmp_path, generated):
    model, shapes, forward = stopping_model(tmp_path / "model"), [], Qwen3ForCausalLM.forward

    def noted(self, input_ids, attention_mask=None, position_ids=None, **others):
        shapes.append(tuple(input_ids.shape))
        return forward(self, input_ids, attention_mask, position_ids, **others)

    with mock.patch.object(Qwen3ForCausalLM, "forward", noted):
        generate(tmp_path, map(asked, QUESTIONS), f"model.name_or_path={model}", "generation.samples=8")
    lengths = [len(ids) for own in generated.values() for ids in own]
    assert all(ids[-1] in [*STOPS, 2] for own in generated.values() for ids in own)
    assert [rows for rows, width in shapes if width > 1] == [len(QUESTIONS)]
    assert sum(rows for rows, _ in shapes[1:]) <= 8 / 7 * sum(lengths) < len(lengths) * max(lengths) / 2


@pytest.mark.long
@pytest.mark.parametrize("layout", ["parallel.shard=false", "parallel.shard=true parallel.ep=2"])
def test_two_ranks_write_the_file_that_one_does(tmp_path, layout):
    model = stopping_model(tmp_path / "model", "qwen3_moe")
    rows = [{"messages": [SYSTEM, *asked(question)["messages"]]} for question in QUESTIONS[:5]]
    common = [f"model.name_or_path={model}", "generation.samples=3", "generation.batch_size=2"]
    alone = generate(tmp_path, rows, *common)
    spread = generate(
        tmp_path,
        rows,
        *common,
        "parallel.dp=2",
        "train.kernels=null",
        *layout.split(),
        f"output_dir={tmp_path / 'two'}",
    )
    assert spread.path.read_bytes() == alone.path.read_bytes() and spread.summary == alone.summary
    assert len(load(spread.path).train) == 15
