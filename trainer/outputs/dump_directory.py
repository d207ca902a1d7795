"""Gives each live run a dump directory of its own.

A run marks its directory with an owner file, which it removes when it ends. From then on its dumps show
that the directory is in use. A killed run finds its own mark again.
"""

import re
from contextlib import ExitStack
from pathlib import Path

_OWNER_FILE = ".hotbunk.owner"


def claim_dump_directory(directory: Path, run_directory: Path, stack: ExitStack) -> bool:
    """Reserve `directory` until `stack` closes. False if another run has reserved it."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / _OWNER_FILE
    owner = bytes(run_directory.resolve())
    try:
        with path.open("xb") as file:
            file.write(owner)
    except FileExistsError:
        try:
            if path.read_bytes() != owner:
                return False
        except (FileNotFoundError, PermissionError):
            return False
    stack.callback(path.unlink, missing_ok=True)
    return True


def list_dumps(directory: Path) -> dict[Path, int]:
    """Each dump with its step."""
    matches = {path: re.fullmatch(r"(\d+)(-\d+)?", path.stem) for path in directory.glob("*.jsonl")}
    return {path: int(match[1]) for path, match in matches.items() if match}
