"""Ways to run app.generate and app.chat, and stock `generate` as their reference."""

import io
from unittest import mock

import torch
from transformers import AutoTokenizer, GenerationConfig

from app import api
from app import chat as chat_command
from app.cli import composition
from app.launch import generating
from app.parallel.mesh import Mesh
from app.training.sampling import sample
from tests.helpers import VOCAB, save_tiny, stock_model, write_lines

QUESTIONS = ["Tea?", "Two bagels for Mina, to go please", "Soup", "One latte and four scones", "Hi", "A salad"]
# A random model would seldom reach its one stop token, so these end its answers at different lengths.
STOPS = list(range(20, VOCAB, 9))


def stopping_model(folder, family="qwen3", chat="appending", **changes):
    """Its generation config also has settings that must not shape the sampling."""
    save_tiny(folder, family, chat, tie_word_embeddings=False, **changes)  # a tied one would repeat one token
    settings = {"do_sample": True, "top_k": 2, "temperature": 0.1, "repetition_penalty": 3.0, "min_new_tokens": 4}
    GenerationConfig(eos_token_id=STOPS, **settings).save_pretrained(folder)
    return folder


def asked(question, **columns):
    return {"messages": [{"role": "user", "content": question}], **columns}


def generate(folder, rows, *overrides):
    """Generate into `folder`/out. A lone rank is this process. Without the fast routes, it skips the start-up check."""
    words = [f"output_dir={folder / 'out'}", "train.kernels=false", *map(str, overrides)]
    if rows is not None:
        words.insert(0, f"dataset.path={write_lines(folder / 'prompts.jsonl', rows)}")
    if any(word.startswith("parallel.") for word in words):
        return api.generate(words)
    with mock.patch.object(generating, "launch", lambda payload, *_, **__: sample(*payload, Mesh(torch.device("cpu")))):
        return api.generate(words)


def converse(lines, *overrides):
    config = composition.compose_config([*map(str, overrides)], "unused", chat_command.complete)
    with mock.patch("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines))):
        chat_command.main(config)


def answers(result):
    return [line["messages"][-1]["content"] for line in result.generations]


class Stock:
    def __init__(self, folder, model=None):
        self.model = model or stock_model(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        own = self.model.generation_config.eos_token_id
        self.stops = [*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id]
        self.model.generation_config = GenerationConfig()

    def prompt(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)

    def greedy(self, inputs, limit):
        """The answer's text without its stop token, and whether it stopped."""
        output = self.model.generate(**inputs, max_new_tokens=limit, eos_token_id=self.stops, pad_token_id=0)
        ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        stopped = ids[-1] in self.stops
        return self.tokenizer.decode(ids[: len(ids) - stopped]), stopped

    def answer(self, messages, limit, **options):
        return self.greedy(self.prompt(messages, **options), limit)[0]
