"""The emulation's thread-local state, and the product line that a thread is executing."""

import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import torch
from torch._C import DisableTorchFunction
from torch.utils._python_dispatch import _disable_current_modes

CPU = torch.device("cpu")

_ROOT = f"{Path(__file__).resolve().parents[2]}/"
_PRODUCT_DIRECTORIES = tuple(f"{_ROOT}{name}/" for name in ("algorithms", "rollout", "sharding", "trainer"))


class _ThreadState(threading.local):
    explicit_device = None  # The `device=` argument of the Python call in progress.
    default_device = CPU  # For factories that C++ calls with the options of a device tensor.
    sees_cpu = False  # True inside torch's own implementation of a call.
    graph = None  # The graph that is being captured.
    backward_call_site = None  # Set only on the autograd thread.


thread_state = _ThreadState()


@contextmanager
def set_state(**values):
    previous = {name: getattr(thread_state, name) for name in values}
    vars(thread_state).update(values)
    try:
        yield
    finally:
        vars(thread_state).update(previous)


@contextmanager
def disable_emulation():
    with DisableTorchFunction(), _disable_current_modes(), set_state(sees_cpu=True):
        yield


def find_call_site():
    """The innermost product frame, as `path:line`."""
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if path.startswith(_PRODUCT_DIRECTORIES):
            return f"{path.removeprefix(_ROOT)}:{frame.f_lineno}"
        frame = frame.f_back
    return thread_state.backward_call_site or "outside the product"
