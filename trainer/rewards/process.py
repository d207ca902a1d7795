"""The trainer's end of one grader process: its calls, their deadlines, and its death."""

import asyncio
import json
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trainer.rewards import supervisor, worker

_LOAD_SECONDS = 900.0  # A plugin may load a model.
_KILL_TIMEOUT = 10.0  # A process in uninterruptible sleep does not exit on SIGKILL.


class Setup(NamedTuple):
    path: str | None  # None: the built-in scorers.
    names: list[str] | None  # None: the file holds tools, and their schemas stand for the signatures.
    timeout: float
    max_memory_growth_mb: int | None = None  # A worker that exceeds it is replaced between calls.
    sources: dict[str, str] | None = None  # See `plugins.pinned_sources`.


@dataclass(frozen=True)
class Reply:
    # "disconnected": a lost connection, or the HTTP status of an overloaded service.
    # "crashed": the process exited during this call, and held no other.
    # "died": no process could finish the call, for a reason that is not attributed to the call.
    # "interrupted": the process was lost while it held several calls, so none is known to be at fault.
    event: Literal["returned", "raised", "timed out", "disconnected", "crashed", "died", "interrupted"]
    detail: str = ""
    value: Any = None
    columns: dict[str, list[Any]] = field(default_factory=dict)  # From `log_extra`.
    metrics: dict[str, Any] = field(default_factory=dict)  # From `log_metric`.
    seconds: float = 0.0
    retry_delay: float = 0.0  # From a `Retry-After` header, in seconds.


class Call(NamedTuple):
    number: int
    payload: bytes
    reply: asyncio.Future[Reply]
    excuse: Callable[[], bool] | None = None

    def answer(self, reply: Reply) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)


