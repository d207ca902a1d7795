"""`rollout.sampler` in Triton. Many programs share a row, and no sum depends on their timing.

Top-k and top-p each become a floor under the logits: the highest one that leaves enough above it.
A floor is a float32's rank among all float32s, and is found one hexadecimal digit at a time.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from rollout.kernels import LAUNCH_OPTIONS
from rollout.kernels.logprobs import INF, TILE, gap, pool
from rollout.types import Drawn, Floats, Picks
from sharding.hardware import upload

# A row's settings are float64, which holds a floor exactly. Limits and floors are pairs: top-k, top-p.
_KEY, _GREEDY, _SCALE, _LIMITS, _FLOORS, _COLUMNS = map(constexpr, (0, 1, 2, 3, 5, 7))
_BRANCH = constexpr(256)  # As in `rollout.sampler`.
_DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}  # That tell its values apart as float32.


def sample(logits: Tensor, picks: Picks, banned: Tensor, keys: np.ndarray, temperature: Floats) -> Drawn:
    """`keys` seed each row's noise. `temperature` differs from the picks' own in greedy rows alone."""
    logits, (rows, vocab) = logits.contiguous(), logits.shape
    greedy = temperature != picks.temperature
    limited = np.stack([(picks.top_k > 0) & (picks.top_k < vocab), picks.top_p < 1]) & ~greedy
    limits = np.where(limited, np.stack([picks.top_k, picks.top_p]), np.inf)
    scale = 1 / temperature.clip(max=1e30)
    columns = [keys.view(np.float64), greedy, scale, *limits, *np.zeros((2, rows))]
    settings = upload(np.stack(columns, axis=1), logits.device)
    bans = logits.new_zeros(vocab).index_fill_(0, banned, -torch.inf)

    grid = rows, triton.cdiv(vocab, TILE.value)
    tiles = triton.next_power_of_2(grid[1])
    branches = tiles * TILE.value // _BRANCH.value
    sums = logits.new_empty(rows, 5 * branches, dtype=torch.float32)  # The tallies fit in it too.
    for by_mass in np.flatnonzero(limited.any(axis=1)).tolist():
        for shift in range(28, 28 - 4 * _DIGITS[logits.dtype], -4):
            _tally[grid](logits, bans, settings, sums, by_mass, shift, vocab, tiles, **LAUNCH_OPTIONS)
            _raise_floor[(rows,)](settings, sums, by_mass, shift, vocab, tiles, **LAUNCH_OPTIONS)
    drawn = Drawn(*(sums.new_empty(rows, dtype=x) for x in (torch.int64, torch.float32, torch.float32)))
    _weigh_branches[grid](logits, bans, settings, sums, vocab, branches, **LAUNCH_OPTIONS)
    _descend[(rows,)](logits, bans, settings, sums, *drawn, vocab, branches, **LAUNCH_OPTIONS)
    return drawn


@triton.jit
def _float_of(rank: tensor) -> tensor:
    bits = (tl.maximum(rank.to(tl.int64), 0x7FFFFF) - 2**31).to(tl.int32)  # Below -inf there are only NaNs.
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit
def _read(logits: tensor, bans: tensor, ids: tensor, floor: tensor, VOCAB: constexpr) -> tl.tuple:
    """This row's logits at `ids`, and the same with -inf for those that cannot be drawn."""
    values = tl.load(logits + tl.program_id(0).to(tl.int64) * VOCAB + ids, ids < VOCAB, -INF).to(tl.float32)
    allowed = values + tl.load(bans + ids, ids < VOCAB, 0.0).to(tl.float32)
    return values, tl.where(allowed >= _float_of(floor), allowed, -INF)


@triton.jit(do_not_specialize=["by_mass", "shift"])
def _tally(
    logits: tensor,
    bans: tensor,
    settings: tensor,
    sums: tensor,
    by_mass: tensor,
    shift: tensor,
    VOCAB: constexpr,
    TILES: constexpr,
) -> None:
    """17 numbers a tile: its whole count or mass, what each next digit from 1 on leaves, and its peak."""
    row, tile, digits = tl.program_id(0), tl.program_id(1), tl.arange(0, 16)
    settings += row * _COLUMNS
    if tl.load(settings + _LIMITS + by_mass) < INF:
        _, allowed = _read(logits, bans, tile * TILE + tl.arange(0, TILE), tl.load(settings + _FLOORS), VOCAB)
        peak = tl.max(allowed)
        # At scale 0 every token weighs 1, and a mass is a count.
        scale = tl.load(settings + _SCALE).to(tl.float32) * by_mass
        weights = tl.where(allowed > -INF, tl.exp(gap(allowed, peak, scale)), 0.0)
        tallies = tl.where(digits == 0, tl.sum(weights), 0.0)
        rank = tl.load(settings + _FLOORS + by_mass).to(tl.int64)
        for digit in range(1, 16):
            floor = _float_of(rank + digit * (1 << shift.to(tl.int64)))
            if floor <= peak:
                tallies = tl.where(digits == digit, tl.sum(tl.where(allowed >= floor, weights, 0.0)), tallies)
        sums += (row * TILES + tile) * 17
        tl.store(sums + digits, tallies)
        tl.store(sums + 16, peak)


