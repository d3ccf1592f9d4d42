"""python examples/score_receipts.py MODEL FILE: answer the first 24 questions about receipts in plain transformers."""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

folder, file = sys.argv[1], Path(sys.argv[2])
processor = AutoProcessor.from_pretrained(folder)
model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
records = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()[:24]]
right = 0
for record in records:
    question, answer = record["messages"]
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[Image.open(file.parent / record["images"][0])], return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    reply = processor.decode(output, skip_special_tokens=True).strip()
    right += reply == answer["content"][0]["text"]
    print(reply)
print(f"{right} of {len(records)} are exactly right.")
