"""Applies every part of the emulation, and removes it again."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import attention_stubs
import fake_cuda
import pytest
import torch

from cuda_emulation.dispatch_mode import DispatchMode
from cuda_emulation.function_mode import FunctionMode
from cuda_emulation.gpu import EmulatedGpu
from cuda_emulation.runtime import patch_runtime
from cuda_emulation.threads import patch_threads
from cuda_emulation.triton_launch import patch_triton

HOPPER = (9, 0)


@contextmanager
def emulate_cuda(capability=HOPPER, memory_bytes=80 << 30):
    """Yield the `EmulatedGpu` of this process, whose device index is LOCAL_RANK."""
    if torch.cuda.is_available():
        pytest.skip("The emulation needs Triton's interpreter, which conftest.py enables only without a GPU")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(fake_cuda, "GPU", torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
        gpu = EmulatedGpu(fake_cuda.FakeCuda(patch), capability)
        patch.setattr("sharding.memory.torch", torch)  # FakeCuda replaced it for use without the emulation.
        stack.callback(_detach_range_finalizers)
        patch_runtime(patch, gpu, memory_bytes)
        patch_threads(patch, gpu, stack.enter_context(ThreadPoolExecutor(1, "autograd")))
        patch_triton(patch, gpu)
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_flash_attention_forward", attention_stubs.aten_forward, "CPU")
        library.impl("_flash_attention_backward", attention_stubs.aten_backward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention", attention_stubs.aten_efficient, "CPU")
        stack.enter_context(FunctionMode(gpu))
        stack.enter_context(DispatchMode(gpu))
        yield gpu
        assert not gpu.driver.broken_rules, gpu.driver.broken_rules


def _detach_range_finalizers():
    """A range that outlives the emulation must not call the real driver, or the next emulation's."""
    for finalizer, info in list(weakref.finalize._registry.items()):
        if getattr(info.func, "__module__", None) == "sharding.memory":
            finalizer.detach()
