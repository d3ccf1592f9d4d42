import sys
from pathlib import Path


def main() -> None:
    # The user's project may have an `app` package of its own on the path. Ours lies beside this package.
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from app.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
