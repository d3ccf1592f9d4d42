"""python -m app.compare 'compare.runs=[FIRST,SECOND]': compare runs or evaluations. Also: spanloom compare."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from app.cli import command
from app.cli.composition import refuse_unused
from app.config import Config
from app.config.monitor import Monitor
from app.messages import UserError, say
from app.report.comparison.differences import Difference, compare_pair
from app.report.comparison.folders import read_runs
from app.report.comparison.page import show_differences, write_comparison

_USED = ("version", "output_dir", "compare", "evaluation.monitor", "evaluation.mode")


def complete(config: Config, overrides: Sequence[str]) -> Config:
    everything = [field.name for field in fields(Config)]
    refuse_unused(config, "app.compare, which reads each run's own settings", everything, _USED)
    if len(config.compare.runs) < 2:
        raise UserError("Name two or more folders, the baseline first: 'compare.runs=[runs/first,runs/second]'.")
    return config


def run(config: Config) -> tuple[Path, list[Difference]]:
    """Compare each run with the first, and return the page that was written and the differences."""
    baseline, *others = runs = read_runs([Path(name).expanduser() for name in config.compare.runs])
    monitor = Monitor.of(config.evaluation)
    if monitor != Monitor() and not any(monitor.key in own.logged for own in runs):
        known = ", ".join(dict.fromkeys(key.removeprefix("eval_") for own in runs for key in own.logged)) or "none"
        raise UserError(f"evaluation.monitor is {config.evaluation.monitor}, which no run measured. They have {known}.")
    pairs = [compare_pair(baseline, other, None if monitor == Monitor() else monitor) for other in others]
    page = write_comparison(Path(config.output_dir).expanduser().absolute(), pairs)
    show_differences(pairs)
    say(f"\nThe comparison is in {page}")
    return page, [difference for pair in pairs for difference in pair.differences]


def main(config: Config) -> None:
    run(config)


if __name__ == "__main__":
    command.run(main, "exporting", __doc__, complete)
