"""This module tokenizes a prompt as training does, and reads the generated tokens back as a message."""

import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from app.config import DatasetConfig, Rendering, TrainOn
from app.data.chat.calls import PROBE_CALLS, PROBE_TOOL
from app.data.chat.probe import ANSWER, FIRST_QUESTION
from app.data.chat.replies import ReplyReader
from app.data.images.image import text_with_marks
from app.data.images.processor import ImageProcessor
from app.data.images.reader import ImageReader, NoProcessor
from app.data.issues import Issues
from app.data.record import BadRecord, Completion, Conversation, Message
from app.data.row_tokenizer import RowTokenizer
from app.data.sample import Draft
from app.generation.base import Answer, Ids, Request, Tokenized


class PromptEncoder:
    """A prompt is the part of a training sample that comes before its answer, so the two cannot differ."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: DatasetConfig,
        stop_ids: Collection[int],
        processor: ImageProcessor | None,
    ) -> None:
        whole = replace(config, rendering=Rendering.per_answer, train_on=TrainOn(), max_length=sys.maxsize)
        self._tokenize = RowTokenizer(tokenizer, whole, stop_ids, processor=processor or NoProcessor.TEXT_MODEL)
        self._tokenizer = tokenizer
        self._knows_call_stop = False
        self.stop_ids = set(stop_ids)
        """These are the given tokens, and those that would end an answer to any of the prompts so far."""

    def __call__(self, request: Request, issues: Issues) -> Request:
        record = request.record
        whole = request.expected and self._draft(record, request.expected, issues)
        draft = whole or self._draft(record, Message("assistant", ANSWER), issues)
        if draft is None:
            raise BadRecord("the chat template cannot write an answer after it")
        self.stop_ids |= draft.stop_ids
        if isinstance(record, Conversation) and record.tools and not self._knows_call_stop:
            self._add_call_stop()

        ids = draft.sample.input_ids.tolist()
        start = int(draft.sample.supervised.argmax())
        prompt, answer = ids[:start], ids[start : len(ids) - (ids[-1] in draft.stop_ids)]
        placed = draft.sample.images
        tokenized = Tokenized(prompt, [image.ref for image in placed], text_with_marks(self._tokenizer, prompt, placed))
        expected = _decoded_after(self._tokenizer, prompt, answer) if whole else request.expected_text
        return replace(request, tokenized=tokenized, expected_text=expected)

    def _draft(self, record: Conversation | Completion, answer: Message, issues: Issues) -> Draft | None:
        if isinstance(record, Completion):
            record = replace(record, completion=answer.content)
        else:
            context = (replace(message, trained=False) for message in record.messages)
            record = replace(record, messages=(*context, replace(answer, trained=True)))
        drafts = self._tokenize.drafts(record, issues)
        if isinstance(self._tokenize.images, ImageReader):
            self._tokenize.images.finder.take_stamps()  # they would add up over the records
        return drafts[-1] if drafts else None

    def _add_call_stop(self) -> None:
        """Some templates end a tool call with a token of its own."""
        self._knows_call_stop = True
        call = Message("assistant", tool_calls=(PROBE_CALLS[0],))
        with suppress(BadRecord):
            if draft := self._draft(Conversation((FIRST_QUESTION,), (PROBE_TOOL,)), call, Issues()):
                self.stop_ids |= draft.stop_ids


class AnswerReader:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, stop_ids: Ids) -> None:
        self._tokenizer = tokenizer
        self.replies = ReplyReader(tokenizer, config, list(stop_ids))

    def answer(self, request: Request, ids: Ids, stop_ids: Ids, calls_apart: bool = False) -> Answer:
        """Calls that the template could not write again stay in the message's text, unless `calls_apart` is true."""
        stopped = ids[-1] in stop_ids
        text = _decoded_after(self._tokenizer, request.tokenized.ids, ids[:-1] if stopped else ids)
        if isinstance(request.record, Completion):
            return Answer(Message("assistant", text), text, stopped, len(ids))
        known = request.expected.tool_calls if request.expected else ()
        message = self.replies.message(text, request.tokenized.text, known, calls_apart or self.replies.writes_calls)
        return Answer(message, text, stopped, len(ids))

    def so_far(self, request: Request, ids: Ids) -> Message:
        """Read an unfinished answer, whose last token may hold only some bytes of a character."""
        text = _decoded_after(self._tokenizer, request.tokenized.ids, ids).rstrip("\ufffd")
        if isinstance(request.record, Completion):
            return Message("assistant", text)
        return self.replies.message_so_far(text, request.tokenized.text)


def _decoded_after(tokenizer: PreTrainedTokenizerBase, prompt: Ids, ids: Ids) -> str:
    """Decode an answer after its prompt's last token, since alone it may lose its leading space."""
    before, both = (text_with_marks(tokenizer, own, ()) for own in (prompt[-1:], [*prompt[-1:], *ids]))
    return both[len(before) :] if both.startswith(before) else text_with_marks(tokenizer, ids, ())
