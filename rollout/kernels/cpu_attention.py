"""Numba kernels for attention on a CPU, over the tiles that `rollout.tiles` explains. Sums are in fp32.

`cache` is [blocks, 2, H_kv, words]. A block holds its keys as [D, block size] and its values as
[block size, D], each in the words that `lanes.multiply` reads. A tile has a row for each of its tokens
and each query head of one KV head.

`layout` is (tiles, tables, positions, slots). `tiles` has the columns of `Tiles`, and then by how much
a tile's keys are numbered above their positions. `scoring` is (scale, window, cap).
"""

# mypy: allow-untyped-defs

import numpy as np
from numba import njit, prange

from rollout.kernels.lanes import (
    COLUMNS,
    LOG2_E,
    ROWS,
    add,
    at_least,
    copy,
    exp2,
    helper,
    keep,
    kernel,
    largest,
    load,
    matrix,
    multiply,
    prefetch,
    scale_row,
    store,
    total,
    weave,
)

STEP = 64  # Keys at a time.
TOKENS = 32  # The most in a tile.
F32 = np.float32
_LOWEST = -1e30  # Finite, so that a row which sees no key never computes inf - inf.
_HEADROOM = 8  # Scores may pass the running maximum by so much, in base 2, before the sums are rescaled.
_BAND = 16  # Rows that go through each stage together.
_FETCHING_ROWS = 32  # The next keys are fetched while these run.


@kernel
def forward(out, lse, given, cache, layout, part_starts, scoring, threads):
    (q, k, v), (tiles, tables, positions, slots), (scale, window, cap) = given, layout, scoring
    part_out = np.empty((part_starts[-1], *q.shape[1:]), F32)
    part_lse = np.empty(part_out.shape[:2], F32)
    elements = cache.view(k.dtype)
    for token in prange(len(slots)):
        _write(elements, slots[token], k, v, np.int64(token))
    for thread in prange(threads):  # A parallel loop cannot take a tuple from outside.
        _attend(
            (part_out, part_lse, part_starts), q, cache, (tiles, tables, positions), (scale, window, cap),
            np.int64(thread), threads,
        )  # fmt: skip
    for token in prange(len(slots)):
        _merge(out, lse, part_out, part_lse, part_starts, np.int64(token))


@helper
def _write(elements, slot, k, v, token):
    (_, heads, dim), odd = k.shape, int(k.itemsize == 2)
    size = elements.shape[3] // dim
    block, offset = divmod(slot, size)
    for head in range(heads):
        keys, values = (
            elements[block, 0, head, offset << odd :],
            elements[block, 1, head, (offset & ~odd) * dim + (offset & odd) :],
        )
        for column in range(dim):
            keys[np.uint64((column & ~odd) * size + (column & odd))] = k[token, head, column]
            values[np.uint64(column << odd)] = v[token, head, column]


