"""Runs Triton kernels on device tensors in the interpreter, which needs TRITON_INTERPRET=1 at import."""

from dataclasses import replace
from functools import partial

import torch
import triton_aot
from torch import Tensor

from cuda_emulation.state import disable_emulation, thread_state
from cuda_emulation.tensors import is_on_gpu, list_tensors, require_one_device, resolve_device


def patch_triton(patch, gpu):
    from triton.runtime import interpreter

    triton_aot.mend_interpreter(patch)
    interpret = _make_fast_interpreter(patch, interpreter)

    def launch_kernel(kernel, *args, **kwargs):
        tensors = list_tensors(args, list(kwargs.values()))
        name = kernel.fn.__name__
        if not any(map(is_on_gpu, tensors)):
            raise ValueError(f"{name} is launched on host tensors")
        if require_one_device(name, tensors) != resolve_device("cuda"):
            raise ValueError(f"{name} is launched on another device than that of its arguments")
        gpu.record_launch(f"triton::{name}")
        launch = partial(_interpret_in_fp32, partial(interpret, kernel, **kwargs), args)
        if thread_state.graph:
            thread_state.graph.record_launch(launch)
        else:
            launch()

    patch.setattr(interpreter.InterpretedFunction, "run", launch_kernel)


def _make_fast_interpreter(patch, interpreter):
    """Return the interpreter's launch function, without two kinds of work that have no effect."""
    # The overflow checks assert only with TRITON_DEBUG.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # Each call of a device function patches `triton.language` again. Once for each module is enough.
    patch_language = interpreter._patch_lang
    run_kernel = interpreter.InterpretedFunction.run
    scopes = {}

    def patch_language_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def interpret(kernel, *args, **kwargs):
        scopes.clear()  # The previous launch has reverted its patches.
        return run_kernel(kernel, *args, **kwargs)

    patch.setattr(interpreter, "_patch_lang", patch_language_once)
    return interpret


def _interpret_in_fp32(interpret, args):
    """The interpreter has no bf16, so those arguments are converted, and keep their strides."""
    arguments = list(args)
    conversions = []
    with disable_emulation():
        for index, tensor in enumerate(args):
            if isinstance(tensor, Tensor) and tensor.dtype == torch.bfloat16 and tensor.numel():
                axes = zip(tensor.shape, tensor.stride(), strict=True)
                extent = 1 + sum((size - 1) * stride for size, stride in axes)
                original = tensor.detach().as_strided((extent,), (1,)).data
                converted = original.float()
                conversions.append((original, converted))
                arguments[index] = converted.as_strided(tensor.shape, tensor.stride())
        interpret(*arguments)
        with torch.inference_mode():
            for original, converted in conversions:
                original.copy_(converted)
