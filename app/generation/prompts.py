"""This module prepares the held-out prompts that a job generates from, and scores the answers.

The token store's loss masks may lack tokens that `dataset.train_on` left out. So the records are read from their source
again, and each answer is rendered whole, after the prompt that the model would see at inference.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Image
from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, DatasetKind, EvaluationConfig, Rendering, TrainOn
from app.config.monitor import Monitor
from app.config.resolved import ResolvedConfig
from app.config.schema import RECORDS_GENERATED_IN_TRAINING
from app.config.scores import built_in_scores, is_detail, metric_name, taken_names, users_metrics
from app.data.chat.calls import UNREADABLE
from app.data.chat.replies import ReplyReader
from app.data.corpus import Corpus
from app.data.dataset import Data
from app.data.digests import reread_rows
from app.data.fields import LABEL
from app.data.formats.images import has_images
from app.data.images.image import ImageRef, PlacedImage, text_with_marks
from app.data.images.processor import ImageProcessor
from app.data.images.reader import NoProcessor
from app.data.issues import Issues
from app.data.prepare import open_rows
from app.data.record import BadRecord, Conversation, Group, Pair, Text, Tokens, ToolCall
from app.data.row_tokenizer import RowTokenizer
from app.data.sources.fields import Tracked
from app.generation.labels import LabelSet
from app.generation.metrics import Attempt, Classifier, Scores, build_metrics, makes_call
from app.messages import UserError, say, warn
from app.objectives import Objective
from app.report.confusion import Confusion

_NAMES_LISTED = 30
_LABELS_JUDGED = 20
_PROBED = 8


@dataclass(frozen=True)
class Exchange:
    record: int
    """The exchange comes from the record with this index in the corpus."""
    fields: dict[str, Any]
    """The record's fields are as in its source, after any `dataset.transform`, but without images' bytes."""
    prompt: list[int]
    answer: list[int]
    """The answer does not include its stop token."""
    known_calls: tuple[ToolCall, ...] = ()
    """These are the tool calls of all of the record's answers."""
    placed: tuple[PlacedImage, ...] = ()
    """These are the prompt's images, with their places in it."""

    @property
    def images(self) -> tuple[ImageRef, ...]:
        return tuple(image.ref for image in self.placed)


@dataclass(frozen=True)
class EvalPrompts:
    corpus: Corpus
    dataset: DatasetConfig
    exchanges: Sequence[Exchange]
    labels: LabelSet | None = None
    """For `classification`, these are the expected labels of all held-out records, generated or not."""
    scores: tuple[str, ...] = ()
    """The metrics gave the expected answers scores of these names."""
    lower_is_better: tuple[str, ...] = ()
    """On these scores of the user's, an expected answer gets less than an empty one."""


