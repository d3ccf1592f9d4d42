"""This module loads a run's tokenizer and its data, in the same way for training, the preview and `app.prepare`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from app.config import Config, DatasetKind, ModelConfig
from app.config.sources import DataSources
from app.data.chat.template import load_template
from app.data.dataset import Data
from app.data.fields import LABEL, LABEL_TYPES
from app.data.images.processor import ImageProcessor
from app.data.prepare import prepare_data
from app.data.sample import SampleSpec
from app.data.tokenize.encoder import DATA_TOKENS
from app.messages import UserError
from app.model.score_head import scoring_pad_id
from app.model.vocabulary import add_tokens
from app.model.weights.dequantize import Quantization
from app.model.weights.loading import fetching, generation_stop_ids, load_config, load_tokenizer, saved_config
from app.objectives import Objective


def load_data(
    model: ModelConfig, sources: DataSources, objective: Objective, seed: int
) -> tuple[PreTrainedTokenizerBase, Data]:
    """Return the tokenizer and the data. The tokenizer has the chat template and new tokens that made the data."""
    tokenizer = load_tokenizer(model)
    add_tokens(tokenizer, model.add_tokens, sources.common.chat_template, model.special_tokens)
    spec = _with_labels(objective.sample_spec(seed, tokenizer.eos_token_id), sources.common.kind)
    if spec.is_scored:
        template = sources.common.chat_template
        template_source = tokenizer.chat_template if template is None else load_template(template)
        spec = replace(spec, pad_id=scoring_pad_id(load_config(model), tokenizer, str(template_source)))
    processor = image_processor(model, sources.common.image_options)
    return tokenizer, prepare_data(sources, tokenizer, generation_stop_ids(model), spec, processor)


def _with_labels(spec: SampleSpec, kind: DatasetKind) -> SampleSpec:
    """Labelled records can be previewed and prepared under any objective, as pairs can."""
    if kind not in LABEL_TYPES:
        return spec
    fields = {LABEL: LABEL_TYPES[kind], **spec.fields}
    return replace(spec, fields=fields, is_scored=spec.is_scored or (kind is DatasetKind.labelled and not spec.fields))


def image_processor(model: ModelConfig, options: dict[str, Any]) -> ImageProcessor | None:
    """Return the model's processor, which is not loaded yet, or None if the model reads no images."""
    try:
        token_id = getattr(load_config(replace(model, random_init=True)), "image_token_id", None)
    except UserError:  # text can be previewed with only a tokenizer, and training reports this itself
        return None
    if not isinstance(token_id, int):
        return None
    location = Path(model.name_or_path).expanduser()
    name = str(location.absolute()) if location.exists() else model.name_or_path
    return ImageProcessor(name, token_id, options, model.revision, model.trust_remote_code)


def with_adapters_tokenizer(config: Config) -> Config:
    """Take the new tokens and chat template from the adapter in `lora.start_from`, unless the config sets others."""
    model, dataset, adapter = config.model, config.dataset, config.lora.start_from
    if adapter is None:
        return config
    _require_readable_base(model, adapter)
    if model.tokenizer is not None or not (Path(adapter).expanduser() / "tokenizer.json").exists():
        return config
    using_saved = replace(config, model=replace(model, tokenizer=adapter))
    saved = load_tokenizer(using_saved.model)
    try:
        base = load_tokenizer(model)
    except UserError:  # the base has no usable tokenizer, so the adapter was trained with model.tokenizer
        return using_saved
    new = saved.convert_ids_to_tokens(list(range(len(base), len(saved))))
    if saved.get_vocab() != base.get_vocab() | {token: len(base) + at for at, token in enumerate(new)}:
        return using_saved

    given = list(dict.fromkeys([*(model.add_tokens or []), *saved.init_kwargs.get(DATA_TOKENS, ())]))
    if new or given:
        flagged = {token.content for token in saved.added_tokens_decoder.values() if token.special}
        special = [*model.special_tokens, *(token for token in new if token in flagged and token not in given)]
        model = replace(
            model, add_tokens=list(dict.fromkeys([*new, *given])), special_tokens=list(dict.fromkeys(special))
        )
    template, file = saved.chat_template, Path(adapter).expanduser() / "chat_template.jinja"
    if dataset.chat_template is None and isinstance(template, str) and template != base.chat_template:
        dataset = replace(dataset, chat_template=str(file) if file.exists() else template)
    return replace(config, model=model, dataset=dataset)


def _require_readable_base(model: ModelConfig, adapter: str) -> None:
    """The usual advice for a quantized base, to name the unquantized one, would leave the adapter out."""
    with fetching(model.name_or_path, "config", "model.name_or_path"):
        settings = saved_config(model)
    try:
        Quantization.of(model.name_or_path, settings)
    except UserError as error:
        raise UserError(
            f"{error} That model is the base of an adapter, so also add lora.start_from={adapter}, and "
            "model.quantize=nf4 if the adapter was trained over 4-bit weights."
        ) from None
