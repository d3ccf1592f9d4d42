"""A conversation's samples: each answer once, after the prompt that the model would see at inference."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, Rendering
from app.data.chat.answers import Answer, AnswerWriter
from app.data.chat.masking import Masker
from app.data.chat.probe import Habits, study
from app.data.chat.template import Renderer, template_text
from app.data.issues import Note
from app.data.record import Conversation, Message
from app.data.sample import Draft, Sample
from app.data.tokenize.encoder import Encoded, Encoder, Span
from app.data.tokenize.spans import touched


@dataclass
class _Growing:
    """A sample that later turns may still extend."""

    characters: int = 0
    ids: list[int] = field(default_factory=list)
    masks: list[NDArray[np.bool_]] = field(default_factory=list)
    answer_ends: list[int] = field(default_factory=list)
    stop_ids: set[int] = field(default_factory=set)

    def add_context(self, context: Encoded, shown: list[Span], hidden: list[Span]) -> None:
        self.masks.append(touched(context, shown, len(self.ids)) & ~touched(context, hidden, len(self.ids)))
        self.characters, self.ids = len(context.text), context.ids

    def add_answer(self, answer: Encoded, hidden: list[Span], stops: bool) -> None:
        self.masks.append(~touched(answer, hidden))
        self.characters, self.ids = self.characters + len(answer.text), self.ids + answer.ids
        self.answer_ends.append(len(self.ids))
        if stops:
            self.stop_ids.add(answer.ids[-1])

    def draft(self) -> Draft:
        supervised = np.concatenate(self.masks)
        supervised[:1] = False
        sample = Sample(np.array(self.ids, dtype=np.int32), supervised)
        return Draft(sample, tuple(self.answer_ends), frozenset(self.stop_ids))


class ChatTokenizer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, encoder: Encoder, config: DatasetConfig, stop_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._encoder, self._config = tokenizer, encoder, config
        self._known_stops = {text for text, identity in encoder.controls.items() if identity in stop_ids}
        self._reasoning = (config.markers.reasoning[0], config.markers.reasoning[1])
        self._habits: dict[tuple[bool, str], Habits] = {}

    def drafts(self, conversation: Conversation, notes: Counter[Note]) -> list[Draft]:
        messages, config = conversation.messages, self._config
        turns = [at for at, message in enumerate(messages) if message.role == "assistant"]
        turns = [at for at in (turns if config.train_on.history else turns[-1:]) if messages[at].trained]
        if turns and turns[0] == 0:
            notes[Note.NO_CONTEXT] += 1
            del turns[0]
        if not turns:
            return []
        writer = self._writer(conversation, notes)
        masker = Masker(writer, config.train_on, config.markers, self._encoder.pattern)
        build = self._single if config.rendering is Rendering.single else self._per_answer
        return [sample.draft() for sample in build(messages, turns, masker, notes)]

    def _per_answer(
        self, messages: Sequence[Message], turns: list[int], masker: Masker, notes: Counter[Note]
    ) -> list[_Growing]:
        """An answer joins the sample before it if its prompt's tokens begin with that sample's."""
        render = masker.writer.render
        entries = [render.entry(message) for message in messages]
        samples: list[_Growing] = []
        context: Encoded | None = None
        first_new = 0
        for at in turns:
            history, prompt = messages[:at], render.render(entries[:at], prompt=True)
            answer = masker.writer.write(history, messages[at], prompt, notes)
            if answer is None:
                continue
            masker.note_lost_messages(history, first_new, prompt, notes)
            context = self._encoder.encode(prompt, earlier=context)
            extends = bool(samples) and context.ids[: len(samples[-1].ids)] == samples[-1].ids
            if not extends:
                samples.append(_Growing())
            start = samples[-1].characters if extends or first_new == 0 else None
            samples[-1].add_context(context, *masker.in_prompt(history, range(first_new, at), prompt, start))
            self._add_answer(samples[-1], masker, history, messages[at], prompt, answer)
            first_new = at + 1
        return samples

    def _single(
        self, messages: Sequence[Message], turns: list[int], masker: Masker, notes: Counter[Note]
    ) -> list[_Growing]:
        """The last answer after its prompt, and the earlier ones as that prompt has them."""
        writer, (*earlier, last) = masker.writer, turns
        history = messages[:last]
        prompt = writer.render(history, prompt=True)
        answer = writer.write(history, messages[last], prompt, notes)
        if answer is None:
            return self._single(messages, earlier, masker, notes) if earlier else []

        masker.note_lost_messages(history, 0, prompt, notes)
        sample, context = _Growing(), self._encoder.encode(prompt)
        shown, hidden = masker.in_prompt(history, [at for at in range(last) if at not in earlier], prompt, 0)
        for at in earlier:
            if found := masker.earlier_answer(history, at, prompt, notes):
                start, old = found
                span = (start, start + len(old.text))
                shown.append(span)
                inside = masker.hidden_in_answer(history[:at], messages[at], prompt[:start], old)
                hidden += [(start + left, start + right) for left, right in inside]
                sample.answer_ends.append(sum(left < span[1] for left, _ in context.spans))
        sample.add_context(context, shown, hidden)
        self._add_answer(sample, masker, history, messages[last], prompt, answer)
        return [sample]

    def _add_answer(
        self,
        sample: _Growing,
        masker: Masker,
        history: Sequence[Message],
        message: Message,
        prompt: str,
        answer: Answer,
    ) -> None:
        hidden = masker.hidden_in_answer(history, message, prompt, answer)
        sample.add_answer(self._encoder.continuation(prompt, answer.text), hidden, answer.stop is not None)

    def _writer(self, conversation: Conversation, notes: Counter[Note]) -> AnswerWriter:
        variables = self._config.template_kwargs | conversation.template_kwargs
        render = Renderer(self._tokenizer, conversation.tools, variables)
        key = (bool(conversation.tools), json.dumps(variables, sort_keys=True, default=str))
        if key not in self._habits:
            source = template_text(self._tokenizer.chat_template)
            self._habits[key] = study(render, self._encoder.pattern, self._known_stops, self._reasoning, source)
        habits = self._habits[key]
        notes[Note.LOST_TOOLS] += bool(conversation.tools) and not habits.keeps_tools
        return AnswerWriter(replace(render, shape=habits.shape), habits, self._reasoning)
