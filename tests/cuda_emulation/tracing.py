"""Records the host syncs of each engine step and each micro-batch while the product runs."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
from transformers.integrations import moe

from cuda_emulation.install import HOPPER, emulate_cuda
from rollout.engine import Engine
from rollout.runner import Runner
from trainer.learner.network import Network


@dataclass
class Trace:
    """What one rank did. A list of calls has one entry for each call: the `HostSync`s inside it."""

    # Calls that captured a graph are left out, because a capture synchronizes the device.
    engine_steps: list = field(default_factory=list)  # Schedule, launch, wait and commit, on the leader.
    engine_forwards: list = field(default_factory=list)  # The launch alone, on every rank.
    micro_batches: list = field(default_factory=list)  # Upload, forward, loss and backward.
    mini_batches: list = field(default_factory=list)  # The loop over micro-batches.
    launch_counts: Counter = field(default_factory=Counter)
    pinned_allocations: list = field(default_factory=list)
    capture_count: int = 0
    replay_count: int = 0
    overlapped_wait_count: int = 0


@contextmanager
def trace_cuda(kernels="auto", capability=HOPPER):
    """Emulate CUDA with HOTBUNK_KERNELS=`kernels`. The trace is complete on exit."""
    trace = Trace()
    with pytest.MonkeyPatch.context() as patch, emulate_cuda(capability) as gpu:
        patch.setenv("HOTBUNK_KERNELS", kernels)
        # Measuring it takes eight matmuls of 4,096 x 4,096.
        patch.setattr("trainer.metrics.matrix_rate", lambda device, dtype: 1e15)
        # For tiny experts transformers would select a batched matmul, and never the grouped one.
        patch.setattr(moe, "get_best_experts_implementation", lambda *_: "grouped_mm", raising=False)
        _record_syncs(patch, gpu, Engine, "_step", trace.engine_steps)
        _record_syncs(patch, gpu, Runner, "run", trace.engine_forwards)
        _record_syncs(patch, gpu, Network, "_pass", trace.micro_batches)
        _record_syncs(patch, gpu, Network, "_run", trace.mini_batches)
        yield trace
        trace.launch_counts = gpu.launch_counts
        trace.pinned_allocations = gpu.pinned_allocations
        trace.capture_count = gpu.capture_count
        trace.replay_count = gpu.replay_count
        trace.overlapped_wait_count = gpu.overlapped_wait_count


def list_triton_kernels(trace):
    return {name.removeprefix("triton::") for name in trace.launch_counts if name.startswith("triton::")}


def assert_engine_path(trace, *, uses_triton, uses_graphs):
    kernels = list_triton_kernels(trace)
    if uses_triton:
        assert {"write_kv", "attend_tiles", "merge_parts"} <= kernels
        if trace.engine_steps:  # Only the leader of a replica samples.
            assert {"_weigh_branches", "_descend"} <= kernels
    else:
        assert not kernels
    if uses_graphs:  # Some graph is replayed for a later step than the one that captured it.
        assert trace.replay_count > trace.capture_count > 0
    else:
        assert trace.replay_count == 0


def assert_syncs(calls, expected_counts, ignored_kinds=()):
    """Each of the `calls` has exactly the `expected_counts` of host syncs, by kind."""
    assert calls, "No call was recorded"
    for syncs in calls:
        counts = Counter(sync.kind for sync in syncs if sync.kind not in ignored_kinds)
        assert counts == expected_counts, f"Expected the host syncs {expected_counts}, but found {syncs}"


def _record_syncs(patch, gpu, cls, method_name, calls):
    method = getattr(cls, method_name)

    def call_method(*args, **kwargs):
        start = len(gpu.syncs)
        capture_count = gpu.capture_count
        result = method(*args, **kwargs)
        if gpu.capture_count == capture_count and result is not False:  # An idle engine step returns False.
            calls.append(gpu.syncs[start:])
        return result

    patch.setattr(cls, method_name, call_method)
