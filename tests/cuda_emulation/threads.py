"""Extends the emulation to new threads, and runs the backward on a thread of its own, as CUDA does."""

import threading

import torch

from cuda_emulation.dispatch_mode import DispatchMode
from cuda_emulation.function_mode import FunctionMode
from cuda_emulation.state import CPU, find_call_site, set_state, thread_state


def patch_threads(patch, gpu, autograd_executor):
    bootstrap = threading.Thread._bootstrap_inner
    run_backward = torch.autograd._engine_run_backward

    def bootstrap_with_modes(thread):
        with FunctionMode(gpu), DispatchMode(gpu):  # torch's modes are thread-local.
            bootstrap(thread)

    def run_on_device(device, call_site, *args, **kwargs):
        with torch.cuda.device(device), set_state(default_device=device, backward_call_site=call_site):
            return run_backward(*args, **kwargs)

    def dispatch_backward(*args, **kwargs):
        device = thread_state.default_device
        if thread_state.backward_call_site or device == CPU:
            with FunctionMode(gpu), set_state(sees_cpu=False):
                return run_backward(*args, **kwargs)
        return autograd_executor.submit(run_on_device, device, find_call_site(), *args, **kwargs).result()

    patch.setattr(threading.Thread, "_bootstrap_inner", bootstrap_with_modes)
    patch.setattr(torch.autograd, "_engine_run_backward", dispatch_backward)
