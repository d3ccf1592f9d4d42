"""For `app.chat`, this one process holds the model, and answers each line of standard input."""

import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import replace

import torch
from transformers.utils import logging as transformers_logging

from app.config import Config, ParallelConfig
from app.data.issues import Issues
from app.data.record import BadRecord, Message, NeedsSetting
from app.generation.base import Request, Sampler
from app.generation.display import Display
from app.generation.encoding import PromptEncoder
from app.generation.requests import PROMPT_ISSUES
from app.generation.session import HELP, Session
from app.launch.sampled_model import connect, describe_sampling, open_model, sampling_settings
from app.messages import UserError, printable, say, warn
from app.parallel.mesh import Mesh


class _Partner:
    """This is the model that answers. A local one is loaded again with its vision tower at the first image."""

    def __init__(self, config: Config) -> None:
        self._config = replace(config, parallel=ParallelConfig(dp=1))
        self._encode: PromptEncoder | None = None
        self._lacks_tower = False
        self._warned: set[object] = set()
        self.dataset = config.dataset
        self._sampler: Sampler
        if config.generation.server is None:
            self._load(with_images=False)
        else:
            self._sampler = connect(config)

    def _load(self, with_images: bool) -> None:
        def has_images() -> bool:
            self._lacks_tower = True
            return with_images

        model, _ = open_model(self._config, has_images)
        self._lacks_tower &= model.setup.processor is None
        self._context = model.setup.model.architecture.context
        self.dataset = model.setup.config.given.dataset
        self._encode = PromptEncoder(model.tokenizer, self.dataset, model.stop_ids, model.setup.processor)
        vars(self).pop("_sampler", None)  # frees the weights that were loaded before
        self._sampler = model.load(Mesh(torch.device("cuda" if torch.cuda.is_available() else "cpu")))

    def encoded(self, request: Request) -> Request:
        if request.image_files and self._lacks_tower:
            say("Loading the model again, with its vision tower.")
            self._load(with_images=True)
        if self._encode is None:
            return request
        issues = Issues()
        request = self._encode(request, issues)
        for issue in (issue for issue in +issues if issue in PROMPT_ISSUES - self._warned):
            self._warned.add(issue)
            warn(f"The {issue.value.removeprefix('the ')}.")
        if len(request.tokenized.ids) >= self._context:
            raise BadRecord(f"the conversation fills the model's context of {self._context:,} tokens. Type /reset")
        return request

    def answer(self, request: Request, sample: int) -> Message:
        """Show one answer, and return as much of it as there is when it ends or Ctrl-C ends it."""
        sampling = sampling_settings(self._config, sorted(self._encode.stop_ids) if self._encode else ())
        display = Display()
        try:
            answer = self._sampler.stream(
                replace(request, number=request.number * sampling.samples + sample), sampling, display
            )
        except KeyboardInterrupt:
            display.close()
            warn("The answer was interrupted.")
            return display.message
        display.close()
        if not answer.stopped:
            warn(f"The answer was cut short. generation.max_new_tokens is {sampling.max_new_tokens}.")
        return answer.message


def chat(config: Config) -> None:
    """Answers go to standard output, and all else to standard error."""
    transformers_logging.disable_progress_bar()
    with redirect_stdout(sys.stderr):
        partner = _Partner(config)
        session = Session(partner.dataset)
        say("\n".join([describe_sampling(config), *session.notes(), *[HELP] * sys.stdin.isatty()]))
    failures = 0
    for line in _lines():
        try:
            with redirect_stdout(sys.stderr):
                request = session.request(line)
                request = request and partner.encoded(request)
            if request is not None:
                [first, *_] = (partner.answer(request, sample) for sample in range(config.generation.samples))
                session.keep(first)
        except KeyboardInterrupt:
            warn("The turn was interrupted, and is forgotten.")
        except (BadRecord, NeedsSetting, UserError) as error:
            failures += 1
            print(printable(f"Error: {str(error).rstrip('.')}."), file=sys.stderr, flush=True)
    if failures and not sys.stdin.isatty():
        raise UserError(f"{failures:,} line(s) of the input failed, as is said above.")


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # such a line is then refused, and the chat goes on
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing and a history)
    while True:
        try:
            line = input("\n> " if is_terminal and sys.stdout.isatty() else "").removesuffix("\r")
        except KeyboardInterrupt:
            print("\nTo end the chat, press Ctrl-D or type /quit.", file=sys.stderr)
            continue
        except EOFError:
            return
        if line.strip() in ("/quit", "/exit"):
            return
        if line.strip():
            yield line
