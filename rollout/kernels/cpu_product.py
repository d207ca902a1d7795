"""A CPU's products in fp32, and in bf16 where its fastest instruction for that is AVX-512's.

A decode step takes about as long to read the weights as to multiply by them. oneDNN does one after the
other. This fetches each panel of a weight while it multiplies by the one before.
"""

# mypy: allow-untyped-defs

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit, prange
from torch import Tensor

from rollout.kernels.lanes import COLUMNS, ROWS, add, bits, copy, kernel, matrix, multiply, words

_HEIGHT = 128  # Rows that stay in a core's cache while the panels pass.


def pack(weight: Tensor) -> Tensor:
    """[N, K] to panels [N / COLUMNS, words in K, COLUMNS]."""
    panels = (
        F.pad(weight, (0, 0, 0, -len(weight) % COLUMNS)) if len(weight) % COLUMNS else weight.contiguous()
    )
    panels = panels.view(torch.int32).unflatten(0, (-1, COLUMNS)).mT.contiguous()
    return panels.view(torch.uint32 if weight.dtype == torch.bfloat16 else torch.float32)


def product(x: Tensor, panels: Tensor, bias: Tensor | None, width: int) -> Tensor:
    inputs = bits(x)
    out = np.empty((*inputs.shape[:-1], width), inputs.dtype)
    _product(
        out, words(inputs), panels.numpy(), None if bias is None else bits(bias), torch.get_num_threads()
    )
    return torch.from_numpy(out).view(x.dtype)


@kernel
def _product(out, x, panels, bias, threads):
    for thread in prange(threads):
        first, end = (
            np.int64(thread) * len(panels) // threads,
            (np.int64(thread) + 1) * len(panels) // threads,
        )
        _run_panels(out, x, panels, bias, first, end)


@njit(error_model="numpy")
def _run_panels(out, x, panels, bias, first, end):
    depth, width = x.shape[-1], out.shape[-1]
    count = x.size // depth
    inputs, sums = matrix(min(count, _HEIGHT), depth, x.dtype), matrix(ROWS, COLUMNS, np.float32)
    pitch, size = inputs.shape[1], depth * COLUMNS
    for low in range(0, count, _HEIGHT):
        rows = min(_HEIGHT, count - low)
        for row in range(rows):
            copy(inputs, row * pitch, 0, x, (low + row) * depth, 0, 1, depth)
        pace = min(16, -(-COLUMNS * ROWS // rows))  # The passes over a panel share the fetching of the next.
        for panel in range(first, end):
            columns = min(COLUMNS, width - panel * COLUMNS)
            for top in range(0, rows, ROWS):
                ahead = size + top // ROWS * pace * depth, pace
                multiply(sums, 0, False, inputs, top * pitch, pitch, 1, panels[panel], depth, COLUMNS, ahead)
                if bias is not None:
                    add(sums, 0, COLUMNS, bias, panel * COLUMNS, 0, ROWS, columns)
                at = (low + top) * width + panel * COLUMNS
                copy(out, at, width, sums, 0, COLUMNS, min(ROWS, rows - top), columns)
