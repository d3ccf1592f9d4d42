"""These are the interfaces to a model that generates. The code that asks for answers does not know where it runs.

A `Generator` continues token ids, for an evaluation. A `Sampler` answers records, which a server can do as well.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from app.data.images.files import ImageFile
from app.data.images.image import ImageRef
from app.data.record import Completion, Conversation, Message

Ids = Sequence[int]
Images = Sequence[ImageRef]


@dataclass(frozen=True)
class Sampling:
    """These settings alone decide how tokens are chosen. The base model's generation config plays no part."""

    max_new_tokens: int
    stop_ids: Ids = ()
    temperature: float = 0.0
    """At 0, generation is greedy."""
    top_p: float = 1.0
    samples: int = 1
    """A `Sampler` gives this many answers to each request."""
    seed: int = 0


class Generator(Protocol):
    def generate(
        self, prompts: Sequence[Ids], sampling: Sampling, batch_size: int, images: Sequence[Images] = ()
    ) -> list[list[int]]:
        """Return each prompt's continuation, through its stop token or up to the limit.

        If any prompt has images, `images` lists those of each prompt.
        """


@dataclass(frozen=True)
class Tokenized:
    """A local model is given a prompt in this form."""

    ids: Ids = ()
    images: Images = ()
    text: str = ""


@dataclass(frozen=True)
class Request:
    record: Conversation | Completion
    """The record ends where the answer would begin."""
    number: int = 0
    """With the seed, this number decides the request's random draws, whichever batch or rank it falls to."""
    origin: str = ""
    image_files: tuple[ImageFile, ...] = ()
    expected: Message | None = None
    """This is the record's own answer, if it had one."""
    expected_text: str | None = None
    """This is the same answer as the model would write it."""
    row: dict[str, Any] = field(default_factory=dict)
    other_columns: dict[str, Any] = field(default_factory=dict)
    """These columns of the row are neither the prompt nor the answer."""
    tokenized: Tokenized = Tokenized()


@dataclass(frozen=True)
class Answer:
    message: Message
    text: str
    """The text is as the model wrote it, with any reasoning and markers, but without the stop token."""
    stopped: bool
    """This is false if the answer was cut short."""
    tokens: int | None = None
    """The count includes the stop token. A server gives none for an answer that shares its response with others."""


Answered = tuple[Request, list[Answer]]


class Sampler(Protocol):
    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[list[Answered]]:
        """Yield the answers a few requests at a time, in nearly their order, and read only a little ahead.

        Every rank passes the same requests and gets as many lists, in which it finds those that it answered itself.
        A request that was skipped has no answers.
        """

    def stream(self, request: Request, sampling: Sampling, show: Callable[[Message], None]) -> Answer:
        """Return one answer, and call `show` with all that is known of it whenever it has grown."""
