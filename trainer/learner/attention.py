"""Attention over a pack, in which all the responses to a prompt read one copy of it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.attention import Backend, Scoring
from rollout.spans import Span, SpanAttention
from sharding.hardware import uses_numba
from sharding.ulysses import SequenceSplit
from trainer.learner import varlen
from trainer.learner.packing import PackedBatch


class PackedAttention(Backend):
    """Each layer runs on the fused kernels if they take it. Must be kept alive until the backward has run."""

    def __init__(self, pack: PackedBatch, device: torch.device) -> None:
        super().__init__()
        self._pack, self._device = pack, device

    @cached_property
    def _fused(self) -> varlen.VarlenAttention:
        return varlen.VarlenAttention(_spans(self._pack), self._device)

    @cached_property
    def _tiles(self) -> Any:
        from rollout.cpu_tiled import SpanKernel

        return SpanKernel(_spans(self._pack), self._pack.positions.numpy())

    @cached_property
    def _spans(self) -> SpanAttention:
        return SpanAttention(_spans(self._pack), self._pack.positions.numpy(), self._device)

    def _kernel(self, q: Tensor, scoring: Scoring) -> Any:
        return self._fused if varlen.takes(q, scoring) else self._tiles if uses_numba(q) else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
        if kernel := self._kernel(q, scoring):
            return kernel.forward(q, k, v, scoring)
        return self._spans.forward(q, torch.stack((k, v), dim=1), scoring)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if kernel := self._kernel(q, scoring):
            return kernel.backward([grad, q, k, v, out], lse, scoring)
        dq, dkv = self._spans.backward(grad, q, torch.stack((k, v), dim=1), out, lse, scoring)
        dk, dv = (x.to(k.dtype, copy=True, memory_format=torch.contiguous_format) for x in dkv.unbind(1))
        return dq.to(q.dtype), dk, dv


class SplitAttention(Backend):
    """Attention for a rank that holds only some of a pack's tokens. It attends for some of the heads."""

    def __init__(self, whole: PackedAttention, split: SequenceSplit) -> None:
        super().__init__()
        self._whole, self._split = whole, split

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
        split = self._split
        out, lse = self._whole.forward(split.to_heads(q), self._share(k), self._share(v), layer, scoring)
        return split.to_tokens(out), split.to_tokens(lse)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        split = self._split
        grad, q, out, lse = map(split.to_heads, (grad, q, out, lse))
        gradients = self._whole.backward(grad, q, self._share(k), self._share(v), out, lse, scoring)
        dq, *copies = map(split.to_tokens, gradients)
        dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(dim=2) for x in copies)
        return dq, dk, dv

    def _share(self, states: Tensor) -> Tensor:
        return self._split.to_heads(states.repeat_interleave(self._split.kv_copies(states.shape[1]), dim=1))


def _spans(pack: PackedBatch) -> Iterator[Span]:
    """Each segment against itself, and all its descendants against it."""
    starts, parents, positions = pack.starts.tolist(), pack.parents.tolist(), pack.positions.tolist()
    subtree_ends = starts[1:]
    for segment in reversed(range(len(parents))):
        subtree_ends[parents[segment]] = max(subtree_ends[parents[segment]], subtree_ends[segment])
    depths: list[int] = []
    for segment, parent in enumerate(parents):
        depths.append(0 if parent == segment else depths[parent] + 1)
        start, end = starts[segment], starts[segment + 1]
        own = np.arange(start, end)
        yield Span(own, own, positions[start], level=0, causal=True)
        if subtree_ends[segment] > end:
            yield Span(np.arange(end, subtree_ends[segment]), own, positions[start], depths[segment] + 1)
