"""python -m app.prepare [the overrides of app.train]: tokenize the data ahead of the job. Also: spanloom prepare."""

from typing import TYPE_CHECKING

from app.cli import command
from app.config import Config
from app.messages import say

if TYPE_CHECKING:
    from app.data.dataset import Data


def run(config: Config) -> "Data":
    # These import torch, which a mistake in the config need not wait for.
    from app.launch.data import load_data, with_adapters_tokenizer
    from app.objectives import build_objective
    from app.planning.fitting import limited_for_tokenizing
    from app.report.files import write_tokens

    config, objective = with_adapters_tokenizer(config), build_objective(config.objective)
    objective.check_dataset(config.dataset)
    config, sources = limited_for_tokenizing(config)
    tokenizer, data = load_data(config.model, sources, objective, config.train.seed)
    if config.prepare.indexed is not None:
        write_tokens(data, config.prepare.indexed, len(tokenizer))
    elif (folder := data.inspected.parts[0].store.folder) is None:
        say("A stream is tokenized as it is trained. To write its tokens out, set prepare.indexed=PREFIX.")
    else:
        say(f"The tokens are in {folder.parent}")
    return data


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "inspect", __doc__)
