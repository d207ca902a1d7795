"""The emulated GPU: host syncs, asynchronous copies, pinned memory and launch counts."""

import math
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from cuda_emulation.state import CPU, disable_emulation, find_call_site, thread_state
from cuda_emulation.tensors import get_storage, is_on_gpu, is_pinned, resolve_device, tag_outputs

POISON_BYTE = 0x7F


class HostSync(NamedTuple):
    kind: str
    call_site: str


class _PendingCopy(NamedTuple):
    sequence_number: int
    complete: Callable[[], None]


class EmulatedGpu:
    def __init__(self, driver, capability):
        self.driver = driver
        self.capability = capability
        self.syncs = []  # Every HostSync, in order.
        self.launch_counts = Counter()  # By the name of the op or Triton kernel.
        self.pinned_allocations = []  # The requested bytes of each.
        self.issued_copy_count = 0
        self.capture_count = 0
        self.replay_count = 0
        self.overlapped_wait_count = 0  # Waits for an event that left later copies in flight.
        self.sync_debug_mode = "default"
        self._pending_copies = deque()

    def record_launch(self, name):
        self.launch_counts[name] += 1
        self.driver.busy = True

    def record_sync(self, kind, copy_count=math.inf):
        """Count a host wait, and complete the first `copy_count` asynchronous copies."""
        if thread_state.graph:
            raise RuntimeError(f"operation not permitted when stream is capturing: {kind}")
        if self.sync_debug_mode == "error" and kind != "event":
            raise RuntimeError(f"called a synchronizing CUDA operation: {kind}")
        self.syncs.append(HostSync(kind, find_call_site()))
        with disable_emulation():
            while self._pending_copies and self._pending_copies[0].sequence_number <= copy_count:
                self._pending_copies.popleft().complete()
        if self._pending_copies:
            self.overlapped_wait_count += 1

    def synchronize(self, device=None):
        self.record_sync("synchronize")
        with self.driver._device(resolve_device(device or "cuda")):
            self.driver._synchronize()

    def pin_tensor(self, tensor):
        if is_on_gpu(tensor):
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        if is_pinned(tensor):
            return tensor
        pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
        self._mark_pinned(get_storage(pinned))
        return pinned

    def copy_across_devices(self, op, args, kwargs, source, target):
        """Run `copy_` or `_to_copy`. It is asynchronous only with `non_blocking` and pinned host memory."""
        if op.overloadpacket is torch.ops.aten.copy_:
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
            host_tensor = args[1] if source == CPU else args[0]
        else:
            non_blocking = kwargs.get("non_blocking", False)
            host_tensor = args[0] if source == CPU else None  # torch allocates a pinned result.
        is_pageable = host_tensor is not None and not is_pinned(host_tensor)
        if not non_blocking or is_pageable or thread_state.graph:
            self.record_sync("blocking upload" if source == CPU else "blocking download")
            return tag_outputs(op(*args, **kwargs), target)

        result = tag_outputs(op(*args, **kwargs), target)
        if host_tensor is None:
            host_tensor = result
            self._mark_pinned(get_storage(result))
        storage = get_storage(host_tensor)
        with disable_emulation():
            snapshot = storage.clone()
            if source == CPU:
                complete = partial(_require_unchanged, storage, snapshot)
            else:  # The host reads poison until it has waited for the copy.
                storage.fill_(POISON_BYTE)
                complete = partial(storage.copy_, snapshot)
        self.issued_copy_count += 1
        self._pending_copies.append(_PendingCopy(self.issued_copy_count, complete))
        return result

    def _mark_pinned(self, storage):
        storage.emulated_pinned = True
        self.pinned_allocations.append(storage.nbytes())


def _require_unchanged(storage, snapshot):
    current_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
    original_bytes = torch.empty(0, dtype=torch.uint8).set_(snapshot)
    if not torch.equal(current_bytes, original_bytes):
        raise RuntimeError("A pinned buffer was modified while a non_blocking upload from it was in flight")
