"""A `Session` holds the state of `app.chat`, and turns each line of input into a command or a request."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from app.config import DatasetConfig, DatasetKind
from app.data.formats.columns import filled_template
from app.data.formats.tools import read_tools
from app.data.formats.writing import message_fields
from app.data.images.files import ImageFinder
from app.data.record import BadRecord, Message
from app.generation.base import Request
from app.generation.requests import RequestReader, template_columns
from app.messages import first_line, say

HELP = """Each line is a turn. Ctrl-C ends an answer, and Ctrl-D or /quit the chat.
  /reset         Forget the conversation
  /system TEXT   Set the system message, or with no text remove it
  /image FILE    Attach an image to the next turn
  /tools FILE    Offer the tools in a JSON file
  /result TEXT   Answer a tool call
  //TEXT         Send a line that begins with a slash"""


class Session:
    def __init__(self, dataset: DatasetConfig) -> None:
        is_chat = dataset.kind is DatasetKind.chat or (dataset.kind is DatasetKind.indexed and not dataset.plain_text)
        self.is_plain = not (is_chat or dataset.as_chat)
        self._template = dataset.prompt_template
        self._columns = template_columns(dataset)
        self._system = dataset.system
        self._is_alpaca = self.is_plain and dataset.kind is DatasetKind.alpaca and not self._template
        kind = DatasetKind.alpaca if self._is_alpaca else DatasetKind.prompt_completion
        own = DatasetConfig(kind if self.is_plain else DatasetKind.chat)
        own = replace(own, alpaca=dataset.alpaca, markers=dataset.markers, cache_dir=dataset.cache_dir)
        self._read = RequestReader(own, ())
        self._finder = ImageFinder(own, ())
        self._messages: list[dict[str, Any]] = []
        self._images: list[str] = []
        self._tools: Any = None
        self._pending: list[dict[str, Any]] = []
        self._numbers = itertools.count()

    def notes(self) -> list[str]:
        notes = ["Prompts are plain text, with no chat template, so each line stands alone."] if self.is_plain else []
        if len(self._columns) > 1:
            notes.append(f"Write each turn as a JSON object with the keys {', '.join(sorted(self._columns))}.")
        return notes + ([f"The system message is: {self._system}"] if self._system else [])

    def request(self, line: str) -> Request | None:
        """Return the request that a line makes, or None if it is a command that needs no answer."""
        if not line.startswith("/") or line.startswith("//"):
            return self._turn(self._filled(line.removeprefix("/")))
        name, _, argument = line.strip().partition(" ")
        argument = argument.strip()
        if self.is_plain and name in ("/system", "/image", "/tools", "/result"):
            raise BadRecord(f"{name} needs a chat template, and these prompts are plain text")
        if name in ("/image", "/tools", "/result") and not argument:
            raise BadRecord(f"{name} needs an argument. /help shows it")
        if name == "/result":
            return self._with_message({"role": "tool", "content": argument})
        if name == "/reset":
            self._messages, self._images = [], []
            say("The conversation is forgotten.")
        elif name == "/system":
            self._system = argument or None
            say(f"The system message is {'set' if argument else 'removed'}.")
        elif name == "/image":
            given = argument.strip("'\"")  # a terminal quotes a file that is dropped on it
            source = given if "://" in given else str(Path(given).expanduser().absolute())
            self._images.append(self._finder.find(source, 0).path)
            say("The image goes with the next turn.")
        elif name == "/tools":
            self._tools = _tools_in(Path(argument).expanduser())
            say(f"The model is offered {len(self._tools)} tool(s).")
        elif name == "/help":
            say(HELP)
        else:
            raise BadRecord(f"there is no command {name:.40}. /help lists them")
        return None

    def keep(self, answer: Message) -> None:
        """Add the last request's turn and its answer to the history. A turn that got no answer is forgotten."""
        if not self.is_plain:
            self._messages += [*self._pending, message_fields(answer)]

    def _filled(self, line: str) -> str:
        """Put a line into `dataset.prompt_template`, in the place of its column."""
        if self._template is None:
            return line
        try:
            row = json.loads(line) if len(self._columns) > 1 else dict.fromkeys(self._columns, line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise BadRecord(f"the turn should be a JSON object with the keys {', '.join(sorted(self._columns))}")
        return filled_template(row, self._template)

    def _turn(self, text: str) -> Request:
        if self.is_plain:
            row = {"instruction" if self._is_alpaca else "prompt": text}
            return replace(self._read(row), number=next(self._numbers))
        images = [{"type": "image", "path": path} for path in self._images]
        self._images = []
        return self._with_message(
            {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
        )

    def _with_message(self, message: dict[str, Any]) -> Request:
        self._pending = [message]
        row = {"system": self._system, "messages": [*self._messages, message], "tools": self._tools}
        return replace(self._read(row), number=next(self._numbers))


def _tools_in(path: Path) -> list[dict[str, Any]]:
    try:
        return list(read_tools(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise BadRecord(f"{path} cannot be read: {first_line(error)}") from None
