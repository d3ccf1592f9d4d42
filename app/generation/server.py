"""`ServerSampler` answers requests through an OpenAI-compatible server, such as vLLM, SGLang or llama.cpp."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from app.config import DatasetConfig, GenerationConfig
from app.config.validation.generation import KEY_VARIABLE
from app.data.chat.replies import ReplyReader
from app.data.formats.writing import inline_text, message_fields
from app.data.record import Completion, Message, ToolCall
from app.extras import require_extra
from app.generation.base import Answer, Answered, Request, Sampling
from app.generation.requests import data_url
from app.messages import HIDDEN, UserError, first_line, say, warn

RETRIES = 5
_FIRST_WAIT = 0.25
_READ_AHEAD = 4  # times the concurrency, so that one long answer does not leave the server idle
# Servers have defaults of their own for these, or take the model's. These values turn them off.
_NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
_STOPS = ("stop", "tool_calls", "function_call", "eos")


class _Refused(Exception):
    """The server has refused one request as invalid, which no retry would change."""


class ServerSampler:
    """The server applies its own chat template and stop tokens. No local model or tokenizer is read."""

    def __init__(self, config: GenerationConfig, dataset: DatasetConfig, default_model: str) -> None:
        require_extra("openai", "server", "generation.server")
        import openai

        assert config.server is not None
        self._url = config.server if urlsplit(config.server).path.strip("/") else f"{config.server.rstrip('/')}/v1"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} has a character that cannot be sent. Set it to the key alone.")
        options: dict[str, Any] = {"timeout": config.timeout, "max_retries": RETRIES}
        self._client = openai.OpenAI(base_url=self._url, api_key=self._key or "none", **options)
        self._config = config
        self._dataset = dataset
        self._neutral = dict(_NEUTRAL)
        self._takes_several = True
        self.model = config.server_model or self._find_model(default_model)
        without_template = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
        self.replies = ReplyReader(without_template, dataset, [])
        """An answer's text has its reasoning and calls between `dataset.markers`, where this reader finds them."""

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[list[Answered]]:
        pending: deque[AsyncResult[Answered]] = deque()
        with ThreadPool(self._config.concurrency) as pool:  # unlike an executor's, its threads do not delay Ctrl-C
            for request in requests:
                pending.append(pool.apply_async(self._answered, (request, sampling)))
                while pending and (len(pending) >= _READ_AHEAD * self._config.concurrency or pending[0].ready()):
                    yield [pending.popleft().get()]
            yield from ([result.get()] for result in pending)

    def stream(self, request: Request, sampling: Sampling, show: Callable[[Message], None]) -> Answer:
        whole: dict[str, Any] = {"content": "", "reasoning_content": ""}
        calls: dict[int, dict[str, Any]] = {}
        ending = None
        try:
            with self._explained(), self._post(request, sampling, 0, 1, stream=True) as chunks:
                for choice in (choice for chunk in chunks for choice in chunk.get("choices") or ()):
                    delta = choice.get("delta") or {}
                    whole["content"] += delta.get("content") or choice.get("text") or ""
                    whole["reasoning_content"] += delta.get("reasoning_content") or delta.get("reasoning") or ""
                    for part in delta.get("tool_calls") or ():
                        call = calls.setdefault(part.get("index", 0), {"function": {"name": "", "arguments": ""}})
                        for key in call["function"]:
                            call["function"][key] += (part.get("function") or {}).get(key) or ""
                    ending = choice.get("finish_reason") or ending
                    so_far = self.replies.message_so_far(whole["content"], "")
                    show(replace(so_far, reasoning=whole["reasoning_content"] or so_far.reasoning))
        except _Refused as error:
            raise UserError(f"The server refuses the conversation: {error}") from None
        if ending is None:
            raise UserError(f"The server at {self._url} broke off its answer. Check its log.")
        message = whole | {"tool_calls": list(calls.values())}
        answer = self._answer(request, {"message": message, "text": whole["content"], "finish_reason": ending}, None)
        show(answer.message if isinstance(request.record, Completion) else self.replies.message(answer.text, ""))
        return answer

    def _find_model(self, default: str) -> str:
        """Return the server's only model, or the default if the server lists that one or none."""
        import openai

        with self._explained():
            try:
                listing: Any = self._client.get("/models", cast_to=object)
                names = [model["id"] for model in listing["data"]]
            except (openai.APIStatusError, ValueError, KeyError, TypeError):
                names = []
        if len(names) > 1 and default not in names:
            raise UserError(f"The server has the models {', '.join(names):.300}. Set generation.server_model to one.")
        return names[0] if len(names) == 1 else default

    def _answered(self, request: Request, sampling: Sampling) -> Answered:
        """Ask again for any answers that a response lacks."""
        answers: list[Answer] = []
        failures = 0
        while len(answers) < sampling.samples:
            try:
                found = self._ask(request, sampling, len(answers))
            except _Refused as error:
                problem = f"{request.origin}: the server refuses the prompt: {error}"
                if not self._dataset.skip_bad_records:
                    raise UserError(f"{problem}\nTo skip such prompts, add dataset.skip_bad_records=true.") from None
                warn(f"{problem} It is skipped.")
                return request, []
            answers += found
            failures = 0 if found else failures + 1
            if failures > RETRIES:
                raise UserError(
                    f"The server at {self._url} sent no answer to {request.origin}, in {failures} tries. Check its "
                    "log. The same command goes on from where it stopped."
                )
            if failures:
                time.sleep(_FIRST_WAIT * 2 ** (failures - 1))
        return request, answers

    def _ask(self, request: Request, sampling: Sampling, first: int) -> list[Answer]:
        """Return the samples from number `first` on, or as many of them as one response brings."""
        count = sampling.samples - first if self._takes_several else 1
        try:
            try:
                body = self._post(request, sampling, first, count)
            except _Refused:
                if count == 1:
                    raise
                body = self._post(request, sampling, first, 1)  # llama.cpp gives at most one for each of its slots
                if self._takes_several:
                    self._takes_several = False
                    say(f"The server refuses n={count}, so each answer is asked for alone.")
            choices, tokens = body["choices"], (body.get("usage") or {}).get("completion_tokens")
            # For several choices, vLLM counts the tokens of all, and llama.cpp those of one.
            return [self._answer(request, choice, tokens if len(choices) == 1 else None) for choice in choices][:count]
        except (ValueError, KeyError, TypeError, AttributeError):  # the body is empty, or is no completion
            return []

    def _post(self, request: Request, sampling: Sampling, first: int, count: int, stream: bool = False) -> Any:
        """Return the response's JSON, or a stream of it. The typed methods lack the fields that these servers add."""
        import openai

        record = request.record
        seed = np.random.default_rng([sampling.seed, request.number, first]).integers(2**30)
        body: dict[str, Any] = {"model": self.model, "n": count, "seed": int(seed), "stream": stream}
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_tokens": sampling.max_new_tokens}
        body |= self._neutral
        if isinstance(record, Completion):
            body["prompt"] = record.prompt
        else:
            urls = (data_url(Path(file.path).read_bytes()) for file in request.image_files)
            images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            body["messages"] = [message_fields(message, images, for_server=True) for message in record.messages]
            body |= {"tools": list(record.tools)} if record.tools else {}
            if variables := self._dataset.template_kwargs | record.template_kwargs:
                body["chat_template_kwargs"] = variables
        path = "/completions" if isinstance(record, Completion) else "/chat/completions"
        try:
            with self._explained():
                return self._client.post(
                    path, body=body, cast_to=object, stream=stream, stream_cls=openai.Stream[object]
                )
        except _Refused as error:
            if not (unknown := [name for name in _NEUTRAL if name in body and name in str(error)]):
                raise
        for name in unknown:
            if self._neutral.pop(name, None) is not None:
                warn(f"The server does not take {name}, so any default that it has for that shapes the sampling.")
        return self._post(request, sampling, first, count, stream)

    def _answer(self, request: Request, choice: dict[str, Any], tokens: int | None) -> Answer:
        if choice["finish_reason"] in ("abort", "error"):
            raise ValueError("The server gave up on the answer.")
        stopped = choice["finish_reason"] in _STOPS
        if isinstance(request.record, Completion):
            return Answer(Message("assistant", choice["text"] + ""), choice["text"], stopped, tokens)
        fields, markers = choice["message"], self._dataset.markers
        message = self.replies.message(fields.get("content") or "", "", calls_apart=False)
        message = replace(
            message, reasoning=fields.get("reasoning_content") or fields.get("reasoning") or message.reasoning
        )
        for function in (call["function"] for call in fields.get("tool_calls") or ()):
            if (arguments := _object(function["arguments"])) is not None:
                message = replace(message, tool_calls=(*message.tool_calls, ToolCall(function["name"], arguments)))
            else:  # as with a local model, a call that cannot be read stays text
                written = f'{{"name": {json.dumps(function["name"])}, "arguments": {function["arguments"]}}}'
                message = replace(message, content=message.content + written.join(markers.tool_call))
        return Answer(message, inline_text(message, markers), stopped, tokens)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Explain a failure that is left after the client's retries. A server may repeat the key in its message."""
        import openai

        try:
            yield
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            said = error.body.get("message") if isinstance(error.body, dict) else None
            cause = " ".join(str(said or first_line(error.__cause__ or error)).split())
            cause = f"{cause.replace(self._key, HIDDEN) if self._key else cause:.300}".rstrip(".") + "."
            if status in (400, 413, 422):
                raise _Refused(cause) from None
            if isinstance(error, openai.APITimeoutError):
                problem = f"did not answer in generation.timeout={self._config.timeout} seconds. Raise that."
            elif status is None:
                problem = f"cannot be reached, or broke off: {cause} Check that it runs."
            elif status in (401, 403):
                problem = f"answers {status}: {cause} Set {KEY_VARIABLE} to its key."
            elif status == 404:
                problem = f"answers 404: {cause} Check generation.server and generation.server_model."
            else:
                fix = "Lower generation.concurrency." if status == 429 else "Check its log."
                problem = f"keeps answering {status}: {cause} {fix}"
            raise UserError(f"The server at {self._url} {problem}") from None


def _object(arguments: Any) -> dict[str, Any] | None:
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