class GraderProcess(asyncio.Protocol):
    """Holds one call, or any number of async ones. `on_change` runs whenever it may have room or has died.

    Replies are read in a callback, which the loop runs before its timers. A stall in the trainer
    therefore cannot turn a reply that came in time into a timeout.
    """

    def __init__(self, setup: Setup, on_change: Callable[[], None]) -> None:
        self.calls: dict[int, Call] = {}
        self.signatures: dict[str, dict[str, Any]] | None = None  # Known once the plugin has loaded.
        self.sources: dict[str, str] = {}  # Of the plugin files that it loaded.
        self.death: str | None = None
        self.loading = True
        self.shared = False  # Of the calls that it holds.
        self._retiring = False  # It accepts no more calls, and exits after those that it holds.
        self._shutdown_deadline: asyncio.TimerHandle | None = None
        self._setup = setup
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._deadlines: dict[int, asyncio.TimerHandle] = {}
        self._load_seconds = 0.0

        self.exited = asyncio.Event()

        ours, theirs = socket.socketpair()
        self._control, supervisor_control = socket.socketpair()
        with theirs, supervisor_control:
            descriptors = [supervisor_control.fileno(), theirs.fileno()]
            command = [sys.executable, "-P", supervisor.__file__, *map(str, descriptors)]
            command += [sys.executable, "-u", worker.__file__, str(theirs.fileno())]
            self._supervisor = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
            )
        self.connecting = self._loop.create_task(self._loop.create_connection(lambda: self, sock=ours))
        self._load_began = self._loop.time()
        stuck = f"The plugin was still loading after {_LOAD_SECONDS:g} s. Do less at import."
        self._load_deadline = self._loop.call_later(_LOAD_SECONDS, self.kill, Reply("died", stuck))

    @property
    def idle(self) -> bool:
        return not (self.calls or self.loading or self._retiring)

    @property
    def sharing(self) -> bool:
        """Whether another async call may join those that it holds."""
        return bool(self.calls) and self.shared and not self._retiring

    def submit(self, call: Call, shared: bool) -> None:
        self.shared = shared
        self.calls[call.number] = call
        self._send((call.number, call.payload))
        self._start_clock(call)
        call.reply.add_done_callback(lambda _: self._abandon(call))
        self._renew(call)

    def shut_down(self) -> None:
        """Let the worker flush its files and exit, and kill it if it does not. Its calls fail."""
        if self.death is not None or self._shutdown_deadline:
            return
        self._retiring = True
        closed = Reply("died", "The grader is closed.")
        if self.loading or self._transport is None:
            self.kill(closed)
            return
        while self.calls:
            self.calls.popitem()[1].answer(closed)
        self._shutdown_deadline = self._loop.call_later(supervisor.SHUTDOWN_TIMEOUT, self.kill, closed)
        with suppress(OSError):  # The worker may have just exited.
            self._transport.write_eof()

    def kill(self, reply: Reply | None = None) -> None:
        """End it and all that it started. Its calls get `reply`, or else the news of its death."""
        if self.death is not None:
            return
        code = self._kill_process_tree()
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        if self.signatures is None:
            cause += " while it loaded the plugin. Run that file with python to see why"
        reply = reply or Reply("crashed", f"The grader process ended with {cause}.")
        self.death = reply.detail
        for timer in (self._load_deadline, self._shutdown_deadline, *self._deadlines.values()):
            if timer:
                timer.cancel()
        if self._transport:
            self._transport.abort()
        while self.calls:
            self.calls.popitem()[1].answer(Reply("interrupted") if self.shared else reply)
        self.exited.set()
        self._on_change()

    def _kill_process_tree(self) -> int:
        """Return the worker's exit code, which is negative for a signal."""
        report = b""
        with self._control:
            self._control.settimeout(_KILL_TIMEOUT)
            with suppress(OSError):  # After a crash, the supervisor has already reported and exited.
                self._control.sendall(b"k")
            with suppress(OSError):
                report = self._control.recv(16)
        self._supervisor.kill()
        supervisor_exit_code = self._supervisor.wait()
        return int(report) if report else supervisor_exit_code

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        setup = self._setup
        self._send((setup.path, setup.names, setup.timeout, setup.sources or {}))

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"\n" in data:
            *lines, self._received = self._received.split(b"\n")
            for line in lines:
                if self.death is None:
                    self._handle(**json.loads(line))
            self._on_change()

    def _send(self, message: object) -> None:
        assert self._transport is not None
        data = pickle.dumps(message)
        if not self._transport.is_closing():
            self._transport.write(len(data).to_bytes(worker.HEADER_BYTES, "big") + data)

    def _handle(self, event: Any, number: int = -1, memory_growth: int = 0, **fields: Any) -> None:
        if event == "broken":
            self.kill(Reply("died", fields["detail"]))
        elif event == "loaded":
            self.signatures = fields["signatures"]
            self.sources = fields["sources"]
            self.loading = False
            self._load_seconds = self._loop.time() - self._load_began
            self._load_deadline.cancel()
        elif call := self.calls.pop(number, None):
            if deadline := self._deadlines.pop(number, None):
                deadline.cancel()
            call.answer(self._timed_out() if event == "timed out" else Reply(event, **fields))
            # An async call that timed out may have left children. They die once its neighbours are done.
            self._retiring |= event == "timed out"
            if limit_mb := self._setup.max_memory_growth_mb:
                self._retiring |= memory_growth > limit_mb * 2**20
            if self._retiring and not self.calls:
                self.shut_down()

    def _timed_out(self) -> Reply:
        return Reply("timed out", f"timed out after {self._setup.timeout:g} s")

    def _start_clock(self, call: Call) -> None:
        seconds = self._setup.timeout
        if self.shared:
            # The process times these calls itself. This deadline passes only if its loop is blocked.
            seconds += max(1.0, seconds / 4)
        elif call.reply.cancelled():
            # Nobody wants the result, so wait only as long as a new process would take to be useful.
            seconds = min(seconds, max(1.0, self._load_seconds))
        if earlier := self._deadlines.get(call.number):
            earlier.cancel()
        self._deadlines[call.number] = self._loop.call_later(seconds, self.kill, self._timed_out())

    def _renew(self, call: Call) -> None:
        """Time in which an agent waits for the model is not its own."""
        if call.excuse and call.number in self.calls and not call.reply.done():
            if call.excuse():
                self._start_clock(call)
                if self.shared:
                    self._send((call.number, b""))
            self._loop.call_later(min(1.0, self._setup.timeout / 8), self._renew, call)

    def _abandon(self, call: Call) -> None:
        if call.number not in self.calls:
            return
        if self.shared:
            self._send((call.number, None))
        else:
            self._start_clock(call)
