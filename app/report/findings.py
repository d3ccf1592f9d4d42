"""The main rank keeps findings.json, which holds what a job's report and model card need beside its metrics."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from app.files import published_file
from app.report.confusion import Confusion
from app.report.thumbnails import Thumbnail

FINDINGS = "findings.json"
_VERSION = 2
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 400, 1200


@dataclass(frozen=True)
class Example:
    origin: str
    scores: dict[str, float]
    prompt: str
    expected: str
    generated: str | None = None
    rejected: str | None = None
    """A pair has this answer beside the chosen one, which is in `expected`."""
    images: list[Thumbnail] = field(default_factory=list)
    label: str | None = None
    predicted: str | None = None

    def shortened(self) -> "Example":
        """Keep only the end of a long prompt and the start of each long answer."""
        generated, rejected = (answer and opening(answer) for answer in (self.generated, self.rejected))
        return replace(
            self, prompt=ending(self.prompt), expected=opening(self.expected), generated=generated, rejected=rejected
        )


@dataclass
class Findings:
    warnings: dict[str, list[str]] = field(default_factory=dict)
    """Each warning says what was dropped from the data or changed in it, and maps to its first few cases' origins."""
    step: int = 0
    """The examples come from the evaluation at this step."""
    worst: list[Example] = field(default_factory=list)
    wrong: list[Example] = field(default_factory=list)
    prompt_form: str | None = None
    """This sentence says whether plain prompts went through the chat template."""
    confusion: dict[str, Confusion] = field(default_factory=dict)
    """Each named set has its own matrix, and the empty name has that of all held-out records."""
    lower_is_better: list[str] = field(default_factory=list)
    """These generated scores, named as in records.jsonl, are better when they are lower."""
    generated_scores: list[str] = field(default_factory=list)
    """These metrics, named as in records.jsonl, score generated answers. The others are the objective's."""
    vocabulary: str | None = None
    """An evaluation has this digest of its tokenizer's vocabulary, which a run has in its manifest."""

    def save(self, folder: Path) -> None:
        with published_file(folder / FINDINGS) as partial:
            partial.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        """Read a run's findings. They are empty for a run of an earlier release, which wrote no such file."""
        if not (folder / FINDINGS).exists():
            return cls()
        saved = json.loads((folder / FINDINGS).read_bytes())
        fields = {name: value for name, value in saved.items() if name in cls.__dataclass_fields__}
        fields |= {name: [Example(**example) for example in saved[name]] for name in ("worst", "wrong")}
        fields["confusion"] = {name: Confusion(**matrix) for name, matrix in saved.get("confusion", {}).items()}
        return cls(**fields)


def ending(prompt: str) -> str:
    return prompt if len(prompt) <= _PROMPT_CHARACTERS else "…" + prompt[-_PROMPT_CHARACTERS:]


def opening(answer: str) -> str:
    return answer if len(answer) <= _ANSWER_CHARACTERS else answer[:_ANSWER_CHARACTERS] + "…"
