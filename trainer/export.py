"""Gathers the policy on the first rank, and writes it for `from_pretrained` and PEFT."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from sharding.sync import copy_to_first
from sharding.world import World
from trainer.learner.blueprint import Blueprint
from trainer.learner.network import Learner
from trainer.outputs.disk import explained

Write = Callable[[Path], None]

_CHUNK = 1 << 24


class Exporter:
    """Every rank must make the same calls."""

    def __init__(self, blueprint: Blueprint, actor: Learner, world: World) -> None:
        self._source, self._lora, self._actor, self._world = blueprint.source, blueprint.lora, actor, world

    def run(self, step: int, action: Callable[[Write], None], whole: bool = True) -> None:
        """On the first rank, give `action` a function that writes the `whole` policy, and any adapter."""
        actor, dtype = self._actor, self._source.stored_dtype

        def write(path: Path) -> None:
            if whole:
                self._source.export(weights.items(), path)
            if self._lora:
                self._lora.export(adapters, path / "lora_adapter")

        def act() -> None:
            with explained(f"The policy after step {step} could not be exported"):
                action(write)

        self._world.progress("export")
        with actor.resident():
            weights = copy_to_first(self._world, self._weights(dtype) if whole else (), dtype)
            adapters = copy_to_first(
                self._world, actor.trained_weights(torch.float32) if self._lora else (), torch.float32
            )
            self._world.on_first(act)

    def into_checkpoint(self, step: int, folder: Path, whole: bool) -> None:
        if whole:
            self.run(step, lambda write: write(folder / "huggingface"))
        if self._lora:
            self.run(step, lambda write: write(folder), whole=False)

    def _weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """A policy that ran in a finer type than `dtype` may owe all it learned to what rounding drops."""
        if torch.finfo(self._actor.placement.dtype).eps >= torch.finfo(dtype).eps:
            yield from self._actor.weights(dtype, exact=True)
            return
        for name, weight in self._actor.weights(torch.float32, exact=True):
            is_rounded = self._world.is_first and weight.dtype == torch.float32
            yield name, round_at_random(weight, dtype, zlib.crc32(name.encode())) if is_rounded else weight


def round_at_random(weight: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """From fp32 to one of its two neighbours, with the odds that leave its mean unchanged."""
    step = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)  # Between neighbours' bits.
    generator = torch.Generator(weight.device).manual_seed(seed)
    rounded = torch.empty(weight.shape, dtype=dtype)
    chunks = weight.detach().flatten().split(_CHUNK)
    for values, place in zip(chunks, rounded.view(-1).split(_CHUNK), strict=True):
        bits = values.view(torch.int32)
        noisy = torch.empty_like(bits).random_(step, generator=generator).add_(bits)
        place.copy_(values.where(values.isnan(), noisy.bitwise_and_(-step).view(torch.float32)))
    return rounded
