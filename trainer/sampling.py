"""Keeps this replica busy until a set of draws is decided. Its leader grades groups as they end."""

import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from queue import Empty, Queue
from typing import TYPE_CHECKING, Any

from rollout import Engine
from rollout.episodes import EpisodeThread
from sharding.board import Board
from sharding.errors import UserError
from sharding.signals import Interrupted, StopSignal
from sharding.world import World
from trainer.draws import Draws, Verdict
from trainer.records import Group, Prompt

if TYPE_CHECKING:
    from trainer.remote import RemoteEngine


_STOP = "stop"
_IDLE_SECONDS = 0.01  # Between looks at the other ranks' verdicts.


@dataclass(frozen=True)
class Task:
    attempt: Callable[[int, Prompt], Coroutine[Any, Any, Group]]  # From a draw's number and prompt.
    judge: Callable[[Group], Verdict] = lambda _: Verdict.KEPT


class Sampler:
    def __init__(
        self, engine: "Engine | RemoteEngine", thread: EpisodeThread, world: World, stop: StopSignal
    ) -> None:
        self.idle_seconds = 0.0  # In which the engine had nothing to run.
        self._engine, self._thread, self._world, self._stop = engine, thread, world, stop
        self._phases = count()
        self._replicas = world.size // engine.replica.team.size

    def run(self, draws: Draws, task: Task) -> dict[int, Group]:
        """The groups that were finished on any rank. If one rank has to stop, all raise alike."""
        board = Board(self._world.store, f"draws/{next(self._phases)}")
        running: dict[int, Future[Group]] = {}
        finished: dict[int, Group] = {}
        problem: Exception | None = None
        leads = self._engine.replica.is_leader
        try:
            if leads:
                self._drive(draws, task, board, running, finished)
            else:
                self._follow(draws, board)
        except (UserError, Interrupted) as error:
            problem = error
            board.post(_STOP)
        finally:
            for future in running.values():
                future.cancel()
        if leads:
            self._engine.dismiss()

        # Every rank has the prompts already, and a row need not be fit to travel.
        mine = {number: replace(group, prompt=None) for number, group in finished.items()}  # type: ignore[arg-type]
        outcomes = self._world.gather((mine, problem))
        if self._world.is_first:
            board.clear()
        for _, problem in outcomes:
            if problem:
                raise problem
        return {
            number: replace(group, prompt=draws.prompts[number])
            for groups, _ in outcomes
            for number, group in groups.items()
            if number < len(draws.prompts)
        }

    def wait_for[T](self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work` on the first rank alone. Every rank gets its result, unless a signal comes first."""

        def watch() -> T | Interrupted:
            future = self._thread.start(work())
            while not wait([future], _IDLE_SECONDS).done:
                self._world.progress()
                if self._stop.number and future.cancel():
                    return Interrupted(self._stop.number)
            return future.result()

        start = time.perf_counter()
        result = self._world.on_first(watch)
        self.idle_seconds += time.perf_counter() - start
        if isinstance(result, Interrupted):
            raise result
        return result

    def _drive(
        self,
        draws: Draws,
        task: Task,
        board: Board,
        running: dict[int, Future[Group]],
        finished: dict[int, Group],
    ) -> None:
        ended: Queue[int] = Queue()  # A SimpleQueue can overshoot its timeout for ever.
        claimed: int | None = None
        while not draws.done:
            self._stop.raise_if_asked()
            while claimed is not None or self._has_room(draws, len(running)):
                claimed = draws.to_start(board.claim()) if claimed is None else claimed
                if claimed >= draws.cutoff():
                    break  # It is held, as a later round may reach it.
                running[claimed] = self._thread.start(task.attempt(claimed, draws.prompts[claimed]))
                running[claimed].add_done_callback(lambda _, n=claimed: ended.put(n))  # type: ignore[misc]
                claimed = None

            for number in self._step(ended, grading=bool(running)):
                if future := running.pop(number, None):
                    finished[number] = future.result()
                    board.post(f"{number} {task.judge(finished[number]).value}")

            if news := board.news():
                if _STOP in news:
                    return
                _learn(draws, news)
                cutoff = draws.cutoff()
                for number in [number for number in running if number >= cutoff]:
                    running.pop(number).cancel()

    def _follow(self, draws: Draws, board: Board) -> None:
        def after_forward() -> None:
            self._world.progress()
            if self._stop.number:  # This rank cannot just leave: its leader has plans in flight.
                board.post(_STOP)

        self._engine.follow(after_forward)
        self._stop.raise_if_asked()
        if _STOP not in (news := board.news()):
            _learn(draws, news)

    def _has_room(self, draws: Draws, running: int) -> bool:
        """A replica takes no more than its share, and nothing that would only wait in its engine."""
        engine = self._engine
        return (
            running * self._replicas < draws.undecided and engine.open_sequences < engine.config.max_num_seqs
        )

    def _step(self, ended: Queue[int], grading: bool) -> list[int]:
        """One forward, or a short wait if there is none to run. Returns the draws that have ended."""
        numbers = []
        ran = self._engine.step()
        if ran or grading:  # Waiting for other ranks is no progress, or it would hide one that is stuck.
            self._world.progress()
        if not ran:
            start, is_idle = time.perf_counter(), not self._engine.open_sequences  # A server may be at work.
            with suppress(Empty):
                numbers.append(ended.get(timeout=_IDLE_SECONDS))
            self.idle_seconds += (time.perf_counter() - start) * is_idle
        return numbers + [ended.get() for _ in range(ended.qsize())]


def _learn(draws: Draws, news: list[str]) -> None:
    """One verdict at a time, so that every rank ends in the same state however it got to read them."""
    for number, verdict in map(str.split, news):
        if not draws.done:
            draws.update({int(number): Verdict(verdict)})
