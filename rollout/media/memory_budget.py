"""Bounds the memory that all threads of a process use to decode and preprocess media."""

import ctypes
import platform
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD_BYTES = 128 << 20


class MemoryBudget:
    """A weighted semaphore. Threads acquire it in arrival order, so small items cannot starve a large one."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._condition = threading.Condition()
        self._reserved_bytes: dict[int, int] = {}  # By thread id.
        self._waiting_threads: deque[int] = deque()

    @contextmanager
    def reserve(self, byte_count: int) -> Iterator[None]:
        """Block until `byte_count` bytes are free. A request above the capacity runs alone.

        A nested call returns at once, so the outer one must include its bytes.
        """
        thread_id = threading.get_ident()
        if thread_id in self._reserved_bytes:
            yield
            return
        try:
            self._acquire(thread_id, min(byte_count, self._capacity_bytes))
            yield
        finally:
            if byte_count > _TRIM_THRESHOLD_BYTES:
                _release_freed_memory()
            with self._condition:
                self._reserved_bytes.pop(thread_id, None)
                self._condition.notify_all()

    def _acquire(self, thread_id: int, byte_count: int) -> None:
        def can_proceed() -> bool:
            free_bytes = self._capacity_bytes - sum(self._reserved_bytes.values())
            return self._waiting_threads[0] == thread_id and byte_count <= free_bytes

        with self._condition:
            self._waiting_threads.append(thread_id)
            try:
                self._condition.wait_for(can_proceed)
                self._reserved_bytes[thread_id] = byte_count
            finally:
                self._waiting_threads.remove(thread_id)
                self._condition.notify_all()


def _release_freed_memory() -> None:
    """glibc keeps freed memory in each thread's arena, so every thread would retain its own peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


DECODE_BUDGET = MemoryBudget(1 << 30)
