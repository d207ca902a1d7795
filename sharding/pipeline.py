"""The ranks of one rollout replica, and what passes between them.

Activations flow one way, towards the leader, which is in the last stage and so samples where the
scheduler is. Plans flow back as host tensors, which gloo carries, and are never waited for before
they have been run. No cycle of waits is possible, under NCCL either.
"""

import pickle
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharding.errors import UserError
from sharding.hardware import synchronize
from sharding.world import Team, World


@dataclass(frozen=True)
class Replica:
    """Ranks that hold one copy of the engine between them. The default is one rank alone."""

    team: Team = field(default_factory=Team)  # Its first member is the leader.
    tensor: Team = field(default_factory=Team)
    pipeline: Team = field(default_factory=Team)  # From the last stage to the first.

    @classmethod
    def of(cls, world: World, tensor: int, pipeline: int) -> Self:
        """Neighbouring ranks, tensor fastest. All ranks must call this together."""
        if world.size % (tensor * pipeline):
            raise UserError(
                f"{world.size} rank(s) cannot form replicas of {tensor} tensor x {pipeline} pipeline ranks. "
                "Choose degrees whose product divides the number of ranks."
            )
        shapes = (tensor * pipeline, 1), (tensor, 1), (pipeline, tensor)
        replica = cls(*(world.split(*shape) for shape in shapes))
        replica.tensor.connect_peers(world.device)
        replica._connect_stages(world.device)
        return replica

    def _connect_stages(self, device: torch.device) -> None:
        """Send a value through the stages, so that NCCL takes its buffers before the KV pool is sized."""
        stages = self.pipeline
        message = torch.zeros(1, device=device)
        if self.stage > 0:
            receive(message, stages, stages.rank + 1)
        if not self.is_last_stage:
            dist.send(message, stages.members[stages.rank - 1], stages.group)
        synchronize(device)

    @property
    def is_leader(self) -> bool:
        return self.team.is_first

    @property
    def stage(self) -> int:
        return self.pipeline.size - 1 - self.pipeline.rank

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.is_first


class Outbox:
    """Sends that do not wait for their receivers, until `depth` are outstanding."""

    def __init__(self, team: Team, receivers: Iterable[int], depth: int) -> None:
        self._group, self._depth = team.group, depth
        self._receivers = [team.members[index] for index in receivers]
        self._sends: deque[tuple[list[Tensor], list[Any]]] = deque()

    def post(self, *tensors: Tensor) -> None:
        """What travels is a private copy, kept until its send completes. The caller may reuse its own."""
        self.flush(keep=self._depth - 1)
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        works = [dist.isend(copy, rank, self._group) for rank in self._receivers for copy in copies]
        self._sends.append((copies, works))

    def post_object(self, value: object) -> None:
        if self._receivers:
            payload = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
            self.post(torch.tensor([len(payload)]), payload)

    def flush(self, keep: int = 0) -> None:
        while len(self._sends) > keep:
            for work in self._sends[0][1]:
                work.wait()
            self._sends.popleft()


def receive(buffer: Tensor, team: Team, sender: int) -> Tensor:
    dist.recv(buffer, team.members[sender], team.group)
    return buffer


def receive_object(team: Team, sender: int) -> Any:
    size = int(receive(torch.tensor([0]), team, sender))
    return pickle.loads(receive(torch.empty(size, dtype=torch.uint8), team, sender).numpy().tobytes())


class Elsewhere(nn.Module):
    """Stands for a module that another stage runs, so that every layer keeps its name and index."""

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


class Inlet(Elsewhere):
    """Stands for the embedding and for the last layer of the stage before, and returns what that computed."""

    hidden: Tensor  # Room for the largest forward. It is filled ahead, as a graph cannot wait for a peer.

    def __init__(self, pipeline: Team) -> None:
        super().__init__()
        self._pipeline = pipeline

    def receive(self, tokens: int, *others: Tensor) -> None:
        for buffer in (self.hidden, *others):
            receive(buffer[:tokens], self._pipeline, self._pipeline.rank + 1)

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return self.hidden[None, : hidden.shape[1]]
