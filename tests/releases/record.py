"""python -m tests.releases.record FOLDER: record what the checked-out release stores, for later ones to open.

Run it once, at the release's commit, and copy FOLDER to tests/releases/COMMIT. Never run it again for that release.
The runs below are those of the newest release. Each release's release.json has its own commands.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.helpers import ORDERS, ROOT, read_lines, run, save_tiny, write_lines

CHECKPOINT_STEP = 3
COMMON = f"""model.name_or_path=base train.max_steps=6 train.show_answers=0 optimizer.lr=1e-2 optimizer.eps=1e-5
    checkpoint.every={CHECKPOINT_STEP} train.eval_every={CHECKPOINT_STEP} train.batch_size=4
    dataset.split='train[2:]' dataset.eval_split='train[:2]' dataset.max_length=256"""
CHATS = "dataset=chat dataset.path=chats.jsonl"
RUNS = {
    "continued": f"{CHATS} lora.start_from=first_adapter",
    "nf4": f"{CHATS} lora.rank=2 model.quantize=nf4",
    "adam8bit": f"{CHATS} optimizer=adamw8bit",
    "ep": f"{CHATS} model.name_or_path=moe parallel.dp=2 parallel.shard=true parallel.ep=2",
    "weighted": "dataset=chat dataset.path=weighted.jsonl lora.rank=2",
    "keep_best": f"""{CHATS} lora.rank=2 checkpoint.keep_best=true evaluation.metrics=[exact_match]
        evaluation.max_new_tokens=4""",
    # The plug-ins of examples/.
    "simpo": "+recipe=examples/simpo.yaml dataset.path=pairs.jsonl lora.rank=2",
    "aligned": f"+recipe=examples/aligned.yaml {CHATS} lora.rank=2",
    "tickets": "+recipe=examples/tickets.yaml dataset.path=tickets.jsonl lora.rank=2",
    "transform": "dataset=chat dataset.path=tickets.jsonl dataset.transform=examples/tickets.py:to_chat lora.rank=2",
    "tree": "dataset=chat dataset.path=trees.jsonl dataset.transform=examples/convert.py:tree lora.rank=2",
}
SWEEP = f"{CHATS} lora.rank=2 lora.merge=false optimizer.lr=1e-2,1e-3 output_dir=sweep --multirun"


def write_inputs():
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    save_tiny(Path("base"), **small)
    save_tiny(Path("moe"), "qwen3_moe", **small, moe_intermediate_size=8, tie_word_embeddings=True)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
    rows = [row["messages"] for row in read_lines(ORDERS)[:26]]
    texts = [(row[-2]["content"], row[-1]["content"]) for row in rows]
    write_lines(Path("chats.jsonl"), [{"messages": row} for row in rows])
    write_lines(Path("weighted.jsonl"), [{"messages": row, "weight": 0.5 + at % 3} for at, row in enumerate(rows)])
    write_lines(Path("pairs.jsonl"), [{"prompt": row[:-1], "chosen": row[-1:], "rejected": "No"} for row in rows])
    write_lines(Path("tickets.jsonl"), [{"order": order, "ticket": ticket} for order, ticket in texts])
    trees = [
        {"role": "prompter", "text": order, "replies": [{"role": "assistant", "text": text} for text in (ticket, "No")]}
        for order, ticket in texts
    ]
    write_lines(Path("trees.jsonl"), [{"prompt": tree} for tree in trees])


def words(overrides):
    """The last value of each key, as Hydra refuses a group that is given twice."""
    return list({word.partition("=")[0]: word for word in f"{COMMON} {overrides}".split()}.values())


def record_first_adapter():
    run("train", *words(f"{CHATS} lora.rank=2 lora.merge=false train.seed=1"), "output_dir=out", cwd=".")
    Path("first_adapter").mkdir()
    shutil.copy("out/model/adapter_model.safetensors", "first_adapter")
    settings = json.loads(Path("out/model/adapter_config.json").read_text())
    settings["base_model_name_or_path"] = "base"  # it was saved as an absolute path
    Path("first_adapter/adapter_config.json").write_text(json.dumps(settings, indent=1))
    shutil.rmtree("out")


def keep(folder, name):
    """Keeps the whole run's small files, and the checkpoint from its middle."""
    checkpoint = f"checkpoints/step-{CHECKPOINT_STEP:08d}"
    shutil.copytree(folder / checkpoint, name / checkpoint)
    for file in ("config.yaml", "metrics.jsonl", "findings.json", "sweep_job.json"):
        if (folder / file).exists():
            shutil.copy(folder / file, name)


def main():
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_inputs()
    record_first_adapter()
    commands = {name: " ".join(words(own)) for name, own in RUNS.items()}
    for name, overrides in commands.items():
        run("train", *overrides.split(), "output_dir=out", cwd=".")
        keep(Path("out"), Path(name))
        shutil.rmtree("out")
    run("train", *words(SWEEP), cwd=".")
    Path("sweep").rename("out")
    for job in "01":
        keep(Path("out", job), Path("sweep", job))
    for folder in ("out", "outputs", "multirun", "examples/__pycache__"):
        shutil.rmtree(folder, ignore_errors=True)
    recorded = {"commands": commands, "sweep": " ".join(words(SWEEP))}
    Path("release.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
