"""Compares the trainer's choice of experts with the engine's, and can follow it (arXiv:2510.11370)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Routing:
    def __init__(self, routers: list[nn.Module | None], replays: bool) -> None:
        self._replays = replays
        self._routes: Tensor | None = None
        self._differ: dict[int, Tensor] = {}  # By layer, as a recomputed layer comes by twice.
        self._counts: Any = 0
        for layer, router in enumerate(routers):
            if router:
                router.register_forward_hook(partial(self._route, layer))

    def expect(self, routes: Tensor | None) -> None:
        """The engine's routes [T, layers, experts a token uses] for the next pack, -1 where unknown."""
        if self._routes is not None and self._differ:
            known = (self._routes[:, 0, 0] >= 0).sum() * len(self._differ)
            self._counts += torch.stack((sum(self._differ.values(), 0 * known), known))
        self._routes, self._differ = routes, {}

    def drain(self) -> Tensor:
        """Since the last call: how often a token went to other experts in a layer, and out of how many."""
        self.expect(None)
        counts, self._counts = self._counts, 0
        return counts.cpu() if torch.is_tensor(counts) else torch.zeros(2, dtype=torch.int64)

    def _route(self, layer: int, router: Any, _: Any, output: tuple[Tensor, Tensor, Tensor]) -> Any:
        if self._routes is None:
            return output
        logits, _, own = output
        theirs = self._routes[:, layer].long()
        theirs = torch.where(theirs < 0, own, theirs)
        self._differ[layer] = (own.sort().values != theirs.sort().values).any(dim=1).sum()
        if not self._replays:
            return output
        weights = logits.softmax(dim=1, dtype=torch.float32).gather(1, theirs)
        weights = weights / weights.sum(dim=1, keepdim=True) if router.norm_topk_prob else weights
        return logits, weights.to(logits.dtype), theirs
