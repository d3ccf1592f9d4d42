"""Turn a conversation into samples that train each answer once, after the prompt that inference would give it."""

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
from app.data.images.reader import ChatImages
from app.data.issues import DataIssue, Issues
from app.data.record import BadRecord, Conversation, Message
from app.data.sample import Draft, Sample
from app.data.tokenize.encoder import Encoded, Encoder, Span
from app.data.tokenize.images import with_placed_images
from app.data.tokenize.scoring import whole_draft
from app.data.tokenize.spans import touched
from app.data.tokenize.train_on import Supervision


@dataclass
class _Growing:
    """Later turns may still extend this sample."""

    characters: int = 0
    ids: list[int] = field(default_factory=list)
    masks: list[NDArray[np.bool_]] = field(default_factory=list)
    answer_ends: list[int] = field(default_factory=list)
    stop_ids: set[int] = field(default_factory=set)
    weighted: list[tuple[NDArray[np.int64], float]] = field(default_factory=list)
    """Each entry gives some token positions and their loss weight. All other tokens have weight 1."""
    skipped_end: int = 0
    prompt: Encoded | None = None
    """The last answer's prompt holds all of the sample's images."""

    def add_context(self, context: Encoded, shown: list[Span], hidden: list[Span], weights: dict[Span, float]) -> None:
        first = len(self.ids)
        self.weighted += [(first + np.flatnonzero(touched(context, [span], first)), w) for span, w in weights.items()]
        self.masks.append(touched(context, shown, first) & ~touched(context, hidden, first))
        self.characters, self.ids = len(context.text), context.ids
        self.prompt = context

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

    def draft(self, images: ChatImages | None) -> Draft:
        supervised = np.concatenate(self.masks)
        supervised[:1] = False
        weights = np.ones(len(self.ids), dtype=np.float32)
        for tokens, weight in self.weighted:
            weights[tokens] = weight
        sample = Sample(np.array(self.ids, dtype=np.int32), supervised, weights=weights if self.weighted else None)
        draft = Draft(sample, tuple(self.answer_ends), frozenset(self.stop_ids), self.skipped_end)
        return draft if images is None or self.prompt is None else with_placed_images(draft, self.prompt, images)


