"""For `app.generate` and `app.chat`, this module opens a model and its tokenizer, and loads no weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from app.checkpoint.fingerprint import Facts, fingerprint_base
from app.checkpoint.manifest import MANIFEST
from app.checkpoint.saved_run import SavedModel, SavedRun
from app.config import Config, DatasetKind, ObjectiveConfig
from app.config.resolved import resolve
from app.data.chat.template import load_template
from app.data.images.processor import ImageProcessor
from app.data.prepare import adopt_processor
from app.extras import require_extra
from app.files import file_digests
from app.generation.base import Sampling
from app.generation.server import ServerSampler
from app.launch.data import image_processor, with_adapters_tokenizer
from app.launch.evaluating import with_saved_model
from app.messages import UserError, say, silenced, warn
from app.model.support import require_divisible_experts, require_language_model
from app.model.vocabulary import NewTokens, add_tokens
from app.model.weights.loading import generation_stop_ids, load_tokenizer
from app.objectives import build_objective
from app.planning.devices import find_hardware
from app.planning.fitting import fitted
from app.training.job import Setup
from app.training.sampling import SampledModel


def open_model(config: Config, has_images: Callable[[], bool]) -> tuple[SampledModel, Facts]:
    """Return the model, and the digests that identify it. `has_images` is asked only if the model reads images."""
    run = None if config.export.run is None else SavedRun.open(config.export.run, config.export.step)
    saved = None
    if run is not None:
        if obstacle := build_objective(config.objective).generation_obstacle:
            raise UserError(f"The model of {config.export.run} cannot be sampled: {obstacle}.")
        saved = SavedModel.of(run, config.model, None)
        config = with_saved_model(config, run, saved)
        say(f"Using the checkpoint of step {run.checkpoint.progress.step} in {run.outputs.folder}.")
    config = with_adapters_tokenizer(replace(config, objective=ObjectiveConfig()))
    trains = saved is not None or config.lora.rank is not None  # a checkpoint loads into the parameters that trained
    setup = Setup.of(resolve(config, find_hardware(nodes=1), trains=trains))
    description, dataset = setup.model, config.dataset
    if description.architecture.is_scorer:
        raise UserError(
            f"{config.model.name_or_path} is a classifier or a reward model, which generates no text. Set "
            "model.name_or_path to a language model. A reward model goes in app.generate's generation.reward."
        )
    require_language_model(description.config, description.given)
    base = description.source
    if base.quantize is not None:
        require_extra("bitsandbytes", "nf4", "model.quantize=nf4")
    if setup.config.topology.ep > 1:
        require_divisible_experts(description.model, base, setup.config.topology.ep)

    tokenizer = load_tokenizer(base)
    add_tokens(tokenizer, base.add_tokens, dataset.chat_template, base.special_tokens)
    if dataset.chat_template is not None:
        tokenizer.chat_template = load_template(dataset.chat_template)
    own_stops = generation_stop_ids(base)
    stops = sorted({*own_stops, *(saved.stop_ids if saved else ()), tokenizer.eos_token_id} - {None})
    tokens = saved.tokens if saved else NewTokens.find(load_tokenizer(base), tokenizer, stops, own_stops)

    processor: ImageProcessor | None = image_processor(base, dataset.image_options)
    trained_on_images = run is not None and run.checkpoint.run.fingerprint.reads_images
    if processor and (trained_on_images or has_images() or _has_only_template(processor, tokenizer.chat_template)):
        adopt_processor(processor, tokenizer, keeps_template=dataset.chat_template is not None)
        setup = replace(setup, model=description.with_vision(), processor=processor)
    if tokenizer.chat_template is None and dataset.kind is not DatasetKind.alpaca:
        setup = _with_plain_prompts(setup)
    with silenced():  # its remarks are about training
        setup = replace(setup, execution=fitted(setup.execution, description, longest=1))

    fingerprint = fingerprint_base(base, config.lora.start_from, tokenizer)
    if config.lora.start_from is not None:
        fingerprint.require_base_of(config.lora.start_from, base)
    checkpoint = None if run is None else run.checkpoint.folder
    facts = fingerprint.model | {"the checkpoint": checkpoint and file_digests([checkpoint / MANIFEST])}
    facts |= {"model.config": base.config, "model.quantize": base.quantize}
    return SampledModel(replace(setup, tokens=tokens), tokenizer, stops, checkpoint), facts


def _has_only_template(processor: ImageProcessor, tokenizers_own: object) -> bool:
    """Some image-text models keep their chat template with the processor alone."""
    return tokenizers_own is None and processor.chat_template is not None


def _with_plain_prompts(setup: Setup) -> Setup:
    """Without a chat template, a prompt that is text can only be given as it is."""
    config = setup.config.given
    if config.dataset.system is not None:
        raise UserError("The tokenizer has no chat template, which dataset.system needs. Set dataset.chat_template.")
    dataset = replace(config.dataset, as_chat=False)
    if dataset.kind is DatasetKind.chat:
        dataset = replace(dataset, kind=DatasetKind.prompt_completion, columns=replace(dataset.columns, messages=None))
    return replace(setup, config=replace(setup.config, given=replace(config, dataset=dataset)))


def connect(config: Config) -> ServerSampler:
    """`model.name_or_path` is asked for only where the server does not list exactly one model."""
    server = ServerSampler(config.generation, config.dataset, config.model.name_or_path)
    say(f"The answers come from {server.model} at {config.generation.server}, with that server's chat template.")
    if config.dataset.chat_template is not None:
        warn("A server cannot be given dataset.chat_template. Start it with the same template.")
    return server


def sampling_settings(config: Config, stop_ids: Sequence[int] = ()) -> Sampling:
    own = config.generation
    return Sampling(own.max_new_tokens, stop_ids, own.temperature, own.top_p, own.samples, config.train.seed)


def describe_sampling(config: Config) -> str:
    keys = ("samples", "temperature", "top_p", "max_new_tokens")
    settings = " ".join(f"generation.{key}={getattr(config.generation, key)}" for key in keys)
    return f"Sampling with {settings} train.seed={config.train.seed}, and no other setting."
