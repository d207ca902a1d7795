"""Continuous batching: who runs next, on which blocks. Holds no tensors."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rollout.blocks import BlockPool
from rollout.drafts import MOST_GUESSES, Draft, Drafter
from rollout.fairness import FairnessPolicy
from rollout.media.files import BadMedia
from rollout.media.insets import Piece, lay
from rollout.routes import RouteLog
from rollout.seats import Seats
from rollout.sequence import Job, Sequence
from rollout.types import EngineConfig, FinishReason, Ints, Picks, Sampled, StepPlan

if TYPE_CHECKING:
    from rollout.media.reader import Reader

_OVERLAP_GAIN = 0.3  # Drafts need each forward's tokens first, so they must gain more than overlap does.
_READ_AHEAD = 16  # Waiting requests whose media are prepared on other threads.
_PATCHES_AHEAD = 60_000  # Their inputs fill about a third of the reader's cache, so none is evicted unused.


@dataclass
class SchedulerStats:
    computed_tokens: int = 0
    cached_tokens: int = 0
    sampled_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class _Flight(NamedTuple):
    """What `commit` needs to know of a plan."""

    sequences: list[Sequence | None]  # Whose each pick is.
    drafts: dict[Sequence, Draft]


class Scheduler:
    """`schedule` hands out plans and `commit` takes their results, in the same order.

    Several plans may be in flight. They must be run in order too: a plan may read the blocks that an
    earlier one writes, or overwrite those that it reads. With `overlap`, a plan continues the
    sequences of the one before it, whose tokens then reach it on the device.
    """

    def __init__(
        self,
        config: EngineConfig,
        num_blocks: int,
        stages: int = 1,
        overlap: bool = False,
        free_rows: int = 0,
    ) -> None:
        """`free_rows` is the `Drafter`'s. With 0 there are no drafts."""
        self._config, self._stages, self._overlap, self._free_rows = config, stages, overlap, free_rows
        self.stats = SchedulerStats()
        self.media: Reader | None = None
        self.routes: RouteLog | None = None
        self.reset(num_blocks)

    def reset(self, num_blocks: int) -> None:
        """Forget every job, every cached block and every plan in flight."""
        self.pool, self.seats = BlockPool(num_blocks), Seats()
        self._waiting: deque[Sequence] = deque()
        self._fairness = FairnessPolicy(self._config.max_num_seqs)
        self._in_flight: deque[_Flight] = deque()
        self._drafter, self._draft_gain = Drafter(self._free_rows), 0.0
        self._committed = 0  # Plans are numbered from 1.
        self._copies: list[tuple[int, int]] = []  # For the next plan.
        self._finished: list[Job] = []

    def add(self, job: Job) -> None:
        if not self._fairness.try_prioritize(job):
            self._waiting.append(job.sequences[0])
        self._read_ahead()
        if self._free_rows:
            self._drafter.enrol(job)

    def abort(self, job: Job) -> None:
        for sequence in job.sequences:
            if sequence.finish_reason is None:
                self._finish(sequence, "abort")

    def take_finished(self) -> list[Job]:
        finished, self._finished = self._finished, []
        return finished

    def schedule(self) -> StepPlan | None:
        """Continue the running sequences, then admit waiting ones while tokens and blocks last."""
        if not self._admit_prioritized() or (drafts := self._draft()) is None:
            return None
        ready = self._ready()
        seats = self._find_blocks(ready[self._share_budget(ready) > 0])
        counts = self._share_budget(seats)
        for seat, count in zip(seats[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True):
            self._publish(seat, count)
        # If tokens or blocks ran short, admitting more would only thrash.
        if len(seats) == len(ready) and self._waiting:
            seats = np.append(seats, self._admit(self._config.max_num_batched_tokens - int(counts.sum())))
        return self._plan(seats, drafts) if len(seats) else None

    def commit(self, sampled: Sampled) -> None:
        """Record the tokens that the oldest plan in flight sampled."""
        self._committed += 1
        (sequences, drafts), wasted = self._in_flight.popleft(), 0
        for drafted, draft in drafts.items():
            first, count = sequences.index(drafted), len(draft.tokens)
            right = self._drafter.verify(draft, sampled.token_ids[first:])
            sequences[first + right + 1 : first + count + 1] = [None] * (count - right)
            self.stats.accepted_tokens += right
            if drafted.seat is not None:
                self.seats.state["length"][drafted.seat] -= count - right
                self.seats.state["computed"][drafted.seat] -= count - right
        for pick, (sequence, token, log_prob, entropy) in enumerate(
            zip(sequences, *sampled[:3], strict=True)
        ):
            if sequence is None or sequence.finish_reason is not None:
                wasted += 1
                continue
            if sampled.top_ids:
                sequence.rank(sampled.top_ids[pick], sampled.top_log_probs[pick])
            if reason := sequence.append(token, log_prob, entropy):
                self._finish(sequence, reason)
        self.stats.sampled_tokens += len(sampled.token_ids) - wasted

    def _draft(self) -> dict[Sequence, Draft] | None:
        """Once the batch has drained, lengthen sequences by guesses. None if a plan must end first."""
        table, config = self.seats, self._config
        running, most = len(table.order), 1 + MOST_GUESSES
        if any(flight.drafts for flight in self._in_flight):
            return None
        # Guesses are made only where neither blocks nor tokens can run short.
        if (
            not 0 < running <= min(self._drafter.most_sequences, config.max_num_seqs // most)
            or self._waiting
            or self._fairness.waiting
            or (self._overlap and self._draft_gain < _OVERLAP_GAIN and self._committed % 4)
            or running * most > min(config.max_num_batched_tokens, self.pool.free)
            or (table.state["length"] - table.state["computed"])[table.order].max() > 1
            or table.state["followers"][table.order].any()
        ):
            return {}
        drafts = {
            sequence: self._drafter.guess(sequence, running) for sequence in table.sequences[table.order]
        }
        self._draft_gain += (sum(draft.gain for draft in drafts.values()) / running - self._draft_gain) / 8
        if self._overlap and self._draft_gain < _OVERLAP_GAIN:
            return {}
        if self._in_flight:
            return None
        counts = [len(draft.tokens) for draft in drafts.values()]
        table.state["length"][table.order] += counts
        self.stats.drafted_tokens += sum(counts)
        return {sequence: draft for sequence, draft in drafts.items() if draft.tokens}

    def _ready(self) -> Ints:
        order, state = self.seats.order, self.seats.state
        # Only the latest plan's tokens are at hand on the device.
        known = self._committed + (self._overlap and len(self._in_flight) == 1)
        ready = order[(state["plan"][order] <= known) & (state["length"][order] < state["max_len"][order])]
        # A plan that took every sequence would leave all pipeline stages but one idle.
        return ready[: min(self._config.max_num_seqs, -(-len(order) // self._stages))]

    def _share_budget(self, seats: Ints) -> Ints:
        """How many tokens each may run, if the first come first."""
        pending = self.seats.state["length"][seats] - self.seats.state["computed"][seats]
        return (self._config.max_num_batched_tokens - pending.cumsum() + pending).clip(0, pending)

    def _find_blocks(self, seats: Ints) -> Ints:
        """Give each a place of its own for all its tokens. Returns those for which there was room."""
        table, pool, size = self.seats, self.pool, self._config.block_size
        while True:
            state = table.state
            lacking = (-(-state["length"][seats] // size) - state["blocks"][seats]).clip(0)
            forked = np.flatnonzero(state["forked"][seats])
            copying = forked[self._shares_last_block(seats[forked])] if len(forked) else forked
            needs = lacking.copy()
            needs[copying] += 1
            served = int(np.searchsorted(needs.cumsum(), pool.free, side="right"))
            if served == len(seats) or state["plan"][table.order[-1]] > self._committed:
                break
            # The newest gives way, so the oldest always finishes.
            seats = seats[seats != table.order[-1]]
            self._preempt(table.sequences[table.order[-1]])

        seats = seats[:served]
        for seat in seats[copying[copying < served]].tolist():
            last = seat, state["computed"][seat] // size
            self._copies.append((int(table.tables[last]), pool.allocate()))
            pool.release(self._copies[-1][:1])
            table.tables[last] = self._copies[-1][1]
        state["forked"][seats] = False
        owners = seats.repeat(lacking[:served])
        table.add_blocks(owners, [pool.allocate() for _ in range(len(owners))])
        return seats

    def _shares_last_block(self, seats: Ints) -> list[bool]:
        """Who must copy it before writing to it. Its last holder keeps it."""
        holders: dict[int, int] = {}
        shares = []
        for seat in seats.tolist():
            index, offset = divmod(int(self.seats.state["computed"][seat]), self._config.block_size)
            block = int(self.seats.tables[seat, index - (offset == 0)])
            holders[block] = holders.get(block, self.pool.holders(block)) - 1
            shares.append(offset > 0 and holders[block] > 0)
        return shares

    def _admit(self, budget: int) -> Ints:
        table = self.seats
        taken = len(table.order) + int(table.state["followers"][table.order].sum())
        # Otherwise a stream of prioritized requests would keep a request that needs the whole batch waiting.
        taken -= self._fairness.count_prioritized(table.sequences[table.order])
        admitted = []
        while self._waiting and budget > 0 and len(table.order) < self._config.max_num_seqs:
            sequence = self._waiting[0]
            if sequence.finish_reason is not None:
                self._waiting.popleft()
                continue
            wanted = taken + 1 + len(sequence.followers)
            if taken and wanted > self._config.max_num_seqs:
                break
            cached, needed = self._find_cached_blocks(sequence)
            # A spare block for each seat keeps the newcomer from being preempted at once.
            if needed + (wanted if taken else 0) > self.pool.free:
                break
            if not self._can_read(sequence.job, len(cached) * self._config.block_size):
                continue
            seat = self._start_sequence(self._waiting.popleft(), cached, len(table.order))
            self._read_ahead()
            self._publish(seat, budget)
            budget -= len(sequence.tokens) - int(table.state["computed"][seat])
            admitted.append(seat)
            taken = wanted
        return np.array(admitted, dtype=np.int64)

    def _admit_prioritized(self) -> bool:
        """Admit small requests ahead of the running ones, which pause or are preempted to make room.

        Returns False if a plan in flight must end first, because it holds a sequence to preempt.
        """
        table, fairness = self.seats, self._fairness
        while sequence := fairness.peek_admissible():
            cached, needed = self._find_cached_blocks(sequence)
            if needed + len(sequence.followers) > self.pool.free and len(table.order):
                newest = table.sequences[table.order[-1]]
                if fairness.is_prioritized(newest):
                    break
                if table.state["plan"][newest.seat] > self._committed:
                    return False
                self._preempt(newest)
            elif self._can_read(sequence.job, len(cached) * self._config.block_size):
                order_index = sum(map(fairness.is_prioritized, table.sequences[table.order]))
                self._start_sequence(fairness.waiting.popleft(), cached, order_index)
        return True

    def _find_cached_blocks(self, sequence: Sequence) -> tuple[list[int], int]:
        """The cached blocks that `sequence` starts with, and the number of free blocks that it takes."""
        pool, size = self.pool, self._config.block_size
        reusable = (len(sequence.tokens) - 1) // size  # The last token is always run, for its logits.
        cached = pool.find(sequence.block_keys(reusable, size)[:reusable])
        return cached, reusable + 1 - sum(pool.holders(block) > 0 for block in cached)

    def _start_sequence(self, sequence: Sequence, cached: list[int], order_index: int) -> int:
        """Give `sequence` a seat and blocks for all its tokens, and return the seat."""
        table, pool, size = self.seats, self.pool, self._config.block_size
        pool.hold(cached)
        seat = table.take(sequence, order_index)
        block_count = -(-len(sequence.tokens) // size)
        blocks = cached + [pool.allocate() for _ in range(block_count - len(cached))]
        table.add_blocks(np.full(len(blocks), seat), blocks)
        table.state["computed"][seat] = len(cached) * size
        self.stats.cached_tokens += len(cached) * size
        return seat

    def _read_ahead(self) -> None:
        if not self.media:
            return
        patches = 0
        for job in (sequence.job for sequence in islice(self._waiting, _READ_AHEAD)):
            if patches > _PATCHES_AHEAD:
                break
            patches += sum(inset.layout.patches for inset in job.insets)
            if not job.is_read:
                job.is_read = True
                self.media.prefetch(inset.media for inset in job.insets)

    def _can_read(self, job: Job, cached: int) -> bool:
        """It waits for the other threads, so that batches do not depend on their timing."""
        try:
            for inset in job.insets:
                if self.media and inset.stop > cached:
                    self.media.require(inset.media)
        except BadMedia as error:
            job.error = error
            self.abort(job)
        return not job.error

    def _publish(self, seat: int, ahead: int = 0) -> None:
        """Let others find its full blocks, counting the `ahead` tokens that the next plan will run.

        Those need not be written yet: each layer writes all of a plan's keys before it attends, so
        prompts that arrive together share their common start too.
        """
        sequence, size = self.seats.sequences[seat], self._config.block_size
        full = min(int(self.seats.state["computed"][seat]) + ahead, len(sequence.tokens)) // size
        for block, key in zip(self.seats.blocks(seat)[:full], sequence.block_keys(full, size), strict=False):
            self.pool.publish(block, key)

    def _preempt(self, sequence: Sequence) -> None:
        self._unseat(sequence)
        queue = self._fairness.waiting if self._fairness.is_prioritized(sequence) else self._waiting
        queue.appendleft(sequence)
        self.stats.preemptions += 1

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        if self.routes and sequence.job.params.routes and sequence.seat is not None and reason != "abort":
            sequence.routes = self.routes.read(self.seats.blocks(sequence.seat), len(sequence.tokens) - 1)
        self._unseat(sequence)
        sequence.job.unfinished -= 1
        if sequence.job.unfinished == 0:
            self._finished.append(sequence.job)
            self._fairness.record_finish(sequence.job)

    def _unseat(self, sequence: Sequence) -> None:
        if (seat := sequence.seat) is not None:
            self._publish(seat)
            self.pool.release(self.seats.blocks(seat))
            self.seats.leave(seat)

    def _plan(self, seats: Ints, drafts: dict[Sequence, Draft]) -> StepPlan:
        table, size = self.seats, self._config.block_size
        counts, state, sequences = self._share_budget(seats), table.state[seats], table.sequences[seats]
        starts = np.append(0, counts.cumsum())
        owners = np.arange(len(seats)).repeat(counts)
        positions = np.arange(starts[-1]) + (state["computed"] - starts[:-1])[owners]
        tables = table.tables[seats, : state["blocks"].max()]

        token_ids = np.array([sequence.tokens[-1] for sequence in sequences.tolist()]).repeat(counts)
        prefilling = state["length"] - state["computed"] > 1
        for index in np.flatnonzero(prefilling).tolist():
            first, end = int(state["computed"][index]), int(state["computed"][index] + counts[index])
            guesses = drafts[sequences[index]].tokens if sequences[index] in drafts else []
            token_ids[starts[index] : starts[index + 1]] = sequences[index].tokens[first:end] + guesses
        fed = np.flatnonzero((state["plan"] > self._committed) & (state["pick"] >= 0))

        rotary, pieces = None, list[Piece]()
        if state["media_end"].any():
            rotary = np.tile(positions + state["shift"][owners], (3, 1))
            for index in np.flatnonzero(state["computed"] < state["media_end"]).tolist():
                first, row, count = int(state["computed"][index]), int(starts[index]), int(counts[index])
                rotary[:, row : row + count], own = lay(
                    sequences[index].job.insets, first, first + count, row
                )
                pieces += own

        self.stats.computed_tokens += len(token_ids)
        table.state["computed"][seats] += counts
        table.state["plan"][seats] = self._committed + len(self._in_flight) + 1
        table.state["pick"][seats] = -1
        complete = state["computed"] + counts == state["length"]
        copies, self._copies = self._copies, []
        return StepPlan(
            token_ids=token_ids,
            positions=positions,
            slots=tables[owners, positions // size] * size + positions % size,
            query_starts=starts,
            block_tables=tables,
            block_copies=np.array(copies, dtype=np.int64).reshape(-1, 2),
            feeds=np.stack((starts[fed], state["pick"][fed]), axis=1),
            picks=self._picks(seats[complete], starts[1:][complete] - 1, drafts),
            rotary=rotary,
            pieces=pieces,
        )

    def _picks(self, seats: Ints, rows: Ints, drafts: dict[Sequence, Draft]) -> Picks:
        """Once a prompt is cached, the rest of its group starts from the same blocks and the same row."""
        table = self.seats
        for index in np.flatnonzero(table.state["followers"][seats])[::-1].tolist():
            followers = table.fork(seats[index])
            self.pool.hold(table.blocks(seats[index]) * len(followers))
            seats, rows = (
                np.insert(seats, index + 1, followers),
                np.insert(rows, index, [rows[index]] * len(followers)),
            )
        state, back = table.state[seats], np.zeros_like(seats)
        table.state["length"][seats] += 1
        table.state["pick"][seats] = np.arange(len(seats))
        if drafts:  # The row before each guess is sampled too.
            counts = np.array(
                [1 + len(drafts[s].tokens) if s in drafts else 1 for s in table.sequences[seats]]
            )
            seats, rows, state = seats.repeat(counts), rows.repeat(counts), state.repeat(counts)
            back = counts.cumsum().repeat(counts) - np.arange(len(seats)) - 1
        self._in_flight.append(_Flight(table.sequences[seats].tolist(), drafts))
        temperature, top_k, top_p = (
            np.ascontiguousarray(state[name]) for name in ("temperature", "top_k", "top_p")
        )
        positions, ranked = state["length"] - state["prompt_len"] - back, int(state["ranked"].max(initial=0))
        return Picks(rows - back, state["stream"].copy(), positions, temperature, top_k, top_p, ranked)
