"""Performance constants by kind of device. `make gpu-check PARTS=tuning` sweeps them and prints the best.

They change results only by rounding. The GPU rows are calculated from register and shared memory limits,
and have not been measured.
"""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class AttentionTile:
    """The launch configuration of the paged attention kernel."""

    row_count: int  # Query rows: one for each token and each head of its KV group.
    key_count: int  # Keys read in one iteration.
    warp_count: int
    stage_count: int  # Half of the pipeline stages load the block table, so 5 prefetches 2 iterations.


@dataclass(frozen=True)
class AttentionTuning:
    decode_tile: AttentionTile
    prefill_tile: AttentionTile
    wide_head_tile: AttentionTile  # Replaces both tiles for a head size above `max_narrow_head_dim`.
    max_narrow_head_dim: int = 128
    tiles_per_processor: int = 4  # Contexts are split until each multiprocessor has this many tiles.


@dataclass(frozen=True)
class DeviceTuning:
    micro_batch_tokens: int  # The smallest micro-batch that reaches the device's full training throughput.
    rows_at_no_cost: int  # The number of decode rows that doubles the time of a forward. It limits drafts.
    attention: AttentionTuning | None = None  # For the Triton kernel.


_AMPERE_ATTENTION = AttentionTuning(
    decode_tile=AttentionTile(row_count=64, key_count=32, warp_count=4, stage_count=5),
    prefill_tile=AttentionTile(row_count=128, key_count=64, warp_count=8, stage_count=5),
    wide_head_tile=AttentionTile(row_count=64, key_count=32, warp_count=8, stage_count=3),
)
_HOPPER_ATTENTION = replace(
    _AMPERE_ATTENTION,
    decode_tile=AttentionTile(row_count=64, key_count=64, warp_count=4, stage_count=5),
    wide_head_tile=AttentionTile(row_count=64, key_count=32, warp_count=8, stage_count=5),
)
# Without tensor cores the operands are held in registers, which limits the tile size.
_SCALAR_ATTENTION = AttentionTuning(
    decode_tile=AttentionTile(row_count=16, key_count=32, warp_count=8, stage_count=1),
    prefill_tile=AttentionTile(row_count=16, key_count=32, warp_count=8, stage_count=1),
    wide_head_tile=AttentionTile(row_count=16, key_count=16, warp_count=8, stage_count=1),
    max_narrow_head_dim=64,
)

TUNING = {
    "cpu": DeviceTuning(micro_batch_tokens=2560, rows_at_no_cost=10),
    "cpu-bfloat16": DeviceTuning(micro_batch_tokens=2560, rows_at_no_cost=30),
    "gpu-scalar": DeviceTuning(micro_batch_tokens=16384, rows_at_no_cost=96, attention=_SCALAR_ATTENTION),
    "ampere": DeviceTuning(micro_batch_tokens=16384, rows_at_no_cost=96, attention=_AMPERE_ATTENTION),
    "hopper": DeviceTuning(micro_batch_tokens=16384, rows_at_no_cost=96, attention=_HOPPER_ATTENTION),
}


def get_tuning(device: torch.device, dtype: torch.dtype) -> DeviceTuning:
    """The row of `TUNING` for computing in `dtype` on `device`."""
    if device.type == "cuda":
        return get_gpu_tuning(torch.cuda.get_device_capability(device)[0], dtype)
    return TUNING["cpu-bfloat16" if dtype == torch.bfloat16 else "cpu"]


def get_gpu_tuning(major_capability: int, dtype: torch.dtype) -> DeviceTuning:
    """GPUs after Hopper get Ampere's row, whose tiles fit the least shared memory."""
    if dtype == torch.float32 or major_capability < 8:
        return TUNING["gpu-scalar"]
    return TUNING["hopper" if major_capability == 9 else "ampere"]
