"""Which experts each token went to in the engine. They lie in slots, as its keys and values do."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.families import Family
from rollout.types import StepPlan


def record_routes(model: Any, family: Family, rows: int, device: torch.device) -> Tensor:
    """[rows, layers, experts a token uses]. Every forward writes this rank's layers into it."""
    config, routers = model.config, family.routers(model)
    dtype = torch.uint8 if config.num_experts <= 256 else torch.int32
    routes = torch.zeros(rows, len(routers), config.num_experts_per_tok, dtype=dtype, device=device)

    def record(layer: int, _: Any, __: Any, output: tuple[Tensor, ...]) -> None:
        routes[: len(output[2]), layer] = output[2]

    for layer, router in enumerate(routers):
        if router:
            router.register_forward_hook(partial(record, layer))
    return routes


class RouteLog:
    """On the host. A prompt that is found in the prefix cache finds its routes here."""

    def __init__(self, blocks: int, block_size: int, like: Tensor) -> None:
        dtype = like[:0].cpu().numpy().dtype
        self._blocks = np.zeros((blocks + 1, block_size, *like.shape[1:]), dtype)

    def write(self, plan: StepPlan, routes: np.ndarray, following: StepPlan | None) -> None:
        """A sequence that ends now may hold a block that only the `following` plan copies."""
        self._copy(plan)
        self._blocks.reshape(-1, *routes.shape[1:])[plan.slots] = routes
        if following:
            self._copy(following)

    def read(self, blocks: list[int], tokens: int) -> np.ndarray:
        return np.concatenate(self._blocks[blocks])[:tokens]

    def _copy(self, plan: StepPlan) -> None:
        sources, targets = plan.block_copies.T
        self._blocks[targets] = self._blocks[sources]
