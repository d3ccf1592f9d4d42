"""A few of the model's own answers, before and after training."""

import json
import textwrap
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.data.dataset import Data
from app.data.sample import Sample
from app.messages import say
from app.report.findings import ending
from app.training.engine import Engine
from app.training.evaluation.generating import generate

_ANSWER_TOKENS = 64
_TEXT_PROMPT_TOKENS = 32


class Answers:
    """For the first `count` held-out samples or, with none held out, training samples."""

    def __init__(self, engine: Engine, data: Data, tokenizer: PreTrainedTokenizerBase, count: int) -> None:
        if count and not engine.objective.can_generate:
            count = 0
            if engine.mesh.is_main:
                say("No sample answers are shown: transformers' `generate` cannot read a prompt bidirectionally.")
        self._engine, self._tokenizer = engine, tokenizer
        self._prompts: list[list[int]] = []
        self._texts: list[dict[str, str]] = []
        corpus = next(iter(data.held_out.values()), data.inspected)
        for index in range(min(count, len(corpus.lengths))):
            prompt, answer = _first_exchange(corpus.sample(index))
            shown = ending(tokenizer.decode(prompt))
            self._prompts.append(prompt)
            self._texts.append({"prompt": shown, "expected": tokenizer.decode(answer[:_ANSWER_TOKENS])})

    def generate(self, when: str, stop_ids: list[int]) -> None:
        replies = generate(self._engine, self._prompts, _ANSWER_TOKENS, stop_ids, batch_size=1)
        for reply, texts in zip(replies, self._texts, strict=True):
            texts[when] = self._tokenizer.decode(reply)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self._texts, indent=1), encoding="utf-8")

    def show(self) -> None:
        for texts in self._texts:
            for title, text in texts.items():
                say(f"\n{title.capitalize()}:\n{textwrap.indent(text.strip(), '    ')}")


def sample_texts(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """What comes before its first supervised token, and all from there on."""
    start = int(sample.supervised.argmax())
    start = 0 if start == 1 else start  # plain text
    return tokenizer.decode(sample.input_ids[:start].tolist()), tokenizer.decode(sample.input_ids[start:].tolist())


def _first_exchange(sample: Sample) -> tuple[list[int], list[int]]:
    """The tokens before the first supervised run, and that run. Plain text is cut after its opening."""
    start = int(sample.supervised.argmax())
    end = start + int(np.append(sample.supervised[start:], False).argmin())
    if start == 1:
        start, end = min(max(len(sample) // 2, 1), _TEXT_PROMPT_TOKENS), len(sample)
    return sample.input_ids[:start].tolist(), sample.input_ids[start:end].tolist()
