"""findings.json: what a job's report and model card need beside its metrics. The main rank keeps it up to date."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from app.atomic import published_file

FINDINGS = "findings.json"
_VERSION = 1
_PROMPT_CHARACTERS, _ANSWER_CHARACTERS = 400, 1200


@dataclass(frozen=True)
class Example:
    origin: str
    scores: dict[str, float]
    prompt: str
    expected: str
    generated: str | None = None

    @classmethod
    def of(
        cls, origin: str, scores: dict[str, float], prompt: str, expected: str, generated: str | None = None
    ) -> "Example":
        """With long texts cut."""
        return cls(origin, scores, ending(prompt), _opening(expected), generated and _opening(generated))


@dataclass
class Findings:
    warnings: dict[str, list[str]] = field(default_factory=dict)
    """What was dropped from the data or changed in it, with where the first few cases are."""
    step: int = 0
    """Of the evaluation that the examples are from."""
    worst: list[Example] = field(default_factory=list)
    wrong: list[Example] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        with published_file(folder / FINDINGS) as partial:
            partial.write_text(json.dumps({"version": _VERSION, **asdict(self)}, indent=1), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Findings":
        """Empty for a run of an earlier release."""
        if not (folder / FINDINGS).exists():
            return cls()
        saved = json.loads((folder / FINDINGS).read_bytes())
        worst, wrong = ([Example(**example) for example in saved[key]] for key in ("worst", "wrong"))
        return cls(saved["warnings"], saved["step"], worst, wrong)


def ending(prompt: str) -> str:
    return prompt if len(prompt) <= _PROMPT_CHARACTERS else "…" + prompt[-_PROMPT_CHARACTERS:]


def _opening(answer: str) -> str:
    return answer if len(answer) <= _ANSWER_CHARACTERS else answer[:_ANSWER_CHARACTERS] + "…"
