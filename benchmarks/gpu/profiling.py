"""Kernel-level profiles for the report."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from gpu.bench import Bench, append_result
from sharding.hardware import synchronize

_MAX_KERNEL_COUNT = 30


@contextmanager
def record_profile(bench: Bench, name: str, repeat_count: int = 1) -> Iterator[None]:
    """Profile the block, and save its slowest kernels under `name`. On a CPU, aten ops are the kernels.

    Times and call counts are divided by `repeat_count`, the number of repetitions inside the block.
    """
    is_gpu = bench.device.type == "cuda"
    synchronize(bench.device)
    with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as profiler:
        start = time.perf_counter()
        yield
        synchronize(bench.device)
        wall_seconds = time.perf_counter() - start
    kernels = [
        {
            "name": event.key,
            "calls": event.count / repeat_count,
            "ms": (event.self_device_time_total if is_gpu else event.self_cpu_time_total)
            / 1e3
            / repeat_count,
        }
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if is_gpu else DeviceType.CPU)
    ]
    kernels.sort(key=lambda kernel: kernel["ms"], reverse=True)
    summary = {
        "wall_ms": 1e3 * wall_seconds / repeat_count,
        "kernel_ms": sum(kernel["ms"] for kernel in kernels),
        "kernels": kernels[:_MAX_KERNEL_COUNT],
    }
    append_result(bench.folder, "profiles", name, summary)
