"""For `app.evaluate`, the launcher chooses the model and the data, starts the ranks, and reports."""

import os
from dataclasses import replace
from pathlib import Path

from app.batching.budgets import longest_unit
from app.checkpoint.fingerprint import Digest, RunFingerprint
from app.checkpoint.outputs import Outputs
from app.checkpoint.ownership import require_unused
from app.checkpoint.saved_run import SavedModel, SavedRun
from app.config import Config
from app.config.execution import MAX_TOKENS, Execution
from app.config.resolved import resolve
from app.config.sources import DataSources
from app.launch.cluster import locate
from app.launch.data import with_adapters_tokenizer
from app.launch.job import fingerprint_job, prepare_job
from app.launch.launcher import launch
from app.messages import UserError, say, warn
from app.objectives import build_objective
from app.planning.devices import find_hardware
from app.report.findings import Findings
from app.report.matrix import class_table
from app.report.metrics import listed, read_metrics
from app.report.run import write_report
from app.training.job import Job
from app.training.scoring import ScoringPayload

_BUDGET = 4096  # nothing is kept for a backward pass, so this fits wherever the model does
_WORST_SHOWN = 5


def evaluate_job(config: Config) -> Outputs:
    if not locate(config.parallel, os.environ).alone:
        raise UserError("app.evaluate starts its own ranks, on one node. Run it without another launcher.")
    outputs = Outputs(Path(config.output_dir).expanduser().absolute())
    require_unused(outputs.folder, [outputs.records])
    run = None if config.export.run is None else SavedRun.open(config.export.run, config.export.step)
    saved = None
    if run is not None:
        saved = SavedModel.of(run, config.model, None)
        config = with_saved_model(config, run, saved)
    objective = build_objective(config.objective)
    if run is None and objective.uses_reference:
        warn("The model is its own reference, so every reward is 0. To score a run against its own, set export.run.")
    if run is not None and objective.scores_samples != (run.checkpoint.run.fingerprint.score_head is not None):
        raise UserError(
            f"The run trained the head of objective={run.config.objective.name}, which objective="
            f"{config.objective.name} cannot score. Give data of the run's kind, and no other objective."
        )

    config = with_adapters_tokenizer(config)
    trains = saved is not None or config.lora.rank is not None  # a checkpoint loads into the parameters that trained
    resolved = resolve(config, find_hardware(nodes=1), DataSources.of(config.dataset).to_score(), trains)
    with outputs.claimed():
        job = prepare_job(resolved, with_vision=run is not None and run.checkpoint.run.fingerprint.reads_images)
        job = replace(job, execution=_execution(job), tokens=saved.tokens if saved else job.tokens)
        payload = ScoringPayload(job, outputs, fingerprint_job(job))
        if run is not None:
            if job.model.score_head != (head := run.checkpoint.run.fingerprint.score_head):
                raise UserError(f"These settings need another head than the run's, {head}. Use the run's own.")
            _warn_of_changed_data(config, run, payload.fingerprint)
            payload = replace(payload, checkpoint=run.checkpoint.folder, step=run.checkpoint.progress.step)
        launch(payload, resolved.topology, saves=False)
        write_report(outputs.folder)
    _summarize(outputs)
    return outputs


def with_saved_model(config: Config, run: SavedRun, saved: SavedModel) -> Config:
    """Add what only the checkpoint knows, such as the text of its chat template, whose file may have changed."""
    model = saved.config.model
    dataset = run.checkpoint.run.fingerprint.as_begun(config).dataset
    if dataset.chat_template == run.config.dataset.chat_template:
        dataset = replace(dataset, chat_template=saved.config.dataset.chat_template)
    else:  # another template must not change the vocabulary
        model = replace(model, add_tokens=saved.tokenizer.convert_ids_to_tokens(list(saved.tokens.added)))
    return replace(config, model=model, dataset=dataset)


def _warn_of_changed_data(config: Config, run: SavedRun, now: RunFingerprint) -> None:
    same_settings = replace(config.dataset, chat_template=None) == replace(run.config.dataset, chat_template=None)
    had_held_out = bool(DataSources.of(run.config.dataset).held_out)
    if same_settings and had_held_out and now.held_out != run.checkpoint.run.fingerprint.held_out:
        warn("The held-out tokens are not those that the run had, so the scores cannot be compared with the run's own.")
    before, frozen = run.checkpoint.run.fingerprint.model.get(Digest.frozen_models), now.model.get(Digest.frozen_models)
    if before and frozen and before != frozen:
        warn("The objective's frozen model, such as its teacher, has other weights than it had in the run.")


def _execution(job: Job) -> Execution:
    execution = job.execution
    if MAX_TOKENS not in execution.auto_keys:
        return execution
    full_speed_budget = max(_BUDGET, *(3 * longest_unit(corpus) // 2 for corpus in job.data.held_out.values()))
    largest = job.model.architecture.largest_budget(job.data.longest)
    budget = min(full_speed_budget, largest or full_speed_budget)
    return replace(execution, memory=replace(execution.memory, max_tokens=budget))


def _summarize(outputs: Outputs) -> None:
    [line] = read_metrics(outputs.metrics)[0]
    findings = Findings.read(outputs.folder)
    say("\n".join(["", listed(line), *class_table(findings.confusion), "The highest losses:"]))
    for example in findings.worst[:_WORST_SHOWN]:
        say(f"  {example.scores['loss']:.4f}  {example.origin}")
    say(f"Each record's results are in {outputs.records}, and the report beside it.")