@triton.jit(do_not_specialize=["by_mass", "shift"])
def _raise_floor(
    settings: tensor, sums: tensor, by_mass: tensor, shift: tensor, VOCAB: constexpr, TILES: constexpr
) -> None:
    row, tiles, digits = tl.program_id(0), tl.arange(0, TILES), tl.arange(0, 16)
    settings += row * _COLUMNS
    limit = tl.load(settings + _LIMITS + by_mass).to(tl.float32)
    if limit < INF:
        rank = tl.load(settings + _FLOORS + by_mass)
        tallies, real = sums + (row * TILES + tiles[None, :]) * 17, tiles[None, :] * TILE < VOCAB
        peaks = tl.maximum(tl.load(tallies + 16, real, -INF), -3e38)
        scale = tl.load(settings + _SCALE).to(tl.float32) * by_mass
        _, above, _ = pool(peaks, tl.load(tallies + digits[:, None], real, 0.0), 0.0, scale)
        # The best token weighs 1, and always stays.
        enough = tl.maximum(tl.where(by_mass == 1, limit * tl.max(above), limit), 1.0)
        digit = tl.max(tl.where(above >= enough, digits, 0))
        tl.debug_barrier()  # Every thread has read the old floor.
        tl.store(settings + _FLOORS + by_mass, rank + (digit.to(tl.int64) << shift))


@triton.jit
def _floor_and_scale(settings: tensor) -> tl.tuple:
    floor = tl.maximum(tl.load(settings + _FLOORS), tl.load(settings + _FLOORS + 1))
    return floor, tl.load(settings + _SCALE).to(tl.float32)


@triton.jit
def _weigh_branches(
    logits: tensor, bans: tensor, settings: tensor, sums: tensor, VOCAB: constexpr, BRANCHES: constexpr
) -> None:
    """Each branch's peak, mass and moment, then the peak and mass of what can be drawn from it."""
    row, branches = tl.program_id(0), tl.program_id(1) * (TILE // _BRANCH) + tl.arange(0, TILE // _BRANCH)
    floor, scale = _floor_and_scale(settings + row * _COLUMNS)
    values, allowed = _read(logits, bans, branches[:, None] * _BRANCH + tl.arange(0, _BRANCH), floor, VOCAB)
    whole, drawable = pool(values, 1.0, 0.0, scale), pool(allowed, 1.0, 0.0, scale)
    sums += row * 5 * BRANCHES + branches
    for index in tl.static_range(3):
        tl.store(sums + index * BRANCHES, whole[index])
    for index in tl.static_range(2):
        tl.store(sums + (3 + index) * BRANCHES, drawable[index])


@triton.jit
def _pick(settings: tensor, peaks: tensor, masses: tensor, counters: tensor) -> tensor:
    """Gumbel-max, with the noise of `sampler._exponential_noise` at `counters`."""
    bits = tl.load(settings + _KEY).to(tl.uint64, bitcast=True)
    bits += (counters + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    noise = -tl.log((((bits ^ (bits >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52).to(tl.float32)
    weights = masses * tl.exp(gap(peaks, tl.max(peaks), tl.load(settings + _SCALE).to(tl.float32)))
    return tl.argmax(tl.where(tl.load(settings + _GREEDY) != 0, peaks, weights / noise), 0)


@triton.jit
def _descend(
    logits: tensor,
    bans: tensor,
    settings: tensor,
    sums: tensor,
    tokens: tensor,
    log_probs: tensor,
    entropies: tensor,
    VOCAB: constexpr,
    BRANCHES: constexpr,
) -> None:
    row, branches, leaves = tl.program_id(0).to(tl.int64), tl.arange(0, BRANCHES), tl.arange(0, _BRANCH)
    settings += row * _COLUMNS
    floor, scale = _floor_and_scale(settings)
    sums, real = sums + row * 5 * BRANCHES + branches, branches * _BRANCH < VOCAB
    peaks, masses = tl.load(sums + 3 * BRANCHES, real, -INF), tl.load(sums + 4 * BRANCHES, real, 0.0)
    first = _pick(settings, peaks, masses, branches + _BRANCH) * _BRANCH
    _, allowed = _read(logits, bans, first + leaves, floor, VOCAB)
    token = tl.minimum(first + _pick(settings, allowed, 1.0, leaves), VOCAB - 1)  # A NaN can point anywhere.

    peaks, masses = tl.load(sums, real, -INF), tl.load(sums + BRANCHES, real, 0.0)
    peak, mass, moment = pool(peaks, masses, tl.load(sums + 2 * BRANCHES, real, 0.0), scale)
    logit = tl.load(logits + row * VOCAB + token).to(tl.float32)
    tl.store(tokens + row, token)
    tl.store(log_probs + row, (logit - peak) * scale - tl.log(mass))
    tl.store(entropies + row, tl.log(mass) - moment / mass)
