"""The parent of one reward worker. It terminates the worker and all of its descendants.

It is a Linux child subreaper: a descendant that starts a new session or outlives its parent is reparented
to this process instead of init. A thread in the worker could not do this, because a C call may hold the
GIL indefinitely and a crash would end the thread too.

Usage: `supervisor.py CONTROL_DESCRIPTOR WORKER_DESCRIPTOR COMMAND...`. One byte on the control socket
requests termination. The supervisor answers with the worker's exit code once no descendant is left.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

# Seconds for a worker to flush its files and run its exit handlers.
SHUTDOWN_TIMEOUT = 2.0

_PARENT_POLL_INTERVAL = 1.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _set_process_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _start_worker(command: list[str]) -> int:
    """Return the worker's PID. It gets its own session, so that `killpg` in a plugin spares this process."""
    worker_pid = os.fork()
    if worker_pid == 0:
        os.setsid()
        _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.execv(command[0], command)
    return worker_pid


def _kill_worker_on_request(control: socket.socket, trainer_pid: int, worker_pid: int) -> None:
    """Kill the worker when the trainer requests it or has exited."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    request = b""
    # A fork of the trainer can hold the socket open after the trainer's exit.
    while os.getppid() == trainer_pid:
        if poller.poll(_PARENT_POLL_INTERVAL * 1000):
            with suppress(OSError):
                request = control.recv(1)
            break
    if not request:
        time.sleep(SHUTDOWN_TIMEOUT)
    with suppress(ProcessLookupError):
        os.kill(worker_pid, signal.SIGKILL)


def _wait_for_worker(worker_pid: int) -> int:
    """Return the worker's exit code. Orphans that exit earlier are reaped, so no zombies accumulate."""
    while True:
        pid, status = os.wait()
        if pid == worker_pid:
            return os.waitstatus_to_exitcode(status)


def _kill_descendants() -> None:
    """Repeat until no child is left, because a descendant may fork between the listing and the signal."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            import psutil  # Most workers leave no descendant, and then exit without this import.

            for descendant in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
            time.sleep(0.005)


def main() -> None:
    trainer_pid = os.getppid()
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)
    worker_pid = _start_worker(sys.argv[3:])
    os.close(int(sys.argv[2]))
    # A job scheduler signals every process of a job. This one must stay until the others have exited.
    for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    arguments = (control, trainer_pid, worker_pid)
    threading.Thread(target=_kill_worker_on_request, args=arguments, daemon=True).start()

    exit_code = _wait_for_worker(worker_pid)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker_pid, signal.SIGKILL)
    _kill_descendants()
    with suppress(OSError):
        control.sendall(str(exit_code).encode())
    os._exit(0)


if __name__ == "__main__":
    main()
