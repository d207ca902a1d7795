"""Tensor parallelism for inference, on plain slices. DTensor's dispatch is too slow per token."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from sharding.world import Team


def portion(count: int, index: int, parts: int) -> range:
    """One of `parts` runs that cover `count` items. The first is never shorter than another."""
    return range(-(-count * index // parts), -(-count * (index + 1) // parts))


def sum_output(module: nn.Module, team: Team) -> None:
    """For a projection of which each member holds some input columns."""
    module.register_forward_hook(lambda _, __, output: team.sum(output))


def share_norm(norm: Any, team: Team) -> None:
    """For an RMS norm of which each member holds equally many columns."""

    def forward(x: Tensor) -> Tensor:
        mean_square = team.sum(x.float().square().mean(-1, keepdim=True)) / team.size
        return (norm.weight * (x.float() * torch.rsqrt(mean_square + norm.variance_epsilon))).to(x.dtype)

    norm.forward = forward


def share_lookup(embedding: Any, rows: range, team: Team) -> None:
    """For an embedding of which this member holds `rows`."""
    lookup, embedding.padding_idx = embedding.forward, None

    def forward(ids: Tensor) -> Tensor:
        nearest = ids.clamp(rows.start, rows.stop - 1)
        return team.sum(lookup(nearest - rows.start).masked_fill_((nearest != ids).unsqueeze(-1), 0))

    embedding.forward = forward


def join_columns(mine: Tensor, total: int, team: Team) -> Tensor:
    """From each member's `portion` of the columns to all of them, on the first member alone."""
    if team.size == 1:
        return mine
    widths = [len(portion(total, index, team.size)) for index in range(team.size)]
    padded = F.pad(mine, (0, widths[0] - mine.shape[1]))
    parts = [torch.empty_like(padded) for _ in widths] if team.is_first else None
    dist.gather(padded, parts, team.members[0], team.group)
    return torch.cat([p[:, :width] for p, width in zip(parts, widths, strict=True)], 1) if parts else mine
