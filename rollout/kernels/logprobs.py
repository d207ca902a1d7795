"""Log-probs and entropies of [N, V] logits in Triton: one pass forward, and one backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from rollout.kernels import LAUNCH_OPTIONS

TILE = constexpr(4096)  # Logits that a program holds at a time.
INF = constexpr(float("inf"))


@triton.jit
def gap(logits: tensor, peak: tensor, scale: tensor) -> tensor:
    """(logits - peak) * scale, cut off where its exp is zero, since 0 * -inf would be NaN."""
    gaps = (logits - tl.maximum(peak, -3e38)) * scale
    return tl.where(gaps < -200.0, -200.0, gaps)  # `maximum` would hide a NaN.


@triton.jit
def pool(peaks: tensor, masses: tensor, moments: tensor, scale: tensor) -> tl.tuple:
    """Join sets of logits along the last axis. A lone logit has mass 1 and moment 0.

    A set's peak is its largest logit, its mass the sum of exp(gap), its moment that of gap * exp(gap).
    """
    peak = tl.max(peaks, -1)
    gaps = gap(peaks, tl.expand_dims(peak, -1), scale)
    weights = tl.exp(gaps)
    return peak, tl.sum(weights * masses, -1), tl.sum(weights * (moments + gaps * masses), -1)


@triton.jit(do_not_specialize=["targets"])
def _forward(
    logits: tensor,
    targets: tensor,
    chosen: tensor,
    entropies: tensor,
    normalisers: tensor,
    scale: tensor,
    VOCAB: constexpr,
    TILES: constexpr,
    ENTROPY: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    tiles = tl.arange(0, TILES)
    peaks = tl.full([TILES], -INF, tl.float32)
    masses, moments = tl.zeros_like(peaks), tl.zeros_like(peaks)
    for start in range(0, VOCAB, TILE):
        ids = start + tl.arange(0, TILE)
        peak, mass, moment = pool(tl.load(logits + ids, ids < VOCAB, -INF).to(tl.float32), 1.0, 0.0, scale)
        here = tiles == start // TILE
        peaks, masses = tl.where(here, peak, peaks), tl.where(here, mass, masses)
        if ENTROPY:
            moments = tl.where(here, moment, moments)
    peak, mass, moment = pool(peaks, masses, moments, scale)
    target = tl.load(logits + tl.load(targets + row)).to(tl.float32)
    tl.store(chosen + row, (target - peak) * scale - tl.log(mass))
    tl.store(entropies + row, tl.log(mass) - moment / mass if ENTROPY else 0.0)
    # Their sum would lose the digits of the small one.
    tl.store(normalisers + 2 * row, peak)
    tl.store(normalisers + 2 * row + 1, tl.log(mass))


@triton.jit(do_not_specialize=["targets", "of_chosen", "of_entropy"])
def _backward(
    logits: tensor,
    targets: tensor,
    entropies: tensor,
    normalisers: tensor,
    of_chosen: tensor,
    of_entropy: tensor,
    scale: tensor,
    VOCAB: constexpr,
    ENTROPY: constexpr,
) -> None:
    """In place. All in fp32 and rounded once, so that fp16 loses only what it cannot hold."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    values = tl.load(logits + row * VOCAB + ids, ids < VOCAB).to(tl.float32)
    log_probs = gap(values, tl.load(normalisers + 2 * row), scale) - tl.load(normalisers + 2 * row + 1)
    probs = tl.exp(log_probs)
    is_target = ids == tl.load(targets + row).to(tl.int32)
    gradient = tl.load(of_chosen + row) * (is_target.to(tl.float32) - probs)
    if ENTROPY:
        gradient -= tl.load(of_entropy + row) * probs * (log_probs + tl.load(entropies + row))
    tl.store(logits + row * VOCAB + ids, gradient * scale, ids < VOCAB)


def read(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, ...]:
    rows, vocab = logits.shape
    chosen, entropies, normalisers = (logits.new_empty(n * rows, dtype=torch.float32) for n in (1, 1, 2))
    tiles = triton.next_power_of_2(triton.cdiv(vocab, TILE.value))
    outputs = chosen, entropies, normalisers
    _forward[(rows,)](
        logits, targets, *outputs, 1 / temperature, vocab, tiles, with_entropy, **LAUNCH_OPTIONS
    )
    return outputs


def differentiate(logits: Tensor, given: list[Tensor], temperature: float, with_entropy: bool) -> None:
    rows, vocab = logits.shape
    grid = rows, triton.cdiv(vocab, TILE.value)
    _backward[grid](logits, *given, 1 / temperature, vocab, with_entropy, **LAUNCH_OPTIONS)
