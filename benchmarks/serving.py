"""python -m benchmarks.serving: a SmolLM2 export gives one greedy answer in llama.cpp and in two transformers."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.runs import run_process

MESSAGES = [
    {"role": "system", "content": "Turn each order into a kitchen ticket."},
    {"role": "user", "content": "It's Mina. Two bagels to go, please."},
]
TOKENS = 24
# This runs under each version of transformers.
_ANSWER = f"""
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
prompt = tokenizer.apply_chat_template({MESSAGES}, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(prompt, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens={TOKENS}, do_sample=False)[0, inputs["input_ids"].shape[1] :]
print(json.dumps([transformers.__version__, prompt, tokenizer.decode(output, skip_special_tokens=True)]))
"""


def _output(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        sys.exit(f"{result.stderr[-2000:]}\n{command[0]} failed.")
    return result.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="an export; by default, one is trained for a few steps")
    parser.add_argument("--python", help="an interpreter that has another transformers, such as 4.57")
    parser.add_argument("--convert", help="llama.cpp's convert_hf_to_gguf.py, which that interpreter runs if given")
    parser.add_argument("--llama", default="llama-completion", help="llama.cpp's program")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), options.model or Path(name, "model")
        if options.model is None:
            settings = ["+recipe=quickstart", "train.max_steps=6", "export.dtype=base", "checkpoint.every=null"]
            run_process(["app.train", *settings, f"output_dir={name}", f"hydra.run.dir={name}"], folder / "log")
        answers = {}
        for python in filter(None, (sys.executable, options.python)):
            version, prompt, answer = json.loads(_output(python, "-c", _ANSWER, model).splitlines()[-1])
            answers[f"transformers {version}"] = answer.strip()
        if options.convert:
            gguf = folder / "model.gguf"
            _output(options.python or sys.executable, options.convert, model, "--outtype", "f32", "--outfile", gguf)
            greedy = ["--temp", 0, "-n", TOKENS, "-no-cnv", "--no-display-prompt"]
            answer = _output(options.llama, "-m", gguf, "-p", prompt, *greedy)
            answers["llama.cpp"] = answer.replace("[end of text]", "").strip()
    for reader, answer in answers.items():
        print(f"{reader}: {answer!r}")
    if len(set(answers.values())) > 1:
        sys.exit("The answers differ.")


if __name__ == "__main__":
    main()
