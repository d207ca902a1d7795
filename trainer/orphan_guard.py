"""Ends the processes that plugins inside the trainer started, once the trainer's process has exited.

Datasets, tool classes and losses run in the trainer, where no worker's supervisor sees their children. Those
inherit a random value of RLIMIT_LOCKS as a marker: Linux does not enforce that limit, and neither a new
session, a double fork nor an empty environment resets it. The guard runs this file by path, so it imports
only the standard library.
"""

import os
import resource
import secrets
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_RLIMIT_LOCKS = 10  # The `resource` module has no name for it.
_POLL_SECONDS = 0.1


def start_orphan_guard() -> None:
    """Call it only in a process that exists for one run: it covers every later child of that process."""
    _, hard_limit = resource.getrlimit(_RLIMIT_LOCKS)
    if hard_limit != resource.RLIM_INFINITY:  # A small marker could equal the limit of an unrelated process.
        return
    marker = 2**61 + secrets.randbits(61)
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(marker)]
    os.posix_spawn(
        sys.executable,
        command,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in range(3)],
    )
    resource.setrlimit(_RLIMIT_LOCKS, (marker, hard_limit))


def _kill_marked_processes(marker: int) -> None:
    for process_id in (int(path.name) for path in Path("/proc").glob("[0-9]*")):
        with suppress(OSError):  # The process has exited, or belongs to another user.
            if resource.prlimit(process_id, _RLIMIT_LOCKS)[0] == marker:
                os.kill(process_id, signal.SIGKILL)


if __name__ == "__main__":
    os.setsid()  # A signal to the trainer's process group must not end the guard first.
    while os.getppid() == int(sys.argv[1]):
        time.sleep(_POLL_SECONDS)
    _kill_marked_processes(int(sys.argv[2]))
