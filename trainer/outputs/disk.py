"""Writes that a kill or a power cut leaves whole or absent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharding.errors import UserError, brief


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    """A `private` file is for its owner alone."""
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)
    partial.touch(0o600 if private else 0o666)
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # Some network file systems refuse it for a folder.
                raise
        finally:
            os.close(descriptor)


@contextmanager
def explained(what: str, remedy: str = "") -> Iterator[None]:
    """Turn any failure into a UserError. torch and safetensors do not report theirs as OSError."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{what}: {brief(error)}. {remedy}".strip()) from None
