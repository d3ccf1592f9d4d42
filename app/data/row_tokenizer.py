"""This module reads one row as a `Record`, tokenizes and masks it, and applies the length limit to its samples."""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, DatasetKind, Overlong, TrainOn
from app.data.chat.cleaning import count_warnings, without_repeats
from app.data.chat.conversation import ChatTokenizer
from app.data.chat.template import template_text
from app.data.chat.token_masks import TokenMasker, Turns
from app.data.fields import read_fields, record_weight, scaled
from app.data.formats import RecordReader
from app.data.formats.images import check_unfilled
from app.data.formats.unread import UnreadFields
from app.data.images.processor import ImageProcessor
from app.data.images.reader import ChatImages, ImageReader, NoProcessor
from app.data.issues import DataIssue, Issues
from app.data.record import BadRecord, Completion, Conversation, Group, Pair, Record, Text, Tokens
from app.data.sample import IGNORE, PLAIN_SAMPLES, Draft, Sample, SampleSpec
from app.data.sources.fields import Fields, Tracked, find, get
from app.data.sources.filters import RowFilter
from app.data.tokenize.documents import Ids, Splitter, plain_sample
from app.data.tokenize.encoder import Encoder
from app.data.tokenize.escaping import Escaper
from app.data.tokenize.overlong import LengthLimit
from app.data.tokenize.scoring import at_last_token, whole_draft
from app.data.tokenize.spans import touched
from app.data.tokenize.train_on import Supervision
from app.messages import UserError


@dataclass(frozen=True)
class Tokenized:
    samples: list[Sample]
    stop_ids: set[int]
    issues: Issues
    pieces: bool = False
    """If true, the samples are pieces of one document, and each becomes a record of its own."""
    needed_length: int = 0
    """A record that was dropped as too long would be kept with this `dataset.max_length`."""
    plain_prompt: bool = False
    overlong: Sequence[tuple[int, int]] = ()
    """Each sample that the length limit drops or cuts has its whole length here, and the length that is kept."""

    @classmethod
    def dropped(cls, cause: DataIssue, needed_length: int = 0, lengths: Sequence[int] = ()) -> "Tokenized":
        """`needed_length` and the samples' whole `lengths` are for a record that is too long."""
        overlong = [(length, 0) for length in lengths]
        return cls([], set(), Counter([cause]), needed_length=needed_length, overlong=overlong)


