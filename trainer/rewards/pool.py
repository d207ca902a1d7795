"""Queues calls for grader processes, starts as few of them as keep up, and retries what was lost."""

import asyncio
import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from sharding.errors import UserError
from trainer.rewards.process import Call, GraderProcess, Reply, Setup

_REVIEW_SECONDS = 0.1
# Below this a call costs the trainer about as much as it costs the grader, so more graders gain nothing.
_QUICK_SECONDS = 0.002
_INITIAL_RETRY_DELAY = 0.5
_MAX_RETRY_DELAY = 60.0


class Request(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    hooks: tuple[str, ...] = ()  # Callables that the grader process supplies.


class Pool:
    def __init__(self, setup: Setup, max_processes: int, max_concurrent: int, retries: int) -> None:
        self._setup = setup
        self._max_processes = max_processes
        self._max_concurrent = max_concurrent
        self._retries = retries
        self._processes: list[GraderProcess] = []
        self._alone: deque[Call] = deque()
        self._shared: deque[Call] = deque()
        self._numbers = itertools.count()
        self._recent_seconds: list[float] = []  # Of the calls that returned since the last review.
        self._review: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    async def start(self) -> dict[str, dict[str, Any]]:
        """Load the functions in a first process, and return their signatures."""
        process = GraderProcess(self._setup, self._dispatch)
        self._processes.append(process)
        while process.signatures is None:
            if process.death is not None:
                raise UserError(process.death)
            self._changed.clear()
            await self._changed.wait()
        self._setup = self._setup._replace(sources=process.sources)
        return process.signatures

    async def call(self, request: Request, shared: bool) -> Reply:
        """`shared` calls are async, and run side by side in one process. The reply is never "interrupted"."""
        return await self.call_anew(lambda: request, shared, None)

    async def call_anew(
        self, make: Callable[[], Request], shared: bool, excuse: Callable[[], bool] | None
    ) -> Reply:
        """The same with a new request for each attempt. Whenever `excuse` holds, the deadline starts anew.

        The reply is "crashed" only if every attempt ended a process that held no other call.
        """
        crash_count = 0
        for attempt in range(self._retries + 1):
            reply = await self._enqueue(make(), shared, excuse)
            if reply.event == "interrupted":
                shared = False
                reply = await self._enqueue(make(), shared, excuse)
            if reply.event not in ("disconnected", "crashed", "died"):
                return reply
            if reply.event == "crashed":
                crash_count += 1
            if reply.event == "disconnected" and attempt < self._retries:
                await asyncio.sleep(compute_retry_delay(attempt, reply.retry_delay))
        if reply.event == "crashed" and crash_count <= self._retries:
            return replace(reply, event="died")
        return reply

    async def close(self) -> None:
        self._max_processes = 0
        processes, self._processes = self._processes, []
        try:
            for process in processes:
                process.shut_down()
            self._dispatch()  # Fails the queued calls.
            await asyncio.gather(*(process.exited.wait() for process in processes))
        finally:
            for process in processes:
                process.kill()
        if self._review:
            self._review.cancel()
        await asyncio.gather(*(process.connecting for process in processes), return_exceptions=True)

    async def _enqueue(self, request: Request, shared: bool, excuse: Callable[[], bool] | None) -> Reply:
        try:
            payload = pickle.dumps(tuple(request))
        except Exception as error:
            return Reply("died", f"The row cannot be pickled for the grader process: {error}")
        call = Call(next(self._numbers), payload, asyncio.get_running_loop().create_future(), excuse)
        (self._shared if shared else self._alone).append(call)
        self._dispatch()
        reply = await call.reply
        if self._review and not shared and reply.event == "returned":
            self._recent_seconds.append(reply.seconds)
        return reply

    def _dispatch(self) -> None:
        self._changed.set()
        self._bury_the_dead()
        while self._shared and self._has_room_to_share() and (host := self._host()):
            if call := _next_wanted(self._shared):
                host.submit(call, shared=True)
        for process in self._processes:
            if process.idle and (call := _next_wanted(self._alone)):
                process.submit(call, shared=False)
        if not (self._alone or self._shared):
            return
        if not self._processes:
            self._grow(1)
        elif self._review is None:
            self._recent_seconds.clear()
            self._review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._review_size)

    def _has_room_to_share(self) -> bool:
        return sum(len(p.calls) for p in self._processes if p.shared) < self._max_concurrent

    def _host(self) -> GraderProcess | None:
        hosts = [p for p in self._processes if p.sharing] or [p for p in self._processes if p.idle]
        return hosts[0] if hosts else None

    def _bury_the_dead(self) -> None:
        for process in [p for p in self._processes if p.death is not None]:
            self._processes.remove(process)
            if process.signatures is None:
                self._cannot_grow(str(process.death))

    def _review_size(self) -> None:
        """Double the pool if calls are waiting behind slow ones."""
        self._review = None
        recent = sorted(self._recent_seconds)
        # The slowest is left out, since it may only have been a first import or a busy machine.
        slow = not recent or sum(recent[:-1] or recent) > _QUICK_SECONDS * len(recent)
        wanted = sum(not call.reply.done() for call in self._alone) if slow else 0
        wanted += bool(self._shared) and self._has_room_to_share()
        if not any(process.loading for process in self._processes):
            self._grow(min(wanted, len(self._processes)))
        self._dispatch()

    def _grow(self, count: int) -> None:
        if not self._max_processes:
            self._cannot_grow("The grader is closed.")
        try:
            for _ in range(min(count, self._max_processes - len(self._processes))):
                self._processes.append(GraderProcess(self._setup, self._dispatch))
        except OSError as error:
            self._cannot_grow(f"A grader process could not start: {error}")

    def _cannot_grow(self, reason: str) -> None:
        """Make do with the processes there are, as when a plugin's model fits in memory only once."""
        if self._processes:
            self._max_processes = len(self._processes)
            return
        for queue in (self._alone, self._shared):
            while queue:
                queue.popleft().answer(Reply("died", reason))


def compute_retry_delay(attempt: int, requested_delay: float) -> float:
    """Return the seconds to wait after `attempt`, counted from 0: exponential backoff or `requested_delay`.

    Jitter keeps calls that were rate-limited together from retrying together. It comes from the system's
    generator, which leaves the seeded one untouched.
    """
    delay = max(_INITIAL_RETRY_DELAY * 2 ** min(attempt, 16), requested_delay)
    return min(delay * random.SystemRandom().uniform(1.0, 1.5), _MAX_RETRY_DELAY)


def _next_wanted(queue: deque[Call]) -> Call | None:
    while queue:
        if not (call := queue.popleft()).reply.cancelled():
            return call
    return None
