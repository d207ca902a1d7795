"""Attention over the paged KV cache in plain torch, where none of our kernels can run."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rollout.attention import Backend, Scoring
from rollout.spans import Span, SpanAttention
from rollout.tiles import shared_prefixes
from rollout.types import StepPlan
from sharding.hardware import upload


class PagedAttention(Backend):
    def __init__(self, cache: Tensor, share_prefixes: bool = True) -> None:
        """`cache` is [layers, blocks, block size, 2, H_kv, D]."""
        super().__init__()
        self._cache, self._block_size, self._shares = cache.flatten(1, 2), cache.shape[2], share_prefixes

    def load(self, plan: StepPlan, rows: int) -> None:
        """Prepare for a forward of `rows` rows, of which the plan's tokens are the first."""
        device = self._cache.device
        self._slots, self._padding = upload(plan.slots, device), rows - len(plan.slots)
        self._spans = SpanAttention(_spans(plan, self._block_size, self._shares), plan.positions, device)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
        cache = self._cache[layer]
        cache.index_copy_(0, self._slots, torch.stack((k, v), dim=1)[: len(self._slots)])
        out, lse = self._spans.forward(q, cache, scoring)
        if self._padding:
            out[-self._padding :] = 0
        return out, lse


def _spans(plan: StepPlan, block_size: int, shares: bool) -> Iterator[Span]:
    tables, starts = plan.block_tables, plan.query_starts
    slots = (tables[:, :, None] * block_size + np.arange(block_size)).reshape(len(tables), -1)
    rows = np.arange(starts[-1])
    known = plan.positions[starts[:-1]]  # Tokens cached before this step.
    counts = np.diff(starts)

    for index in np.flatnonzero(counts > 1):
        queries, first = rows[starts[index] : starts[index + 1]], int(known[index])
        yield Span(queries, slots[index, first : first + len(queries)], first, level=0, causal=True)
        if first:
            yield Span(queries, slots[index, :first], 0, level=1)

    depths, leaders, ends = shared_prefixes(plan, block_size, tokens=2 * shares, least=1)
    for leader, end in zip(leaders, ends, strict=True):
        yield Span(starts[leader:end], slots[leader, : depths[leader]], 0, level=1)
    for index in np.flatnonzero(counts == 1):
        shared = int(depths[index])
        yield Span(starts[index : index + 1], slots[index, shared : known[index] + 1], shared, level=0)
