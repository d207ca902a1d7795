"""Which ops CUDA rejects, and which make the host wait for the device."""

from functools import cache

import torch

from cuda_emulation.tensors import is_on_gpu, list_tensors, require_one_device

aten = torch.ops.aten

_INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SYNCHRONIZING_OPS = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_scatter_backward,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}
# Other ops accept a 0-dim host tensor only if they are pointwise.
_HOST_SCALAR_OPS = _INDEXING_OPS | {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_}
_ATTENTION_OPS = {aten._flash_attention_backward, aten._scaled_dot_product_efficient_attention}
_FLOAT_ONLY_OPS = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}


def check_placement(op, args, tensors):
    """Return the device that `op` runs on, or raise if its inputs are on several."""
    packet = op.overloadpacket
    if packet in _INDEXING_OPS:
        if not is_on_gpu(args[0]) and any(map(is_on_gpu, list_tensors(args[1]))):
            raise RuntimeError("indices should be either on cpu or on the device of the indexed tensor")
        tensors = [args[0], *list_tensors(args[2:3])]
    if _accepts_host_scalars(op):
        output = args[0] if op._schema.is_mutable else None
        tensors = [x for x in tensors if x.ndim or is_on_gpu(x) or x is output]
    if packet in _ATTENTION_OPS:
        tensors = [x for x in tensors if x.ndim]
    return require_one_device(op.name(), tensors)


def check_support(op, args, tensors):
    """Raise if CUDA has no kernel for these inputs."""
    packet = op.overloadpacket
    if _lacks_cuda_kernel(op):
        raise NotImplementedError(f"{op.name()} has no CUDA kernel")
    if packet in _FLOAT_ONLY_OPS and not tensors[0].is_floating_point():
        raise NotImplementedError(f"{op.name()} is not implemented on CUDA for {tensors[0].dtype}")
    if packet in (aten._fused_adam_, aten._fused_adamw_):
        for group in zip(*args[:4], strict=True):
            if len({(x.dtype, x.shape, x.stride()) for x in group}) > 1:
                raise RuntimeError("params, grads and moments must have the same dtype and layout")
    if op.namespace == "c10d" and not all(x.is_contiguous() for x in tensors):
        raise ValueError(f"NCCL requires contiguous tensors in {op.name()}")


def list_syncs(op, args, kwargs, capability):
    """The kind of each host sync that `op` causes on a GPU of this compute capability."""
    packet = op.overloadpacket
    if packet in _INDEXING_OPS:
        return _list_indexing_syncs(packet, args)
    if packet is aten._grouped_mm:  # The fallback reads the group offsets on the host.
        synchronizes = capability[0] not in (9, 10) or args[0].dtype != torch.bfloat16
    elif op is aten.repeat_interleave.Tensor:
        synchronizes = kwargs.get("output_size") is None
    else:
        synchronizes = packet in _SYNCHRONIZING_OPS
    return [packet.__name__] if synchronizes else []


def _list_indexing_syncs(packet, args):
    indices = list_tensors(args[1])
    # torch turns `tensor[mask] = scalar` into masked_fill_.
    is_masked_fill = (
        packet is not aten.index and len(indices) == 1 and args[2].numel() == 1 and not is_on_gpu(args[2])
    )
    kinds = []
    for index in indices:
        if not is_on_gpu(index):
            kinds.append("host index")
        elif index.dtype == torch.bool and not is_masked_fill:
            kinds.append("boolean mask")
    return kinds


@cache
def _accepts_host_scalars(op):
    return op.overloadpacket in _HOST_SCALAR_OPS or torch.Tag.pointwise in op.tags or "_foreach_" in op.name()


@cache
def _lacks_cuda_kernel(op):
    if op.namespace != "aten" or "_for_cpu" in op.name():  # SDPA selects its CPU kernel under the emulation.
        return False
    return not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA")
