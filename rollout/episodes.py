"""The thread on which episodes and grading run while the main thread drives the device."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Protocol

from rollout.types import Completion, Request


class Submitter(Protocol):
    """All that an episode knows of an engine."""

    def submit(self, request: Request) -> Future[list[Completion]]: ...
    def abort(self, ticket: Future[list[Completion]]) -> None: ...


class EpisodeThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()

    def start[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Returns once the coroutine has run to its first wait.

        A single turn's requests are then queued, so batching does not depend on the threads' timing.
        """
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self.run(asyncio.sleep(0))
        return future

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        self.run(_cancel_others())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def complete(engine: Submitter, *requests: Request) -> list[Completion]:
    """A single turn: the completions of all the requests, in order. Cancelling it aborts them."""
    tickets = [engine.submit(request) for request in requests]
    try:
        return [completion for ticket in tickets for completion in await asyncio.wrap_future(ticket)]
    finally:
        for ticket in tickets:
            engine.abort(ticket)
