"""`app.generate` and `app.chat` prompt a run's model as the run did, apart from the settings that the user names."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from app.checkpoint.earlier_start import open_run
from app.checkpoint.ownership import is_own_export
from app.cli.composition import named_keys
from app.cli.saved_settings import to_evaluate
from app.config import CheckpointConfig, Config, DatasetConfig, DatasetKind, EvaluationConfig, RoutesConfig, TrainConfig
from app.config.conversion import is_under
from app.config.scores import PATTERN_METRICS
from app.config.validation.dataset import RAW_KINDS
from app.config.validation.generation import validate_generation
from app.messages import UserError, say, silenced, warn
from app.report.findings import FINDINGS, Findings

USED_BY_BOTH = (
    *("recipe", "hydra", "version", "model", "lora", "export.run", "export.step", "train.seed", "train.precision"),
    *(f"generation.{key}" for key in ("samples", "temperature", "top_p", "max_new_tokens")),
    *("generation.server", "generation.server_model", "generation.timeout"),
)
_INFERENCE = TrainConfig(compile=False, activation_checkpointing=False)
# A user would expect these to change what is done.
_MISLEADING = ("evaluation", "generation", "train.batch_size", "train.dry_run")
_LOCAL_ONLY = ("lora", "parallel", "export.step", "dataset.max_length", "dataset.image_options")


def sampling_config(config: Config, overrides: Sequence[str], command: str, used: Collection[str]) -> Config:
    """Return the config for a command that reads only the `used` keys."""
    _check_overrides(config, overrides, command, used)
    validate_generation(config.generation)
    named = named_keys(config, overrides)
    config = _with_runs_settings(config, named)
    dataset = config.dataset
    if dataset.kind is DatasetKind.chat and (dataset.prompt_template or dataset.columns.prompt):
        dataset = replace(dataset, kind=DatasetKind.prompt_completion, as_chat=True)
    evaluation = EvaluationConfig()
    if (reward := config.generation.reward) in PATTERN_METRICS:
        evaluation = EvaluationConfig([reward], config.evaluation.pattern)
    elif any(override.startswith("evaluation.pattern=") for override in overrides):
        raise UserError(f"evaluation.pattern is for generation.reward={' or '.join(PATTERN_METRICS)}. Remove it.")
    kernels = config.train.kernels if "train.kernels" in used else False
    return replace(
        config,
        dataset=dataset,
        train=replace(_INFERENCE, seed=config.train.seed, precision=config.train.precision, kernels=kernels),
        routes=RoutesConfig(),
        checkpoint=CheckpointConfig(),
        evaluation=evaluation,
    )


def _check_overrides(config: Config, overrides: Sequence[str], command: str, used: Collection[str]) -> None:
    """A whole training recipe may be given, so only the keys on the command line itself are checked."""
    for key in (override.lstrip("+~").partition("=")[0].replace("/", ".") for override in overrides):
        if is_under(key, used):
            if config.generation.server is not None and is_under(key, _LOCAL_ONLY):
                warn(f"{key} is for a local model, and has no effect with generation.server.")
        elif is_under(key, _MISLEADING):
            instead = f"generation.{key.rpartition('.')[2]}".replace("metrics", "reward")
            has_other = hasattr(config.generation, instead.partition(".")[2]) and is_under(instead, used)
            raise UserError(f"{key} does not apply to {command}. {f'Set {instead}.' if has_other else 'Remove it.'}")
        else:
            warn(f"{key} has no effect on {command}.")


def _with_runs_settings(config: Config, named: set[str]) -> Config:
    """Take the settings of the run in `export.run`, or of the one whose checkpoint or export the model is."""
    path = Path(config.model.name_or_path).expanduser().absolute()
    if config.export.run is None and (path / "checkpoint.json").exists():
        config = replace(config, export=replace(config.export, run=config.model.name_or_path))
        named.discard("model.name_or_path")
    if config.export.run is None and config.export.step is not None:
        raise UserError("export.step chooses among a run's checkpoints. Name the run with export.run, or remove it.")
    if config.export.run is None and not is_own_export(path):
        return config

    outputs, run = open_run(config.export.run or str(path.parent))
    if config.export.run is None:  # an export has its own weights, tokens and template
        run = replace(run, dataset=replace(run.dataset, chat_template=None))
        named = {key for key in named if not is_under(key, ("model", "lora"))}
    with silenced():  # its remarks are about scoring
        taken = replace(to_evaluate(config, run, named), objective=run.objective)
    if config.export.run is None:
        taken = replace(config, dataset=taken.dataset, evaluation=taken.evaluation)
    say(f"The dataset settings that are not given are those of the run in {outputs.folder}.")
    dataset = taken.dataset
    if "dataset.as_chat" not in named and dataset.kind not in RAW_KINDS and _used_template(run.dataset, outputs.folder):
        dataset = replace(dataset, as_chat=True)
    if "dataset.max_length" not in named:
        dataset = replace(dataset, max_length=None)
    return replace(taken, dataset=dataset)


def _used_template(dataset: DatasetConfig, folder: Path) -> bool:
    """A list of messages goes through the template whatever `as_chat` says, so the run's findings are asked too."""
    if dataset.as_chat or (dataset.kind is DatasetKind.chat and not dataset.blend):
        return True
    if dataset.kind in (*RAW_KINDS, DatasetKind.alpaca) or not (folder / FINDINGS).exists():
        return False
    return "plain text" not in (Findings.read(folder).prompt_form or "")
