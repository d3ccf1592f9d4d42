"""python -m benchmarks.sampling: local sampling beside batched `generate`, and its memory as the prompts grow."""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from app import generate
from app.cli.composition import compose_config
from app.data.issues import Issues
from app.generation.encoding import PromptEncoder
from app.generation.requests import RequestReader
from app.launch.launcher import CPU_ALLOCATOR
from app.launch.sampled_model import open_model, sampling_settings
from app.parallel.mesh import Mesh
from benchmarks.runs import SMOLLM2, run_process
from benchmarks.tiny import tiny_model

SAMPLES, TEMPERATURE = 8, 0.7
_STORY = (
    "Mina opens the cafe at seven. On Monday she sold 14 lattes, 9 bagels and 5 soups, and the oven broke at noon. "
    "Omar came at one to mend it, and stayed for a salad. Lena works on Tuesdays and Fridays, and does the accounts."
)
# The prompts, and the answers that they get, are of mixed lengths.
QUESTIONS = [
    "What is the capital of France?",
    "Write a short poem about rain.",
    f"{_STORY}\n\nWho mended the oven?",
    "Translate 'good morning' into Spanish.",
    f"{_STORY}\n\nSummarize this in one sentence.",
    "Explain how a bicycle stays upright.",
    "What is 12 + 30?",
    "Rewrite this politely: give me the report now.",
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def with_spanloom(name: str, limit: int) -> tuple[int, float]:
    """Return the answers' tokens, each through its stop token, and the seconds. Loading is not timed on any side."""
    settings = {"samples": SAMPLES, "temperature": TEMPERATURE, "max_new_tokens": limit}
    overrides = [f"model.name_or_path={name}", "parallel.dp=1", *(f"generation.{k}={v}" for k, v in settings.items())]
    config = compose_config(overrides, "unused", generate.complete)
    model, _ = open_model(config, has_images=bool)
    sampler = model.load(Mesh(_device()))
    read, encode = RequestReader(config.dataset), PromptEncoder(model.tokenizer, config.dataset, model.stop_ids, None)
    start = time.perf_counter()
    requests = [replace(encode(read({"messages": chat}), Issues()), number=at) for at, chat in enumerate(CHATS)]
    batches = sampler.sample(requests, sampling_settings(config, model.stop_ids))
    tokens = sum(answer.tokens or 0 for batch in batches for _, answers in batch for answer in answers)
    return tokens, time.perf_counter() - start


def with_transformers(name: str, limit: int, prompts_at_once: int | None) -> tuple[int, float]:
    """Use `generate` on prompts that are sorted by length or, without `prompts_at_once`, continuous batching."""
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(_device())
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    stop = tokenizer.eos_token_id
    random = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "num_return_sequences": SAMPLES}
    settings = GenerationConfig(max_new_tokens=limit, eos_token_id=stop, pad_token_id=stop, **random)
    torch.manual_seed(0)
    start = time.perf_counter()
    prompts = sorted(tokenizer.apply_chat_template(CHATS, add_generation_prompt=True)["input_ids"], key=len)
    if prompts_at_once is None:
        paging = ContinuousBatchingConfig(page_size=16, num_blocks=1024, max_batch_tokens=1024, seed=0)
        results = model.generate_batch(prompts, settings, continuous_batching_config=paging, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values()), time.perf_counter() - start
    tokens = 0
    for first in range(0, len(prompts), prompts_at_once):
        inputs = tokenizer.pad({"input_ids": prompts[first : first + prompts_at_once]}, return_tensors="pt")
        output = model.generate(**inputs.to(model.device), generation_config=settings)
        answers = output[:, inputs["input_ids"].shape[1] :].tolist()
        tokens += sum(ids.index(stop) + 1 if stop in ids else len(ids) for ids in answers)
    return tokens, time.perf_counter() - start


def speed(folder: Path, options: argparse.Namespace) -> None:
    """Each side has a process of its own, with the allocator that Spanloom's ranks get."""
    sides = {"spanloom": "Spanloom", "8": "`generate`, 8 prompts at once", "1": "`generate`, a prompt at a time"}
    sides |= {"continuous": "`generate_batch`"} if options.continuous else {}
    print("| Sampler | Tokens | Seconds | Tokens/s | Spanloom's is |\n|---|---|---|---|---|")
    rates = []
    for side, title in sides.items():
        arguments = [f"--side={side}", f"--model={options.model}", f"--tokens={options.tokens}"]
        run_process(["benchmarks.sampling", *arguments], folder / "log", CPU_ALLOCATOR)
        tokens, seconds = json.loads((folder / "log").read_text().rpartition("result:")[2].splitlines()[0])
        rates.append(tokens / seconds)
        print(f"| {title} | {tokens:,} | {seconds:.1f} | {rates[-1]:.0f} | {rates[0] / rates[-1]:.2f}x |", flush=True)


def memory(folder: Path, tokenizer_of: str) -> None:
    """Run the whole command on a tiny model, whose own memory hides nothing."""
    AutoTokenizer.from_pretrained(tokenizer_of).train_new_from_iterator(QUESTIONS, 300).save_pretrained(folder / "tiny")
    tiny_model("qwen3").save_pretrained(folder / "tiny")
    print("\n| Prompts | Answers | Peak MiB of the largest process |\n|---|---|---|")
    for count in (1_000, 10_000):
        rows = ({"prompt": f"Order {at}: {QUESTIONS[at % 2]}", "notes": _STORY * 20} for at in range(count))
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [f"model.name_or_path={folder / 'tiny'}", f"dataset.path={folder / 'prompts.jsonl'}"]
        settings += [f"generation.samples={SAMPLES}", "generation.max_new_tokens=2", "generation.batch_size=256"]
        out = folder / str(count)
        peak = run_process(["app.generate", *settings, f"hydra.run.dir={out}"], folder / "log")
        answers = json.loads((out / "generation.json").read_text())["summary"]["answers"]
        print(f"| {count:,} | {answers:,} | {peak / 2**20:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--tokens", type=int, default=128, help="the longest answer")
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--continuous", action="store_true", help="also time transformers' continuous batching")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side == "spanloom":
        print("result:", json.dumps(with_spanloom(options.model, options.tokens)))
    elif options.side is not None:
        at_once = int(options.side) if options.side.isdigit() else None
        print("result:", json.dumps(with_transformers(options.model, options.tokens, at_once)))
    else:
        with tempfile.TemporaryDirectory() as name:
            if options.only != "memory":
                speed(Path(name), options)
            if options.only != "speed":
                memory(Path(name), options.model)


if __name__ == "__main__":
    main()
