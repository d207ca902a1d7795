"""The engine's copy of the weights: slots in a region that sleeps, run as fused products."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import cast

import torch
from torch import nn

from rollout.checklist import Checklist, require_tied
from rollout.families import Family
from rollout.layout import connect, cut
from rollout.model import fill
from rollout.products import Product, Projection
from sharding.errors import UserError
from sharding.memory import allocate_region
from sharding.pipeline import Replica
from sharding.sync import Weights

_ALIGNMENT = 256


class EngineWeights:
    """Takes a model whose parameters are on the meta device and houses this rank's share in a region.

    Buffers such as rotary tables stay outside it, so that sleep cannot lose them.
    """

    def __init__(
        self, model: nn.Module, family: Family, device: torch.device, replica: Replica, lazy: bool
    ) -> None:
        self._shares = cut(model, family, replica)
        groups = _linear_groups(model, family)
        linears = [[cast(nn.Linear, model.get_submodule(name)) for name in group] for group in groups]
        # The parameters of a run lie end to end, so that their fused form is only a view.
        runs = [[linear.weight for linear in group] for group in linears]
        runs += [[linear.bias for linear in group] for group in linears if group[0].bias is not None]
        placed = {id(parameter) for run in runs for parameter in run}
        runs += [[parameter] for parameter in model.parameters() if id(parameter) not in placed]

        sizes = [sum(parameter.nbytes for parameter in run) for run in runs]
        offsets = [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
        self.nbytes = sum(sizes)
        self.region = allocate_region(offsets[-1], device, lazy)
        fused = {}
        for run, offset, size in zip(runs, offsets, sizes, strict=False):
            whole = self.region.data[offset : offset + size].view(run[0].dtype).view(-1, *run[0].shape[1:])
            fused[id(run[0])] = whole
            for parameter, slot in zip(run, whole.split([len(p) for p in run]), strict=True):
                fill(parameter, slot)

        self.slots = dict(model.named_parameters(remove_duplicate=False))
        self.on_unpack: list[Callable[[], None]] = []  # For whoever holds on to the packed weights.
        self._products = []
        for names, group in zip(groups, linears, strict=True):
            widths = [len(linear.weight) for linear in group]
            product = Product(fused[id(group[0].weight)], fused.get(id(group[0].bias)), widths)
            self._products.append(product)
            for index, name in enumerate(names):
                model.set_submodule(name, Projection(product, index, group[index].weight))
        connect(model.to(device), family, replica)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Write every slot exactly once. A tied weight may come under any or all of its names.

        Every rank is sent the whole model and checks all of it, so that a bad load fails on all.
        """
        if isinstance(weights, Mapping):
            raise UserError("Weights come as (name, tensor) pairs. Pass the state dict's .items().")
        self.unpack()
        checklist = Checklist(self._shares)
        for name, sent in weights:
            (rows, first), share = checklist.tick(name, sent), self._shares[name]
            for slot, values in () if share.parameter.is_meta else share.overlaps(*rows):
                if first == name:
                    slot.copy_(values)
                else:
                    require_tied(name, first, values, slot)
        checklist.require_all()
        self.pack()

    def pack(self) -> None:
        for product in self._products:
            product.pack()

    def unpack(self) -> None:
        for product in self._products:
            product.unpack()
        for callback in self.on_unpack:
            callback()


def _linear_groups(model: nn.Module, family: Family) -> list[list[str]]:
    """The name of every linear layer, with those that can be fused in one list."""
    layers = [f"{family.layers_name}.{index}" for index in range(len(family.layers(model)))]
    groups = [[f"{layer}.{name}" for name in names] for layer in layers for names in family.fused]
    kept = tuple(f"{name}." for name in family.encoder_names)  # Their code reads the layers' own attributes.
    linears = [
        n for n, module in model.named_modules() if type(module) is nn.Linear and not n.startswith(kept)
    ]
    held = [group for group in groups if group[0] in linears]
    taken = {name for group in held for name in group}
    return held + [[name] for name in linears if name not in taken]
