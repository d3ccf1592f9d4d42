"""python -m app.preview [the overrides of app.train]: show which tokens would be trained. Also: spanloom preview."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from app.cli import command
from app.config import Config, ObjectiveConfig
from app.config.execution import Execution
from app.messages import UserError, warn

if TYPE_CHECKING:
    from app.data.dataset import Data


def run(config: Config) -> "Data":
    """Print the preview and write its files, without loading the model's weights."""
    # These import torch, which a mistake in the config need not wait for.
    from rich.console import Console

    from app.launch.data import load_data, with_adapters_tokenizer
    from app.launch.score_head import with_score_head
    from app.model.description import ModelDescription
    from app.objectives import build_objective
    from app.planning.fitting import fitted, limited_for_tokenizing
    from app.report.files import write_dump, write_preview_page
    from app.report.preview import audit, chosen_records, view_record
    from app.report.preview_page import preview_page
    from app.report.view import show_audit, show_records

    config, objective = with_adapters_tokenizer(config), build_objective(config.objective)
    objective.check_dataset(config.dataset)
    config, sources = limited_for_tokenizing(config)
    if config.objective != ObjectiveConfig():  # under the default objective, data of any kind can be previewed
        objective.check_kinds({source.config.kind for source in (*sources.train, *sources.held_out)})
    tokenizer, data = load_data(config.model, sources, objective, config.train.seed)
    execution = Execution.given(config, objective.bidirectional)
    summary = None
    try:
        model = ModelDescription(config.model)
        if objective.scores_samples:
            model, objective = with_score_head(model, objective, data, config, trains=True)
        summary = objective.describe(data.inspected)
        execution = fitted(execution, model, data.longest)
    except UserError as error:  # the tokens need only the tokenizer
        warn(f"Training would stop here: {error}")
    collator = replace(execution.collator(config.collator), max_tokens=config.collator.max_tokens)
    config = replace(config, collator=collator, objective=objective.built_from)
    console, one_record = Console(highlight=False), config.preview.record is not None
    records = [view_record(*chosen, tokenizer, whole=one_record) for chosen in chosen_records(data, config)]
    console.print(*show_records(records))
    findings = functools.cache(lambda: audit(data, config, summary))
    if not one_record:
        console.print(*show_audit(findings(), data.inspected))
    if config.preview.dump is not None:
        write_dump(data, config.preview.dump)
    if config.preview.html is not None:
        write_preview_page(preview_page(data, tokenizer, config, records, findings()), data, config.preview.html)
    return data


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "inspect", __doc__)
