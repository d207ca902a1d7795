"""The tags that mark a storage as device memory or as pinned host memory."""

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from cuda_emulation.state import CPU


def get_storage(tensor):
    with DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        return None if tensor.is_mkldnn or tensor.is_meta else tensor.untyped_storage()


def get_device(tensor):
    """The emulated device, or None for a meta tensor."""
    with DisableTorchFunction():
        if tensor.is_meta:
            return None
    return getattr(get_storage(tensor), "emulated_device", CPU)


def is_on_gpu(tensor):
    device = get_device(tensor)
    return device is not None and device is not CPU


def is_pinned(tensor):
    return getattr(get_storage(tensor), "emulated_pinned", False)


def list_tensors(*values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += list_tensors(*value)
    return tensors


def tag_outputs(outputs, device):
    if device != CPU:
        for tensor in list_tensors(outputs):
            if (storage := get_storage(tensor)) is not None:
                storage.emulated_device = device
    return outputs


def resolve_device(device):
    """Convert any `device=` argument to a `torch.device`, with an index if it is a GPU."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return CPU if device.type == "cpu" else device
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def require_one_device(op_name, tensors):
    devices = {get_device(tensor) for tensor in tensors} - {None}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device in {op_name}, but found {devices}")
    return next(iter(devices), CPU)
