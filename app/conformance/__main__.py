import argparse
import sys
from collections import Counter
from pathlib import Path

from app.conformance.check import check_template, published_facts
from app.messages import command_output, say


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m app.conformance", description="Check the masks of each *.jinja chat template in a folder."
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--most-refused", type=int, metavar="N", help="fail if more than N templates are refused")
    return parser


@command_output()
def main() -> None:
    arguments = build_parser().parse_args()
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        sys.exit(f"Error: {arguments.folder} holds no *.jinja file.")

    facts, totals = published_facts(arguments.folder), Counter[str]()
    for path in paths:
        verdict = check_template(path, facts.get(path.name, {}))
        totals[verdict.word] += 1
        remarks = [name.lower().replace("_", " ") for name in sorted(verdict.reported)]
        remarks += [f"cannot render {case}" for case in verdict.beyond_template if not verdict.refused]
        say(f"{verdict.word:8}{path.name}" + (f"  ({', '.join(remarks)})" if remarks else ""))
        for case, reason in (verdict.wrong | verdict.refused).items():
            say(f"            {case}: {reason}")
    say(f"{len(paths)} templates: {totals['right']} right, {totals['refused']} refused, {totals['WRONG']} wrong.")
    too_many = arguments.most_refused is not None and totals["refused"] > arguments.most_refused
    sys.exit(1 if totals["WRONG"] or too_many else 0)


if __name__ == "__main__":
    main()
