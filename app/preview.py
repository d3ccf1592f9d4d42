"""python -m app.preview [the overrides of app.train]: show which tokens would be trained. Also: spanloom preview."""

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

    from app.launch.data import load_data
    from app.launch.fitting import fitted
    from app.report.files import write_dump, write_page
    from app.report.view import preview

    tokenizer, data = load_data(config.model, DataSources.of(config.dataset), config.objective, config.train.seed)
    try:
        config = fitted(config)
    except UserError as error:  # the tokens need only the tokenizer
        warn(f"Training would stop here: {error}")
    parts = list(preview(data, tokenizer, config))
    Console(highlight=False).print(*parts)
    if config.preview.dump is not None:
        write_dump(data, config.preview.dump)
    if config.preview.html is not None:
        write_page(parts, data, config.preview.html)
    return data


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "inspect", __doc__)
