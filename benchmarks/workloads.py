"""The data that is trained on: public files where they are at hand, and generated look-alikes otherwise."""

import json
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Record = dict[str, Any]

# A ChatML template with tools, for when the models' own are not at hand.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3's does, this one opens only the last answer with a block for reasoning, so each answer is a sample.
_LAST_ANSWER = "{% if loop.last and m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}"
REASONING_TEMPLATE = TEMPLATE.replace("{{ m.content }}", _LAST_ANSWER + "{{ m.content }}")
WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "as", "was", "on", "are", "by", "this"]


def words(rng: random.Random, median: int, spread: float = 0.3) -> str:
    return " ".join(rng.choices(WORDS, k=max(int(median * rng.lognormvariate(0, spread)), 1)))


def chat(*texts: str, system: str = "") -> Record:
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def short_chat(rng: random.Random) -> Record:
    return chat(words(rng, 60), words(rng, 120))


def long_tailed_chat(rng: random.Random) -> Record:
    return chat(words(rng, 70, 0.9), words(rng, 300, 0.8))


def tool_request(rng: random.Random) -> Record:
    return chat(words(rng, 12), words(rng, 45), system=words(random.Random(0), 1140, 0))


def agent_episode(rng: random.Random) -> Record:
    turns = [words(rng, size, 0.5) for _ in range(rng.randint(6, 12)) for size in (120, 65)]
    return chat(*turns, system=words(random.Random(0), 1330, 0))


def preference(rng: random.Random, sizes: tuple[int, int, int] = (230, 160, 220)) -> Record:
    prompt, chosen, rejected = (words(rng, size, 0.6) for size in sizes)
    return {"prompt": chat(prompt)["messages"], "chosen": chosen, "rejected": rejected}


def labelled(record: Record, rng: random.Random) -> Record:
    return record | {"label": rng.random() < 0.5}


def full_row(rng: random.Random) -> Record:
    return chat(words(rng, 8, 0), words(rng, 4050, 0))


def dataset_kind(objective: str) -> str:
    return {"sft": "chat", "distill": "chat", "kto": "feedback"}.get(objective, "preference")


@dataclass(frozen=True)
class Workload:
    records: int
    """In a step."""
    look_alike: Callable[[random.Random], Record]
    max_length: int = 2048
    file: str = ""
    template: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    objective: str = "sft"
    sample_per_answer: bool = False
    """Whether the template renders the last answer differently from earlier ones."""
    hybrid: bool = False
    """Whether it runs on a model of Qwen3.5's shape, in place of the benchmark's own."""

    @property
    def kind(self) -> str:
        return dataset_kind(self.objective)

    @property
    def paired(self) -> bool:
        return self.kind == "preference"


_QUESTIONS = {"kind": "prompt_completion", "as_chat": True, "columns": {"prompt": "question", "completion": "answer"}}
WORKLOADS = {
    "gsm8k": Workload(8, short_chat, file="gsm8k_train_first5000.jsonl", settings=_QUESTIONS),
    "kto": Workload(8, long_tailed_chat, file="kto_en_demo.json"),
    "drone": Workload(8, tool_request, file="drone_training.jsonl", template="Qwen-Qwen3-0.6B.jinja"),
    "hybrid": Workload(8, tool_request, file="drone_training.jsonl", template="Qwen-Qwen3-0.6B.jinja", hybrid=True),
    "tau": Workload(
        4,
        agent_episode,
        max_length=4096,
        file="tau_airline_gpt4o_first100.json",
        template="Qwen2.5-3B-Instruct.jinja",
        settings={"columns": {"messages": "traj"}},
    ),
    "agent": Workload(
        1,
        agent_episode,
        max_length=4096,
        file="tau_airline_gpt4o_first100.json",
        template="Qwen-Qwen3-0.6B.jinja",
        settings={"columns": {"messages": "traj"}},
        sample_per_answer=True,
    ),
    "dpo": Workload(4, preference, file="orca_dpo_openai_validation.jsonl", objective="dpo"),
}
OBJECTIVE_WORKLOADS = {
    "distill": replace(WORKLOADS["gsm8k"], objective="distill"),
    "kto": Workload(4, lambda rng: labelled(long_tailed_chat(rng), rng), 1024, "kto_en_demo.json", objective="kto"),
    "reward": replace(WORKLOADS["dpo"], objective="reward"),
}
# Generated. All but one have Spanloom's default of 16 records in a step.
GPU_WORKLOADS = {
    "rows": Workload(16, full_row, max_length=4096),
    "agent": Workload(16, agent_episode, max_length=8192, sample_per_answer=True),
    "chat": Workload(16, short_chat),
    "chat-64": Workload(64, short_chat),
}


def stand_in_template(workload: Workload) -> str:
    return REASONING_TEMPLATE if workload.sample_per_answer else TEMPLATE


def write_records(path: Path, records: Iterable[Record]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def dataset_settings(
    workload: Workload, steps: int, folder: Path, data: Path | None, templates: Path | None, tiny_warm_up: bool = True
) -> Record:
    """One step of records to warm up on, and then the workload's own. A compiler should warm up on real sizes."""
    rng, count = random.Random(0), 2 * steps * workload.records  # some may be too long

    def tiny(rng: random.Random) -> Record:
        record = preference(rng, (4, 8, 8)) if workload.paired else chat(words(rng, 4), words(rng, 8))
        return labelled(record, rng) if workload.kind == "feedback" else record

    first = tiny if tiny_warm_up else workload.look_alike
    warm_up = write_records(folder / "warm.jsonl", (first(rng) for _ in range(workload.records)))
    template: str | None = stand_in_template(workload)
    if data is None:
        own = {"path": str(write_records(folder / "own.jsonl", (workload.look_alike(rng) for _ in range(count))))}
    else:
        own = {"path": str(data / workload.file), "shuffle_seed": 0, "max_records": count} | workload.settings
        if not workload.template:
            template = None
        elif templates is not None:
            template = str(templates / workload.template)
    blend = {"warm_up": {"path": str(warm_up)}, "own": own}
    return {
        "kind": workload.kind,
        "blend": blend,
        "chat_template": template,
        "max_length": workload.max_length,
        "cache_dir": str(folder / "cache"),
    }
