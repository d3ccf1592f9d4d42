"""A few of the model's own answers, before and after training."""

import json
import textwrap
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import Config, Objective
from app.data.dataset import Data
from app.messages import say
from app.training.engine import Engine

_ANSWER_TOKENS = 64
_PROMPT_CHARACTERS = 400
_TEXT_PROMPT_TOKENS = 32


class Answers:
    """Prompts are the first held-out samples up to their first supervised token, or a text's opening."""

    def __init__(self, engine: Engine, data: Data, tokenizer: PreTrainedTokenizerBase, config: Config) -> None:
        count = config.train.show_answers
        if count and config.objective.name is Objective.prefix_lm:
            count = 0
            if engine.mesh.is_main:
                say("No answers are shown, since transformers' `generate` would read their prompts causally.")
        self._engine, self._tokenizer, self._stop_ids = engine, tokenizer, data.stop_ids
        self._prompts: list[list[int]] = []
        self._limits: list[int] = []
        self._texts: list[dict[str, str]] = []
        text = engine.loss_model.model.config.get_text_config()
        context = max(getattr(text, "max_position_embeddings", None) or 2**31, data.longest)
        corpus = next(iter(data.held_out.values()), data.train)
        for index in range(min(count, len(corpus.lengths))):
            sample = corpus.sample(index)
            start = int(sample.supervised.argmax())
            end = start + int(np.append(sample.supervised[start:], False).argmin())
            if start == 1:  # plain text
                start, end = min(max(len(sample) // 2, 1), _TEXT_PROMPT_TOKENS), len(sample)
            self._prompts.append(sample.input_ids[:start].tolist())
            self._limits.append(min(_ANSWER_TOKENS, context - start))
            prompt = tokenizer.decode(self._prompts[-1])
            prompt = "…" * (len(prompt) > _PROMPT_CHARACTERS) + prompt[-_PROMPT_CHARACTERS:]
            expected = tokenizer.decode(sample.input_ids[start:end][:_ANSWER_TOKENS].tolist())
            self._texts.append({"prompt": prompt, "expected": expected})

    def ask(self, when: str) -> None:
        for prompt, limit, texts in zip(self._prompts, self._limits, self._texts, strict=True):
            texts[when] = self._tokenizer.decode(self._engine.generate(prompt, limit, self._stop_ids))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(self._texts, indent=1), encoding="utf-8")

    def show(self) -> None:
        for texts in self._texts:
            for title, text in texts.items():
                say(f"\n{title.capitalize()}:\n{textwrap.indent(text.strip(), '    ')}")
