"""The mask rule, stated as checks on finished samples. Shares no code with `app.data`."""

import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from app.conformance.cases import TOOL_PURPOSE, Entry

_WORD = re.compile(r"(?:question|answer|thought|city|result|system)\dx")
# This matches arguments that were encoded as JSON twice, or printed as a Python dict.
_MISENCODED = re.compile(r"""\\"city\dx|\{'city': 'city""")
_PRINTED_PART = re.compile(r"""thinking["']: ["']thought\dx""")
_NO_TEXT: list[Any] = ["", None, [{"type": "text", "text": ""}]]


class Wrong(Exception):
    pass


@dataclass(frozen=True)
class Run:
    """A run is a stretch of supervised tokens, with all the tokens before it as its context."""

    sample: int
    context: list[int]
    tokens: list[int]


@dataclass(frozen=True)
class Oracle:
    tokenizer: PreTrainedTokenizerBase
    tools: list[Entry]
    variables: dict[str, str]
    end_of_turn: str | None
    """The template's publisher says that this text ends a turn. It is None if that is not known."""

    def renderings(self, messages: Sequence[Entry], prompt: bool) -> list[str]:
        """Render the messages in each form in which a caller might pass them to the template."""
        texts = []
        forms = ("field", "inline", "part") if any("reasoning_content" in m for m in messages) else ("field",)
        for empty, as_json, bare, form in itertools.product(_NO_TEXT, (False, True), (False, True), forms):
            entries = [_restyled(message, as_json, empty, form) for message in messages]
            tools = [tool["function"] if bare else tool for tool in self.tools] or None
            try:
                texts.append(
                    self.tokenizer.apply_chat_template(
                        entries, tools=tools, add_generation_prompt=prompt, tokenize=False, **self.variables
                    )
                )
            except Exception:  # the template does not accept this form
                continue
        return [text for text in dict.fromkeys(texts) if not _PRINTED_PART.search(text)]

    def check(
        self, messages: Sequence[Entry], samples: list[tuple[list[int], list[int]]], said: Collection[str]
    ) -> None:
        """Raise `Wrong` unless the samples follow the mask rule. `said` names the data issues that were reported."""
        runs = list(_runs(samples))
        previous: Run | None = None
        for at, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            word = _words(message["content"] or message["tool_calls"])[0]
            found = [run for run in runs if word in self._text(run.tokens)]
            if not found and "tool_calls" in message and "LOST_CALLS" in said:
                _require(not any(word in text for text in self.renderings(messages, False)), "a call is given up")
                continue
            _require(len(found) == 1, f"{word} is supervised {len(found)} times")
            run = found[0]
            runs.remove(run)
            self._check_context(messages[:at], run, said)
            self._check_answer(messages[: at + 1], messages[at + 1 : at + 2], run, said)
            so_far = previous.context + previous.tokens if previous else []
            if previous and run.context[: len(so_far)] == so_far:
                _require(run.sample == previous.sample, f"{word} extends the sample before it, and is not merged")
            previous = run
        _require(not runs, "something other than an answer is supervised")

    def _check_context(self, history: Sequence[Entry], run: Run, said: Collection[str]) -> None:
        prompts = self.renderings(history, prompt=True)
        encoded = [self.tokenizer.encode(prompt, add_special_tokens=False) for prompt in prompts]
        _require(run.context in encoded, "a context is not the inference prompt")
        prompt = self._text(run.context)
        _require(not _MISENCODED.search(prompt), "a call in a context is not encoded once")
        for role, note in (("system", "LOST_SYSTEM"), ("tool", "LOST_RESULTS")):
            for message in history:
                _require(message["role"] != role or message["content"] in prompt or note in said, f"silent {note}")
        _require(not self.tools or TOOL_PURPOSE in prompt or "LOST_TOOLS" in said, "silent LOST_TOOLS")

    def _check_answer(self, turn: Sequence[Entry], following: Sequence[Entry], run: Run, said: Collection[str]) -> None:
        message, prompt, text = turn[-1], self._text(run.context), self._text(run.tokens)
        own = _words([message.get("reasoning_content"), message["content"], message.get("tool_calls")])
        if "reasoning_content" in message and own[0] not in text:
            _require("LOST_REASONING" in said, "silent LOST_REASONING")
            _require(not prompt.rstrip().endswith("<think>"), "an open reasoning block is left without its reasoning")
            del own[0]
        _require(_words(text) == own, f"an answer holds {_words(text)}, not {own}")
        _require(not _MISENCODED.search(text), "a call is not encoded once")
        if prompt.rstrip().endswith("<think>") and "OPEN_REASONING" not in said:
            closed = "<think>" not in text and text.count("</think>") == 1 and own[-1] in text.split("</think>")[1]
            _require(closed, "the prompt's reasoning block is not closed once, before the answer")

        # Collect what the template writes after the answer's last word, as the last message and as an earlier one.
        last = self.renderings(turn, False)
        earlier = self.renderings([*turn, *(following or [{"role": "user", "content": "question9x"}])], True)
        endings = [rendering.rpartition(own[-1])[2] for rendering in last + earlier if own[-1] in rendering]
        body, _, ending = text.rpartition(own[-1])
        _require(any(known.startswith(ending) for known in endings), "an answer does not end as the template's do")
        long_phrases = re.findall(r"[\w ]{30,}", ending)
        _require(not any(phrase in prompt for phrase in long_phrases), "an answer runs into the next turn")
        reasoning_blocks = prompt.rstrip().endswith("</think>") + text.count("</think>")
        _require(reasoning_blocks <= 1, "an answer has two reasoning blocks")
        if "JOINED" not in said:
            _require(any(r.startswith(prompt + body + own[-1]) for r in last), "an answer is not the template's")
        self._check_stop(message, run, ending, [_WORD.split(known)[0] for known in endings], said)

    def _check_stop(self, message: Entry, run: Run, ending: str, endings: list[str], said: Collection[str]) -> None:
        written = self._specials(ending)
        if not written:
            _require("NO_STOP" in said, "silent NO_STOP")
            _require(not any(map(self._specials, endings)), "the template's stop token is not supervised")
            return
        _require(run.tokens[-1] == written[-1], "text is supervised after the stop token")
        _require(run.tokens.count(written[-1]) == 1 or "EARLY_STOP" in said, "the stop token is supervised twice")
        _require(written[-1] not in self._specials("</think></tool_call>"), "an answer stops on a closing marker")
        if self.end_of_turn and "tool_calls" not in message and (stated := self._specials(self.end_of_turn)):
            _require(written[-1] in stated, f"an answer does not stop on {self.end_of_turn}")

    def _specials(self, text: str) -> list[int]:
        added = self.tokenizer.added_tokens_decoder
        return [token for token in self.tokenizer.encode(text, add_special_tokens=False) if token in added]

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)


def _words(value: Any) -> list[str]:
    return _WORD.findall(str(value))


def _runs(samples: list[tuple[list[int], list[int]]]) -> Iterator[Run]:
    for number, (input_ids, labels) in enumerate(samples):
        for on, group in itertools.groupby(range(len(labels)), key=lambda at, labels=labels: labels[at] != -100):  # type: ignore[misc]
            places = list(group)
            if on:
                yield Run(number, input_ids[: places[0]], [labels[at] for at in places])


def _restyled(message: Entry, as_json: bool, empty: Any, reasoning_form: str) -> Entry:
    entry: Entry = json.loads(json.dumps(message))
    if thought := entry.pop("reasoning_content", None):
        if reasoning_form == "inline":
            entry["content"] = f"<think>\n{thought}\n</think>\n\n{entry['content']}"
        elif reasoning_form == "part":
            entry["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": entry["content"]}]
        else:
            entry |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    if entry["role"] == "tool" and isinstance(empty, list):
        entry["content"] = [{"type": "text", "text": entry["content"]}]
    for call in entry.get("tool_calls", ()):
        if as_json:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        entry["content"] = entry["content"] or empty
    return entry
