"""python -m app.preview [the overrides of app.train]: show which tokens would be trained. Also: spanloom preview."""

import functools
from typing import TYPE_CHECKING

from app.cli import command
from app.config import Config
from app.config.sources import DataSources
from app.messages import UserError, warn

if TYPE_CHECKING:
    from app.data.dataset import Data


def run(config: Config) -> "Data":
    """Loads no weights."""
    # These import torch, which a mistake in the config need not wait for.
    from rich.console import Console

    from app.launch.adapters import with_adapters_tokenizer
    from app.launch.data import load_data
    from app.launch.fitting import fitted
    from app.report.files import write_dump, write_preview_page
    from app.report.preview import audit, chosen_records, view_record
    from app.report.preview_page import preview_page
    from app.report.view import show_audit, show_records

    config = with_adapters_tokenizer(config)
    tokenizer, data = load_data(config.model, DataSources.of(config.dataset), config.objective, config.train.seed)
    try:
        config = fitted(config)
    except UserError as error:  # the tokens need only the tokenizer
        warn(f"Training would stop here: {error}")
    console, one_record = Console(highlight=False), config.preview.record is not None
    records = [view_record(*chosen, tokenizer, whole=one_record) for chosen in chosen_records(data, config)]
    console.print(*show_records(records))
    findings = functools.cache(lambda: audit(data, config))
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
