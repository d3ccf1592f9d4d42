"""This writes the bundled sample: `python -m benchmarks.orders`. The wording below is model-written."""

import json
import random
from pathlib import Path

RECORDS = 400
SYSTEM = "Turn each order into a kitchen ticket."
ITEMS = ["latte", "mocha", "espresso", "lemonade", "bagel", "muffin", "waffle", "scone", "salad", "soup"]
NAMES = ["Ada", "Ben", "Cleo", "Dev", "Emma", "Finn", "Gus", "Hana", "Ivan", "June", "Kofi", "Lena", "Omar"]
NUMBERS = ["one", "two", "three", "four", "five"]
PLACES = {
    "HERE": ["for here", "to have at a table", "to stay"],
    "TAKEAWAY": ["to go", "to take away", "to take with me"],
}
ORDERS = [
    "Hi, I'm {name}. Could I get {items} {place}?",
    "I'd like {items} {place}, please. The name is {name}.",
    "It's {name} again: {items}, {place}.",
    "Please put {items} under {name}, {place}.",
]
ADDITIONS = ["Oh, and {items} as well.", "Can you add {items}?", "Add {items} to that, please."]


def conversation(rng: random.Random) -> list[dict[str, str]]:
    name, place = rng.choice(NAMES), rng.choice(list(PLACES))
    lines = [(rng.randint(1, len(NUMBERS)), item) for item in rng.sample(ITEMS, 3)]
    first = rng.randint(1, 2)

    def spoken(part: list[tuple[int, str]]) -> str:
        return " and ".join(f"{NUMBERS[count - 1]} {item}{'s' * (count > 1)}" for count, item in part)

    def ticket(part: list[tuple[int, str]]) -> str:
        return f"TICKET {name} | {', '.join(f'{count}x {item}' for count, item in part)} | {place}"

    order = rng.choice(ORDERS).format(name=name, items=spoken(lines[:first]), place=rng.choice(PLACES[place]))
    turns = [("system", SYSTEM), ("user", order), ("assistant", ticket(lines[:first]))]
    if rng.random() < 0.25:
        addition = rng.choice(ADDITIONS).format(items=spoken(lines[first : first + 1]))
        turns += [("user", addition), ("assistant", ticket(lines[: first + 1]))]
    return [{"role": role, "content": content} for role, content in turns]


def orders() -> str:
    """No two records open with the same order, so a held-out one is never trained on."""
    rng = random.Random(0)
    records: dict[str, list[dict[str, str]]] = {}
    while len(records) < RECORDS:
        messages = conversation(rng)
        records.setdefault(messages[1]["content"], messages)
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in records.values())


if __name__ == "__main__":
    (Path(__file__).parents[1] / "app/samples/orders.jsonl").write_text(orders(), encoding="utf-8")
