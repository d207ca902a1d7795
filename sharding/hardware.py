"""What this machine offers: a device, its fastest float type, and memory."""

import ctypes
import os
import platform
import shutil
import sysconfig
import timeit
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from sharding.errors import UserError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve `auto` and `cuda` to this process's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"Unknown device {name!r}. Choose auto, cuda or cpu.") from None
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if device.type != "cuda" or index >= torch.cuda.device_count():
        raise UserError(
            f"Device {device.type}:{index} is not available: torch sees {torch.cuda.device_count()} "
            "CUDA GPUs. Start no more processes than there are GPUs, or set the device to cpu."
        )
    return torch.device("cuda", index)


def pick_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """Resolve `auto`. Emulated bf16 is ten times slower than fp32, so only real instructions count."""
    if isinstance(name, torch.dtype):
        return name
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise UserError(f"Unknown dtype {name!r}. Choose auto, {', '.join(DTYPES)}.")
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def uses_triton(device: torch.device) -> bool:
    """Triton supports GPUs from Ampere on, given a C compiler. On a CPU it needs TRITON_INTERPRET=1."""
    if (choice := _chosen_kernels()) != "auto" or device.type != "cuda":
        return choice == "triton"
    return torch.cuda.get_device_capability(device)[0] >= 8 and _has_triton()


def uses_numba(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.bfloat16, torch.float32) and _chosen_kernels() == "auto"


def _chosen_kernels() -> str:
    choice = os.environ.get("HOTBUNK_KERNELS", "auto")
    if choice not in ("auto", "triton", "torch"):
        raise UserError(f"HOTBUNK_KERNELS is {choice!r}. Set it to auto, triton or torch.")
    return choice


@cache
def _has_triton() -> bool:
    found = find_spec("triton") and can_build(os.environ.get("CC", "gcc"), "clang")
    if not found:
        warnings.warn(
            "Slow torch kernels are in use. For fast ones, install triton, gcc and python3-dev.", stacklevel=1
        )
    return bool(found)


def can_build(*compilers: str) -> bool:
    """Whether one of them is there, with the headers that a Python extension needs."""
    headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    return any(map(shutil.which, compilers)) and headers.exists()


def staged(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Host `values` in a form that `device` can copy from with `non_blocking=True`.

    For a GPU that is a pinned copy of its own. torch's allocator of pinned memory does not hand
    such a buffer out again until every copy from it has ended.
    """
    tensor = torch.as_tensor(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Host `values` on `device`, without waiting for the work that it has queued."""
    return staged(values, device).to(device, non_blocking=True)


def download(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Start copying to the host. The result waits for these copies alone, and gives them as lists."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    device = tensors[0].device
    copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def arrival() -> list[Any]:
        if copied:
            copied.synchronize()
        return [copy.tolist() for copy in copies]

    return arrival


def memory_bytes(device: torch.device) -> tuple[int, int]:
    """The (free, total) bytes of this process's device. CPU ranks share the host equally."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    host = psutil.virtual_memory()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    total = min(host.total, _container_limit() or host.total) // ranks
    return max(0, min(host.available // ranks, total - psutil.Process().memory_info().rss)), total


def _container_limit() -> int | None:
    path = Path("/sys/fs/cgroup/memory.max")
    limit = path.read_text().strip() if path.exists() else "max"
    return None if limit == "max" else int(limit)


def round_down(size: float) -> int:
    """Keep two significant bits, so that a plan does not follow small changes in free memory."""
    whole = max(0, int(size))
    shift = max(0, whole.bit_length() - 2)
    return whole >> shift << shift


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of a large matrix product, as the best of a few tries."""
    side = 4096 if device.type == "cuda" else 512
    x = torch.ones(side, side, device=device, dtype=dtype)

    def multiply() -> None:
        torch.nn.functional.linear(x, x)
        synchronize(device)

    return 2 * side**3 / min(timeit.repeat(multiply, number=1, repeat=8))


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's GPU allocator has an error class. The CPU's, the driver and cuBLAS have none."""
    signs = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(s in str(error) for s in signs)


def release_cached_memory(device: torch.device) -> None:
    """Return torch's idle GPU blocks to the driver, which is where a waking region asks."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


def bound_kernel_caches() -> None:
    """oneDNN and torch each keep 1,024 shapes of product, at up to megabytes each. Few shapes come twice."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")  # Read at the first product.


def keep_freed_memory() -> None:
    """Make glibc reuse freed tensors. Its default unmaps each large one and faults the next in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max = -1, -2, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(top_pad, 64 << 20)
