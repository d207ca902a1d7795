"""The process groups of one sharded model."""

from typing import NamedTuple

from sharding.world import Team, World


class ModelGroups(NamedTuple):
    fsdp: Team  # Ranks that shard one copy of the weights.
    ulysses: Team  # Ranks that split one micro-batch.
    replicas: Team  # Ranks that hold the same shard, under hybrid sharding.


def create_model_groups(world: World, *, fsdp_size: int, ulysses_size: int) -> ModelGroups:
    """Create this rank's groups, or return the existing ones. Every rank must make the same call."""
    return ModelGroups(
        fsdp=world.split(fsdp_size),
        ulysses=world.split(ulysses_size),
        replicas=world.split(world.size // fsdp_size, stride=fsdp_size),
    )
