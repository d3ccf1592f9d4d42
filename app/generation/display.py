"""This module prints an answer while it grows, with its reasoning and its tool calls apart from its text."""

import json
import sys

from app.data.record import Message
from app.messages import printable

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Display:
    """A display serves one answer. Control codes in the model's text are printed as their escapes."""

    def __init__(self) -> None:
        self.message = Message("assistant")
        """This is all that has been shown."""
        self._shown = {"reasoning": "", "answer": ""}
        self._section: str | None = None

    def __call__(self, message: Message) -> None:
        self.message = message
        self._extend("reasoning", message.reasoning.strip())
        self._extend("answer", message.content.strip())

    def close(self) -> None:
        if self._section is not None or not self.message.tool_calls:
            self._write("\n")
        for call in self.message.tool_calls:
            self._write(f"[tool call] {call.name} {json.dumps(call.arguments, ensure_ascii=False)}\n")

    def _extend(self, section: str, text: str) -> None:
        shown = self._shown[section]
        if shown.startswith(text):
            return
        if not text.startswith(shown):  # later tokens have changed how the earlier ones read
            shown = ""
        if section != self._section or not shown:
            is_plain_answer = section == "answer" and self._section is None
            self._write("" if is_plain_answer else "\n" * (self._section is not None) + f"[{section}]\n")
        self._write(text[len(shown) :], dim=section == "reasoning")
        self._shown[section] = text
        self._section = section

    def _write(self, text: str, dim: bool = False) -> None:
        text = printable(text)
        print(_DIM + text + _PLAIN if dim and sys.stdout.isatty() else text, end="", flush=True)
