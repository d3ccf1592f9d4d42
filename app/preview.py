"""python -m app.preview [the same overrides as app.train]: what will be trained. Loads no weights."""

from app.cli import command
from app.config import Config


def main(config: Config) -> None:
    # These import torch, which a mistake in the config need not wait for.
    from rich.console import Console

    from app.model.loading import load_data
    from app.report.files import write_dump, write_page
    from app.report.view import preview

    tokenizer, data = load_data(config)
    parts = list(preview(data, tokenizer, config))
    Console(highlight=False).print(*parts)
    if config.preview.dump is not None:
        write_dump(data, config.preview.dump)
    if config.preview.html is not None:
        write_page(parts, data, config.preview.html)


if __name__ == "__main__":
    command.run(main, "inspect", __doc__)
