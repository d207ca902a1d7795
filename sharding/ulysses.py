"""Sequence parallelism (arXiv:2309.14509): a rank holds some of the tokens, and in attention some heads."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.ledger import Ledger
from sharding.world import Team


@dataclass(frozen=True)
class SequenceSplit:
    """The exchanges of one forward and backward. A replay pads its messages to these sizes."""

    team: Team
    ledger: Ledger
    tokens: int  # On each rank.
    predictions: int  # On all ranks together.

    def kv_copies(self, kv_heads: int) -> int:
        """How often each KV head is repeated, so that every rank gets whole ones."""
        return self.team.size // math.gcd(kv_heads, self.team.size)

    def to_heads(self, x: Tensor) -> Tensor:
        """[T, H, ...] of this rank's tokens to [T * ranks, H / ranks, ...] of this rank's heads."""
        return self._exchange(x.unflatten(1, (self.team.size, -1)).transpose(0, 1)).flatten(0, 1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The inverse of `to_heads`."""
        return self._exchange(x.unflatten(0, (self.team.size, -1))).transpose(0, 1).flatten(1, 2).contiguous()

    def join(self, values: Tensor, indices: Tensor) -> Tensor:
        """All ranks' predictions, with this rank's `values` at `indices`.

        Every rank then computes the same loss, and passes on the gradient of its own values.
        """
        joined = values.new_zeros(self.predictions).index_copy_(0, indices, values.detach())
        self.ledger.issue(lambda: self.team.sum(joined))
        return joined.index_copy(0, indices, values)

    def _exchange(self, parts: Tensor) -> Tensor:
        count = parts.shape[1]
        sent = parts.new_empty(len(parts), self.tokens, *parts.shape[2:])
        sent[:, :count] = parts
        received = torch.empty_like(sent)
        self.ledger.issue(lambda: dist.all_to_all_single(received, sent, group=self.team.group))
        return received[:, :count]
