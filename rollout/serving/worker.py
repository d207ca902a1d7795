"""What a rank's main thread does in a service: run requests, and between them obey orders."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from queue import Empty, Queue
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from rollout.engine import Engine, State, Ticket
from rollout.scheduler import SchedulerStats
from rollout.types import Completion, EngineUnavailable, Request, Tokens
from sharding.errors import UserError, brief
from sharding.world import World

_STREAM_SECONDS = 0.05  # Between looks at the streamed requests. A chunk costs more than a token.
_IDLE_SECONDS = 0.5


class Submit(NamedTuple):
    number: int
    request: Request
    streams: bool


class Abort(NamedTuple):
    number: int


class Order(NamedTuple):
    """For every rank at once. A load waits for the open requests, and sleep and stop abort them."""

    action: Literal["sleep", "wake", "load", "stop"]
    number: int = 0  # The level of a sleep, or the version of a load.
    file: str = ""  # On the first rank.
    entries: tuple[tuple[str, tuple[int, ...]], ...] = ()  # The names and shapes to load from it.


Command = Submit | Abort | Order
Update = list[Tokens] | list[Completion] | BaseException  # All but the first end a request.


class Report(NamedTuple):
    """From a replica's leader."""

    updates: list[tuple[int, Update]]
    stats: SchedulerStats
    used_blocks: int
    sleeping: bool
    version: int | None  # None while it holds no weights.
    outcome: str | None = None  # Of an order that has just been obeyed: empty, or its error.


class Worker:
    def __init__(
        self, engine: Engine, world: World, inbox: Queue[Command], send: Callable[[Report], None]
    ) -> None:
        """Only a replica's leader reads `inbox`, and sends reports."""
        self._engine, self._world, self._inbox, self._send = engine, world, inbox, send
        self._tickets: dict[int, Ticket] = {}
        self._streamed: dict[int, list[int]] = {}  # How many tokens each sample has sent.
        self._updates: list[tuple[int, Update]] = []
        self._streamed_at = self._reported_at = 0.0

    def run(self) -> None:
        engine, leads = self._engine, self._engine.replica.is_leader
        while True:
            self._world.progress("serve")
            own = self._lead() if leads else None
            if engine.is_ready and leads:
                engine.dismiss()
            elif engine.is_ready:
                engine.follow(self._world.progress)
            order = engine.replica.team.gather(own)[0]
            assert order
            outcome = self._obey(order)
            if leads:
                self._report(outcome)
            if order.action == "stop":
                return

    def _lead(self) -> Order:
        """Run requests until there is an order, and none is left open."""
        order, busy = None, False
        while not order or self._tickets:
            self._world.progress()
            for command in self._commands(wait=not busy and not order):
                if isinstance(command, Submit):
                    self._submit(*command)
                elif isinstance(command, Order):
                    order = command
                    for ticket in self._tickets.values() if order.action != "load" else ():
                        self._engine.abort(ticket)
                elif command.number in self._tickets:
                    self._engine.abort(self._tickets[command.number])
            busy = self._engine.step()
            if (now := time.monotonic()) > self._streamed_at + _STREAM_SECONDS:
                self._streamed_at = now
                self._stream()
            if self._updates or now > self._reported_at + _IDLE_SECONDS:
                self._report()
        return order

    def _commands(self, wait: bool) -> list[Command]:
        try:
            first = self._inbox.get(wait, _IDLE_SECONDS)
        except Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def _submit(self, number: int, request: Request, streams: bool) -> None:
        try:
            self._tickets[number] = self._engine.submit(request)
        except (UserError, EngineUnavailable) as error:
            return self._updates.append((number, error))
        if streams:
            self._streamed[number] = [0] * request.params.n
        self._tickets[number].add_done_callback(partial(self._close, number))

    def _close(self, number: int, ticket: Ticket) -> None:
        del self._tickets[number]
        self._streamed.pop(number, None)
        self._updates.append((number, ticket.exception() or ticket.result()))

    def _stream(self) -> None:
        for number, known in self._streamed.items():
            news = self._engine.peek(self._tickets[number], known)
            if any(tokens.token_ids for tokens in news):
                known[:] = [count + len(tokens.token_ids) for count, tokens in zip(known, news, strict=True)]
                self._updates.append((number, news))

    def _report(self, outcome: str | None = None) -> None:
        engine, updates, self._updates, self._reported_at = self._engine, self._updates, [], time.monotonic()
        used, sleeping = (
            engine.runner.num_blocks - engine.scheduler.pool.free,
            engine.state is not State.AWAKE,
        )
        version = engine.weight_version if engine.has_weights else None
        self._send(Report(updates, replace(engine.stats), used, sleeping, version, outcome))

    def _obey(self, order: Order) -> str:
        """If one rank finds no room to wake, all stay asleep."""
        engine, problem = self._engine, ""
        self._world.progress(order.action)
        try:
            if order.action == "sleep":
                engine.sleep(order.number)
            elif order.action == "wake":
                engine.wake()
            elif order.action == "load":
                engine.wake_weights()
        except torch.OutOfMemoryError as error:
            problem = brief(error)
        if problem := max(self._world.gather(problem)):
            engine.sleep()
        elif order.action == "load":
            engine.load_weights(self._broadcast(order), order.number)
        return problem

    def _broadcast(self, order: Order) -> Iterator[tuple[str, Tensor]]:
        world = self._world
        file = safe_open(order.file, "pt") if world.is_first else None
        for name, shape in order.entries:
            world.progress()
            weight = torch.empty(shape, dtype=self._engine.dtype, device=world.device)
            if file:
                weight.copy_(file.get_tensor(name))
            if world.size > 1:
                dist.broadcast(weight, 0, world.group)
            yield name, weight
