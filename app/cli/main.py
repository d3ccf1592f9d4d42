"""`spanloom COMMAND [overrides]` does the same as `python -m app.COMMAND`."""

import runpy
import sys

from app.messages import command_output, printable

_COMMANDS = {
    "train": "Fine-tune a model",
    "preview": "Show which tokens would be trained, and audit the data",
    "prepare": "Tokenize the data ahead of the job",
    "evaluate": "Score a model, an adapter or a checkpoint on any data",
    "export": "Write a run's checkpoint as a model or an adapter",
    "chat": "Talk to a model, an adapter or a checkpoint",
    "generate": "Sample answers to a data set's prompts, score them and keep the best",
    "compare": "Compare runs or evaluations, with an interval for each difference",
    "convert": "Print the recipe for a TRL, Axolotl or LLaMA-Factory config",
    "sync": "Send a run's metrics to MLflow or TensorBoard",
    "conformance": "Check the loss masks of a folder of chat templates",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else None
    if name in _COMMANDS:
        del sys.argv[1]
        runpy.run_module(f"app.{name}", run_name="__main__", alter_sys=True)
        return
    listing = "".join(f"\n  {command:13}{summary}" for command, summary in _COMMANDS.items())
    usage = f"Usage: spanloom COMMAND [overrides]\n{listing}\n\nspanloom COMMAND --help says more."
    if name not in ("-h", "--help"):
        sys.exit(usage if name is None else f"Error: There is no command {printable(name)}.\n{usage}")
    with command_output():
        print(usage)
