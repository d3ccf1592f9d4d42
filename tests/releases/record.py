"""python -m tests.releases.record FOLDER: record what the checked-out release stores, for later ones to open.

Run it once, at the release's commit, and copy FOLDER to tests/releases/COMMIT. Never run it again for that release.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.helpers import ORDERS, chat, read_lines, run, save_tiny, write_lines
from tests.releases.step_order import step_order, write_long_corpus

CHECKPOINT_STEP = 3
COMMON = f"""model.name_or_path=base train.max_steps=6 train.show_answers=0 optimizer.lr=1e-2 optimizer.eps=1e-5
    checkpoint.every={CHECKPOINT_STEP} train.eval_every={CHECKPOINT_STEP}"""
CHATS = "dataset=chat dataset.path=chats.jsonl dataset.max_length=256"
STREAM = "dataset=text dataset.path=texts dataset.streaming=true dataset.shuffle_buffer=10 dataset.max_length=64"
PAIRS = "dataset=preference dataset.path=pairs.jsonl objective=dpo"
RUNS = {
    "stored": f"""{CHATS} dataset.split='train[4:]' dataset.eval_split='train[:4]' train.batch_size=10
        parallel.dp=2 parallel.shard=true checkpoint.keep_best=true""",
    "stream": f"{STREAM} dataset.split='train[2:]' dataset.eval_split='train[:2]' train.batch_size=5",
    "dpo_lora": f"{PAIRS} dataset.split='train[2:]' dataset.eval_split='train[:2]' train.batch_size=4 lora.rank=2",
}
BLEND = "+dataset.blend.a={path:chats.jsonl,weight:3} +dataset.blend.b={path:chats.jsonl,max_records:5,weight:1}"
LONG = "dataset=indexed dataset.path=long.bin dataset.token_type=uint16 dataset.max_length=2"
ORDERED = {
    "records": f"{CHATS} train.batch_size=7 train.seed=3",
    "default": CHATS,
    "unshuffled": f"{CHATS} train.batch_size=7 train.shuffle=false",
    "tokens": f"{CHATS} train.batch_tokens=700",
    "default_rows": f"{CHATS} train.batch_tokens=2048",
    "row_tokens": f"{CHATS} train.batch_tokens=512 train.row_tokens=256",
    "packed_default": f"{CHATS} collator=packed train.batch_tokens=2048",
    "packed": f"{CHATS} collator=packed collator.max_tokens=300 train.batch_tokens=600",
    "buckets": f"{CHATS} collator=bshd train.batch_tokens=1024 train.bucket_records=16 train.batch_multiple=2",
    "blend": f"{CHATS} dataset.path=null {BLEND} train.batch_size=7",
    "pairs": f"{PAIRS} train.batch_size=5",
    "joined_text": "dataset=text dataset.path=texts dataset.concatenate=true dataset.max_length=64 train.batch_size=3",
    "stream_records": f"{STREAM} train.batch_size=4",
    "stream_rows": f"{STREAM} collator=packed collator.max_tokens=64 train.batch_tokens=128",
    "stream_buckets": f"{STREAM} train.batch_tokens=128 train.bucket_records=6",
    "windows": f"{LONG} train.batch_tokens=9000",
}


def write_inputs():
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    save_tiny(Path("base"), **small)
    rows = [row["messages"] for row in read_lines(ORDERS)[:36]]
    thought = {"content": "1x soup", "reasoning_content": "count it"}
    several = [chat("Q" * size, thought, "And a scone", "1x scone") for size in (5, 40, 90, 130)]
    write_lines(Path("chats.jsonl"), [{"messages": row} for row in rows] + several)
    write_lines(Path("pairs.jsonl"), [{"prompt": r[:-1], "chosen": r[-1:], "rejected": "No"} for r in rows[:18]])
    Path("texts").mkdir()
    for shard in range(2):
        write_lines(Path(f"texts/{shard}.jsonl"), [{"text": row[1]["content"]} for row in rows[shard:24:2]])


def record_run(name, overrides):
    """Keeps the config, the whole run's metrics and the checkpoint from its middle."""
    run("train", *overrides.split(), "output_dir=out", cwd=".")
    checkpoint = f"checkpoints/step-{CHECKPOINT_STEP:08d}"
    shutil.copytree(f"out/{checkpoint}", f"{name}/{checkpoint}")
    for file in ("config.yaml", "metrics.jsonl"):
        shutil.copy(f"out/{file}", name)
    for folder in ("out", "outputs"):
        shutil.rmtree(folder)


def main():
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_inputs()
    commands = {name: " ".join(f"{COMMON} {own}".split()) for name, own in RUNS.items()}
    for name, overrides in commands.items():
        record_run(name, overrides)
    write_long_corpus("long.bin")
    orders = {name: {"overrides": overrides, "steps": step_order(overrides, 18)} for name, overrides in ORDERED.items()}
    os.unlink("long.bin")
    Path("release.json").write_text(json.dumps({"commands": commands, "orders": orders}, indent=1) + "\n")


if __name__ == "__main__":
    main()