class RowTokenizer:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DatasetConfig,
        stop_ids: Collection[int],
        spec: SampleSpec = PLAIN_SAMPLES,
        processor: ImageProcessor | NoProcessor = NoProcessor.TEXT_MODEL,
        names: Sequence[str] = (),
    ) -> None:
        """`names` are the source's files, beside which its images may lie."""
        self._spec = spec
        self.images = processor if isinstance(processor, NoProcessor) else ImageReader(processor, config, names)
        media_tokens = frozenset(() if isinstance(processor, NoProcessor) else processor.media_tokens)
        self._tokenizer, self._config, self._known_stops = tokenizer, config, frozenset(stop_ids)
        markers = config.markers
        inline_markers = [*markers.reasoning, *markers.tool_call, *markers.tool_response]
        self.read = RecordReader(config, model_reads_images=processor is not NoProcessor.TEXT_MODEL)
        self._template = template_text(tokenizer.chat_template)
        self._unread = UnreadFields(config, self._template, RowFilter(config.filter).columns if config.filter else ())
        self._encoder = Encoder(tokenizer, self._template, [*inline_markers, *media_tokens])
        self._escape = Escaper(self._encoder, markers, config.parse_special_tokens, media_tokens)
        self._supervision = Supervision(config.train_on, markers)
        self._split = Splitter(tokenizer, config.length_limit)
        self._bos, self._closing = _added_around(tokenizer)
        adds_bos = isinstance(processor, ImageProcessor) and processor.adds_opening
        self._chat = ChatTokenizer(tokenizer, self._encoder, config, stop_ids, self._bos if adds_bos else ())
        self._vocabulary = len(tokenizer)
        self.limit = LengthLimit(config.length_limit, config.overlong, self._encoder.control_ids)

    def __call__(self, fields: Fields, file: int = 0) -> Tokenized:
        """`file` is the index of the row's file in `names`."""
        row = fields if isinstance(fields, Tracked) else Tracked(fields)
        if not (weight := record_weight(row, self._config.columns, self._spec.fields)):
            return Tokenized.dropped(DataIssue.ZERO_WEIGHT)
        record = self.read(row)
        first = record.members[0] if isinstance(record, Group | Pair) and record.members else record
        result = replace(self._tokenized(record, Issues(), file), plain_prompt=isinstance(first, Completion))
        if self._spec.is_scored:
            scored = [at_last_token(sample, self._spec.pad_id, result.issues) for sample in result.samples]
            result = replace(result, samples=scored)
        if self._config.kind is DatasetKind.feedback:
            _require_one_answer(result.samples)
        if isinstance(self.images, ImageReader):
            check_unfilled(record, row)
            _require_an_image_for_each_placeholder(result.samples, self.images.processor.token_id)
        if weight != 1 and self._config.concatenate:
            raise BadRecord(
                "it has a weight, which a row of several documents cannot keep. Add dataset.concatenate=false"
            )
        if str(get(row, "label")).lower() == "false":
            result.issues[DataIssue.UNDESIRABLE] += bool(result.samples) and "label" not in self._spec.fields
        elif str(get(row, "label")).lower() != "true":
            row.read.discard(find(row, "label") or "")
        named = read_fields(row, self._spec, self._config)
        result = replace(result, samples=[replace(scaled(sample, weight), fields=named) for sample in result.samples])
        result.issues.update(row.issues)
        result.issues.update(self._unread(row))
        return result

    def _tokenized(self, record: Record, issues: Issues, file: int) -> Tokenized:
        if isinstance(record, Group | Pair):
            return self._group(record, issues, file)
        if self._spec.is_scored and isinstance(record, Text):
            record = Completion(record.text, "")
        if self._spec.is_scored and _is_blank(record):
            return Tokenized.dropped(DataIssue.EMPTY_TEXT)
        if isinstance(record, Text):
            return self._document(self._text_ids(record, issues), issues)
        if isinstance(record, Tokens) and self._config.plain_text:
            return self._document(self._known_ids(record), issues)

        drafts = self.drafts(record, issues, file)
        samples, overlong = [], []
        for draft in drafts:
            sample = self.limit.fit(draft, issues)
            kept = len(sample) if sample.supervised.any() else 0
            if kept:
                samples.append(sample)
            if kept < draft.whole_length:
                overlong.append((draft.whole_length, kept))
        if drafts and not samples:
            needed = min(draft.first_trained_end for draft in drafts)
            return Tokenized.dropped(DataIssue.TOO_LONG, needed, [draft.whole_length for draft in drafts])
        issues[DataIssue.NO_ANSWER] += not samples
        return Tokenized(samples, _stop_ids(drafts), issues, overlong=overlong)

    def drafts(self, record: Completion | Conversation | Tokens, issues: Issues, file: int = 0) -> list[Draft]:
        """Tokenize a record, and return only the drafts that have a token to train."""
        is_scored = self._spec.is_scored
        if isinstance(record, Tokens):
            drafts = [whole_draft(self._known_ids(record).tolist())] if is_scored else self._token_drafts(record)
        elif isinstance(record, Completion):
            issues[DataIssue.EMPTY_PROMPT] += not record.prompt.strip()
            issues[DataIssue.NO_TEMPLATE] += bool(self._config.chat_template or self._config.template_kwargs)
            drafts = [self._whole_text(record, issues) if is_scored else self._completion(record, issues)]
        else:
            count_warnings(record, self._config.markers, issues)
            record = without_repeats(record, self._template, self._config.markers, issues)
            images = self._read_images(record, issues, file)
            record = self._escape.conversation(record, issues)
            chat = self._chat
            drafts = [chat.whole(record, issues, images)] if is_scored else chat.drafts(record, issues, images)
        return [draft for draft in drafts if draft.sample.supervised.any()]

    def _read_images(self, conversation: Conversation, issues: Issues, file: int) -> ChatImages | None:
        if not conversation.images:
            return None
        if isinstance(self.images, NoProcessor):
            raise self.images.refusal()
        return self.images.read(conversation.images, file, issues)

    def _group(self, group: Group | Pair, issues: Issues, file: int) -> Tokenized:
        """Return one sample for each side, in order, or none at all."""
        if len(group.members) != self._spec.group_size:
            raise BadRecord(f"it has {len(group.members)} answers, and the objective takes {self._spec.group_size}")
        sides = []
        for member in group.members:
            own_issues = Issues()
            sides.append(self.drafts(member, own_issues, file))
            issues |= own_issues  # what several sides have counts once
        if max(map(len, sides)) > 1:
            raise BadRecord(
                "a side has several answers, which this template renders as separate samples. To score each side "
                "as one, add dataset.rendering=single"
            )
        if not all(sides):
            issues[DataIssue.NO_ANSWER] += 1
            return Tokenized([], set(), issues)
        samples = [draft.sample for [draft] in sides]
        if any(sample.weights is not None for sample in samples):
            raise BadRecord("a message of the pair has a weight. A pair is scored whole, so give the record the weight")
        longest = max(map(len, samples))
        if longest > self.limit.limit:
            self.limit.refuse_if_asked(longest)
            return Tokenized.dropped(DataIssue.PAIR_TOO_LONG, longest, [draft.whole_length for [draft] in sides])
        if len({(s.input_ids.tobytes(), *(image.ref.digest for image in s.images)) for s in samples}) == 1:
            equal = Tokenized.dropped(DataIssue.EQUAL_SIDES)
            equal.issues[DataIssue.LOST_CALLS] = issues[DataIssue.LOST_CALLS]  # they may differ only in their calls
            return equal
        return Tokenized(samples, _stop_ids([draft for [draft] in sides]), issues)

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
        """Apply the length limit to a plain-text document, in which every token is trained."""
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
        if not len(sample):
            return Tokenized.dropped(DataIssue.TOO_LONG, len(ids), [len(ids)])
        return Tokenized([sample], stops, issues, overlong=[(len(ids), len(sample))] if len(sample) < len(ids) else ())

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

    def _whole_text(self, record: Completion, issues: Issues) -> Draft:
        """Return the tokens that the tokenizer gives the text by itself, as the user of a classifier will call it."""
        text = self._escape.text(record.prompt + record.completion, issues)
        return whole_draft([*self._bos, *self._encoder.encode(text).ids, *self._closing])

    def _completion(self, record: Completion, issues: Issues) -> Draft:
        """The sample gets one EOS, and one BOS if the tokenizer adds one, whether or not the text spells them."""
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


