"""A pack's spans on variable-length FlashAttention kernels: flash-attn-4's if installed, else torch's.

Both are called below their public functions, whose backward cannot be given a merged output.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.attention import Scoring
from rollout.spans import Span
from rollout.types import Ints
from sharding.hardware import upload, uses_triton

_SHORTEST_RUN = 1024  # Queries that are worth a copy of the keys which they share.
_DROPOUT = 0.0
# By major compute capability. flash-attn-4 has no backward kernel before Hopper.
FLASH_HEAD_DIMS = {9: (64, 96, 128, 256), 10: (64, 96, 128, 256)}

Run = tuple[int, Ints]  # So many queries, and the rows of their keys.


@cache
def import_flash_attn() -> Any:
    """The interface module of flash-attn-4, or None if it is not installed."""
    try:
        return import_module("flash_attn.cute.interface")
    except ImportError:
        return None


def select_flash_attn(q: Tensor) -> Any:
    """flash-attn-4's interface if it has both kernels for the device and head size of `q`, else None."""
    flash = import_flash_attn()
    if flash is None:
        return None
    major_capability = torch.cuda.get_device_capability(q.device)[0]
    return flash if q.shape[2] in FLASH_HEAD_DIMS.get(major_capability, ()) else None


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 and uses_triton(device)


def takes(q: Tensor, scoring: Scoring) -> bool:
    """Some GPUs have no backward for heads between 192 and 256 wide. torch's kernels have no cap."""
    fits = q.dtype in (torch.bfloat16, torch.float16) and q.shape[2] in (*range(8, 193, 8), 256)
    return fits and runs_on(q.device) and not (scoring.cap and select_flash_attn(q) is None)


class VarlenAttention:
    """One call for each level of the spans, which come in the pack's order. Queries are never copied."""

    def __init__(self, spans: Iterable[Span], device: torch.device) -> None:
        self._spans, self._device = list(spans), device
        self._calls: dict[int, list[_Call]] = {}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        q = q.contiguous()
        first, *others = self._plan(scoring.window, len(q))
        out, lse = first.forward(q, k, v, scoring)
        for call in others:
            part, part_lse = call.forward(q, k, v, scoring)
            part_lse.masked_fill_(part_lse.isposinf(), -torch.inf)  # torch's value for a query without keys.
            shares = torch.stack((lse, part_lse)).softmax(dim=0).mT[..., None]
            out.mul_(shares[0]).addcmul_(part, shares[1])
            lse = torch.logaddexp(lse, part_lse)
        return out, lse.T.contiguous()

    def backward(self, tensors: list[Tensor], lse: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
        """`tensors` are [the gradient of out, q, k, v, out]. Every call gets the merged out and lse."""
        grad, q, k, v, out, lse = (x.contiguous() for x in (*tensors, lse.T))
        dq, totals = None, [x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v)]
        for call in self._plan(scoring.window, len(q)):
            part, *of_keys = call.backward(grad, q, k, v, out, lse, scoring)
            dq = part if dq is None else dq.add_(part)
            for total, x in zip(totals, of_keys, strict=True):
                total.add_(x) if call.keys is None else total.index_add_(0, call.keys, x.float())
        assert dq is not None
        return dq, totals[0].to(k.dtype), totals[1].to(v.dtype)

    def _plan(self, window: int, tokens: int) -> list["_Call"]:
        if window not in self._calls:
            spans, device = self._spans, self._device
            if 0 < window < max(span.first_position + len(span.keys) for span in spans):
                calls = [_Call(_with_history(spans, window), device, causal=True, window=window)]
            else:
                levels = range(1 + max(span.level for span in spans))
                calls = [_Call(_level(spans, level, tokens), device, causal=level == 0) for level in levels]
            self._calls[window] = calls
        return self._calls[window]


def _level(spans: list[Span], level: int, tokens: int) -> Iterator[Run]:
    """Queries that have no span on this level get no keys."""
    done, nothing = 0, np.arange(0)
    for span in (span for span in spans if span.level == level):
        yield span.queries[0] - done, nothing
        # The backward is parallel over keys only, so a short prompt with many readers would idle the GPU.
        stride = max(_SHORTEST_RUN, 4 * len(span.keys))
        for start in range(0, len(span.queries), stride):
            yield min(stride, len(span.queries) - start), span.keys
        done = span.queries[-1] + 1
    yield tokens - done, nothing


def _with_history(spans: list[Span], window: int) -> Iterator[Run]:
    """The kernels measure a window from a sequence's end, so a segment needs its history in front of it."""
    path = np.arange(0)
    for span in (span for span in spans if span.causal):
        path = np.concatenate((path[: span.first_position], span.keys))
        yield len(span.queries), path[max(0, span.first_position - window + 1) :]


class _Call:
    """`runs` cover all queries in order. If causal, a run's last query is its last key. lse is [H, T]."""

    def __init__(self, runs: Iterable[Run], device: torch.device, *, causal: bool, window: int = 0) -> None:
        counts, keys = zip(*(run for run in runs if run[0]), strict=True)
        lengths, rows = (counts, [len(rows) for rows in keys]), np.concatenate(keys)
        self.keys = None if np.array_equal(rows, np.arange(sum(counts))) else upload(rows, device)
        starts = (upload(np.cumsum([0, *x], dtype=np.int32), device) for x in lengths)
        # Only upper bounds. One of 1 would select a kernel for decoding.
        self._shape = (*starts, *(int(max(2, *x)) for x in lengths))
        self._causal = causal
        self._window = {"window_size_left": window - 1, "window_size_right": 0 if causal else -1}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        inputs = q, self._gather(k), self._gather(v)
        if flash := select_flash_attn(q):
            return flash._flash_attn_fwd(*inputs, return_lse=True, **self._build_flash_options(scoring))[:2]
        kernel = torch.ops.aten._flash_attention_forward.default
        options = {"scale": scoring.scale} | self._window
        return kernel(*inputs, *self._shape, _DROPOUT, self._causal, False, **options)[:2]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> list[Tensor]:
        inputs = q, self._gather(k), self._gather(v), out
        if flash := select_flash_attn(q):
            return flash._flash_attn_bwd(*inputs, grad, lse, **self._build_flash_options(scoring))
        kernel = torch.ops.aten._flash_attention_backward.default
        seed = q.new_empty(2, dtype=torch.uint64)  # Read only for dropout.
        options = {"scale": scoring.scale} | self._window
        return kernel(grad, *inputs, lse, *self._shape, _DROPOUT, self._causal, seed, seed, **options)

    def _build_flash_options(self, scoring: Scoring) -> dict[str, Any]:
        """The keyword arguments that flash-attn-4's forward and backward share."""
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        options = {"softmax_scale": scoring.scale, "causal": self._causal, "softcap": scoring.cap}
        return dict(zip(names, self._shape, strict=True)) | options | self._window

    def _gather(self, states: Tensor) -> Tensor:
        return states.contiguous() if self.keys is None else states.index_select(0, self.keys)
