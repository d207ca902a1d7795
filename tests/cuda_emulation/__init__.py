"""Emulates CUDA's placement and synchronization rules on a CPU: `with emulate_cuda() as gpu: ...`.

A device tensor is a CPU tensor whose storage is tagged with a CUDA device, so C++ sees only the CPU.
The emulation cannot show real kernels, NCCL, races between streams, the allocator or compiled layers.

    install         emulate_cuda, which applies everything below
    state           thread-local state, and the call site of a host sync
    tensors         the device and pinned-memory tags of a storage
    function_mode   translates `device=` arguments, and answers `.device`
    dispatch_mode   checks the placement of each op's inputs, and tags its outputs
    gpu             host syncs, asynchronous copies and launch counts
    kernel_rules    which ops CUDA rejects, and which synchronize
    runtime         `torch.cuda`: events, streams, graphs and generators
    triton_launch   Triton kernels, in the interpreter
    threads         the emulation on new threads, and the autograd thread
    tracing         the host syncs of each engine step and micro-batch of the product
    cases           a training run under the emulation, compared with the CPU run
"""

from cuda_emulation.install import emulate_cuda

__all__ = ["emulate_cuda"]
