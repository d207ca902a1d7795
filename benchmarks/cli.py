"""The options that the benchmarks share, and where their figures go."""

import argparse
import json
import re
import sys
from pathlib import Path
from runpy import run_path

from measure import apart
from workloads import MODEL

ROOT = Path(__file__).resolve().parents[1]


class Results(dict):
    """Prints each result and rewrites the file at once, so that a later failure loses nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, name: str, text: str, **figures) -> None:
        print(f"{name}: {text}", flush=True)
        self[name] = figures
        self._path.write_text(json.dumps(self, indent=1) + "\n")


def names_from(choices) -> dict:
    """The settings of an option that picks some of `choices`."""

    def split(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if unknown := set(names) - set(choices):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)} is not among {', '.join(choices)}")
        return names

    return {"type": split, "default": list(choices), "help": f"none, or some of {','.join(choices)}"}


def make_parser(description: str, name: str, **lists) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", nargs="?", help="GSM8K's train.jsonl. Default: from the hub")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--report", type=Path, default=Path(f"bench-{name}.json"))
    for option, choices in lists.items():
        parser.add_argument(f"--{option}", **names_from(choices))
    return parser


def parse(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Results]:
    """Words of the form a.key=value become `overrides`, for the trainer."""
    overrides = [word for word in sys.argv[1:] if re.match(r"[+~]*\w+\.[\w.]+=", word)]
    options = parser.parse_args([word for word in sys.argv[1:] if word not in overrides])
    options.overrides = overrides
    options.gsm8k = Path(options.gsm8k).expanduser() if options.gsm8k else apart(_fetch_gsm8k)
    if not options.gsm8k.is_file():
        parser.error(f"{options.gsm8k} is not a file. Give the path of GSM8K's train.jsonl.")
    return options, Results(options.report)


def _fetch_gsm8k() -> Path:
    path = ROOT / "data/gsm8k/train.jsonl"
    if not path.exists():
        recipe = run_path(str(ROOT / "recipes/gsm8k/prepare.py"))
        try:
            rows = recipe["read"](recipe["HUB_NAME"], "train")
        except SystemExit as error:
            sys.exit(f"The hub did not give GSM8K ({error.__context__}). Give the path of its train.jsonl.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
