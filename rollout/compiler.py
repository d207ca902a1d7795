"""Compiles a model layer by layer. All layers share one graph, which serves any number of tokens."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

from sharding.errors import brief
from sharding.hardware import can_build, uses_triton

FEWEST_ROWS = 2  # The compiler would make a graph of its own for one.
_NARROWEST = 512  # A toy model would never earn the compile time back.
_MAX_FUSED_PROJECTIONS = 3  # The engine computes queries, keys and values with one matmul.
# That fusion holds only for some numbers of tokens, so that others would compile again.
_OPTIONS: dict[str, Any] = {"size_asserts": False, "triton.mix_order_reduction": False}
# The last two come from guards.
_FAILURES = torch._dynamo.exc.TorchDynamoException, ConstraintViolationError, AssertionError

_latest = threading.local()  # `calls` lists the graphs that a layer ran, with their arguments and results.


def works_on(device: torch.device) -> bool:
    return uses_triton(device) if device.type == "cuda" else can_build(os.environ.get("CXX", "g++"))


def pays(model_config: Any) -> bool:
    """Experts are grouped products already, and their sizes follow the data."""
    text = model_config.get_text_config()
    return text.hidden_size >= _NARROWEST and not has_experts(text)


def has_experts(model_config: Any) -> bool:
    return bool(getattr(model_config, "num_experts_per_tok", 0))


class CompiledLayer:
    """Takes the place of a layer's `forward`. If compiling fails, all layers run as they are."""

    failed = False

    def __init__(self, layer: nn.Module, usual_tokens: int, *, replays: bool = False) -> None:
        """Kernels are tuned for `usual_tokens` and not for whichever batch comes first.

        If it `replays`, later calls repeat the first one on new tokens and check nothing, until `forget`.
        On a CPU the checks take a fifth of a decode step.
        """
        self._eager, self._usual_tokens, self._replays = layer.forward, usual_tokens, replays
        self._max_hinted_tokens = _compute_max_int32_tokens(layer)
        self._compiled = torch.compile(layer.forward, dynamic=False, backend=_inductor)
        self._replay: Callable[..., Tensor] | None = None
        layer.forward = self

    def forget(self) -> None:
        self._replay = None

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        ids = kwargs.get("position_ids")
        inputs = hidden, *(kwargs.get("position_embeddings") or ()), *(() if ids is None else (ids,))
        if CompiledLayer.failed or hidden.shape[1] < FEWEST_ROWS:
            return self._eager(hidden, *args, **kwargs)
        if self._replay:
            return self._replay(*inputs, hidden.shape[1])
        # One piece of code has a graph for the engine, for training, for reading and for each kind of layer.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        # Or the CPU's sums would compile again above 4,096 tokens.
        shape_config.backed_size_oblivious = hidden.is_cpu
        # The hint selects int32 indices in Triton kernels, under a guard that a large batch would fail.
        use_hint = hidden.is_cpu or hidden.shape[1] <= self._max_hinted_tokens
        size_hint = self._usual_tokens if use_hint else None
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, max(1, tensor.ndim - 2), hint_override=size_hint)
        _latest.calls = []
        try:
            output = self._compiled(hidden, *args, **kwargs)
        except _FAILURES as error:
            CompiledLayer.failed = True
            warnings.warn(f"Layers run uncompiled, and so more slowly: {brief(error)}.", stacklevel=1)
            return self._eager(hidden, *args, **kwargs)
        finally:
            calls, _latest.calls = _latest.calls, []
        if self._replays and len(calls) == 1:
            graph, arguments, results = calls[0]
            if len(results) == 1 and results[0] is output:
                self._replay = _replay(graph, arguments, inputs)
        return output


def _compute_max_int32_tokens(layer: nn.Module) -> int:
    """Return a token count up to which every activation of `layer` has fewer than 2**31 elements."""
    # Not `parameters()`: the weights of the engine's projections are plain attributes.
    weights = [getattr(module, "weight", None) for module in layer.modules()]
    widths = [width for weight in weights if isinstance(weight, Tensor) for width in weight.shape]
    max_activation_width = _MAX_FUSED_PROJECTIONS * max(widths, default=1)
    return torch.iinfo(torch.int32).max // max_activation_width


def _inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    # By default a backward that fails to compile raises in `backward()`, too late to fall back to eager mode.
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled: Any = torch._inductor.compile(graph, examples, _OPTIONS)

    def run(*arguments: Any) -> Any:
        results = compiled(*arguments)
        _latest.calls.append((compiled, arguments, results))
        return results

    return run


def _replay(graph: Callable[..., Any], arguments: tuple[Any, ...], inputs: tuple[Tensor, ...]) -> Any:
    """A function of new inputs and their number of tokens. All other arguments stay."""
    places = {id(tensor): index for index, tensor in enumerate(inputs)}
    sources = [
        len(inputs) if isinstance(argument, int) else places.get(id(argument)) for argument in arguments
    ]
    if any(isinstance(argument, int) and argument != inputs[0].shape[1] for argument in arguments):
        return None
    template = [
        (at, argument if at is None else None) for at, argument in zip(sources, arguments, strict=True)
    ]

    def replay(*fresh: Any) -> Tensor:
        [output] = graph(*[kept if at is None else fresh[at] for at, kept in template])
        return output

    return replay
