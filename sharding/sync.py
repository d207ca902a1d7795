"""Reads FSDP's shards back, a bounded bucket at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.fsdp import local
from sharding.world import Team, World


class Rows(NamedTuple):
    """Some rows of a parameter that is too large to travel whole."""

    values: Tensor
    first: int


Weights = Iterable[tuple[str, Tensor | Rows]]


class _Part(NamedTuple):
    """The same rows of every rank's shard. FSDP's shards are equally high, but for the last ones."""

    name: str
    whole: Tensor
    shard_height: int
    rows: range

    @property
    def width(self) -> int:
        return len(self.rows) * self.whole.shape[1:].numel()


def gather_weights(
    parameters: Mapping[str, Tensor],
    team: Team,
    dtype: torch.dtype,
    bucket_bytes: int,
    *,
    in_pieces: bool = False,
) -> Iterator[tuple[str, Any]]:
    """Yield every parameter. All ranks must consume this together.

    A large parameter comes whole too, unless `in_pieces` allows it to come as `Rows`. Then less than
    two buckets are ever alive, if the consumer keeps only the latest item. No buffer is reused.
    A lone rank yields its own storage, in its own type.
    """
    if team.size == 1:
        yield from ((name, local(parameter)) for name, parameter in parameters.items())
        return
    # A collective moves half a bucket. Beside it live its input, the item that the consumer still
    # holds, and either the backend's staging copy or the next item.
    limit = bucket_bytes // (2 * team.size * dtype.itemsize)
    parts: list[_Part] = []
    filled = 0
    for name, whole in parameters.items():
        height = -(-len(whole) // team.size)
        stride = max(1, limit // whole.shape[1:].numel()) if in_pieces else height
        for first in range(0, height, stride):
            part = _Part(name, whole, height, range(first, min(first + stride, height)))
            if parts and filled + part.width > limit:
                yield from _gather(parts, team, dtype)
                parts, filled = [], 0
            parts.append(part)
            filled += part.width
    yield from _gather(parts, team, dtype)


def copy_to_first(
    world: World, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Copies on the first rank's host, and nothing on the others. Views of one bucket would pass for tied."""
    copies = {}
    for name, weight in weights:
        world.progress()
        if world.is_first:
            copies[name] = weight.to("cpu", dtype, copy=True)
    return copies


def _gather(parts: list[_Part], team: Team, dtype: torch.dtype) -> Iterator[tuple[str, Tensor | Rows]]:
    widths = [part.width for part in parts]
    mine = local(parts[0].whole).new_zeros(sum(widths), dtype=dtype)
    for part, place in zip(parts, mine.split(widths), strict=True):
        shard = local(part.whole)[part.rows.start : part.rows.stop].flatten()
        place[: len(shard)] = shard
    everyone = mine.new_empty(team.size, len(mine))
    dist.all_gather(list(everyone), mine, group=team.group)
    for (name, whole, height, rows), columns in zip(parts, everyone.split(widths, dim=1), strict=True):
        if len(rows) == height:
            yield name, columns.flatten()[: whole.numel()].view(whole.shape)
        else:
            for first, values in zip(range(rows.start, len(whole), height), columns, strict=False):
                yield name, Rows(values.view(-1, *whole.shape[1:])[: len(whole) - first], first)
