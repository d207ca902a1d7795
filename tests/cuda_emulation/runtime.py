"""Replacements for `torch.cuda`: events, streams, graphs, generators and device queries."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._pytree import tree_leaves

from cuda_emulation.state import disable_emulation, set_state, thread_state
from cuda_emulation.tensors import resolve_device


class Event:
    gpu = None  # Set by `patch_runtime`, as in Stream and Graph.

    def __init__(self, *_, **__):
        self._copy_count = 0

    def record(self, stream=None):
        self._copy_count = self.gpu.issued_copy_count

    def synchronize(self):
        self.gpu.record_sync("event", self._copy_count)

    def wait(self, stream=None):
        pass


class Stream:
    """All streams are one queue, so an ordering between them always holds."""

    gpu = None
    stream_id = 0
    device_index = 0
    device_type = 1

    def __init__(self, *_, **__):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        self.gpu.record_sync("stream")

    def is_capturing(self):
        return thread_state.graph is not None

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass


class Graph:
    """Replays the recorded launches on the recorded tensors, and none of the Python code."""

    gpu = None

    def __init__(self):
        self._launches = []

    def record_launch(self, launch, outputs=None):
        self._launches.append((launch, tree_leaves(outputs)))

    def replay(self):
        self.gpu.replay_count += 1
        self.gpu.driver.busy = True
        with disable_emulation():
            for launch, captured_outputs in self._launches:
                for captured, output in zip(captured_outputs, tree_leaves(launch()), strict=True):
                    if isinstance(output, torch.ScriptObject):  # gloo runs a collective on another thread.
                        dist.Work.unbox(output).wait()
                    elif isinstance(captured, Tensor) and captured.data_ptr() != output.data_ptr():
                        captured.copy_(output)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.emulated_device = resolve_device(device)
        return generator

    @property
    def device(self):
        return self.emulated_device


@contextmanager
def _capture_graph(gpu, graph, pool=None, stream=None, capture_error_mode="global"):
    gpu.synchronize()
    gpu.capture_count += 1
    with gpu.driver.capture(), set_state(graph=graph):
        yield


def patch_runtime(patch, gpu, memory_bytes):
    for cls in (Event, Stream, Graph):
        patch.setattr(cls, "gpu", gpu)
    for name, replacement in _make_cuda_functions(gpu, memory_bytes).items():
        patch.setattr(torch.cuda, name, replacement)
    patch.setattr(torch.accelerator, "current_stream", torch.cuda.current_stream)
    patch.setattr(torch, "Generator", Generator)
    patch.setattr(torch.UntypedStorage, "device", property(_get_storage_device), raising=False)
    # The default check also compares devices, from hooks that run inside ops and see the CPU.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    patch.setitem(checks, "default", lambda x: {"shape": x.shape, "dtype": x.dtype})
    patch.setattr(dist, "init_process_group", partial(_init_gloo_group, dist.init_process_group))
    wait = dist.Work.wait
    patch.setattr(dist.Work, "wait", lambda *args, **kwargs: _wait_for_gloo(wait, *args, **kwargs))


def _make_cuda_functions(gpu, memory_bytes):
    driver = gpu.driver
    stream = Stream()
    properties = SimpleNamespace(
        name="Emulated",
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=memory_bytes,
        multi_processor_count=2,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    return {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "current_device": lambda: driver._thread.device,
        "set_device": lambda device: setattr(driver._thread, "device", resolve_device(device).index),
        "device": lambda device: nullcontext() if device == -1 else driver._device(resolve_device(device)),
        "synchronize": gpu.synchronize,
        "set_sync_debug_mode": partial(setattr, gpu, "sync_debug_mode"),
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (memory_bytes - driver.used, memory_bytes),
        "max_memory_allocated": lambda device=None: 0,
        "max_memory_reserved": lambda device=None: 0,
        "get_device_capability": lambda device=None: gpu.capability,
        "get_device_name": lambda device=None: properties.name,
        "get_device_properties": lambda device=None: properties,
        "Stream": Stream,
        "Event": Event,
        "stream": nullcontext,
        "current_stream": lambda device=None: stream,
        "CUDAGraph": Graph,
        "graph": partial(_capture_graph, gpu),
        "graph_pool_handle": object,
        "is_current_stream_capturing": stream.is_capturing,
    }


def _get_storage_device(storage):
    real_device = torch._C.StorageBase.device.__get__(storage)
    return real_device if thread_state.sees_cpu else vars(storage).get("emulated_device", real_device)


def _wait_for_gloo(wait, *args, **kwargs):
    """gloo's reduce-scatter ends with a copy from a host buffer, which NCCL does not have."""
    with disable_emulation():
        return wait(*args, **kwargs)


def _init_gloo_group(init_process_group, backend, **options):
    return init_process_group("gloo", **options)
