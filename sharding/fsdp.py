"""Shard a model with FSDP2 while it is on the meta device, then fill in each rank's own rows."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter
from torch.distributed.tensor import DTensor

from sharding.hardware import synchronize
from sharding.ledger import Ledger
from sharding.world import Team


def shard(
    root: nn.Module,
    layers: Sequence[nn.Module],
    team: Team,
    device: torch.device,
    dtypes: tuple[torch.dtype, torch.dtype],
    ledger: Ledger,
) -> None:
    """Parameters keep their own type at rest. `dtypes` are those of compute and of gradient reduction."""
    mesh = DeviceMesh.from_group(team.group or create_local_group(), device.type)
    # Casting the inputs would round the fp32 side tensors that ride along with the tokens.
    precision = MixedPrecisionPolicy(*dtypes, cast_forward_inputs=False)
    # Gathering these would only copy them.
    whole = {p for p in root.parameters() if team.size == 1 and not p.requires_grad and p.dtype == dtypes[0]}
    for module in (*layers, root):
        # A lone rank would gain little memory by resharding, and cast every weight again and again.
        reshards = team.size > 1
        sharded: Any = fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            reshard_after_forward=reshards and module is not root,
            ignored_params=whole,
        )
        sharded.set_reshard_after_backward(reshards, recurse=False)
        sharded.set_custom_all_gather(_Recorded(DefaultAllGather(), ledger))
        sharded.set_custom_reduce_scatter(_Recorded(DefaultReduceScatter(), ledger))
    for parameter in whole:  # In place, so that ties survive.
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.empty_like(parameter, device=device), False))
    # Not `to_empty`, which would also wipe the rotary tables.
    root._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
    if team.size == 1:
        _add_gradients_directly(root, layers)


def create_local_group() -> Any:
    """FSDP requires a process group even for one rank, but never uses it. Gloo's takes no GPU memory."""
    return dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)


def _add_gradients_directly(root: nn.Module, layers: Sequence[nn.Module]) -> None:
    """With nothing to reduce, FSDP would still pass every gradient through two more buffers."""

    def add(shard: Any, gathered: Any) -> None:
        gradient, gathered.grad = gathered.grad, None
        if shard.grad is None:
            gradient = gradient.to(shard.dtype, memory_format=torch.contiguous_format)
            shard.grad = DTensor.from_local(gradient, shard.device_mesh, shard.placements)
        else:
            local(shard.grad).add_(gradient)

    def attach(shards: dict[str, nn.Parameter], module: nn.Module, _: Any) -> None:
        """FSDP makes the gathered parameters in the first forward, and then keeps them."""
        for name, gathered in module.named_parameters() if shards else ():
            if name in shards:
                gathered.register_post_accumulate_grad_hook(partial(add, shards.pop(name)))

    inner = {parameter for layer in layers for parameter in layer.parameters()}
    for module in (*layers, root):
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        own = {name: p for name, p in trained.items() if module is not root or p not in inner}
        module.register_forward_pre_hook(partial(attach, own))


class _Recorded:
    def __init__(self, collective: Any, ledger: Ledger) -> None:
        self.allocate = collective.allocate
        self._collective, self._ledger = collective, ledger

    def __call__(self, **arguments: Any) -> Any:
        return self._ledger.issue(lambda: self._collective(**arguments))


def fill_shards(pairs: Iterable[tuple[Tensor, Tensor]], team: Team) -> None:
    """Copy only this rank's rows of each parameter's weight, which may be mapped from a file."""
    for parameter, weight in pairs:
        rows = -(-len(parameter) // team.size)
        local(parameter).copy_(weight[team.rank * rows : (team.rank + 1) * rows])


def reshard(root: nn.Module) -> None:
    """Drop the gathered weights that a forward without a backward leaves behind."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def abandon_pass(root: Any, device: torch.device) -> None:
    """Make FSDP forget a forward or backward that an error cut short. Older torch has no call for it."""
    if hasattr(root, "reset_iter_state"):
        return root.reset_iter_state()
    synchronize(device)  # Its side streams may still use the buffers that are dropped here.
    state = root._get_fsdp_state()
    state._comm_ctx.lazy_init(device)
    state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
    for unit in state._state_ctx.all_states:
        group = unit._fsdp_param_group
        unit._training_state = type(unit._training_state).IDLE
        if group:
            group._training_state = unit._training_state
            group.finalize_backward()
            group.reshard()


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(detached, DTensor) else detached


def local_bytes(module: nn.Module) -> int:
    return sum(local(parameter).nbytes for parameter in module.parameters())
