"""Softmax over [N, V] logits on a CPU, a row at a time while it is in the cache. V is at least WIDTH.

A row's last run of lanes overlaps the one before, so that none reads past its end.
"""

# mypy: allow-untyped-defs

import numpy as np
import torch
from numba import prange
from torch import Tensor

from rollout.kernels import CPU_LOGITS as WIDTH
from rollout.kernels.lanes import (
    LOG2_E,
    at_least,
    bits,
    exp2,
    helper,
    keep,
    kernel,
    largest,
    load,
    scale_row,
    store,
    total,
)
from rollout.types import Floats


def softmax(logits: Tensor, temperature: Floats | float, *, keep_probs: bool) -> tuple[Tensor, ...]:
    """The probabilities if asked for, and each row's largest logit, log-sum-exp above that, and entropy."""
    rows, vocab = logits.shape
    probs, figures = (torch.empty(n, dtype=torch.float32) for n in ((rows * keep_probs, vocab), (3, rows)))
    _softmax(probs.numpy(), figures.numpy(), bits(logits), np.full(rows, 1 / temperature, np.float32))
    return probs, *figures


def read(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, ...]:
    _, peaks, log_sums, entropies = softmax(logits, temperature, keep_probs=False)
    chosen = (logits.gather(1, targets[:, None])[:, 0] - peaks) / temperature - log_sums
    return chosen, entropies * with_entropy, peaks, log_sums


def differentiate(logits: Tensor, given: list[Tensor], temperature: float, with_entropy: bool) -> None:
    (targets, entropies, peaks, log_sums, of_chosen, of_entropy), scale = given, 1 / temperature
    figures = peaks, log_sums, entropies, of_chosen * scale, of_entropy * (scale * with_entropy)
    _differentiate(bits(logits), bits(targets), bits(torch.stack(figures, 1)), scale)


@kernel
def _softmax(probs, figures, logits, scales):
    for row in prange(len(logits)):
        _softmax_row(probs, figures, logits, scales[row], np.int64(row))


@helper
def _softmax_row(probs, figures, logits, scale, row):
    first, last = row * logits.shape[1], (row + 1) * logits.shape[1] - WIDTH
    peaks = load(logits, last, WIDTH)
    for at in range(first, last, WIDTH):
        peaks = at_least(peaks, load(logits, at, WIDTH))
    peak = largest(peaks)
    masses = moments = keep(peaks, 0, 0, 0)
    for start in range(first, last + WIDTH, WIDTH):
        at = min(start, last)
        gaps = _gaps(load(logits, at, WIDTH), peak, scale)
        weights = exp2(gaps * LOG2_E)
        if len(probs):
            store(probs, at, weights)
        if at < start:
            weights = keep(weights, start - at, WIDTH, 0)
        masses, moments = masses + weights, moments + weights * gaps
    mass = total(masses)
    figures[0, row], figures[1, row], figures[2, row] = (
        peak,
        np.log(mass),
        np.log(mass) - total(moments) / mass,
    )
    if len(probs):
        scale_row(probs, first, logits.shape[1], 1 / mass)


@kernel
def _differentiate(logits, targets, figures, scale):
    """In place, through one argument. Numba takes two arrays for separate memory, and reorders their uses."""
    for row in prange(len(logits)):
        _differentiate_row(logits, targets[row], figures, scale, np.int64(row))


@helper
def _differentiate_row(logits, target, figures, scale, row):
    first, last = row * logits.shape[1], (row + 1) * logits.shape[1] - WIDTH
    # These two are read before anything is written.
    tail = _gradient(load(logits, last, WIDTH), figures, row, scale)
    chosen = _gradient(load(logits, first + target, 1), figures, row, scale) + figures[row, 3]
    for at in range(first, last, WIDTH):
        store(logits, at, _gradient(load(logits, at, WIDTH), figures, row, scale))
    store(logits, last, tail)
    store(logits, first + target, chosen)


@helper
def _gradient(logits, figures, row, scale):
    """d chosen = onehot - p, and d entropy = -p * (log p + entropy). This is all but the onehot."""
    peak, log_sum, entropy = figures[row, 0], figures[row, 1], figures[row, 2]
    log_probs = _gaps(logits, peak, scale) - log_sum
    return exp2(log_probs * LOG2_E) * (-figures[row, 3] - figures[row, 4] * (log_probs + entropy))


@helper
def _gaps(logits, peak, scale):
    """Cut off where their exp is zero, since 0 * -inf would be NaN."""
    return at_least((logits - peak) * scale, -200)
