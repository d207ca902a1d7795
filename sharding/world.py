"""The ranks of a job, or some of them, and the few things that they tell each other."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.errors import UserError
from sharding.hardware import bound_kernel_caches, keep_freed_memory, pick_device, synchronize
from sharding.links import LOOPBACK, probe_links, rendezvous, route_to
from sharding.watch import Judge, Watch

# A rank waits in a collective for as long as the others work. It is the watch that ends a hopeless wait.
LONGEST_WAIT = timedelta(days=20)
_NCCL_DEFAULTS = {
    "NCCL_RUNTIME_CONNECT": "0",  # Or it takes buffers for each algorithm when the GPU may be full.
    "NCCL_GRAPH_REGISTER": "0",  # Or a graph holds on to physical pages, which expandable_segments moves.
}
# Not a default, because torchrun sets it to 1. In modes 1 and 3, NCCL's watchdog aborts a healthy rank whose
# peer died, and that rank is then reported as lost. In mode 2, an aborted collective returns invalid data.
_NCCL_ERROR_HANDLING = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}


@dataclass(frozen=True)
class Team:
    """Ranks that work together. The default is one rank alone, which needs no process group."""

    rank: int = 0  # This process's place in the team.
    members: tuple[int, ...] = (0,)  # Ranks of the whole job.
    group: Any = None

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up `tensor` over the team, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def connect(self, device: torch.device) -> None:
        """NCCL takes its buffers on first use, which must come before the free memory is given out."""
        self.sum(torch.ones(1, device=device)).item()

    def connect_peers(self, device: torch.device) -> None:
        """Connect each pair of members. NCCL runs gather and all-to-all on these, and not on its rings."""
        if self.size > 1:
            sent = torch.ones(self.size, device=device)
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=self.group)
            synchronize(device)

    def barrier(self) -> None:
        """Wait for every member over gloo, which releases the GIL so that heartbeats continue."""
        self.sum(torch.zeros(1))

    def gather[T](self, value: T) -> list[T]:
        """Every member's `value`, in order, on every member."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def on_first[T](self, action: Callable[[], T]) -> T:
        """Run `action` on the first member alone. Every member gets its result, or raises its UserError."""
        result: Any = None
        error = None
        try:
            result = action() if self.is_first else None
        except UserError as problem:
            error = problem
        result, error = self.gather((result, error))[0]
        if error:
            raise error
        return result


@dataclass(frozen=True, kw_only=True)
class World(Team):
    """All the ranks. Those of one node have neighbouring numbers."""

    device: torch.device
    store: dist.Store
    _watch: Watch | None = None
    _teams: dict[tuple[int, int], Team] = field(default_factory=dict)

    def split(self, size: int, stride: int = 1) -> Team:
        """This rank's team, when all ranks form teams of `size` members that lie `stride` apart.

        All ranks must make the same calls in the same order. A team of one among several ranks has no
        process group.
        """
        if size == self.size:  # Another group would cost every GPU another set of NCCL's buffers.
            return Team(self.rank, self.members, self.group)
        if size == 1:
            return Team(0, (self.rank,))
        if (size, stride) not in self._teams:
            grid = torch.arange(self.size).view(-1, size, stride).transpose(1, 2).reshape(-1, size).tolist()
            members = next(ranks for ranks in grid if self.rank in ranks)
            self.barrier()  # NCCL's split must not be the call that waits for a late rank.
            # One collective for all teams. `new_group` needs one for each, and holds the GIL during it.
            group = dist.split_group(split_ranks=grid, timeout=LONGEST_WAIT)
            self._teams[size, stride] = Team(members.index(self.rank), tuple(members), group)
            self._teams[size, stride].connect(self.device)
        return self._teams[size, stride]

    def progress(self, phase: str | None = None) -> None:
        """Show that this rank is getting work done, and name the phase if a new one begins."""
        if self._watch:
            self._watch.progress(phase)


class _PolledStore(dist.PrefixStore):
    """A rank that keeps reading the shared counters and does no work is waiting, not stuck."""

    def __init__(self, store: dist.Store, watch: Watch) -> None:
        super().__init__("job", store)
        self._watch = watch

    def add(self, key: str, value: int) -> int:
        self._watch.polls += 1
        return super().add(key, value)


@contextmanager
def join_world(
    device_name: str = "auto", heartbeat_timeout: float = 30.0, stall_timeout: float = 900.0
) -> Iterator[World]:
    """Join the ranks that our launcher or `torchrun` started, or form a world of one."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    one_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == size
    # One machine has no reason to listen on its outer address.
    interface, address = ("lo", LOOPBACK) if one_node else route_to(os.environ["MASTER_ADDR"])
    defaults = dict.fromkeys(["GLOO_SOCKET_IFNAME", *["NCCL_SOCKET_IFNAME"] * one_node], interface)
    defaults |= _NCCL_DEFAULTS
    with ExitStack() as stack:
        variables = {name: value for name, value in defaults.items() if name not in os.environ}
        for name, value in (variables | _NCCL_ERROR_HANDLING).items():
            stack.enter_context(_set_environment_variable(name, value))
        stack.push(_leave)
        store, rank, watch = cast(dist.Store, dist.HashStore()), 0, None
        if size > 1:
            store, rank = rendezvous()
            node = f"{socket.gethostname()} ({address})"
            judge = Judge(["?"] * size, heartbeat_timeout, stall_timeout)
            watch = stack.enter_context(Watch(store, rank, node, judge))
            probe_links(store, rank, size, node, address, heartbeat_timeout)
            store.set_timeout(LONGEST_WAIT)
            store = _PolledStore(store, watch)

        device = pick_device(device_name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            keep_freed_memory()
            bound_kernel_caches()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and size > 1 else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=LONGEST_WAIT)
        world = World(rank, tuple(range(size)), dist.group.WORLD, device=device, store=store, _watch=watch)
        world.connect(device)
        yield world


@contextmanager
def _set_environment_variable(name: str, value: str) -> Iterator[None]:
    """Restore the previous value on exit, so that a later job in this process does not inherit `value`."""
    previous = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous


def _leave(error: type[BaseException] | None, *_: object) -> None:
    """After an error NCCL could wait for ranks that are gone, and the error would never be shown."""
    if dist.is_initialized() and not (error and dist.get_world_size() > 1 and "nccl" in dist.get_backend()):
        dist.destroy_process_group()
