"""Load the chat template, and render messages through it in the style that it expects."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase

from app.data.images.reader import ChatImages
from app.data.record import IMAGE_MARK, BadRecord, Message, ToolCall
from app.data.tokenize.encoder import BREAK
from app.messages import UserError, first_line

# These are arguments of `apply_chat_template` itself, so they cannot be template variables.
_RESERVED = {
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"),
    *("return_assistant_tokens_mask", "self"),
}
CLOCK_CALL = re.compile(r"\bstrftime_now\s*\(")
_DATE_CALL = re.compile(r"""\bstrftime_now\s*\(\s*(["'])([^"'\\]*)\1\s*\)""")
NO_TEXT: tuple[Any, ...] = ("", None, [{"type": "text", "text": ""}])


def load_template(setting: str) -> str | dict[str, str]:
    """Load `dataset.chat_template`, which is literal Jinja, a text file, or a JSON file with a `chat_template` key."""
    if _is_jinja(setting):
        return setting
    path = Path(setting).expanduser()
    try:
        template: Any = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".json":
            template = json.loads(template)["chat_template"]
            if isinstance(template, list):  # named templates, as tokenizer_config.json holds them
                template = {entry["name"]: entry["template"] for entry in template}
    except OSError as error:
        raise UserError(f"dataset.chat_template: {setting} is neither Jinja nor a file ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise UserError(f"dataset.chat_template: {setting} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"dataset.chat_template: {setting}:{error.lineno} is not valid JSON: {error.msg}.") from None
    except (KeyError, TypeError):
        raise UserError(f"dataset.chat_template: {setting} has no `chat_template` key.") from None
    if not _is_jinja(template_text(template)):
        raise UserError(f"dataset.chat_template: {setting} holds no Jinja template.")
    return template


def template_text(template: Any) -> str:
    """Return the source of a template, or the joined sources of a dict of named templates."""
    return "\n".join(map(str, template.values())) if isinstance(template, dict) else str(template or "")


@functools.lru_cache(maxsize=8)
def with_date(template: str, date: str) -> str:
    """Replace each `strftime_now` call with the formatted date, since transformers lets no caller override it."""
    moment = datetime.fromisoformat(date)
    return _DATE_CALL.sub(lambda call: f"({json.dumps(moment.strftime(call[2]), ensure_ascii=False)})", template)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


@dataclass(frozen=True)
class MessageStyle:
    """A style says in which form a template expects text, tools, tool calls and reasoning."""

    text_as_parts: bool = False
    """Some templates of image-text models write nothing for content that is a string."""
    arguments_as_json: bool = False
    no_text: Any = ""
    """A message that has only tool calls gets this content, which is one of NO_TEXT."""
    results_as_parts: bool = False
    """Some templates loop over a tool's result, and would take a string letter by letter."""
    bare_tools: bool = False
    inline_reasoning: tuple[str, str] | None = None
    """If the template has no field for reasoning, the reasoning goes into the content between these markers."""
    reasoning_as_part: bool = False
    """Some templates take reasoning only as a `thinking` part of the content."""


class _ImagePart(dict[str, str]):
    """A template sees only the part's type. The renderer also needs to know which image it is."""

    def __init__(self, number: int) -> None:
        super().__init__(type="image")
        self.number = number


@dataclass(frozen=True)
class Renderer:
    """A renderer applies a chat template with every input fixed except the messages."""

    tokenizer: PreTrainedTokenizerBase
    tools: Sequence[dict[str, Any]] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    style: MessageStyle = MessageStyle()
    template: str | None = None
    """If set, this template replaces the tokenizer's own."""
    date: str | None = None
    """A template that asks for today's date is given this ISO date."""
    images: ChatImages | None = None
    """The rendering has each of these images as the processor expands it."""

    def __call__(self, messages: Sequence[Message], prompt: bool = False) -> str:
        """Render the messages, followed by the generation prompt if `prompt` is true."""
        return self.render([self.entry(message) for message in messages], prompt)

    def render(self, entries: list[dict[str, Any]], prompt: bool = False) -> str:
        if self.template is None and self.tokenizer.chat_template is None:
            raise UserError(
                "The tokenizer has no chat template, as is usual for a base model. Add dataset.chat_template=FILE, "
                "or train on plain text with dataset=prompt_completion dataset.as_chat=false."
            )
        if reserved := _RESERVED & set(self.variables):
            raise BadRecord(f"template_kwargs cannot set `{min(reserved)}`")
        tools = [tool.get("function", tool) if self.style.bare_tools else tool for tool in self.tools]
        template = self.template
        try:
            if self.date is not None:
                template = with_date(self.tokenizer.get_chat_template(template, tools or None), self.date)
            text: str = self.tokenizer.apply_chat_template(
                entries,
                tools=tools or None,
                chat_template=template,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"the chat template refuses the conversation: {first_line(error)}"
            if isinstance(error, jinja2.UndefinedError | TypeError):
                problem += ". It may need the record to have tools, or a variable in dataset.template_kwargs"
            raise BadRecord(problem) from None
        text = text.replace(json.dumps(BREAK)[1:-1], BREAK)  # as `tojson(ensure_ascii=true)` spells it
        return text if self.images is None else _expanded(text, entries, self.images)

    def entry(self, message: Message) -> dict[str, Any]:
        entry: dict[str, Any] = {"role": message.role, "content": message.content, **message.extra}
        if message.reasoning and self.style.inline_reasoning:
            opening, closing = self.style.inline_reasoning
            entry["content"] = f"{opening}\n{message.reasoning.strip()}\n{closing}\n\n{message.content}"
        elif message.reasoning and self.style.reasoning_as_part:
            text = [{"type": "text", "text": message.content}] if message.content else []
            entry["content"] = [{"type": "thinking", "thinking": message.reasoning}, *text]
        elif message.reasoning:
            entry |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message.reasoning)
        if self.images is not None and IMAGE_MARK.search(message.content):
            entry["content"] = _parts(message.content)
        elif message.role == "tool" and self.style.results_as_parts:
            entry["content"] = [{"type": "text", "text": message.content}]
        elif self.style.text_as_parts and isinstance(entry["content"], str):
            entry["content"] = [{"type": "text", "text": entry["content"]}]
        if message.tool_calls:
            entry["tool_calls"] = [self._call(call) for call in message.tool_calls]
            entry["content"] = entry["content"] or self.style.no_text
        return entry

    def _call(self, call: ToolCall) -> dict[str, Any]:
        as_json = self.style.arguments_as_json
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_json else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _parts(content: str) -> list[dict[str, str]]:
    pieces = enumerate(IMAGE_MARK.split(content))  # texts alternate with the images' numbers
    return [_ImagePart(int(piece)) if at % 2 else {"type": "text", "text": piece} for at, piece in pieces if piece]


def _expanded(text: str, entries: list[dict[str, Any]], images: ChatImages) -> str:
    """Expand the placeholders before tokenizing, as the processor does, since their edges may merge with the text."""
    parts = (part for entry in entries if isinstance(entry["content"], list) for part in entry["content"])
    expansions = [images.expansions[part.number] for part in parts if isinstance(part, _ImagePart)]
    first, *pieces = text.split(images.placeholder)
    if len(pieces) != len(expansions):
        raise BadRecord(
            f"the chat template writes {images.placeholder} {len(pieces)} time(s) for {len(expansions)} image(s). It "
            "may take none in a tool's result; move those in a dataset.transform, or set dataset.chat_template"
        )
    return first + "".join(expansion + piece for expansion, piece in zip(expansions, pieces, strict=True))
