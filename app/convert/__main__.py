"""Print the Spanloom recipe for a TRL, Axolotl or LLaMA-Factory config. Its comments account for every key.

The exit status is 1 if something that Spanloom does not support would change the result.
"""

import argparse
import sys
from pathlib import Path

from app.config.peers import Peer
from app.convert import axolotl, llama_factory, trl
from app.convert.ledger import Ledger, Status
from app.convert.reading import count, read_settings
from app.convert.recipe import lines_of, one_line, problem_of, recipe_text
from app.convert.remaining import account_for_the_rest
from app.messages import UserError, command_output, warn

_PEERS = {peer.lower(): peer for peer in Peer}
# The first peer that has one of its keys in the file is the file's.
_TELLTALE = {
    Peer.axolotl: "base_model sequence_len micro_batch_size",
    Peer.llama_factory: "stage finetuning_type template cutoff_len dataset_dir dataset",
    Peer.trl: "model_name_or_path dataset_name datasets per_device_train_batch_size learning_rate",
}
_GPU_KEYS = ("num_processes", "ray_num_workers")


def convert(
    path: Path, peer: Peer | None = None, gpus: int | None = None, trainer: str | None = None, kind: str | None = None
) -> Ledger:
    given = read_settings(path)
    peer = peer or next((peer for peer, names in _TELLTALE.items() if given.keys() & names.split()), None)
    if peer is None:
        raise UserError(
            f"{path} has none of the usual keys of {', '.join(Peer)}. If it is a config of one, add --from."
        )
    if (trainer or kind) and peer is not Peer.trl:
        raise UserError(f"--trainer and --format are for TRL's configs, and this one is {peer}'s. Remove them.")
    if kind and trainer not in (None, "sft", "gkd"):
        raise UserError(f"TRL's {trainer} trainer has one format. Remove --format.")
    ledger = Ledger(peer, given)
    gpus = gpus or next(filter(None, (ledger.get(name, count) for name in _GPU_KEYS)), None)
    ledger.gpus = gpus or 1
    ledger.skip("It only counts towards the batch. Spanloom uses all GPUs that it finds.", *_GPU_KEYS)
    if gpus is None:
        ledger.assumptions.append(f"The batch is that of one GPU. If {peer} ran on more, add --gpus.")
    if peer is Peer.trl:
        trl.translate(ledger, path, trainer, kind)
    else:
        {Peer.axolotl: axolotl, Peer.llama_factory: llama_factory}[peer].translate(ledger)
    account_for_the_rest(ledger)
    return ledger


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="spanloom convert", description=__doc__)
    parser.add_argument("file", type=Path, help="The other trainer's YAML file.")
    parser.add_argument("--gpus", type=count, help="How many GPUs it ran on, which the global batch depends on.")
    parser.add_argument("--from", dest="peer", choices=_PEERS, help="Whose config it is, if its keys do not show that.")
    parser.add_argument("--trainer", choices=trl.LEARNING_RATES, help="Which of TRL's trainers it is for.")
    parser.add_argument("--format", choices=trl.FORMATS, help="The records' format, for TRL's SFT on data of the hub.")
    return parser


def main() -> None:
    with command_output():
        arguments = build_parser().parse_args()
        try:
            peer = _PEERS.get(arguments.peer)
            ledger = convert(arguments.file, peer, arguments.gpus, arguments.trainer, arguments.format)
        except UserError as error:
            sys.exit(f"Error: {one_line(str(error))}")
        print(recipe_text(ledger, arguments.file.name), end="", flush=True)
        ignored = [f"Not supported: {line}" for line in lines_of(ledger, Status.harmless)]
        for line in dict.fromkeys([*ledger.assumptions, *ignored]):
            warn(one_line(line))
        errors = []
        if refused := lines_of(ledger, Status.changes_result):
            errors += [f"Error: Spanloom does not support these, so the recipe's result would not be {ledger.peer}'s:"]
            errors += [f"  {line}" for line in refused]
        if problem := problem_of(ledger):
            errors += [f"Error: The recipe does not run as it is: {problem}"]
        if errors:
            sys.exit("\n".join(map(one_line, errors)))


if __name__ == "__main__":
    main()
