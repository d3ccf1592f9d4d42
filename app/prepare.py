"""python -m app.prepare [the same overrides as app.train]: tokenize ahead of the job."""

from app.cli import command
from app.config import Config
from app.messages import say


def main(config: Config) -> None:
    # These import torch, which a mistake in the config need not wait for.
    from app.model.loading import load_data
    from app.report.files import write_tokens

    tokenizer, data = load_data(config)
    if config.prepare.indexed is not None:
        write_tokens(data, config.prepare.indexed, len(tokenizer))
    elif (folder := data.train.parts[0].store.folder) is None:
        say("A stream is tokenized as it is trained. To write its tokens out, set prepare.indexed=PREFIX.")
    else:
        say(f"The tokens are in {folder.parent}")


if __name__ == "__main__":
    command.run(main, "inspect", __doc__)
