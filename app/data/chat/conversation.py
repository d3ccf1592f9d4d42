"""A conversation's samples: each answer once, after the prompt that the model would see at inference."""

import bisect
import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, Overlong, Rendering
from app.data.chat.answers import Answer, AnswerWriter
from app.data.chat.masking import Masker
from app.data.chat.probe import TemplateTraits, probe_template
from app.data.chat.template import Renderer, template_text
from app.data.issues import DataIssue, Issues
from app.data.record import Conversation, Message
from app.data.sample import Draft, Sample
from app.data.tokenize.encoder import Encoded, Encoder, Span
from app.data.tokenize.spans import touched
from app.data.tokenize.train_on import Supervision


@dataclass
class _Growing:
    """A sample that later turns may still extend."""

    characters: int = 0
    ids: list[int] = field(default_factory=list)
    masks: list[NDArray[np.bool_]] = field(default_factory=list)
    answer_ends: list[int] = field(default_factory=list)
    stop_ids: set[int] = field(default_factory=set)
    weighted: list[tuple[NDArray[np.int64], float]] = field(default_factory=list)
    """The tokens whose weight is not 1."""

    def add_context(self, context: Encoded, shown: list[Span], hidden: list[Span], weights: dict[Span, float]) -> None:
        first = len(self.ids)
        self.weighted += [(first + np.flatnonzero(touched(context, [span], first)), w) for span, w in weights.items()]
        self.masks.append(touched(context, shown, len(self.ids)) & ~touched(context, hidden, len(self.ids)))
        self.characters, self.ids = len(context.text), context.ids

    def add_answer(self, answer: Encoded, hidden: list[Span], stops: bool, weight: float) -> None:
        if weight != 1:
            self.weighted.append((len(self.ids) + np.arange(len(answer.ids)), weight))
        self.masks.append(~touched(answer, hidden))
        self.characters, self.ids = self.characters + len(answer.text), self.ids + answer.ids
        self.answer_ends.append(len(self.ids))
        if stops:
            self.stop_ids.add(answer.ids[-1])

    @property
    def is_trained(self) -> bool:
        return any(mask.any() for mask in self.masks)

    def draft(self) -> Draft:
        supervised = np.concatenate(self.masks)
        supervised[:1] = False
        weights = np.ones(len(self.ids), dtype=np.float32)
        for tokens, weight in self.weighted:
            weights[tokens] = weight
        sample = Sample(np.array(self.ids, dtype=np.int32), supervised, weights=weights if self.weighted else None)
        return Draft(sample, tuple(self.answer_ends), frozenset(self.stop_ids))


