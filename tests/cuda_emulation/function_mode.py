"""The Python-level half of the emulation: translates `device=` arguments, and answers `.device`."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cuda_emulation.state import CPU, set_state, thread_state
from cuda_emulation.tensors import (
    get_device,
    is_on_gpu,
    is_pinned,
    list_tensors,
    require_one_device,
    resolve_device,
    tag_outputs,
)


class FunctionMode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self._get_attribute(func, *args)
        if name == "__set__" and func.__self__.__name__ == "grad" and args[1] is not None:
            require_one_device("grad assignment", args)
        tensors = list_tensors(args, list(kwargs.values()))
        input_device = next((get_device(tensor) for tensor in tensors if is_on_gpu(tensor)), CPU)
        with set_state(default_device=input_device, explicit_device=None, sees_cpu=True):
            return self._call_function(func, name, args, kwargs, input_device)

    def _get_attribute(self, func, tensor, *rest):
        name = getattr(func.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and is_on_gpu(tensor):
            return {"device": get_device(tensor), "is_cuda": True, "is_cpu": False}[name]
        return func(tensor, *rest)

    def _call_function(self, func, name, args, kwargs, input_device):
        if name in ("numpy", "__array__", "__dlpack__") and input_device != CPU:
            if not kwargs.get("force"):
                raise TypeError(f"can't convert {input_device} device type tensor to numpy")
            self._gpu.record_sync("blocking download")
        if name == "tolist" and input_device != CPU:
            self._gpu.record_sync("tolist")
        if name == "pin_memory":
            return self._gpu.pin_tensor(args[0])
        if name == "is_pinned":
            return is_pinned(args[0])
        if name == "record_stream":
            return None
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self._convert_tensor(name, args, kwargs)
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            return self._construct_tensor(func, name, args, kwargs)
        if kwargs.get("device") is not None:
            device = resolve_device(kwargs["device"])
            thread_state.explicit_device = device
            kwargs["device"] = CPU if device.type == "cuda" else device
        if generator := kwargs.get("generator"):
            expected = thread_state.explicit_device or input_device
            if generator.device.type != expected.type:
                raise RuntimeError(f"Expected a '{expected.type}' generator but found '{generator.device}'")
        if kwargs.pop("pin_memory", False):
            return self._gpu.pin_tensor(func(*args, **kwargs))
        return func(*args, **kwargs)

    def _convert_tensor(self, name, args, kwargs):
        tensor, *rest = args
        if not rest and name in ("cpu", "cuda"):
            rest = [name]
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*rest, **kwargs)
        if rest and isinstance(rest[0], Tensor):
            device = get_device(rest[0]) or device
        options = {"dtype": dtype, "non_blocking": non_blocking, "copy": copy}
        if memory_format:
            options["memory_format"] = memory_format
        if device is not None:
            device = resolve_device(device)
            thread_state.explicit_device = device
            options["device"] = CPU if device.type == "cuda" else device
            options["copy"] |= device.type != "meta" and device != get_device(tensor)
        return tensor.to(**options)

    def _construct_tensor(self, func, name, args, kwargs):
        data_index = 1 if name == "new_tensor" else 0
        data = args[data_index] if args else kwargs["data"]
        device = kwargs.pop("device", None)
        if type(data).__name__ == "CudaRange":
            return tag_outputs(self._gpu.driver._as_tensor(data, device), device)
        if name == "new_tensor" or isinstance(data, Tensor):
            device = device or get_device(args[0])
        if device is None:
            return func(*args, **kwargs)
        device = resolve_device(device)
        if device.type == "meta":
            return func(*args, **kwargs, device=device)
        requires_grad = kwargs.pop("requires_grad", False)
        thread_state.default_device = CPU
        result = self._convert_tensor("to", (func(*args, **kwargs), device), {})
        return result.requires_grad_() if requires_grad else result
