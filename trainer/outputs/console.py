"""The trainer's output to the terminal, which never holds a secret or a control character."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from tqdm.std import TqdmDefaultWriteLock, tqdm

from sharding.sanitize import add_secrets, sanitize_text
from trainer.config import Config
from trainer.outputs.values import list_secrets


class ProgressBar(tqdm):
    """A bar that uses only the thread half of tqdm's default lock.

    The other half is a `multiprocessing` semaphore. Creating it fixes the start method of the caller's
    process, and a rank that exits on an error leaks it.
    """

    _lock = TqdmDefaultWriteLock.th_lock


def register_secrets(config: Config) -> None:
    """Redact the credentials in `config` and in the environment from all later output."""
    add_secrets(list_secrets(config.model_dump(mode="json")))
    add_secrets(list_secrets(dict(os.environ)))


def print_lines(*lines: str, stream: TextIO | None = None) -> None:
    """Print above the progress bar, to stdout by default. A closed stream is not an error."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        for line in lines:
            text = sanitize_text(line).encode(encoding, "backslashreplace").decode(encoding)
            with ProgressBar.external_write_mode(file=stream):
                print(text, file=stream, flush=True)
    except (OSError, ValueError):
        # The reader has gone, as after `| head`. Later prints and the flush at exit must not fail too.
        with suppress(OSError, ValueError), Path(os.devnull).open("w") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())