class ChatTokenizer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, encoder: Encoder, config: DatasetConfig, stop_ids: Collection[int]
    ) -> None:
        self._tokenizer, self._encoder, self._config = tokenizer, encoder, config
        self._known_stops = {text for text, token_id in encoder.controls.items() if token_id in stop_ids}
        self._reasoning = (config.markers.reasoning[0], config.markers.reasoning[1])
        self._supervision = Supervision(config.train_on, config.markers)
        # No token past this position is trained.
        self._last_kept = sys.maxsize if config.overlong is Overlong.truncate_left else config.max_length
        self._traits: dict[tuple[bool, str], TemplateTraits] = {}

    def drafts(self, conversation: Conversation, issues: Issues) -> list[Draft]:
        messages, config = conversation.messages, self._config
        turns = [at for at, message in enumerate(messages) if message.role == "assistant"]
        turns = [at for at in self._supervision.trained_answers(turns) if messages[at].trained]
        if turns and turns[0] == 0:
            issues[DataIssue.NO_CONTEXT] += 1
            del turns[0]
        if not turns:
            return []
        writer = self.writer(conversation, issues)
        masker = Masker(writer, self._supervision, self._encoder.pattern)
        build = self._single if config.rendering is Rendering.single else self._per_answer
        drafts = [sample.draft() for sample in build(messages, turns, masker, issues)]
        if not config.train_on.reasoning:
            del issues[writer.empty_reasoning]
        return drafts

    def _per_answer(
        self, messages: Sequence[Message], turns: list[int], masker: Masker, issues: Issues
    ) -> list[_Growing]:
        """An answer joins the sample before it if its prompt's tokens begin with that sample's.

        Each prompt is rendered whole, so a long conversation costs the square of its length. Answers that cannot fit
        are therefore not rendered. A prompt only grows until the user's next message, at which a template may drop the
        earlier reasoning. So once one is too long, all are until then, and for good if it was the first after one.
        """
        render = masker.writer.render
        entries = [render.entry(message) for message in messages]
        samples: list[_Growing] = []
        context: Encoded | None = None
        first_new = skipped_until = 0
        questions = [at for at, message in enumerate(messages) if self._is_question(message)]
        for at in turns:
            if at < skipped_until:
                issues[DataIssue.TURN_TOO_LONG] += 1
                first_new = at + 1
                continue
            history, prompt = messages[:at], render.render(entries[:at], prompt=True)
            answer = masker.writer.write(history, messages[at], prompt, issues)
            if answer is None:
                continue
            masker.count_lost_messages(history, first_new, prompt, issues)
            context = self._encoder.encode(prompt, earlier=context)
            extends = bool(samples) and context.ids[: len(samples[-1].ids)] == samples[-1].ids
            if not extends:
                samples.append(_Growing())
            start = samples[-1].characters if extends or first_new == 0 else None
            shown, hidden = masker.in_prompt(history, range(first_new, at), prompt, start)
            samples[-1].add_context(
                context, shown, hidden, masker.prompt_weights(history, range(first_new, at), prompt)
            )
            self._add_answer(samples[-1], masker, history, messages[at], prompt, answer)
            first_new = at + 1
            if len(context.ids) >= self._last_kept and samples[-1].is_trained:
                later = bisect.bisect(questions, at)
                is_shortest = self._is_question(messages[at - 1]) or later == len(questions)
                skipped_until = len(messages) if is_shortest else questions[later]
        return samples

    def _is_question(self, message: Message) -> bool:
        return message.role == "user" and not message.content.startswith(self._config.markers.tool_response[0])

    def _single(self, messages: Sequence[Message], turns: list[int], masker: Masker, issues: Issues) -> list[_Growing]:
        """The last answer after its prompt, and the earlier ones as that prompt has them."""
        writer, (*earlier, last) = masker.writer, turns
        history = messages[:last]
        prompt = writer.render(history, prompt=True)
        answer = writer.write(history, messages[last], prompt, issues)
        if answer is None:
            return self._single(messages, earlier, masker, issues) if earlier else []

        masker.count_lost_messages(history, 0, prompt, issues)
        sample, context = _Growing(), self._encoder.encode(prompt)
        shown, hidden = masker.in_prompt(history, [at for at in range(last) if at not in earlier], prompt, 0)
        weights = masker.prompt_weights(history, range(last), prompt)
        for number, at in enumerate(earlier):
            if sample.answer_ends and sample.answer_ends[-1] > self._last_kept:
                issues[DataIssue.TURN_TOO_LONG] += len(earlier) - number
                break
            if found := masker.earlier_answer(history, at, prompt, issues):
                start, old = found
                span = (start, start + len(old.text))
                shown.append(span)
                if messages[at].weight != 1:
                    weights[span] = messages[at].weight
                inside = masker.hidden_in_answer(history[:at], messages[at], prompt[:start], old)
                hidden += [(start + left, start + right) for left, right in inside]
                sample.answer_ends.append(sum(left < span[1] for left, _ in context.spans))
        sample.add_context(context, shown, hidden, weights)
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
        sample.add_answer(
            self._encoder.continuation(prompt, answer.text), hidden, answer.stop is not None, message.weight
        )

    def traits(self, tools: Sequence[dict[str, Any]], variables: dict[str, Any]) -> TemplateTraits:
        """The template is probed once for each set of variables, with tools and without."""
        key = (bool(tools), json.dumps(variables, sort_keys=True, default=str))
        if key not in self._traits:
            render = Renderer(self._tokenizer, tools, variables, date=self._config.template_date)
            source = template_text(self._tokenizer.chat_template)
            self._traits[key] = probe_template(
                render, self._encoder.pattern, self._known_stops, self._reasoning, source
            )
        return self._traits[key]

    def writer(self, conversation: Conversation, issues: Issues) -> AnswerWriter:
        tools, variables = conversation.tools, self._config.template_kwargs | conversation.template_kwargs
        traits = self.traits(tools, variables)
        issues[DataIssue.LOST_TOOLS] += bool(tools) and not traits.keeps_tools
        render = Renderer(self._tokenizer, tools, variables, traits.style, date=self._config.template_date)
        return AnswerWriter(render, traits, self._reasoning)
