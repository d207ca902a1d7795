"""What differs by hardware. The modules that need Triton are imported only where it runs."""

from torch import Tensor

from sharding.hardware import uses_numba

CPU_LOGITS = 64  # That `cpu_logits` takes at a time.
# For every Triton launch. Triton 3.10 stops fusing a multiply and an add by default.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


def uses_cpu_logits(logits: Tensor) -> bool:
    return uses_numba(logits) and logits.shape[1] >= CPU_LOGITS
