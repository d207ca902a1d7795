"""Attention on a CPU in Numba kernels, over the paged KV cache and over a training pack."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rollout.attention import Backend, Scoring
from rollout.kernels.cpu_attention import STEP, TOKENS, backward, forward
from rollout.kernels.lanes import bits, words
from rollout.spans import Span
from rollout.tiles import Tiler
from rollout.types import Ints, StepPlan

_PACK_BLOCK = 16


class TileKernel:
    """Runs the same tiles in every layer. `parts` [T] counts each token's tiles."""

    def __init__(self, tiles: Ints, parts: Ints, tables: Ints, positions: Ints, slots: Ints) -> None:
        self.layout = tuple(map(np.ascontiguousarray, (tiles, tables.ravel(), positions, slots)))
        self._part_starts = np.append(0, parts.cumsum())
        self.threads = torch.get_num_threads()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, cache: np.ndarray, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        """Writes `k` and `v` to the cache first. Rows after the tiles' tokens get zeros."""
        given = bits(q), bits(k), bits(v)
        out, lse = np.empty_like(given[0]), np.empty(q.shape[:2], np.float32)
        forward(out, lse, given, cache, self.layout, self._part_starts, _numbers(scoring), self.threads)
        if len(out) >= len(self._part_starts):
            out[len(self._part_starts) - 1 :] = 0
        return torch.from_numpy(out).view(q.dtype), torch.from_numpy(lse)


class SpanKernel:
    """Does the work of `SpanAttention`, for spans whose queries and keys are runs of rows."""

    def __init__(self, spans: Iterable[Span], positions: Ints) -> None:
        tiles, parts, rows = [], np.zeros(len(positions), np.int64), np.arange(len(positions))
        for queries, keys, position, level, _ in spans:
            first, end = int(queries[0]), int(queries[-1]) + 1
            parts[first:end] += 1
            # Cut on one grid, so that the backward can give all of a token's tiles to one thread.
            for low, high in pairwise([first, *range(first - first % TOKENS + TOKENS, end, TOKENS), end]):
                tiles.append(
                    (low, high - low, 0, keys[0], min(keys[-1] + 1, high), level, keys[0] - position)
                )
        self._kernel = TileKernel(np.array(tiles), parts, rows, positions, rows)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        return self._kernel.forward(q, k, v, _room_for(k), scoring)

    def backward(self, tensors: list[Tensor], lse: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        """`tensors` are [the gradient of out, q, k, v, out]."""
        _, q, k, _, _ = tensors
        dq = lse.new_zeros(q.shape)
        dkv = lse.new_zeros(min(self._kernel.threads, 8), 2, *k.shape)  # No two threads add to one number.
        given, caches = tuple(map(bits, (*tensors, lse))), (_room_for(k), _room_for(k))
        backward(dq.numpy(), dkv.numpy(), given, caches, self._kernel.layout, _numbers(scoring))
        dk, dv = (sum(shares[1:], shares[0]).to(k.dtype) for shares in dkv.unbind(1))
        return dq.to(q.dtype), dk, dv


def _room_for(k: Tensor) -> np.ndarray:
    """A cache for a pack's own keys and values, in the order of its rows."""
    tokens, heads, dim = k.shape
    return words(bits(k.new_empty(-(-tokens // _PACK_BLOCK), 2, heads, dim * _PACK_BLOCK)))


class CpuAttention(Backend):
    """Attention over the paged KV cache."""

    def __init__(self, cache: Tensor, heads: int, share_prefixes: bool) -> None:
        """`cache` is [layers, blocks, even block size, 2, H_kv, D]. Inside a block, the order is our own."""
        super().__init__()
        layers, blocks, size, _, kv_heads, dim = cache.shape
        self._layers = list(words(bits(cache).reshape(layers, blocks, 2, kv_heads, dim * size)))
        self._tiler = Tiler(
            size, heads // kv_heads, TOKENS, STEP, 2 * torch.get_num_threads(), share_prefixes
        )

    def load(self, plan: StepPlan, rows: int) -> None:
        tiles, parts = self._tiler.cut(plan)
        table = np.stack((*tiles, np.zeros_like(tiles.first)), axis=1)
        self._kernel = TileKernel(table, parts, plan.block_tables, plan.positions, plan.slots)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
        return self._kernel.forward(q, k, v, self._layers[layer], scoring)


def _numbers(scoring: Scoring) -> tuple[float, int, float]:
    return float(scoring.scale), scoring.window or 1 << 30, float(scoring.cap)
