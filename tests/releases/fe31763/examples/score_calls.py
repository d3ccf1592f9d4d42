"""The share of held-out requests that a model answers with exactly the right call. Uses transformers alone."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def first_object(text: str) -> Any:
    """Wherever it stands, so that a model which was never taught the markers can still be right."""
    try:
        return json.JSONDecoder().raw_decode(text[text.index("{") :])[0]
    except ValueError:
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--template", type=Path, help="for a model that has none with tools")
    parser.add_argument("--seed", type=int, default=42, help="the run's dataset.shuffle_seed")
    parser.add_argument("--held-out", type=int, default=24, help="the N of its dataset.eval_split=train[:N]")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    template = options.template.read_text(encoding="utf-8") if options.template else None
    records = [json.loads(line) for line in options.data.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    held_out = [records[at] for at in np.random.default_rng(options.seed).permutation(len(records))[: options.held_out]]

    exact = named = 0
    for record in held_out:
        *asked, answer = record["messages"]
        call = answer["tool_calls"][0]["function"]
        expected = {"name": call["name"], "arguments": json.loads(call["arguments"])}
        prompt = tokenizer.apply_chat_template(
            asked, tools=record["tools"], chat_template=template, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt, max_new_tokens=64, do_sample=False)
        text = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        found = first_object(text)
        exact, named = exact + (found == expected), named + (found.get("name") == expected["name"])
        if found != expected:
            print(f"{asked[-1]['content']!r}\n  expected {json.dumps(expected)}\n  got {text!r}")
    print(f"Exactly right: {exact} of {len(held_out)} ({exact / len(held_out):.0%}). The right function: {named}.")


if __name__ == "__main__":
    main()
