"""Attention over the paged KV cache in Triton kernels. Import this only where Triton runs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.attention import Backend, Scoring
from rollout.blocks import SCRATCH_BLOCK
from rollout.kernels import LAUNCH_OPTIONS
from rollout.kernels.paged import attend_tiles, merge_parts, write_kv
from rollout.tiles import Tiler, Tiles
from rollout.types import StepPlan
from sharding.hardware import staged
from sharding.tuning import AttentionTile, AttentionTuning, get_gpu_tuning

_NO_WINDOW = 1 << 30


class _Variant(NamedTuple):
    """One compiled form of the attention kernel, and the tiles that fit it."""

    tiler: Tiler
    short: int  # The rows of its two heights of tile.
    tall: int
    warps: int
    stages: int


class TiledAttention(Backend):
    """Serves every step of an engine: `load` a plan, then run the layers.

    A forward can be captured in a CUDA graph and replayed for any plan loaded with as many rows.
    So nothing in `forward` may depend on the plan, except through the buffers that `load` fills.
    """

    def __init__(
        self,
        cache: Tensor,
        heads: int,
        max_tokens: int,
        max_sequences: int,
        max_blocks: int,
        *,
        share_prefixes: bool = True,
        tuning: AttentionTuning | None = None,
    ) -> None:
        """`cache` is [layers, blocks, block size, 2, H_kv, D], and contiguous in each layer.

        `tuning` defaults to the entry of `sharding.tuning` for the device and dtype of `cache`.
        """
        super().__init__()
        self._layers, self._max_sequences = cache.unbind(), max_sequences
        _, _, block_size, _, kv_heads, dim = cache.shape
        self._width, group = max(16, _power_of_two(dim)), heads // kv_heads
        capability, processors = _describe(cache.device)
        tuning = tuning or get_gpu_tuning(capability, cache.dtype).attention
        assert tuning is not None
        # A branch that skips the mask hides from Triton that one product feeds the other. Except on
        # Hopper, it then splits rows between warps and passes the weights through shared memory.
        self._mask_all = capability != 9
        spread = -(-tuning.tiles_per_processor * processors // kv_heads)
        self._workers = 4 * spread

        def make_variant(tile: AttentionTile) -> _Variant:
            if self._width > tuning.max_narrow_head_dim:
                tile = tuning.wide_head_tile
            tall = max(tile.row_count, _power_of_two(group))
            tiler = Tiler(block_size, group, tall // group, tile.key_count, spread, share_prefixes)
            return _Variant(tiler, max(16, tall // 4), tall, tile.warp_count, tile.stage_count)

        self._decode = make_variant(tuning.decode_tile)
        self._prefill = make_variant(tuning.prefill_tile)

        self._tokens, self._tables, self._tiles, self._tile_count = (
            torch.zeros(shape, dtype=torch.int32, device=cache.device)
            for shape in (
                (max_tokens, 4),
                (max_sequences * max_blocks,),
                (self._decode.tiler.most_tiles(max_tokens), len(Tiles._fields)),
                (1,),
            )
        )

    def load(self, plan: StepPlan, rows: int) -> None:
        """Prepare forwards of exactly `rows` rows. Those after the plan's tokens are padding."""
        count, tiler = len(plan.positions), self._variant(rows).tiler
        if not count <= rows <= len(self._tokens) or plan.block_tables.size > len(self._tables):
            raise ValueError(
                f"A plan of {count} tokens in {rows} rows, with {plan.block_tables.size} table entries, does "
                f"not fit attention built for {len(self._tokens)} rows and {len(self._tables)} entries."
            )
        tiles, parts = tiler.cut(plan)
        tokens = np.zeros((rows, 4), np.int32)
        tokens[:count] = np.stack((plan.slots, plan.positions, parts.cumsum() - parts, parts), axis=1)
        tokens[count:, 0] = SCRATCH_BLOCK * tiler.block_size
        for buffer, values in (
            (self._tokens, tokens),
            (self._tables, plan.block_tables.astype(np.int32).ravel()),
            (self._tiles, np.stack(tiles, axis=1, dtype=np.int32)),
            (self._tile_count, np.array([len(tiles.first)], np.int32)),
        ):
            buffer[: len(values)].copy_(staged(values, buffer.device), non_blocking=True)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
        (rows, heads, dim), kv_heads, cache = q.shape, k.shape[1], self._layers[layer]
        tiler, short, tall, warps, stages = self._variant(rows)
        out, lse = q.new_empty(q.shape), q.new_empty((rows, heads), dtype=torch.float32)
        parts = tiler.most_parts(rows)
        results = (out, lse, lse.new_empty((parts, heads, dim)), lse.new_empty((parts, heads)))

        write_kv[rows, -(-kv_heads * dim // 1024)](
            k, v, cache, self._tokens, *k.stride()[:2], *v.stride()[:2], kv_heads, dim, SIZE=1024,
            **LAUNCH_OPTIONS,
        )  # fmt: skip
        attend_tiles[kv_heads, min(self._workers, tiler.most_tiles(rows))](
            q, cache, *results, self._tokens, self._tables, self._tiles, self._tile_count, *q.stride()[:2],
            float(scoring.scale), scoring.window or _NO_WINDOW, float(scoring.cap),
            kv_heads, tiler.group, dim, self._width, tiler.block_size, scoring.cap > 0,
            STEP=tiler.step, MASK_ALL=self._mask_all,
            SHORT=short, TALL=tall, num_warps=warps, num_stages=stages, **LAUNCH_OPTIONS,
        )  # fmt: skip
        # A few tokens have many parts each, and many tokens have few.
        together = 1 if rows <= 16 else 8
        merge_parts[rows, -(-heads // together)](
            *results,
            self._tokens,
            heads,
            dim,
            self._width,
            ROWS=together,
            STEP=32 // together,
            **LAUNCH_OPTIONS,
        )
        return out, lse

    def _variant(self, rows: int) -> _Variant:
        return self._prefill if rows > self._max_sequences else self._decode


def _describe(device: torch.device) -> tuple[int, int]:
    """The major compute capability and the number of processors. The interpreter poses as a small GPU."""
    if device.type != "cuda":
        return 9, 4
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.multi_processor_count


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
