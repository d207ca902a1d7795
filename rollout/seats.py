"""The running sequences as a table, so that a step costs a few array operations however many there are."""

import numpy as np

from rollout.blocks import SCRATCH_BLOCK
from rollout.sequence import Sequence
from rollout.types import Ints

_COLUMNS = np.dtype(
    [
        # Both count what the plans in flight will add.
        ("length", np.int64),  # Tokens.
        ("computed", np.int64),  # Leading tokens whose keys and values are cached.
        ("blocks", np.int64),  # How many it holds.
        ("forked", np.bool_),  # Its last block may still be its whole group's.
        ("followers", np.int64),  # The rest of its group, which waits for its prefill.
        ("plan", np.int64),  # The number of the last plan that took it.
        ("pick", np.int64),  # Its place among that plan's picks.
        ("prompt_len", np.int64),
        ("max_len", np.int64),
        ("stream", np.int64),
        ("temperature", np.float32),
        ("top_k", np.int64),
        ("top_p", np.float32),
        ("ranked", np.int64),
        ("media_end", np.int64),  # The token after its last image or clip.
        ("shift", np.int64),  # Of the rotary positions from there on.
    ],
    align=True,
)


class Seats:
    """A seat is a row of `state`, `tables` and `sequences`. They grow as seats and blocks are needed."""

    def __init__(self) -> None:
        self.order: Ints = np.empty(0, dtype=np.int64)  # The taken seats, highest priority first.
        self.state = np.zeros(0, dtype=_COLUMNS)
        self.tables = np.zeros((0, 0), dtype=np.int64)
        self.sequences = np.empty(0, dtype=object)
        self._vacant: list[int] = []

    def take(self, sequence: Sequence, order_index: int) -> int:
        """Seat a sequence that holds no blocks yet, at `order_index` of `order`."""
        [seat] = self._assign([sequence], order_index)
        job = sequence.job
        params = job.params
        progress = len(sequence.tokens), 0, 0, False, len(sequence.followers), 0, 0
        sampling = sequence.stream, params.temperature, min(params.top_k, 2**62), params.top_p
        self.state[seat] = (
            *progress,
            job.prompt_len,
            job.max_len,
            *sampling,
            min(params.top_log_probs, 2**62),
            job.insets[-1].stop if job.insets else 0,
            sum(inset.layout.shift for inset in job.insets),
        )
        return seat

    def fork(self, seat: int) -> list[int]:
        """Seat the followers of a sequence right after it, in its state and with its block table."""
        leader = self.sequences[seat]
        followers, leader.followers = leader.followers, []
        seats = self._assign(followers, int(np.flatnonzero(self.order == seat)[0]) + 1)
        self.state["forked"][seat], self.state["followers"][seat] = True, 0
        self.state[seats], self.tables[seats] = self.state[seat], self.tables[seat]
        self.state["stream"][seats] = [follower.stream for follower in followers]
        for follower in followers:
            follower.keys = list(leader.keys)
        return seats

    def leave(self, seat: int) -> None:
        self.sequences[seat].seat, self.sequences[seat] = None, None
        self.tables[seat, : self.state["blocks"][seat]] = SCRATCH_BLOCK
        self.order = self.order[self.order != seat]
        self._vacant.append(seat)

    def blocks(self, seat: int) -> list[int]:
        return self.tables[seat, : self.state["blocks"][seat]].tolist()

    def add_blocks(self, seats: Ints, blocks: list[int]) -> None:
        """Append each block to the table of its seat. A seat that gets several is repeated in a run."""
        if blocks:
            index = np.arange(len(seats))
            run_starts = np.maximum.accumulate(index * (np.diff(seats, prepend=-1) != 0))
            columns = self.state["blocks"][seats] + index - run_starts
            self._grow(len(self.state), int(columns.max()) + 1)
            self.tables[seats, columns] = blocks
            np.add.at(self.state["blocks"], seats, 1)

    def _assign(self, sequences: list[Sequence], place: int) -> list[int]:
        self._grow(len(self.order) + len(sequences), 0)
        seats = [self._vacant.pop() for _ in sequences]
        for seat, sequence in zip(seats, sequences, strict=True):
            sequence.seat, self.sequences[seat] = seat, sequence
        self.order = np.concatenate((self.order[:place], seats, self.order[place:]))
        return seats

    def _grow(self, height: int, width: int) -> None:
        held = self.tables.shape
        rows, columns = (
            max(0, 2 * n - has) * (n > has) for n, has in zip((height, width), held, strict=True)
        )
        if rows or columns:
            self.tables = np.pad(self.tables, ((0, rows), (0, columns)), constant_values=SCRATCH_BLOCK)
            self.state = np.append(self.state, np.zeros(rows, dtype=_COLUMNS))
            self.sequences = np.append(self.sequences, np.empty(rows, dtype=object))
            self._vacant[:0] = reversed(range(held[0], held[0] + rows))