def _added_around(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before a text, usually a BOS or none, and those after it."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, is_special = probe["input_ids"], probe["special_tokens_mask"]
    before, after = ([*flags, 0].index(0) for flags in (is_special, is_special[::-1]))
    return ids[:before], ids[len(ids) - after :]


def _is_blank(record: Record) -> bool:
    if isinstance(record, Conversation):
        return not any(message.content.strip() or message.tool_calls for message in record.messages)
    return isinstance(record, Completion) and not (record.prompt + record.completion).strip()


def _require_one_answer(samples: list[Sample]) -> None:
    if len(samples) > 1:
        raise BadRecord(
            "it has several answers, which this template renders as separate samples. To score them as one, add "
            "dataset.rendering=single"
        )
    if any(sample.weights is not None for sample in samples):
        raise BadRecord("a message has a weight. An answer is scored whole, so give the record the weight")


def _require_an_image_for_each_placeholder(samples: list[Sample], token_id: int) -> None:
    """Text is escaped, so only ready-made token ids or the chat template itself can bring a stray placeholder."""
    for sample in samples:
        found = np.count_nonzero(sample.input_ids == token_id)
        if found != (expected := sum(image.ref.tokens for image in sample.images)):
            raise BadRecord(
                f"its tokens hold the model's image token {found:,} time(s), and its images need {expected:,}. Neither "
                "tokenized data nor the chat template may have that token without an image"
            )


def _stop_ids(drafts: list[Draft]) -> set[int]:
    return {stop for draft in drafts for stop in draft.stop_ids}
