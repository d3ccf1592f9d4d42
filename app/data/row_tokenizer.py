"""From one row to its samples."""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, Overlong, TrainOn
from app.data.chat.conversation import ChatTokenizer
from app.data.chat.masking import inline_hidden
from app.data.chat.template import template_text
from app.data.chat.token_masks import TokenMasker
from app.data.formats.readers import read_record
from app.data.issues import DataIssue
from app.data.record import BadRecord, Completion, Conversation, Message, Pair, Text, Tokens, ToolCall
from app.data.sample import IGNORE, Draft, Sample
from app.data.sources.fields import get
from app.data.tokenize.documents import Ids, Splitter, plain_sample
from app.data.tokenize.encoder import Encoder
from app.data.tokenize.overlong import fit
from app.data.tokenize.spans import touched
from app.messages import UserError


@dataclass(frozen=True)
class Tokenized:
    samples: list[Sample]
    stop_ids: set[int]
    issues: Counter[DataIssue]
    pieces: bool = False
    """Whether the samples are pieces of a document, each of which is then a record of its own."""


class RowTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._config, self._known_stops = tokenizer, config, frozenset(stop_ids)
        markers = config.markers
        self._own_markers = frozenset([*markers.reasoning, *markers.tool_call])
        self._encoder = Encoder(
            tokenizer, template_text(tokenizer.chat_template), [*self._own_markers, *markers.tool_response]
        )
        self._chat = ChatTokenizer(tokenizer, self._encoder, config, stop_ids)
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._leading: list[int] = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        self._split, self._vocabulary = Splitter(tokenizer, config.max_length), len(tokenizer)

    def __call__(self, fields: dict[str, Any]) -> Tokenized:
        config, issues = self._config, Counter[DataIssue]()
        record = read_record(fields, config)
        if isinstance(record, Pair):
            return self._pair(record, issues)
        if isinstance(record, Text):
            return self._document(self._text_ids(record, issues), issues)
        if isinstance(record, Tokens):
            ids = self._known_ids(record)
            if config.plain_text:
                return self._document(ids, issues)
            drafts = [] if len(ids) < 2 else [self._token_draft(ids, record.labels)]
            drafts = [draft for draft in drafts if draft.sample.supervised.any()]
        else:
            drafts = self._drafts(record, issues)
        fitted = [fit(d, config.max_length, config.overlong, self._encoder.control_ids, issues) for d in drafts]
        samples = [sample for sample in fitted if sample.supervised.any()]
        if drafts and not samples:
            return Tokenized([], set(), Counter([DataIssue.TOO_LONG]))
        issues[DataIssue.NO_ANSWER] += not samples
        issues[DataIssue.UNDESIRABLE] += bool(samples) and str(get(fields, "label")).lower() == "false"
        return Tokenized(samples, {stop for draft in drafts for stop in draft.stop_ids}, issues)

    def _drafts(self, record: Completion | Conversation, issues: Counter[DataIssue]) -> list[Draft]:
        if isinstance(record, Completion):
            issues[DataIssue.EMPTY_PROMPT] += not record.prompt.strip()
            issues[DataIssue.NO_TEMPLATE] += bool(self._config.chat_template or self._config.template_kwargs)
            drafts = [self._completion(record, issues)]
        else:
            issues[DataIssue.EMPTY_PROMPT] += any(m.role == "user" and not m.content.strip() for m in record.messages)
            drafts = self._chat.drafts(self._as_text(record, issues), issues)
        return [draft for draft in drafts if draft.sample.supervised.any()]

    def _pair(self, pair: Pair, issues: Counter[DataIssue]) -> Tokenized:
        """The chosen side's sample and the rejected side's, or neither."""
        config, other_issues = self._config, Counter[DataIssue]()
        sides = self._drafts(pair.chosen, issues), self._drafts(pair.rejected, other_issues)
        if max(map(len, sides)) > 1:
            raise BadRecord(
                "a side has several answers, which this template renders as separate samples. To score each side "
                "as one, add dataset.rendering=single"
            )
        if not all(sides):
            return Tokenized([], set(), issues | other_issues | Counter([DataIssue.NO_ANSWER]))
        drafts = [side[0] for side in sides]
        chosen, rejected = (draft.sample for draft in drafts)
        if max(len(chosen), len(rejected)) > config.max_length:
            for draft in drafts:
                fit(draft, config.max_length, config.overlong, (), Counter())  # raises, if that is the rule
            return Tokenized([], set(), Counter([DataIssue.PAIR_TOO_LONG]))
        if np.array_equal(chosen.input_ids, rejected.input_ids):
            return Tokenized([], set(), Counter([DataIssue.EQUAL_SIDES]))
        return Tokenized(
            [chosen, rejected], {stop for draft in drafts for stop in draft.stop_ids}, issues | other_issues
        )

    def _text_ids(self, record: Text, issues: Counter[DataIssue]) -> Ids:
        if (eos := self._tokenizer.eos_token_id) is None:
            raise UserError("The tokenizer has no EOS token to end a document. Set model.tokenizer.")
        if record.opens and record.closes and not record.text.strip():
            return np.empty(0, dtype=np.int32)
        text = self._text(record.text, issues, self._own_markers)
        encoded = self._encoder.encode(text) if record.opens else self._encoder.continuation("\n", text)
        return np.array([*self._leading * record.opens, *encoded.ids, *[eos] * record.closes], dtype=np.int32)

    def _document(self, ids: Ids, issues: Counter[DataIssue]) -> Tokenized:
        config, stops = self._config, {self._tokenizer.eos_token_id} - {None}
        if len(ids) < 2 - config.concatenate:
            return Tokenized([], set(), Counter([DataIssue.NO_ANSWER]))
        if config.concatenate or len(ids) <= config.max_length:
            return Tokenized([plain_sample(ids)], stops, issues)
        if config.overlong is Overlong.split:
            issues[DataIssue.SPLIT] += 1
            pieces = self._split(ids)
            issues[DataIssue.LONE_TOKEN] += len(pieces[-1]) < 2
            return Tokenized([plain_sample(piece) for piece in pieces if len(piece) > 1], stops, issues, pieces=True)
        if config.overlong is Overlong.drop:
            return Tokenized([], set(), Counter([DataIssue.TOO_LONG]))
        draft = Draft(plain_sample(ids), (), frozenset())
        return Tokenized(
            [fit(draft, config.max_length, config.overlong, self._encoder.control_ids, issues)], stops, issues
        )

    def _known_ids(self, record: Tokens) -> Ids:
        ids = record.input_ids
        if len(ids) and not (ids.min() >= 0 and ids.max() < self._vocabulary):
            raise BadRecord(
                f"the token id {ids.min() if ids.min() < 0 else ids.max()} is outside the tokenizer's "
                f"{self._vocabulary:,}. Use the model that the data was tokenized for"
            )
        return ids.astype(np.int32)

    def _token_draft(self, ids: Ids, labels: NDArray[Any] | None) -> Draft:
        if labels is None:
            return self._token_masker.draft(ids)
        if self._config.train_on != TrainOn():
            raise UserError("These rows have labels, which say what is trained. Remove dataset.train_on.")
        if (labels != ids)[supervised := labels != IGNORE].any():
            raise BadRecord(f"each label should be its own position's token, unshifted, or {IGNORE}")
        supervised[0] = False
        ends = np.flatnonzero(supervised & ~np.append(supervised[1:], False)) + 1
        stops = frozenset(ids[ends - 1].tolist()) & self._known_stops
        return Draft(Sample(ids, supervised), tuple(ends.tolist()), stops)

    @functools.cached_property
    def _token_masker(self) -> TokenMasker:
        return TokenMasker(self._tokenizer, self._encoder, self._config)

    def _completion(self, record: Completion, issues: Counter[DataIssue]) -> Draft:
        """One BOS if the tokenizer adds one, and one EOS, whether or not the text already spells them."""
        bos, eos, eos_id = self._tokenizer.bos_token, self._tokenizer.eos_token, self._tokenizer.eos_token_id
        if eos_id is None:
            raise UserError("The tokenizer has no EOS token to end a completion. Add dataset.as_chat=true.")
        prompt, completion, leading = record.prompt, record.completion, self._leading
        if bos and prompt.startswith(bos):
            prompt, leading = prompt.removeprefix(bos), leading or [self._tokenizer.bos_token_id]
        while completion.rstrip().endswith(eos):
            completion = completion.rstrip().removesuffix(eos)
        issues[DataIssue.EMPTY_ANSWER] += not completion.strip()
        prompt, completion = self._text(prompt, issues), self._text(completion, issues, self._own_markers)

        context = leading + self._encoder.encode(prompt).ids
        reply = self._encoder.continuation(prompt, completion)
        ids = np.array([*context, *reply.ids, eos_id], dtype=np.int32)
        supervised = np.arange(len(ids)) >= (1 if self._config.train_on.prompts else max(len(context), 1))
        hidden = inline_hidden(completion, self._config.train_on, self._config.markers)
        supervised[len(context) : -1] &= ~touched(reply, hidden)
        return Draft(Sample(ids, supervised), (len(ids),), frozenset([eos_id]))

    def _as_text(self, conversation: Conversation, issues: Counter[DataIssue]) -> Conversation:
        """The conversation with no special token left in its text, so that it cannot forge a turn."""

        def deep(value: Any) -> Any:
            if isinstance(value, dict):
                return {deep(key): deep(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(map(deep, value))
            return self._text(value, issues) if isinstance(value, str) else value

        def message(old: Message) -> Message:
            opening, closing = self._config.markers.tool_response
            keep = self._own_markers if old.role == "assistant" else frozenset()
            if old.role == "user" and old.content.startswith(opening) and old.content.rstrip().endswith(closing):
                keep = frozenset([opening, closing])  # a tool's result, saved as a user's turn
            return replace(
                old,
                content=self._text(old.content, issues, keep),
                reasoning=deep(old.reasoning),
                tool_calls=tuple(ToolCall(deep(c.name), deep(c.arguments), deep(c.id)) for c in old.tool_calls),
                extra=deep(old.extra),
            )

        messages = tuple(map(message, conversation.messages))
        return Conversation(messages, deep(conversation.tools), deep(conversation.template_kwargs))

    def _text(self, text: str, issues: Counter[DataIssue], keep: frozenset[str] = frozenset()) -> str:
        self._encoder.require_text(text)
        escaped = text if self._config.parse_special_tokens else self._encoder.escape(text, keep)
        if escaped != text:
            issues[DataIssue.ESCAPED] = 1
        return escaped
