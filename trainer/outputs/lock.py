"""Keeps a second job out of a folder, and lets it in however the first one ends.

Lustre and NFS can be mounted with no locks, or with locks that bind only one node. So the holder also keeps
changing the file, and empties it at the end. No two clocks are compared.
"""

import fcntl
import os
import secrets
import socket
import sys
import threading
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

BEAT_SECONDS = 1.0
_DEAD_BEATS = 20


def hold(path: Path, stack: ExitStack, seconds: float = 0) -> bool:
    """Until `stack` closes. False if a live job still has it after so many seconds."""
    deadline = time.monotonic() + seconds
    while not _try(path, stack):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


def _try(path: Path, stack: ExitStack) -> bool:
    with ExitStack() as held:
        file, locks = held.enter_context(path.open("a")), True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child may have it open.
        except BlockingIOError:
            return False
        except OSError:
            locks = False
        found = path.read_bytes()
        if found and not (locks and found.startswith(_node())) and _changes(path, found, _DEAD_BEATS):
            return False
        signature = _sign(path)
        if not locks and _changes(path, signature, beats=2):  # Of two that start together, the last wins.
            return False
        ended = threading.Event()
        thread = threading.Thread(target=_beat, args=(path, signature, ended), name="lock", daemon=True)
        thread.start()
        held.callback(thread.join)
        held.callback(ended.set)
        stack.enter_context(held.pop_all())
    return True


def _beat(path: Path, signature: bytes, ended: threading.Event) -> None:
    while not ended.wait(BEAT_SECONDS):
        with suppress(OSError):
            if (found := path.read_bytes()) and found != signature:
                # It was taken for dead, as after Ctrl-Z. A save now would spoil the other job's.
                print(f"Error: Another job has taken over {path.parent}. This one ends.", file=sys.stderr)
                os._exit(1)
            signature = _sign(path)
    with suppress(OSError):
        if path.read_bytes() == signature:
            os.truncate(path, 0)


def _changes(path: Path, signature: bytes, beats: int) -> bool:
    for _ in range(beats):
        time.sleep(BEAT_SECONDS)
        if path.read_bytes() != signature:
            return True
    return False


def _sign(path: Path) -> bytes:
    with path.open("r+b") as file:  # Not emptied first, as the folder would look free for a moment.
        file.write(signature := _node() + secrets.token_hex(8).encode())
        file.truncate()
    return signature


def _node() -> bytes:
    return b"%08x" % zlib.crc32(socket.gethostname().encode())
