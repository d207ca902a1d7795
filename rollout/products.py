"""The engine's matrix products: fused, and on a CPU by weights that are laid out for them."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rollout.attention import define_op
from sharding.hardware import uses_numba


class Product:
    """One matrix product that serves several projections of the same input."""

    def __init__(self, weight: Tensor, bias: Tensor | None, widths: list[int]) -> None:
        self._weight, self._bias, self._widths = weight, bias, widths
        self._packed: Tensor | None = None
        self._outputs: list[Tensor] = []

    def pack(self) -> None:
        """Doubles a CPU's rate on a few rows."""
        if _can_pack(weight := self._weight):
            panels = _suits_panels(weight)
            self._packed = (
                _panels().pack(weight) if panels else torch.ops.mkldnn._reorder_linear_weight(weight, 32)
            )

    def unpack(self) -> None:
        self._packed = None

    def project(self, x: Tensor, index: int) -> Tensor:
        """The first projection computes them all. The others must follow it in order."""
        if index == 0:
            if self._packed is None:
                y = F.linear(x, self._weight, self._bias)
            else:
                y = _packed_product(x, self._packed, self._bias, sum(self._widths))
            self._outputs = [y] if len(self._widths) == 1 else list(y.split_with_sizes(self._widths, -1))
        return self._outputs.pop(0)


def _multiply_packed(x: Tensor, packed: Tensor, bias: Tensor | None, width: int) -> Tensor:
    if not packed.is_mkldnn:
        return _panels().product(x, packed, bias, width)
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


# The compiler takes oneDNN's own op only with constant weights.
_packed_product = define_op(_multiply_packed, lambda x, _, __, width: x.new_empty(*x.shape[:-1], width))


def _can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    bf16 = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bf16 or weight.dtype == torch.float32


def _suits_panels(weight: Tensor) -> bool:
    """With AMX, oneDNN multiplies bf16 several times as fast as AVX-512 can."""
    if weight.dtype == torch.float32:
        return uses_numba(weight)
    fits = weight.shape[1] % 2 == 0 and uses_numba(weight)
    return fits and not torch.cpu._is_amx_tile_supported() and import_module("rollout.kernels.lanes").HAS_BF16


@cache
def _panels() -> Any:
    return import_module("rollout.kernels.cpu_product")


class Projection(nn.Module):
    """Stands where a linear layer stood."""

    def __init__(self, product: Product, index: int, weight: Tensor) -> None:
        super().__init__()
        self._product, self._index = product, index
        self.weight = weight.data  # Some models read its type.

    def forward(self, x: Tensor) -> Tensor:
        return self._product.project(x, self._index)
