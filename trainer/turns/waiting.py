"""Ways to wait for a user's code, so that no fault of it reaches the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

_CHECKS = 4  # In the time of one deadline.


async def within[T](seconds: float, work: Awaitable[T], has_waited: Callable[[], bool] | None = None) -> T:
    """Unlike `wait_for`, this does not wait for work that is slow to be cancelled.

    The deadline starts anew whenever the work `has_waited` for the model.
    """
    task, quiet = asyncio.ensure_future(_without_exit(work)), 0
    try:
        while not (await asyncio.wait([task], timeout=seconds / _CHECKS))[0]:
            quiet = 0 if has_waited and has_waited() else quiet + 1
            if quiet == _CHECKS:
                since = " without a call to the model" if has_waited else ""
                raise RuntimeError(f"timed out after {seconds:g} s{since}")
        if task.cancelled():  # By its own code. Passed on, that would look like the end of the episode.
            raise RuntimeError("it was cancelled")
        return task.result()
    finally:
        task.cancel()


async def _without_exit[T](work: Awaitable[T]) -> T:
    try:
        return await work
    except SystemExit as error:  # Model-written code may call exit(). A task would end the loop with it.
        raise RuntimeError(repr(error)) from None


async def all_or_none[T](works: Sequence[Awaitable[T]]) -> list[T]:
    """Unlike `gather` alone, an error in one cancels the others."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
