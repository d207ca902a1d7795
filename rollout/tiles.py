"""Cuts a step's attention into tiles: a run of neighbouring tokens against a range of positions.

Prefill, decode, shared prefixes and split contexts differ only in their tiles. A token that is in
several tiles gets a *part* of its result from each, and the parts are merged by log-sum-exp.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollout.types import Ints, StepPlan


class Tiles(NamedTuple):
    """N tiles, each field [N]. Causality and windows are left to whoever runs them."""

    first: Ints  # The tile holds tokens first:first + length.
    length: Ints
    table: Ints  # Where its block table begins in the flattened tables.
    start: Ints  # It reads positions start:end.
    end: Ints
    part: Ints  # Which of each token's parts it gives. Those of shared keys count back from -1.


@dataclass(frozen=True)
class Tiler:
    block_size: int
    group: int  # Query heads for each KV head.
    tokens: int  # The most that a tile holds.
    step: int  # Keys that are read at a time.
    spread: int  # Keys are split until there are about so many tiles.
    share_prefixes: bool = True

    def most_tiles(self, tokens: int) -> int:
        """Before splitting, a token is in two tiles at most. Splitting adds no more than `spread`."""
        return 2 * tokens + self.spread

    def most_parts(self, tokens: int) -> int:
        return 2 * tokens + self.spread * min(tokens, self.tokens)

    def cut(self, plan: StepPlan) -> tuple[Tiles, Ints]:
        """The plan's tiles, longest first so that short ones fill the tail, and each token's parts [T]."""
        starts, (sequences, width) = plan.query_starts, plan.block_tables.shape
        # A sequence that fills a tile by itself has nothing to gain.
        depth, leaders, ends = shared_prefixes(
            plan, self.block_size, self.tokens * self.share_prefixes, self.step
        )

        # A run of tokens for each sequence's own keys, then one for each group's prefix.
        owner = np.concatenate((np.arange(sequences), leaders))
        stop = np.concatenate((starts[1:], starts[ends]))
        run, index = _enumerate(_ceil_div(stop - starts[owner], self.tokens))
        owner, shared = owner[run], run >= sequences
        first = starts[owner] + index * self.tokens
        count = np.minimum(stop[run] - first, self.tokens)
        start = np.where(shared, 0, depth[owner])
        end = np.where(shared, depth[owner], plan.positions[first + count - 1] + 1)

        size = self._piece_sizes(end - start, count)
        pieces = _ceil_div(end - start, size)
        edges = len(plan.positions) + 1
        parts = (np.bincount(first, pieces, edges) - np.bincount(first + count, pieces, edges)).cumsum()
        tile, index = _enumerate(pieces)
        start = start[tile] + index * size[tile]
        end = np.minimum(start + size[tile], end[tile])
        part = np.where(shared[tile], -1 - index, index)
        order = np.argsort(start - end, kind="stable")
        tile = tile[order]
        tiles = Tiles(first[tile], count[tile], owner[tile] * width, start[order], end[order], part[order])
        return tiles, parts[:-1].astype(np.int64)

    def _piece_sizes(self, keys: Ints, count: Ints) -> Ints:
        """Near-equal pieces in whole steps, each long enough to outweigh the part that it writes."""
        least = np.maximum(2 * self.step, _ceil_div(keys.sum(keepdims=True), self.spread))
        pieces = _ceil_div(keys, np.maximum(4 * self.group * count, least))
        return _ceil_div(keys, pieces * self.step) * self.step


def shared_prefixes(plan: StepPlan, block_size: int, tokens: int, least: int) -> tuple[Ints, Ints, Ints]:
    """How many keys each sequence shares [S], and the sequences leader:end of each group.

    Only sequences that run fewer than so many `tokens` share, and only `least` keys or more.
    """
    starts, tables = plan.query_starts, plan.block_tables
    # links[s] is how many keys sequence s has in common with the one before it.
    links = np.zeros(len(starts), np.int64)
    if tokens and len(tables) > 1:
        full = np.where(np.diff(starts) < tokens, plan.positions[starts[:-1]] // block_size, 0)
        differs = tables[1:] != tables[:-1]
        differs[np.arange(len(differs)), np.minimum(full[1:], full[:-1])] = True
        common = differs.argmax(axis=1) * block_size
        links[1:-1] = common
        # A link yields to a longer one beside it, as a system prompt must to a group's prompt.
        # So adjacent links that remain are equal.
        links[1:-1] = np.where(common >= np.maximum(links[:-2], links[2:]).clip(least), common, 0)
    before, after = links[:-1], links[1:]
    return np.maximum(before, after), np.flatnonzero(after > before), np.flatnonzero(before > after) + 1


def _ceil_div(dividend: Ints, divisor: Ints | int) -> Ints:
    return -(-dividend // divisor)


def _enumerate(counts: Ints) -> tuple[Ints, Ints]:
    """Every (i, j) with j < counts[i], in order."""
    outer = np.repeat(np.arange(len(counts)), counts)
    return outer, np.arange(len(outer)) - (counts.cumsum() - counts)[outer]