class ChatTokenizer:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        encoder: Encoder,
        config: DatasetConfig,
        stop_ids: Collection[int],
        opening: Sequence[int] = (),
    ) -> None:
        """The tokens in `opening` go before any prompt that does not begin with them."""
        self._opening = list(opening)
        self._tokenizer, self._encoder, self._config = tokenizer, encoder, config
        self._stops = {text for text, token_id in encoder.controls.items() if token_id in stop_ids}
        self._reasoning = (config.markers.reasoning[0], config.markers.reasoning[1])
        self._supervision = Supervision(config.train_on, config.markers)
        # No token past this position is trained.
        self._last_kept = sys.maxsize if config.overlong is Overlong.truncate_left else config.length_limit
        self._traits: dict[tuple[bool, str], TemplateTraits] = {}

    def drafts(self, conversation: Conversation, issues: Issues, images: ChatImages | None = None) -> list[Draft]:
        messages, config = conversation.messages, self._config
        turns = [at for at, message in enumerate(messages) if message.role == "assistant"]
        turns = [at for at in self._supervision.trained_answers(turns) if messages[at].trained]
        if turns and turns[0] == 0:
            issues[DataIssue.NO_CONTEXT] += 1
            del turns[0]
        if not turns:
            return []
        writer = self.writer(conversation, issues, images)
        masker = Masker(writer, self._supervision, self._encoder.pattern)
        build = self._single if config.rendering is Rendering.single else self._per_answer
        drafts = [sample.draft(images) for sample in build(messages, turns, masker, issues)]
        if not config.train_on.reasoning:
            del issues[writer.empty_reasoning]
        if not config.train_on.tool_calls:
            issues[DataIssue.LOST_CONTEXT_CALLS] += issues.pop(DataIssue.LOST_CALLS, 0)
        if not writer.traits.keeps_calls:
            context = set(range(turns[-1])) - set(turns)
            issues[DataIssue.LOST_CONTEXT_CALLS] += sum(bool(messages[at].tool_calls) for at in context)
        return drafts

    def whole(self, conversation: Conversation, issues: Issues, images: ChatImages | None = None) -> Draft:
        """Return the conversation as `apply_chat_template` renders it, for a model that scores it."""
        messages = conversation.messages
        writer = self.writer(conversation, issues, images)
        text = writer.render(messages)
        Masker(writer, self._supervision, self._encoder.pattern).count_lost_messages(messages, 0, text, issues)
        issues[DataIssue.LOST_REASONING] += messages[-1].reasoning.strip() not in text
        if not writer.traits.keeps_calls:
            issues[DataIssue.LOST_CONTEXT_CALLS] += sum(bool(message.tool_calls) for message in messages)
        tokens = self._encode(text)
        draft = whole_draft(tokens.ids)
        return draft if images is None else with_placed_images(draft, tokens, images)

    def _per_answer(
        self, messages: Sequence[Message], turns: list[int], masker: Masker, issues: Issues
    ) -> list[_Growing]:
        """An answer joins the sample before it if its prompt's tokens begin with that sample's.

        Each prompt is rendered whole, so a long conversation costs the square of its length. Answers that cannot fit
        are therefore not rendered. Prompts only grow until the next user message, where a template may drop earlier
        reasoning. So one overlong prompt rules out all answers up to that message. If the overlong prompt directly
        follows a user message, it rules out all later answers. Only the last of such a run of answers is measured.
        """
        render = masker.writer.render
        entries = [render.entry(message) for message in messages]
        samples: list[_Growing] = []
        context: Encoded | None = None
        first_new = skipped_until = 0
        questions = [at for at, message in enumerate(messages) if self._is_question(message)]
        for at, following in zip(turns, [*turns[1:], len(messages)], strict=True):
            if at < skipped_until:
                if following >= skipped_until:
                    samples[-1].skipped_end = self._answer_end(masker.writer, messages[:at], messages[at])
                issues[DataIssue.TURN_TOO_LONG] += 1
                first_new = at + 1
                continue
            history, prompt = messages[:at], render.render(entries[:at], prompt=True)
            answer = masker.writer.write(history, messages[at], prompt, issues)
            if answer is None:
                continue
            masker.count_lost_messages(history, first_new, prompt, issues)
            context = self._encode(prompt, earlier=context)
            extends = bool(samples) and context.ids[: len(samples[-1].ids)] == samples[-1].ids
            if not extends:
                samples.append(_Growing())
            start = samples[-1].characters if extends or first_new == 0 else None
            shown, hidden = masker.in_prompt(history, range(first_new, at), prompt, start)
            weights = masker.prompt_weights(history, range(first_new, at), prompt)
            samples[-1].add_context(context, shown, hidden, weights)
            self._add_answer(samples[-1], masker, messages, at, prompt, answer)
            first_new = at + 1
            if len(context.ids) >= self._last_kept and samples[-1].is_trained:
                later = bisect.bisect(questions, at)
                is_shortest = self._is_question(messages[at - 1]) or later == len(questions)
                skipped_until = len(messages) if is_shortest else questions[later]
        return samples

    def _encode(self, prompt: str, earlier: Encoded | None = None) -> Encoded:
        tokens = self._encoder.encode(prompt, earlier)
        opening = self._opening
        if tokens.ids[: len(opening)] == opening:
            return tokens
        return Encoded(prompt, opening + tokens.ids, lambda: [(0, 0)] * len(opening) + tokens.spans)

    def _answer_end(self, writer: AnswerWriter, history: Sequence[Message], message: Message) -> int:
        """Return the token count through an answer that is not trained, or 0 if the template cannot write it."""
        try:
            prompt = writer.render(history, prompt=True)
            answer = writer.write(history, message, prompt, Issues())
            ending = [] if answer is None else self._encoder.continuation(prompt, answer.text).ids
            return len(self._encode(prompt).ids) + len(ending)
        except BadRecord:
            return 0

    def _is_question(self, message: Message) -> bool:
        return message.role == "user" and not message.content.startswith(self._config.markers.tool_response[0])

    def _single(self, messages: Sequence[Message], turns: list[int], masker: Masker, issues: Issues) -> list[_Growing]:
        """Build one sample from the last answer and its prompt, and train earlier answers as that prompt has them."""
        writer, (*earlier, last) = masker.writer, turns
        history = messages[:last]
        prompt = writer.render(history, prompt=True)
        answer = writer.write(history, messages[last], prompt, issues)
        if answer is None:
            return self._single(messages, earlier, masker, issues) if earlier else []

        masker.count_lost_messages(history, 0, prompt, issues)
        sample, context = _Growing(), self._encode(prompt)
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
        self._add_answer(sample, masker, messages, last, prompt, answer)
        return [sample]

    def _add_answer(
        self, sample: _Growing, masker: Masker, messages: Sequence[Message], at: int, prompt: str, answer: Answer
    ) -> None:
        hidden = masker.hidden_in_answer(messages[:at], messages[at], prompt, answer)
        tokens = self._encoder.continuation(prompt, answer.text)
        sample.add_answer(tokens, hidden, answer.stop is not None, messages[at].weight)

    def traits(self, tools: Sequence[dict[str, Any]], variables: dict[str, Any]) -> TemplateTraits:
        """The template is probed once for each set of variables, with tools and without."""
        key = (bool(tools), json.dumps(variables, sort_keys=True, default=str))
        if key not in self._traits:
            render = Renderer(self._tokenizer, tools, variables, date=self._config.template_date)
            source = template_text(self._tokenizer.chat_template)
            self._traits[key] = probe_template(render, self._encoder.pattern, self._stops, self._reasoning, source)
        return self._traits[key]

    def writer(self, conversation: Conversation, issues: Issues, images: ChatImages | None = None) -> AnswerWriter:
        tools, variables = conversation.tools, self._config.template_kwargs | conversation.template_kwargs
        traits = self.traits(tools, variables)
        issues[DataIssue.LOST_TOOLS] += bool(tools) and not traits.keeps_tools
        render = Renderer(
            self._tokenizer, tools, variables, traits.style, date=self._config.template_date, images=images
        )
        return AnswerWriter(render, traits, self._reasoning)
