"""`app.evaluate`, as the launcher sees it: choose the model and the data, start the ranks, and report."""

import os
from dataclasses import replace
from pathlib import Path

from app.batching.budgets import longest_unit
from app.checkpoint.outputs import Outputs
from app.checkpoint.ownership import require_unused
from app.checkpoint.saved_run import SavedRun
from app.config import Config, Objective
from app.config.execution import MAX_TOKENS, Execution
from app.config.resolved import resolve
from app.launch.adapters import with_adapters_tokenizer
from app.launch.cluster import locate
from app.launch.devices import find_hardware
from app.launch.fitting import fitted
from app.launch.job import fingerprint_job, prepare_job
from app.launch.launcher import launch
from app.launch.saved_model import SavedModel
from app.messages import UserError, say, warn
from app.model.loading import load_config
from app.model.traits import Architecture
from app.report.findings import Findings
from app.report.metrics import listed, read_metrics
from app.report.run import write_report
from app.training.job import Job
from app.training.scoring import ScoringPayload

_BUDGET = 4096  # nothing is kept for a backward pass, so this fits wherever the model does
_WORST_SHOWN = 5


def evaluate_job(config: Config, base: str | None) -> Outputs:
    """`base` is where the base model of `export.run` is now, if it has moved."""
    if not locate(config.parallel, os.environ).alone:
        raise UserError("app.evaluate starts its own ranks, on one node. Run it without another launcher.")
    outputs = Outputs(Path(config.output_dir).expanduser().absolute())
    require_unused(outputs.folder, [outputs.records])
    run = None if config.export.run is None else SavedRun.open(config.export.run, config.export.step)
    saved = None if run is None else SavedModel.of(run, base, None)
    if saved is not None:
        dataset = replace(
            config.dataset, chat_template=config.dataset.chat_template or saved.config.dataset.chat_template
        )
        new = saved.tokenizer.convert_ids_to_tokens(list(saved.tokens.added))
        config = replace(
            config, model=replace(saved.config.model, add_tokens=new), lora=saved.config.lora, dataset=dataset
        )
    elif config.objective.name is Objective.dpo:
        warn("The model is its own reference, so DPO's loss is ln 2. To score a DPO run, set export.run.")

    resolved = resolve(fitted(with_adapters_tokenizer(config)), find_hardware(nodes=1))
    model = replace(resolved.model, frozen=saved is None and resolved.model.lora is None)
    with outputs.claimed():
        job = prepare_job(replace(resolved, model=model, data=resolved.data.to_score()))
        job = replace(
            job, config=job.config.with_execution(_execution(job)), tokens=saved.tokens if saved else job.tokens
        )
        payload = ScoringPayload(job, outputs, fingerprint_job(job))
        if run is not None:
            payload = replace(payload, checkpoint=run.checkpoint.folder, step=run.checkpoint.progress.step)
        launch(payload, resolved.topology, saves=False)
        write_report(outputs.folder)
    _summarize(outputs)
    return outputs


def _execution(job: Job) -> Execution:
    execution = job.config.execution
    if MAX_TOKENS not in execution.open_keys:
        return execution
    roomy = max(_BUDGET, *(3 * longest_unit(corpus) // 2 for corpus in job.data.held_out.values()))
    largest = Architecture(load_config(job.config.model.base)).largest_budget(job.data.longest)
    return replace(execution, memory=replace(execution.memory, max_tokens=min(roomy, largest or roomy)))


def _summarize(outputs: Outputs) -> None:
    [line] = read_metrics(outputs.metrics)[0]
    worst = Findings.read(outputs.folder).worst[:_WORST_SHOWN]
    say(f"\n{listed(line)}\nThe highest losses:")
    for example in worst:
        say(f"  {example.scores['loss']:.4f}  {example.origin}")
    say(f"Each record's results are in {outputs.records}, and the report beside it.")
