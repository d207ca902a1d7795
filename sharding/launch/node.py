"""The Ray actor that runs one node's ranks.

Ranks are its child processes, so each has a main thread for signals, as under torchrun. The class
travels by value and needs no hotbunk on the node, so that it can report the lack of one.
"""

import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import ray

_SET_PARENT_DEATH_SIGNAL = 1


class Node:
    def __init__(self, folder: str) -> None:
        if Path(folder).is_dir():  # If not, we may be in Ray's copy of the working folder.
            os.chdir(folder)
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._readers, self._writers = zip(os.pipe(), os.pipe(), strict=True)

    def describe(self) -> tuple[str, str, list[str], int]:
        """The fields of a `Host`."""
        address, gpus = ray.util.get_node_ip_address(), ray.get_runtime_context().get_accelerator_ids()
        return address, f"{socket.gethostname()} ({address})", gpus["GPU"], len(os.sched_getaffinity(0))

    def lacks(self, source: str, paths: dict[str, str], store: tuple[str, int]) -> list[str]:
        missing = [f"{path} ({key})" for path, key in paths.items() if not Path(path).expanduser().exists()]
        if not Path(source).exists() and not any(metadata.distributions(name="hotbunk")):
            missing.append(f"hotbunk, installed for {sys.executable}")
        try:
            socket.create_connection(store, 10).close()
        except OSError:
            missing.append(f"a way to TCP port {store[1]} of the launcher at {store[0]}")
        return missing

    def start(self, code: str, payload: bytes, environments: list[dict[str, str]]) -> None:
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's processes block some.
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # A cluster that was started under nohup ignores it.

        for environment in environments:
            with tempfile.TemporaryFile(buffering=0) as stdin:
                stdin.write(payload)
                stdin.seek(0)
                self._ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-c", code],
                        stdin=stdin,
                        stdout=self._writers[0],
                        stderr=self._writers[1],
                        env=os.environ | environment,
                        preexec_fn=prepare,
                        start_new_session=True,
                    )
                )

    def poll(self, send: int = 0) -> tuple[list[int | None], list[bytes]]:
        """Pass on a signal. Returns the exit codes, and what was written to stdout and stderr before them."""
        for rank in self._ranks if send else ():
            rank.send_signal(send)
        codes = [rank.wait() if send == signal.SIGKILL else rank.poll() for rank in self._ranks]
        ready = select.select(self._readers, [], [], 0.2)[0]
        return codes, [os.read(reader, 1 << 20) if reader in ready else b"" for reader in self._readers]