class Scorer:
    def __init__(self, prompts: EvalPrompts, config: EvaluationConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.reader = ReplyReader(tokenizer, prompts.dataset, prompts.corpus.stop_ids)
        self.classifier = Classifier(self.reader, config.pattern, prompts.labels)
        self._metrics = dict(zip(config.metrics, build_metrics(config, self.reader, prompts.labels), strict=True))
        self._taken = {spec: taken_names(config.metrics) for spec in users_metrics(config.metrics)}
        self._owners: dict[str, str] = {}
        self._corpus = prompts.corpus
        self._tokenizer = tokenizer

    def __call__(self, exchange: Exchange, generated: Sequence[int], stopped: bool = True) -> tuple[Attempt, Scores]:
        attempt = self.attempt(exchange, generated, stopped)
        scores: Scores = {}
        for spec, metric in self._metrics.items():
            for name, score in metric(attempt).items():
                if name in self._taken.get(spec, ()) or self._owners.setdefault(name, spec) != spec:
                    raise UserError(f"{spec} returned a score named {name}, and that name is taken. Give it another.")
                scores[name] = score
        return attempt, scores

    def attempt(self, exchange: Exchange, generated: Sequence[int], stopped: bool = True) -> Attempt:
        origin = self._corpus.origin(exchange.record)
        prompt = text_with_marks(self._tokenizer, exchange.prompt, exchange.placed)
        expected, reply = (self._after(exchange.prompt, ids) for ids in (exchange.answer, generated))
        return Attempt(origin, exchange.fields, prompt, expected, reply, stopped, exchange.known_calls)

    def gains(self, exchanges: Sequence[Exchange]) -> dict[str, float]:
        """Return by how much the expected answers beat empty ones, for each score that both are given."""
        gains: dict[str, list[float]] = {}
        for exchange in exchanges:
            with suppress(UserError):  # an empty answer that the function cannot score tells nothing
                empty = self(exchange, [])[1]
                right = self(exchange, exchange.answer)[1]
                for name in right.keys() & empty.keys():
                    gains.setdefault(name, []).append(right[name] - empty[name])
        return {name: math.fsum(own) for name, own in gains.items()}

    def _text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _after(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Decode an answer after its prompt's last token, since alone it may lose its leading space."""
        before, both = self._text(prompt[-1:]), self._text([*prompt[-1:], *ids])
        return both[len(before) :] if both.startswith(before) else self._text(ids)


def read_exchanges(
    corpus: Corpus,
    config: DatasetConfig,
    tokenizer: PreTrainedTokenizerBase,
    records: int | None,
    processor: ImageProcessor | None = None,
) -> list[Exchange]:
    """Return the prompts and answers of the first `records` records of one source. A pair gives its chosen side."""
    whole = replace(config, rendering=Rendering.per_answer, train_on=TrainOn(history=config.train_on.history))
    source = open_rows(config)
    images = processor or NoProcessor.TEXT_MODEL
    tokenize = RowTokenizer(tokenizer, whole, corpus.stop_ids, processor=images, names=source.names)
    exchanges: list[Exchange] = []
    try:
        for record, file, fields in reread_rows(corpus, config, records):
            exchanges += _exchanges(record, tokenize, fields, file, config)
    except BadRecord as error:
        raise UserError(
            f"{config.path} reads differently a second time: {error}. Its code must be repeatable."
        ) from None
    return sorted(exchanges, key=lambda exchange: exchange.record)


def _exchanges(
    index: int, tokenize: RowTokenizer, fields: Tracked, file: int, config: DatasetConfig
) -> Iterator[Exchange]:
    record = tokenize.read(fields)
    if isinstance(record, Text) or (isinstance(record, Tokens) and config.plain_text):
        raise UserError(
            f"evaluation.metrics needs prompts, and {config.path} is plain text. Add evaluation.metrics=[]."
        )
    best = record.members[0] if isinstance(record, Group | Pair) else record
    messages = best.messages if isinstance(best, Conversation) else ()
    calls = tuple(call for message in messages for call in message.tool_calls)
    kept = without_pixels(fields) if has_images(record) else dict(fields.items())
    for draft in tokenize.drafts(best, Issues(), file):
        ids, supervised = draft.sample.input_ids.tolist(), draft.sample.supervised
        for after, end in zip((0, *draft.answer_ends), draft.answer_ends, strict=False):
            if supervised[after:end].any() and end <= config.length_limit:
                start = after + int(supervised[after:end].argmax())
                answer = ids[start : end - (ids[end - 1] in draft.stop_ids)]
                placed = tuple(image for image in draft.sample.images if image.end <= start)
                yield Exchange(index, kept, ids[:start], answer, calls, placed)


def without_pixels(value: Any) -> Any:
    """Put None in place of each inline image, since every rank holds the fields of all exchanges."""
    if isinstance(value, dict):
        return {key: without_pixels(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_pixels(item) for item in value]
    is_inline = isinstance(value, bytes | Image) or (isinstance(value, str) and value.startswith("data:image/"))
    return None if is_inline else value


def prepare_prompts(
    config: ResolvedConfig, data: Data, tokenizer: PreTrainedTokenizerBase, objective: Objective
) -> dict[str, EvalPrompts]:
    settings = config.evaluation
    if not settings.metrics:
        return {}
    if obstacle := objective.generation_obstacle:
        raise UserError(f"evaluation.metrics needs generated answers, and {obstacle}. Add evaluation.metrics=[].")
    records = settings.records or (RECORDS_GENERATED_IN_TRAINING if config.data.train else None)
    classifies = "classification" in settings.metrics
    read = {}
    for source in config.data.held_out:
        corpus = data.held_out[source.name]
        dataset = replace(source.config, template_date=data.template_date)
        exchanges = read_exchanges(corpus, dataset, tokenizer, None if classifies else records, data.processor)
        if dataset.kind is DatasetKind.feedback:
            exchanges = _desirable(exchanges, corpus, dataset)
        read[source.name] = EvalPrompts(corpus, dataset, exchanges)
    labels = _label_set(read.values(), settings, tokenizer) if classifies else None
    prompts = {
        name: _tried(_first(replace(own, labels=labels), records), settings, tokenizer) for name, own in read.items()
    }

    measured = {name for own in prompts.values() for name in own.scores}
    if "tool_call" in settings.metrics and "tool_call_with_call" not in measured:
        raise UserError(
            "No held-out answer has a tool call in the chat template's syntax, so tool_call would measure nothing. "
            "Check in app.preview that the template writes the calls."
        )
    if shared := (measured - set(map(metric_name, settings.metrics))).intersection(objective.evaluated):
        raise UserError(f"evaluation.metrics and the objective both give a score named {min(shared)}. Rename yours.")
    if config.data.train:
        _require_monitored(settings, objective, {name: own.scores for name, own in prompts.items()})
    return prompts


def _desirable(exchanges: list[Exchange], corpus: Corpus, dataset: DatasetConfig) -> list[Exchange]:
    """An undesirable answer must not stand as the expected one."""
    kept = [own for own in exchanges if corpus.sample(corpus.samples_of(own.record)[0]).fields.get(LABEL, True)]
    if exchanges and not kept:
        raise UserError(f"evaluation.metrics needs desirable answers, and those of {dataset.path} are all undesirable.")
    if len(kept) < len(exchanges):
        say(f"evaluation.metrics leaves out {len(exchanges) - len(kept):,} undesirable held-out answer(s).")
    return kept


def _first(prompts: EvalPrompts, records: int | None) -> EvalPrompts:
    if records is not None and records < len(prompts.corpus):
        say(f"Generating for the first {records:,} of {len(prompts.corpus):,} held-out records (evaluation.records).")
        prompts = replace(prompts, exchanges=[own for own in prompts.exchanges if own.record < records])
    if not prompts.exchanges:
        raise UserError(
            f"No answer of {prompts.dataset.path} is whole within dataset.max_length, so none can be scored."
        )
    return prompts


def _label_set(sets: Collection[EvalPrompts], config: EvaluationConfig, tokenizer: PreTrainedTokenizerBase) -> LabelSet:
    expected = []
    for prompts in sets:
        scorer = Scorer(prompts, config, tokenizer)
        expected += [scorer.classifier.read(scorer.attempt(own, own.answer))[0] for own in prompts.exchanges]
    labels = LabelSet(expected)
    if len(expected) >= _LABELS_JUDGED and len(labels.labels) > 0.9 * len(expected):
        warn(
            f"The {len(expected):,} held-out answers have {len(labels.labels):,} different labels. If a label is only "
            "a part of its answer, select it with evaluation.pattern."
        )
    if similar := labels.near_duplicates():
        warn(
            f"{len(similar):,} held-out label(s) are spelt in several ways, such as {similar[0][0]!r:.60} and "
            f"{similar[0][1]!r:.60}. Each spelling counts as a class of its own."
        )
    return labels


def _tried(prompts: EvalPrompts, config: EvaluationConfig, tokenizer: PreTrainedTokenizerBase) -> EvalPrompts:
    """Score the expected answers, so that a broken metric fails early, and note which scores there are."""
    scorer = Scorer(prompts, config, tokenizer)
    scored = [scorer(exchange, exchange.answer) for exchange in prompts.exchanges]
    attempts = [attempt for attempt, _ in scored]
    names = [name for _, scores in scored for name in scores] + ["stop_rate"]
    if prompts.labels is not None:
        names += Confusion.of(scorer.classifier.read(attempt)[::2] for attempt in attempts).scores()
    _warn_of_long_answers(prompts.exchanges, config.max_new_tokens)
    if "tool_call" in config.metrics:
        _warn_of_unreadable_calls(attempts, scorer.reader)
    gains: dict[str, float] = {}
    for spec in users_metrics(config.metrics):
        gains |= Scorer(prompts, replace(config, metrics=[spec]), tokenizer).gains(prompts.exchanges[:_PROBED])
    lower = sorted(name for name, gain in gains.items() if gain < 0)
    return replace(prompts, scores=tuple(dict.fromkeys(names)), lower_is_better=tuple(lower))


def _warn_of_long_answers(exchanges: Sequence[Exchange], limit: int | None) -> None:
    if limit is not None and (lengths := [len(own.answer) for own in exchanges if len(own.answer) >= limit]):
        warn(
            f"{len(lengths):,} expected answer(s) do not fit in evaluation.max_new_tokens={limit}, and an answer that "
            f"does not stop is wrong. The longest takes {max(lengths) + 1} tokens."
        )


def _warn_of_unreadable_calls(attempts: Sequence[Attempt], reader: ReplyReader) -> None:
    replies = ((attempt.origin, reader.read(attempt.expected or "", attempt.prompt)) for attempt in attempts)
    if origins := [at for at, reply in replies if makes_call(reply) and reply.calls[-1].name == UNREADABLE]:
        warn(
            f"{len(origins):,} expected answer(s) have a call that cannot be parsed as the template writes it, first "
            f"at {origins[0]}. tool_call counts only the very same text as right for those."
        )


def require_monitored_metric(config: ResolvedConfig, objective: Objective) -> None:
    """Check the monitor before the data is read. The names of details and of a user's scores are known only later."""
    settings = config.evaluation
    awaits_details = settings.metrics or (objective.predicts_classes and not objective.score_labels)
    if not users_metrics(settings.metrics) and not (is_detail(settings.monitor) and awaits_details):
        scores = [*built_in_scores(settings.metrics), "stop_rate"] if settings.metrics else []
        _require_monitored(settings, objective, {source.name: scores for source in config.data.held_out})


def _require_monitored(config: EvaluationConfig, objective: Objective, scores: Mapping[str, Sequence[str]]) -> None:
    """`scores` has the names of each held-out set's generated scores."""
    known = list(objective.evaluated) + [name for own in scores.values() for name in own]
    known += [f"{name}/{held}" for held, own in scores.items() if held for name in (*objective.evaluated, *own)]
    if "tool_call" in config.metrics:  # arguments have no score while no name is right
        known = [name for name in known if not name.startswith("tool_call_arguments")]
    monitored = Monitor.of(config).key.removeprefix("eval_")
    if monitored in known:
        return
    if monitored.partition("/")[0] in set(built_in_scores(config.metrics)) - {"tool_call_arguments"} - set(known):
        raise UserError(f"evaluation.monitor is {monitored}, but no held-out answer is of that kind. Choose another.")
    known = sorted(dict.fromkeys(known), key=lambda name: is_detail(name) != is_detail(monitored))
    more = f" and {len(known) - _NAMES_LISTED:,} more" if known[_NAMES_LISTED:] else ""
    raise UserError(
        f"evaluation.monitor is {config.monitor}, which this run does not measure. It has "
        f"{', '.join(known[:_NAMES_LISTED])}{more}; evaluation.metrics adds others."
    )
