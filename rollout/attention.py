"""The seam through which `transformers` models reach our attention, in rollout and in training.

A forward is given `attention=<Backend>`. Layers see it as one opaque op that takes only tensors,
so a compiled layer serves every depth and every batch layout.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION_NAME = "hotbunk"

_LIBRARY = torch.library.Library("hotbunk", "FRAGMENT")
_backends: "weakref.WeakValueDictionary[int, Backend]" = weakref.WeakValueDictionary()


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into scores."""

    scale: float
    window: int = 0  # A query sees so many positions, its own included. 0 is all.
    cap: float = 0.0  # Scaled products pass through cap * tanh(x / cap). 0 is no cap.


class Backend(ABC):
    """Attention for one forward over T tokens. No mask is supplied: causality is its job.

    Queries are [T, H, D], keys and values [T, H_kv, D].
    """

    def __init__(self) -> None:
        self.handle = torch.tensor(id(self))
        _backends[id(self)] = self

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The output [T, H, D] and its fp32 log-sum-exp [T, H], both contiguous."""

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The contiguous gradients of q, k and v."""
        raise TypeError(f"{type(self).__name__} is for inference only")


def number_layers(model: nn.Module) -> None:
    """Give each layer its index as a tensor. The compiler would specialise on a Python int."""
    for module in model.modules():
        if isinstance(index := getattr(module, "layer_idx", None), int):
            module.layer_number = torch.tensor(index, device="cpu")


def define_op(function: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """An op that the compiler calls as it is. `torch.library.custom_op` would double the cost of a call."""
    name = function.__name__.lstrip("_")
    _LIBRARY.define(torch.library.infer_schema(function, mutates_args=(), op_name=name))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hotbunk::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.hotbunk, name).default


def _attend(
    q: Tensor, k: Tensor, v: Tensor, handle: Tensor, layer: Tensor, scale: float, window: int, cap: float
) -> tuple[Tensor, Tensor]:
    return _backends[int(handle)].forward(q, k, v, int(layer), Scoring(scale, window, cap))


def _attend_backward(
    grad: Tensor, saved: list[Tensor], handle: Tensor, scale: float, window: int, cap: float
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, out, lse = saved
    return _backends[int(handle)].backward(grad, q, k, v, out, lse, Scoring(scale, window, cap))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, handle, _, *ctx.scoring = inputs
    ctx.save_for_backward(handle, q, k, v, *output)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    handle, *saved = ctx.saved_tensors
    return *_attention_backward(grad, saved, handle, *ctx.scoring), *[None] * 5


_attention = define_op(
    _attend, lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32))
)
_attention_backward = define_op(
    _attend_backward, lambda _, saved, *__: tuple(x.new_empty(x.shape) for x in saved[:3])
)
torch.library.register_autograd(_attention, _differentiate, setup_context=_save, lib=_LIBRARY)


def _interface(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Backend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Dropout is never applied: a sample's log-probs must depend only on it and the weights."""
    if attention is None:
        raise TypeError("its layers do not pass our attention on")
    q, k, v = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    scoring = Scoring(scaling or q.shape[-1] ** -0.5, sliding_window or 0, softcap or 0.0)
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        out, _lse = _attention(q, k, v, attention.handle, module.layer_number, *scoring)
    else:  # Dispatching the op takes as long as some of a decode step's kernels.
        out, _lse = attention.forward(q, k, v, int(module.layer_number), scoring)
    return out.unsqueeze(0), None


AttentionInterface.register(ATTENTION_NAME, _interface)