@njit(error_model="numpy")
def _attend(parts, q, cache, layout, scoring, thread, threads):
    """Online softmax in base 2 (FlashAttention-2, arXiv:2307.08691). A task is a tile and a KV head."""
    (part_out, part_lse, part_starts), (tiles, tables, positions) = parts, layout
    (_, heads, dim), kv_heads, word = q.shape, cache.shape[2], cache.dtype
    group, q_words, pack = heads // kv_heads, q.view(word), 4 // q.itemsize
    height, depth, pairs = tiles[:, 1].max() * group, dim // pack, STEP // pack
    queries, results = matrix(height, depth, word), matrix(height, dim, F32)
    keys, values = matrix(depth, STEP, word), matrix(pairs, dim, word)
    scores, weights = matrix(_BAND, STEP, F32), matrix(_BAND, pairs, word)
    peaks, sums, owns = np.empty(height, F32), np.empty(height, F32), np.empty(height, np.int64)
    pitch, q_pitch, weight_pitch = results.shape[1], queries.shape[1], weights.shape[1]
    size, weight_elements = cache.shape[3] // depth, weights.view(q.dtype)
    for task in range(thread, len(tiles) * kv_heads, threads):
        (first, count, table, start, end, part, shift), head = tiles[task // kv_heads], task % kv_heads
        rows = count * group
        _gather(queries, q_words, first, count, head, group)
        for row in range(rows):
            peaks[row], sums[row], owns[row] = _LOWEST, 0, positions[first + row // group] + shift
        lowest = _first_key(positions, first, count, start, end, shift, scoring)
        for low in range(lowest, end, STEP):
            width = min(STEP, end - low)
            _read(keys, values, cache, tables, table, head, low, width, dim, pack)
            upcoming, shares = (table, head, low + STEP, end), -(-min(rows, _FETCHING_ROWS) // ROWS)
            if low + STEP >= end and task + threads < len(tiles) * kv_heads:
                tile, next_head = divmod(task + threads, kv_heads)
                upcoming = tiles[tile, 2], next_head, tiles[tile, 3], tiles[tile, 4]
            for band in range(0, rows, _BAND):
                bottom = min(band + _BAND, rows)
                for top in range(band, bottom, ROWS):
                    if top < _FETCHING_ROWS:
                        _read_ahead(cache, tables, upcoming, size, top // ROWS, shares)
                    multiply(
                        scores, top - band, False, queries, top * q_pitch, q_pitch, 1, keys, depth, width
                    )
                for row in range(band, bottom):
                    at = (row - band) * STEP
                    line = _score(load(scores, at, STEP), owns[row] - low, start - low, width, scoring)
                    store(scores, at, line)
                    peak = max(F32(_LOWEST), largest(line))
                    if low == lowest:
                        peaks[row] = peak
                    elif peak > peaks[row] + _HEADROOM:
                        decay = np.exp2(peaks[row] - peak)
                        peaks[row], sums[row] = peak, sums[row] * decay
                        scale_row(results, row * pitch, dim, decay)
                for row in range(band, bottom):  # A loop of its own, so that it need not wait for the peaks.
                    line = exp2(load(scores, (row - band) * STEP, STEP) - peaks[row])
                    store(weight_elements, (row - band) * weight_pitch * pack, line)
                    sums[row] += total(line)
                for top in range(band, bottom, ROWS):
                    at, filled = (top - band) * weight_pitch, -(-width // pack)
                    multiply(results, top, low > lowest, weights, at, weight_pitch, 1, values, filled, dim)
        for row in range(rows):
            token, own = first + row // group, head * group + row % group
            place, weight = part_starts[token + (part < 0)] + part, max(sums[row], F32(1e-30))
            part_lse[place, own] = peaks[row] + np.log2(weight)
            scale_row(results, row * pitch, dim, 1 / weight)
            copy(part_out, (place * heads + own) * dim, 0, results, row * pitch, 0, 1, dim)


@helper
def _merge(out, lse, part_out, part_lse, part_starts, token):
    """Sums up in the token's first part."""
    first, end, (_, heads, dim) = part_starts[token], part_starts[token + 1], out.shape
    for head in range(heads):
        peak, weight = F32(_LOWEST), F32(0)
        for place in range(first, end):
            peak = max(peak, part_lse[place, head])
        for place in range(first, end):
            part_lse[place, head] = np.exp2(part_lse[place, head] - peak)
            weight += part_lse[place, head]
        at = (first * heads + head) * dim
        scale_row(part_out, at, dim, part_lse[first, head] / weight)
        for place in range(first + 1, end):
            scale_row(part_out, (place * heads + head) * dim, dim, part_lse[place, head] / weight)
            add(part_out, at, 0, part_out, (place * heads + head) * dim, 0, 1, dim)
        copy(out, (token * heads + head) * dim, 0, part_out, at, 0, 1, dim)
        lse[token, head] = (peak + np.log2(weight)) / LOG2_E


@kernel
def backward(dq, dkv, given, caches, layout, scoring):
    """One cache holds k in both forms. The other holds v in the form of keys."""
    (grad, q, k, v, out, lse), (tiles, tables, positions, _), (scale, window, cap) = given, layout, scoring
    of_k, of_v = caches
    k_elements, v_elements = of_k.view(k.dtype), of_v.view(k.dtype)
    for token in prange(len(k)):
        _write(k_elements, np.int64(token), k, k, np.int64(token))
        _write(v_elements, np.int64(token), v, v, np.int64(token))
    for task in prange(len(dkv) * k.shape[1]):
        share, head = divmod(np.int64(task), k.shape[1])
        mine = tiles[tiles[:, 0] // TOKENS % len(dkv) == share]
        _differentiate(
            dq,
            dkv[share],
            (grad, q, out, lse),
            of_k,
            of_v,
            (mine, tables, positions),
            (scale, window, cap),
            head,
        )


@njit(error_model="numpy")
def _differentiate(dq, dkv, given, of_k, of_v, layout, scoring, head):
    """What is woven is summed over the tile's rows."""
    (grad, q, out, lse), (tiles, tables, positions), (scale, _, cap) = given, layout, scoring
    (_, heads, dim), (_, tokens, kv_heads, _), word = q.shape, dkv.shape, of_k.dtype
    group, pack, q_words, grad_words = heads // kv_heads, 4 // q.itemsize, q.view(word), grad.view(word)
    height, depth = TOKENS * group, dim // pack
    queries, grads = matrix(height, depth, word), matrix(height, depth, word)
    woven_queries, woven_grads = matrix(height, dim, word), matrix(height, dim, word)
    woven_weights, woven_slopes = matrix(height, STEP, word), matrix(height, STEP, word)
    results, sums, scratch = matrix(height, dim, F32), matrix(ROWS, dim, F32), matrix(ROWS, dim, F32)
    key_columns, value_columns = matrix(depth, STEP, word), matrix(depth, STEP, word)
    keys, slopes = matrix(STEP, dim, word), matrix(ROWS, STEP, word)
    products, changes = matrix(ROWS, STEP, F32), matrix(ROWS, STEP, F32)
    means, log_sums, owns = np.empty(height, F32), np.empty(height, F32), np.empty(height, np.int64)
    pitch, short_pitch, slope_elements = results.shape[1], queries.shape[1], slopes.view(q.dtype)
    for tile in range(len(tiles)):
        first, count, table, start, end, _, shift = tiles[tile]
        rows = count * group
        _gather(queries, q_words, first, count, head, group)
        _gather(grads, grad_words, first, count, head, group)
        for row in range(rows):
            token, own = first + row // group, head * group + row % group
            means[row], log_sums[row], owns[row] = 0, lse[token, own] * LOG2_E, positions[token] + shift
            copy(scratch, 0, 0, q, (token * heads + own) * dim, 0, 1, dim)
            copy(scratch, pitch, 0, grad, (token * heads + own) * dim, 0, 1, dim)
            copy(scratch, 2 * pitch, 0, out, (token * heads + own) * dim, 0, 1, dim)
            for at in range(0, pitch, COLUMNS):
                weave(woven_queries, row, at, load(scratch, at, COLUMNS))
                weave(woven_grads, row, at, load(scratch, pitch + at, COLUMNS))
                means[row] += total(
                    load(scratch, pitch + at, COLUMNS) * load(scratch, 2 * pitch + at, COLUMNS)
                )
        lowest = _first_key(positions, first, count, start, end, shift, scoring)
        for low in range(lowest, end, STEP):
            width = min(STEP, end - low)
            _read(value_columns, None, of_v, tables, table, head, low, width, dim, pack)
            _read(key_columns, keys, of_k, tables, table, head, low, width, dim, pack)
            for top in range(0, rows, ROWS):
                multiply(
                    products, 0, False, queries, top * short_pitch, short_pitch, 1, key_columns, depth, width
                )
                multiply(
                    changes, 0, False, grads, top * short_pitch, short_pitch, 1, value_columns, depth, width
                )
                for row in range(top, min(top + ROWS, rows)):
                    at = (row - top) * STEP
                    line = exp2(
                        _score(load(products, at, STEP), owns[row] - low, start - low, width, scoring)
                        - log_sums[row]
                    )
                    weave(woven_weights, row, 0, line)
                    if cap:
                        squashed = _tanh(load(products, at, STEP) * (scale / cap))
                        line = line * (1 - squashed * squashed)
                    # Past the last key there may be NaN, which a weight of zero would not remove.
                    line = keep(line * (load(changes, at, STEP) - means[row]) * scale, 0, width, 0)
                    weave(woven_slopes, row, 0, line)
                    store(slope_elements, at, line)
                multiply(results, top, low > lowest, slopes, 0, STEP // pack, 1, keys, -(-width // pack), dim)
            for side, left, right in (0, woven_slopes, woven_queries), (1, woven_weights, woven_grads):
                for top in range(0, width, ROWS):
                    multiply(sums, 0, False, left, top, 1, STEP, right, -(-rows // pack), dim)
                    at = ((side * tokens + low + top) * kv_heads + head) * dim
                    add(dkv, at, kv_heads * dim, sums, 0, pitch, min(ROWS, width - top), dim)
        for token in range(count):
            at = ((first + token) * heads + head * group) * dim
            add(dq, at, dim, results, token * group * pitch, pitch, group, dim)


@helper
def _gather(target, source, first, count, head, group):
    (_, heads, dim), pitch = source.shape, target.shape[1]
    for token in range(count):
        start = ((first + token) * heads + head * group) * dim
        copy(target, token * group * pitch, pitch, source, start, dim, group, dim)


@helper
def _first_key(positions, first, count, start, end, shift, scoring):
    """Keys before every token's window are skipped. The number is even, since values lie in pairs."""
    earliest = positions[first]
    for token in range(first + 1, first + count):  # An array's `min` cannot be compiled from a helper.
        earliest = min(earliest, positions[token])
    return max(start, min(end - 1, earliest + shift - scoring[1] + 1)) & ~1


@helper
def _read(keys, values, cache, tables, table, head, low, width, dim, pack):
    """Keys low:low + width, into `keys` [D, STEP] and `values` [STEP, D]."""
    (_, _, heads, length), odd, key = cache.shape, pack - 1, 0
    size = length * pack // dim
    index, offset = divmod(low, size)
    while key < width:
        start, run = (2 * tables[table + index] * heads + head) * length, min(size - offset, STEP - key)
        # Keys that were never written come along. Their scores are replaced.
        copy(keys, key, STEP, cache, start + offset, size, dim >> odd, run)
        if values is not None:
            at, source = (key >> odd) * values.shape[1], start + heads * length + (offset >> odd) * dim
            copy(values, at, values.shape[1], cache, source, dim, (min(run, width - key) + odd) >> odd, dim)
        key, index, offset = key + run, index + 1, 0
    if values is not None and width & odd:  # The last value's partner may be NaN.
        for column in range(dim):
            values[width >> 1, column] = np.uint32(values[width >> 1, column]) & np.uint32(0xFFFF)


@helper
def _read_ahead(cache, tables, upcoming, size, share, shares):
    """One of so many shares of the next step's keys and values. All at once, they would stall the core."""
    (_, _, heads, length), (table, head, low, end) = cache.shape, upcoming
    for index in range(low // size, (min(end, low + STEP) - 1) // size + 1):
        start = (2 * tables[table + index] * heads + head) * length
        for offset in range(16 * share, length, 16 * shares):
            prefetch(cache, start + offset)
            prefetch(cache, start + heads * length + offset)


@helper
def _score(products, own, first, end, scoring):
    """Scores in base 2, masked outside keys first:end. `own` is the query's place among the keys."""
    scale, window, cap = scoring
    scores = _tanh(products * (scale / cap)) * (cap * LOG2_E) if cap else products * (scale * LOG2_E)
    return keep(scores, max(first, own - window + 1), min(end, own + 1), 2 * _LOWEST)


@helper
def _tanh(x):
    return 2 / (1 + exp2(at_least(x, -20) * (-2 * LOG2_E))) - 1
