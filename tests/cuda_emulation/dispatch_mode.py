"""The op-level half of the emulation: checks the placement of each op's inputs, and tags its outputs."""

from functools import cache, partial

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from cuda_emulation import kernel_rules
from cuda_emulation.function_mode import FunctionMode
from cuda_emulation.state import CPU, set_state, thread_state
from cuda_emulation.tensors import get_device, is_on_gpu, list_tensors, tag_outputs

aten = torch.ops.aten

_PYTHON_OP_NAMESPACES = ("hotbunk", "transformers")


class DispatchMode(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # The wrapper costs time on every op, and nothing is compiled.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor's shape propagation.
            return op(*args, **kwargs)
        if any(cls is not Tensor and cls.__name__ != "Parameter" for cls in types):
            return NotImplemented  # DTensor unwraps itself, and its local ops are dispatched here again.
        if op.namespace in _PYTHON_OP_NAMESPACES:  # Their implementations must see the emulation.
            with self, FunctionMode(self._gpu), set_state(sees_cpu=False):
                kernel = torch.library.get_kernel(op, "CPU")
                return kernel.call_boxed(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        with DisableTorchFunction():
            if _is_composite(op):  # In inference mode these arrive undecomposed.
                with self:
                    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return self._run_op(op, args, kwargs)

    def _run_op(self, op, args, kwargs):
        if devices := _find_transfer_devices(op, args):
            return self._gpu.copy_across_devices(op, args, kwargs, *devices)
        tensors = list_tensors(args, list(kwargs.values()))
        if not tensors:
            device = thread_state.default_device
        elif any(map(is_on_gpu, tensors)):
            device = kernel_rules.check_placement(op, args, tensors)
        else:
            device = CPU
        if thread_state.explicit_device and "device" in kwargs:
            device = thread_state.explicit_device
        if device.type != "cuda":
            return op(*args, **kwargs)

        kernel_rules.check_support(op, args, tensors)
        for kind in kernel_rules.list_syncs(op, args, kwargs, self._gpu.capability):
            self._gpu.record_sync(kind)
        self._gpu.record_launch(op.name())
        kernel = _compute_histogram if op is aten.histc.default else op
        result = tag_outputs(kernel(*args, **kwargs), device)
        if thread_state.graph and not getattr(op, "is_view", False):
            # A capture copies the value of a host scalar, and only the address of a device tensor.
            args = tree_map_only(Tensor, lambda x: x if is_on_gpu(x) else x.clone(), args)
            thread_state.graph.record_launch(partial(kernel, *args, **kwargs), result)
        return result


@cache
def _is_composite(op):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def _find_transfer_devices(op, args):
    """(source, target) if `op` copies from one device to another, and otherwise None."""
    if op.overloadpacket is aten.copy_:
        source = get_device(args[1])
        target = get_device(args[0])
    elif op.overloadpacket is aten._to_copy:
        source = get_device(args[0])
        target = thread_state.explicit_device or source
    else:
        return None
    is_transfer = source and target and source != target and target.type != "meta"
    return (source, target) if is_transfer else None


def _compute_histogram(values, *args, **kwargs):
    """Only the CUDA kernel accepts integers."""
    floats = values if values.is_floating_point() else values.float()
    return aten.histc(floats, *args, **kwargs).to(values.dtype)
