"""`generation.reward` scores answers with a metric, the user's function or a reward model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from app.config import DatasetConfig, ModelConfig
from app.config.adapters import ADAPTER_CONFIG
from app.config.scores import BUILT_IN_METRICS
from app.data.chat.conversation import ChatTokenizer
from app.data.chat.replies import ReplyReader
from app.data.chat.template import template_text
from app.data.issues import Issues
from app.data.record import BadRecord, Completion
from app.data.tokenize.encoder import Encoder
from app.data.tokenize.escaping import Escaper
from app.generation.base import Answer, Request
from app.generation.metrics import Attempt, build_reward
from app.messages import UserError
from app.model.traits import Architecture
from app.model.weights.loading import fetching, load_config, load_tokenizer

Reward = Callable[[Request, Sequence[Answer]], list[float]]
_BATCH_TOKENS = 8192


def is_reward_model(spec: str) -> bool:
    return spec not in BUILT_IN_METRICS and Path(spec).expanduser().is_dir()


class MetricReward:
    def __init__(self, spec: str, pattern: str | None, reader: ReplyReader) -> None:
        if spec not in BUILT_IN_METRICS and ":" not in spec and ("/" in spec or "." not in spec):
            raise UserError(
                f"generation.reward is {spec}, and there is no such metric or folder. Write "
                f"{', '.join(BUILT_IN_METRICS)}, FILE.py:NAME, or the folder of a reward model."
            )
        self._spec = spec
        self._score = build_reward(spec, pattern, reader)

    def check(self, request: Request) -> None:
        """Refuse, before any weights load, a record that a built-in metric cannot score."""
        if self._spec in BUILT_IN_METRICS:
            if request.expected_text is None:
                raise UserError(
                    f"{request.origin} has no answer for generation.reward={self._spec} to compare with. Name its "
                    "column, as in dataset.columns.completion=NAME, or use FILE.py:NAME or a reward model."
                )
            self._score(_attempt(request, request.expected_text, True))

    def __call__(self, request: Request, answers: Sequence[Answer]) -> list[float]:
        return [self._score(_attempt(request, answer.text, answer.stopped)) for answer in answers]


def _attempt(request: Request, text: str, stopped: bool) -> Attempt:
    calls = request.expected.tool_calls if request.expected else ()
    return Attempt(request.origin, request.row, request.tokenized.text, request.expected_text, text, stopped, calls)


class RewardModel:
    """The model scores the whole conversation in its own chat template, or a plain prompt followed by its answer."""

    def __init__(self, folder: str, dataset: DatasetConfig, trust_remote_code: bool) -> None:
        """Check the folder. The weights are read by `load`."""
        self._source = ModelConfig(folder, trust_remote_code=trust_remote_code)
        self._require_reward_model(Path(folder).expanduser())
        self._tokenizer = tokenizer = load_tokenizer(self._source)
        markers = dataset.markers
        inline = [*markers.reasoning, *markers.tool_call, *markers.tool_response]
        self._encoder = Encoder(tokenizer, template_text(tokenizer.chat_template), inline)
        self._escape = Escaper(self._encoder, markers, dataset.parse_special_tokens)
        self._chat = ChatTokenizer(tokenizer, self._encoder, dataset, [tokenizer.eos_token_id])
        self._model: Any = None

    def _require_reward_model(self, path: Path) -> None:
        if not (path / "config.json").exists():
            if (path / "model" / "config.json").exists():
                raise UserError(f"{path} is a run's folder. Add generation.reward={path / 'model'}.")
            if (path / ADAPTER_CONFIG).exists():
                raise UserError(
                    f"generation.reward takes a whole model, and {path} is an adapter. Give the run's merged model, "
                    "or write one with python -m app.export export.run=RUN output_dir=FOLDER."
                )
            raise UserError(f"generation.reward is the folder {path}, which has no config.json. Give a reward model's.")
        config = load_config(self._source)
        [name, *_] = config.architectures or ["model of no named class"]
        if not name.endswith("ForSequenceClassification") or config.num_labels != 1:
            labels = f" with {config.num_labels} labels" if name.endswith("Classification") else ""
            raise UserError(
                f"generation.reward needs a sequence classifier with one label, and {path} is a {name}{labels}. "
                "Train one with objective=reward."
            )

    def check(self, request: Request) -> None:
        record = request.record
        if not isinstance(record, Completion) and record.images:
            raise UserError(f"{request.origin} has an image, which a reward model is not given. Use FILE.py:NAME.")
        if not isinstance(record, Completion) and self._tokenizer.chat_template is None:
            raise UserError(
                f"{request.origin} is a conversation, and the reward model in {self._source.name_or_path} has no chat "
                "template. Use one that was trained on conversations."
            )

    def load(self, device: torch.device, bf16: bool) -> "RewardModel":
        options = {"dtype": torch.bfloat16 if bf16 else torch.float32, "output_loading_info": True}
        if Architecture(load_config(self._source)).caps_attention_scores:
            options["attn_implementation"] = "eager"  # transformers' SDPA path leaves the cap out
        with fetching(self._source.name_or_path, "reward model", "generation.reward") as location:
            trusted = self._source.trust_remote_code
            model, report = AutoModelForSequenceClassification.from_pretrained(
                location, trust_remote_code=trusted, **options
            )
        if missing := report["missing_keys"]:
            raise UserError(f"The reward model in {location} has no weights for {min(missing)}. Use a trained one.")
        self._model = model.to(device).eval()
        return self

    @torch.no_grad()
    def __call__(self, request: Request, answers: Sequence[Answer]) -> list[float]:
        try:
            sequences = [self._ids(request, answer) for answer in answers]
        except BadRecord as error:
            raise UserError(f"{request.origin} cannot be given to the reward model: {error}.") from None
        model, width = self._model, max(map(len, sequences))
        architecture = Architecture(model.config)
        if width > architecture.context:
            raise UserError(
                f"With its answer, {request.origin} has {width:,} tokens, and the reward model's context is "
                f"{architecture.context:,}. Lower generation.max_new_tokens or dataset.max_length."
            )
        # The model finds a row's last token by its pad token, so without one each row goes alone.
        pad_id = model.config.get_text_config().pad_token_id
        size = 1 if pad_id is None or width > architecture.safe_width else max(_BATCH_TOKENS // width, 1)
        rewards: list[float] = []
        for first in range(0, len(sequences), size):
            rows = sequences[first : first + size]
            longest = max(map(len, rows))
            ids = torch.tensor([row + [pad_id] * (longest - len(row)) for row in rows], device=model.device)
            mask = torch.tensor([[1] * len(row) + [0] * (longest - len(row)) for row in rows], device=model.device)
            rewards += model(input_ids=ids, attention_mask=mask).logits[:, 0].float().tolist()
        if not all(map(math.isfinite, rewards)):
            raise UserError(f"The reward model's score for {request.origin} is not finite. Add train.precision=fp32.")
        return rewards

    def _ids(self, request: Request, answer: Answer) -> list[int]:
        """As in training, a special token that the text spells stays text, so that an answer cannot forge a turn."""
        record, issues = request.record, Issues()
        if isinstance(record, Completion):
            text = self._escape.text(record.prompt, issues) + self._escape.answer(answer.text, issues)
            probe = self._tokenizer("a", return_special_tokens_mask=True)
            marks = probe["special_tokens_mask"]
            opening, closing = (
                probe["input_ids"][: marks.index(0)],
                probe["input_ids"][len(marks) - marks[::-1].index(0) :],
            )
            return [*opening, *self._encoder.encode(text).ids, *closing]
        whole = self._escape.conversation(replace(record, messages=(*record.messages, answer.message)), issues)
        return self._encoder.encode(self._chat.writer(whole, issues).render(whole.messages)).ids
