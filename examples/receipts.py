"""python examples/receipts.py FOLDER: draw made-up receipts, and write questions about them to FOLDER/receipts.jsonl.

The data is generated at random, with a fixed seed. It describes no real shop or purchase.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ITEMS = ["Tea", "Soup", "Bagel", "Salad", "Juice", "Toast", "Cake", "Coffee"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def draw_receipt(path: Path, rng: random.Random) -> dict[str, str]:
    """Save one receipt, and return four questions about it with their answers, in a bookkeeper's fixed form."""
    prices = {item: rng.randrange(2, 20) for item in rng.sample(ITEMS, 2)}
    day = rng.choice(DAYS)
    table = rng.randrange(1, 40)
    total = sum(prices.values())
    lines = [day, f"Table {table}", *(f"{item}  ${price}" for item, price in prices.items()), f"Total  ${total}"]

    picture = Image.new("RGB", (384, 384), "white")
    font = ImageFont.load_default(44)
    ImageDraw.Draw(picture).multiline_text((rng.randrange(20, 60), 30), "\n".join(lines), "black", font, spacing=22)
    picture.save(path)
    return {
        "What is the total?": f"TOTAL {total}",
        "Which table is it for?": f"TABLE {table}",
        "Which day is it from?": f"DAY {day}",
        "What is the first item?": f"ITEM {next(iter(prices))}",
    }


def write_receipts(folder: Path, count: int, questions: int = 4) -> Path:
    """Write a record for each of the first `questions` questions about each receipt."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    with (folder / "receipts.jsonl").open("w", encoding="utf-8") as file:
        for name in (f"{number:05d}.png" for number in range(count)):
            for question, answer in list(draw_receipt(folder / name, rng).items())[:questions]:
                user = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
                assistant = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
                print(json.dumps({"messages": [user, assistant], "images": [name]}), file=file)
    return folder / "receipts.jsonl"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=36, help="how many receipts to draw")
    options = parser.parse_args()
    print(f"The records are in {write_receipts(options.folder, options.count)}")
