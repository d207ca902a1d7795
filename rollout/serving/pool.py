"""All replicas as one, for the coroutines of the first rank."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count, product

from rollout.serving.worker import Abort, Command, Order, Report, Submit, Update
from rollout.types import Completion, EngineUnavailable, Request, Tokens
from sharding.errors import UserError

_AFFINITY_TOKENS = 512

Updates = AsyncIterator[tuple[int, Sequence[Tokens | Completion]]]  # With the index of their request.


class Overloaded(Exception):
    pass


class Pool:
    def __init__(self, senders: list[Callable[[Command], None]], max_len: int, most_sequences: float) -> None:
        """Made on the event loop. `max_len` is the most tokens that a sequence can have."""
        self.max_len, self.reports = max_len, dict[int, Report]()
        self.open_sequences = 0  # Also those that wait for an order to end.
        self._senders, self._most_sequences, self._loop = senders, most_sequences, asyncio.get_running_loop()
        self._loads, self._numbers = [0] * len(senders), count()
        self._listeners: dict[int, asyncio.Queue[tuple[int, Update]]] = {}
        self._outcomes: asyncio.Queue[str] = asyncio.Queue()
        self._admission, self._stopped = asyncio.Lock(), False

    async def started(self) -> None:
        while len(self.reports) < len(self._senders):
            await asyncio.sleep(0.01)

    def receive(self, replica: int, report: Report) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._deliver, replica, report)

    def _deliver(self, replica: int, report: Report) -> None:
        self.reports[replica] = report._replace(updates=[])
        for number, update in report.updates:
            if number in self._listeners:
                self._listeners[number].put_nowait((number, update))
        if report.outcome is not None:
            self._outcomes.put_nowait(report.outcome)

    def check_capacity(self, sample_count: int) -> None:
        if sample_count > self._most_sequences:
            raise UserError(
                f"The request has {sample_count:,} samples, which is above --max-queued-seqs. Lower n."
            )
        if self.open_sequences + sample_count > self._most_sequences:
            raise Overloaded(f"The queue is full, with {self.open_sequences:,} sequences. Try again later.")

    @asynccontextmanager
    async def run(self, requests: Sequence[Request], streams: bool = False) -> AsyncIterator[Updates]:
        """All the requests get the same weights. Leaving aborts those that have not ended."""
        size = sum(request.params.n for request in requests)
        self.check_capacity(size)
        queue: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()
        placed: dict[int, tuple[int, int]] = {}  # By number: its index, and its replica.
        self.open_sequences += size
        try:
            async with self._admission:
                self._require_ready()
                for index, request in enumerate(requests):
                    number, replica = next(self._numbers), self._choose(request)
                    self._listeners[number], placed[number] = queue, (index, replica)
                    self._loads[replica] += request.params.n
                    self._senders[replica](Submit(number, request, streams))
            yield self._updates(queue, placed)
        finally:
            self.open_sequences -= size
            for number, (index, replica) in placed.items():
                self._loads[replica] -= requests[index].params.n
                if self._listeners.pop(number, None):
                    self._senders[replica](Abort(number))

    async def _updates(
        self, queue: asyncio.Queue[tuple[int, Update]], placed: dict[int, tuple[int, int]]
    ) -> Updates:
        left = len(placed)
        while left:
            number, update = await queue.get()
            if isinstance(update, BaseException):
                raise update
            if isinstance(update[0], Completion):
                if any(
                    isinstance(sample, Completion) and sample.finish_reason == "abort" for sample in update
                ):
                    raise EngineUnavailable("The server went to sleep or stopped. Send the request again.")
                left -= 1
                del self._listeners[number]
            yield placed[number][0], update

    def _require_running(self) -> None:
        if self._stopped:
            raise EngineUnavailable("The server is stopping.")

    def _require_ready(self) -> None:
        self._require_running()
        if any(report.sleeping for report in self.reports.values()):
            raise EngineUnavailable("The server is asleep. POST /wake_up first.")
        if any(report.version is None for report in self.reports.values()):
            raise EngineUnavailable("The server has dropped its weights. PUT /weights first.")

    def _choose(self, request: Request) -> int:
        """Prompts with a long common start meet in one cache, unless its replica has much more to do."""
        usual = hash(tuple(request.prompt_ids[:_AFFINITY_TOKENS])) % len(self._loads)
        least = min(self._loads)
        return usual if self._loads[usual] <= 1.25 * least else self._loads.index(least)

    async def stop(self) -> None:
        """Ends all requests and all ranks."""
        with suppress(EngineUnavailable):  # It has stopped already.
            await self.order(Order("stop"))

    async def fail(self) -> None:
        """The first rank's worker has died, and will answer nothing."""
        self._stopped, problem = True, "The engine has failed. The server's log has the cause"
        for number, queue in self._listeners.items():
            queue.put_nowait((number, EngineUnavailable(f"{problem}.")))
        for _ in self._senders:
            self._outcomes.put_nowait(problem)
        await asyncio.sleep(0.2)  # For the replies to go out.

    async def order(self, order: Order) -> None:
        """New requests wait meanwhile. Once given, an order is seen through even if its caller has gone."""
        if order.action in ("sleep", "stop"):  # A load that waits for these would hold it up.
            for number, send in product(self._listeners, self._senders):
                send(Abort(number))
        task = asyncio.ensure_future(self._order(order))
        try:
            await asyncio.shield(task)
        finally:
            await asyncio.wait([task])  # A load still needs its file.

    async def _order(self, order: Order) -> None:
        async with self._admission:
            self._require_running()
            self._stopped = order.action == "stop"
            if order.action == "wake" and not any(report.sleeping for report in self.reports.values()):
                return
            for send in self._senders:
                send(order)
            if problem := max([await self._outcomes.get() for _ in self._senders]):
                raise EngineUnavailable(f"{problem}.")
