"""From one row to its samples: read it as a `Record`, tokenize and mask that, and apply the length limit."""

import functools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, Overlong, TrainOn
from app.data.chat.conversation import ChatTokenizer
from app.data.chat.prerendered import without_repeats
from app.data.chat.template import template_text
from app.data.chat.token_masks import TokenMasker, Turns
from app.data.doubts import count_doubts
from app.data.formats import RecordReader
from app.data.formats.unread import UnreadFields
from app.data.issues import DataIssue, Issues
from app.data.record import BadRecord, Completion, Conversation, Pair, Record, Text, Tokens
from app.data.sample import IGNORE, Draft, Sample
from app.data.sources.fields import Fields, find, get
from app.data.sources.filters import RowFilter
from app.data.sources.tracking import Tracked
from app.data.tokenize.documents import Ids, Splitter, plain_sample
from app.data.tokenize.encoder import Encoder
from app.data.tokenize.escaping import Escaper
from app.data.tokenize.overlong import LengthLimit
from app.data.tokenize.spans import touched
from app.data.tokenize.train_on import Supervision
from app.data.weights import record_weight, scaled
from app.messages import UserError


@dataclass(frozen=True)
class Tokenized:
    samples: list[Sample]
    stop_ids: set[int]
    issues: Issues
    pieces: bool = False
    """Whether the samples are pieces of a document, each of which is then a record of its own."""
    needed_length: int = 0
    """For a record that was too long, the `dataset.max_length` that would keep it."""

    @classmethod
    def dropped(cls, cause: DataIssue, needed_length: int = 0) -> "Tokenized":
        return cls([], set(), Counter([cause]), needed_length=needed_length)


class RowTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._config, self._known_stops = tokenizer, config, frozenset(stop_ids)
        markers = config.markers
        inline_markers = [*markers.reasoning, *markers.tool_call, *markers.tool_response]
        self.read = RecordReader(config)
        self._template = template_text(tokenizer.chat_template)
        self._unread = UnreadFields(config, self._template, RowFilter(config.filter).columns if config.filter else ())
        self._encoder = Encoder(tokenizer, self._template, inline_markers)
        self._escape = Escaper(self._encoder, markers, config.parse_special_tokens)
        self._supervision = Supervision(config.train_on, markers)
        self._chat = ChatTokenizer(tokenizer, self._encoder, config, stop_ids)
        self._split = Splitter(tokenizer, config.max_length)
        self._bos = _added_in_front(tokenizer)
        self._vocabulary = len(tokenizer)
        self.limit = LengthLimit(config.max_length, config.overlong, self._encoder.control_ids)

    def __call__(self, fields: Fields) -> Tokenized:
        row = fields if isinstance(fields, Tracked) else Tracked(fields)
        if not (weight := record_weight(row)):
            return Tokenized.dropped(DataIssue.ZERO_WEIGHT)
        result = self._tokenized(self.read(row), Issues())
        if weight != 1 and self._config.concatenate:
            raise BadRecord(
                "it has a weight, which a row of several documents cannot keep. Add dataset.concatenate=false"
            )
        result = replace(result, samples=[scaled(sample, weight) for sample in result.samples])
        if str(get(row, "label")).lower() == "false":
            result.issues[DataIssue.UNDESIRABLE] += bool(result.samples)
        elif str(get(row, "label")).lower() != "true":
            row.read.discard(find(row, "label") or "")
        result.issues.update(row.issues)
        result.issues.update(self._unread(row))
        return result

    def _tokenized(self, record: Record, issues: Issues) -> Tokenized:
        if isinstance(record, Pair):
            return self._pair(record, issues)
        if isinstance(record, Text):
            return self._document(self._text_ids(record, issues), issues)
        if isinstance(record, Tokens) and self._config.plain_text:
            return self._document(self._known_ids(record), issues)

        drafts = self.drafts(record, issues)
        fitted = (self.limit.fit(draft, issues) for draft in drafts)
        samples = [sample for sample in fitted if sample.supervised.any()]
        if drafts and not samples:
            return Tokenized.dropped(DataIssue.TOO_LONG, min(draft.first_trained_end for draft in drafts))
        issues[DataIssue.NO_ANSWER] += not samples
        return Tokenized(samples, _stop_ids(drafts), issues)

    def drafts(self, record: Completion | Conversation | Tokens, issues: Issues) -> list[Draft]:
        """Those that have a token to train."""
        if isinstance(record, Tokens):
            drafts = self._token_drafts(record)
        elif isinstance(record, Completion):
            issues[DataIssue.EMPTY_PROMPT] += not record.prompt.strip()
            issues[DataIssue.NO_TEMPLATE] += bool(self._config.chat_template or self._config.template_kwargs)
            drafts = [self._completion(record, issues)]
        else:
            count_doubts(record, self._config.markers, issues)
            record = without_repeats(record, self._template, self._config.markers, issues)
            drafts = self._chat.drafts(self._escape.conversation(record, issues), issues)
        return [draft for draft in drafts if draft.sample.supervised.any()]

    def _pair(self, pair: Pair, issues: Issues) -> Tokenized:
        """The chosen side's sample and the rejected side's, or neither."""
        rejected_issues = Issues()
        sides = self.drafts(pair.chosen, issues), self.drafts(pair.rejected, rejected_issues)
        issues |= rejected_issues  # what both sides have counts once
        if max(map(len, sides)) > 1:
            raise BadRecord(
                "a side has several answers, which this template renders as separate samples. To score each side "
                "as one, add dataset.rendering=single"
            )
        if not all(sides):
            issues[DataIssue.NO_ANSWER] += 1
            return Tokenized([], set(), issues)
        [chosen], [rejected] = sides
        if chosen.sample.weights is not None or rejected.sample.weights is not None:
            raise BadRecord("a message of the pair has a weight. A pair is scored whole, so give the record the weight")
        longest = max(len(chosen.sample), len(rejected.sample))
        if longest > self.limit.limit:
            self.limit.refuse_if_asked(longest)
            return Tokenized.dropped(DataIssue.PAIR_TOO_LONG, longest)
        if np.array_equal(chosen.sample.input_ids, rejected.sample.input_ids):
            return Tokenized.dropped(DataIssue.EQUAL_SIDES)
        return Tokenized([chosen.sample, rejected.sample], _stop_ids([chosen, rejected]), issues)

    def _text_ids(self, record: Text, issues: Issues) -> Ids:
        if (eos := self._tokenizer.eos_token_id) is None:
            raise UserError("The tokenizer has no EOS token to end a document. Set model.tokenizer.")
        if record.opens and record.closes and not record.text.strip():
            return np.empty(0, dtype=np.int32)
        text = self._escape.answer(record.text, issues)
        if record.closes and text.rstrip().endswith(self._tokenizer.eos_token):
            text = text.rstrip()
        ids = self._encoder.encode(text).ids if record.opens else self._encoder.continuation("\n", text).ids
        # With dataset.parse_special_tokens, the text may hold its own BOS and EOS.
        opening = self._bos if record.opens and ids[: len(self._bos)] != self._bos else []
        closing = [eos] if record.closes and ids[-1:] != [eos] else []
        return np.array([*opening, *ids, *closing], dtype=np.int32)

    def _document(self, ids: Ids, issues: Issues) -> Tokenized:
        """Plain text, in which every token is trained."""
        concatenated, stops = self._config.concatenate, {self._tokenizer.eos_token_id} - {None}
        fewest_tokens = 1 if concatenated else 2  # alone, one token has nothing to predict
        if len(ids) < fewest_tokens:
            return Tokenized.dropped(DataIssue.NO_ANSWER)
        if concatenated:
            return Tokenized([plain_sample(ids)], stops, issues)
        if self.limit.rule is Overlong.split and len(ids) > self.limit.limit:
            pieces = self._split(ids)
            issues[DataIssue.SPLIT] += 1
            issues[DataIssue.LONE_TOKEN] += len(pieces[-1]) < 2
            return Tokenized([plain_sample(piece) for piece in pieces if len(piece) > 1], stops, issues, pieces=True)
        sample = self.limit.fit(Draft(plain_sample(ids), (), frozenset()), issues)
        return Tokenized([sample], stops, issues) if len(sample) else Tokenized.dropped(DataIssue.TOO_LONG, len(ids))

    def _known_ids(self, record: Tokens) -> Ids:
        ids = record.input_ids
        if len(ids) and not (ids.min() >= 0 and ids.max() < self._vocabulary):
            raise BadRecord(
                f"the token id {ids.min() if ids.min() < 0 else ids.max()} is outside the tokenizer's "
                f"{self._vocabulary:,}. Use the model that the data was tokenized for"
            )
        return ids.astype(np.int32)

    def _token_drafts(self, record: Tokens) -> list[Draft]:
        ids, labels = self._known_ids(record), record.labels
        if len(ids) < 2:
            return []
        if labels is None:
            return [self._token_masker.draft(ids)]
        if self._config.train_on != TrainOn():
            raise UserError("These rows have labels, which say what is trained. Remove dataset.train_on.")
        supervised = labels != IGNORE
        if (labels[supervised] != ids[supervised]).any():
            raise BadRecord(f"each label should be its own position's token, unshifted, or {IGNORE}")
        supervised[0] = False
        next_is_masked = ~np.append(supervised[1:], False)
        answer_ends = np.flatnonzero(supervised & next_is_masked) + 1
        stops = frozenset(ids[answer_ends - 1].tolist()) & self._known_stops
        return [Draft(Sample(ids, supervised), tuple(answer_ends.tolist()), stops)]

    @functools.cached_property
    def _token_masker(self) -> TokenMasker:
        if (given := self._config.markers.assistant) is not None:
            turns = Turns(given[0], (given[1],))
        elif self._tokenizer.chat_template is None:
            turns = Turns.chatml()
        else:
            turns = Turns.of(self._chat.traits((), self._config.template_kwargs))
        return TokenMasker(self._tokenizer, self._encoder, self._supervision, turns)

    def _completion(self, record: Completion, issues: Issues) -> Draft:
        """One BOS if the tokenizer adds one, and one EOS, whether or not the text already spells them."""
        bos, eos, eos_id = self._tokenizer.bos_token, self._tokenizer.eos_token, self._tokenizer.eos_token_id
        if eos_id is None:
            raise UserError("The tokenizer has no EOS token to end a completion. Add dataset.as_chat=true.")
        prompt, completion, opening = record.prompt, record.completion, self._bos
        if bos and prompt.startswith(bos):
            prompt, opening = prompt.removeprefix(bos), opening or [self._tokenizer.bos_token_id]
        while completion.rstrip().endswith(eos):
            completion = completion.rstrip().removesuffix(eos)
        issues[DataIssue.EMPTY_ANSWER] += not completion.strip()
        prompt, completion = self._escape.text(prompt, issues), self._escape.answer(completion, issues)

        context = opening + self._encoder.encode(prompt).ids
        reply = self._encoder.continuation(prompt, completion)
        ids = np.array([*context, *reply.ids, eos_id], dtype=np.int32)
        first_trained = 1 if self._config.train_on.prompts else max(len(context), 1)
        supervised = np.arange(len(ids)) >= first_trained
        hidden = self._supervision.hidden_in_answer(completion, eos)
        supervised[len(context) : -1] &= ~touched(reply, hidden)
        supervised[-1] &= all(end <= len(completion) for _, end in hidden)
        return Draft(Sample(ids, supervised), (len(ids),), frozenset([eos_id]))


def _added_in_front(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that the tokenizer puts before a text: usually a BOS, or none."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    count = [*probe["special_tokens_mask"], 0].index(0)
    return probe["input_ids"][:count]


def _stop_ids(drafts: list[Draft]) -> set[int]:
    return {stop for draft in drafts for stop in draft.stop_ids}
