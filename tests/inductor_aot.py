"""Runs `torch.compile` for an H100 on a machine without a GPU.

    def run_layer(width):  # At the top level of a test module.
        with emulate_h100() as graph_calls:
            compiled_function(torch.empty(8, width, device="cuda"))
        return graph_calls

    graph_calls = call_in_subprocess(run_layer, 128)

Tensors are fake: they have a shape, a dtype and a device, but no data. Dynamo, AOTAutograd and Inductor run
as on a GPU, and Triton compiles every autotuning candidate to a cubin. The generated wrapper runs too, and
its operators and kernel launches are recorded. No kernel is loaded, benchmarked or executed.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.output_code import CompiledFxGraph
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
H100_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)

# The C++ autograd engine queries the CUDA driver for its streams, even for fake tensors. Python cannot patch
# that, so this library is preloaded. With no accelerator, the engine skips its stream handling.
NO_ACCELERATOR_SOURCE = """
#include <cstdint>
#include <optional>
namespace c10 { enum class DeviceType : int8_t; }
namespace at::accelerator {
std::optional<c10::DeviceType> getAccelerator(bool) { return std::nullopt; }
bool isAccelerator(c10::DeviceType) { return false; }
}
"""


@dataclass(frozen=True)
class Binary:
    """One autotuning candidate of a kernel, compiled."""

    architecture: str
    cubin_bytes: int
    shared_bytes: int
    grid: tuple[int, int, int]


@dataclass(frozen=True)
class KernelLaunch:
    name: str
    size_hints: dict[str, int]
    argument_devices: set[str]
    binaries: list[Binary]


@dataclass(frozen=True)
class OperatorCall:
    name: str
    input_devices: list[str]  # The device type of each tensor argument, in order.
    output_devices: list[str]


@dataclass
class GraphCall:
    """One execution of a wrapper that Inductor generated."""

    is_backward: bool
    source: str = field(repr=False)
    operators: list[OperatorCall] = field(default_factory=list)
    launches: list[KernelLaunch] = field(default_factory=list)


def call_in_subprocess(function, *arguments):
    """Return `function(*arguments)` from a process in which it may call `emulate_h100`."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        library_path = directory / "no_accelerator.so"
        build_command = ["g++", "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", library_path]
        subprocess.run(build_command, input=NO_ACCELERATOR_SOURCE, text=True, check=True)
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment |= {
            "LD_PRELOAD": f"{library_path} {os.environ.get('LD_PRELOAD', '')}",
            "CUDA_VISIBLE_DEVICES": "",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A compile worker would not have the patches.
            "TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor"),
            "TRITON_CACHE_DIR": str(directory / "triton"),
            "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # It keeps no `CompiledKernel` to inspect.
            # `compiler.works_on` requires no C++ compiler for a GPU, so Inductor must not need one.
            "CXX": "/bin/false",
        }
        pickle_path = directory / "call.pickle"
        pickle_path.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, __file__, pickle_path]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-6000:]
        return pickle.loads(pickle_path.read_bytes())


@contextmanager
def emulate_h100():
    """Yield a list that receives a `GraphCall` for each execution of a compiled graph."""
    graph_calls = []
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    patches = [*make_device_patches(), make_size_hint_patch(fake_mode), *make_recording_patches(graph_calls)]
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(fake_mode)
        yield graph_calls


def make_size_hint_patch(fake_mode):
    """Dynamo ignores `hint_override` on a fake input, so describe the tensors of `fake_mode` as real ones."""
    describe_tensor = MetaTensorDescriber.describe_tensor

    def describe_as_real(describer, tensor, **options):
        description = describe_tensor(describer, tensor, **options)
        return replace(description, fake_mode=None) if description.fake_mode is fake_mode else description

    return MetaTensorDescriber, "describe_tensor", describe_as_real


def make_device_patches():
    """Return (owner, attribute name, replacement) for everything that would call the CUDA driver."""
    import triton
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    fold_constants = UniformValueConstantFolder.run

    def get_properties(device=None):
        return H100_PROPERTIES

    def fold_constants_on_cpu(constant_folder):
        with AllocateOnCpu():  # This pass computes with real one-element tensors.
            return fold_constants(constant_folder)

    def allocate_strided(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device=DEVICE)

    def reinterpret_tensor(tensor, size, stride, offset=0):
        return tensor.as_strided(size, stride, tensor.storage_offset() + offset)

    return [
        (triton.runtime.driver, "_active", driver),
        (triton_helpers, "set_driver_to_gpu", lambda: None),
        (torch.cuda, "_lazy_init", lambda: None),
        (torch.cuda, "get_device_properties", get_properties),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "set_device", lambda device: None),
        (torch.cuda, "_exchange_device", lambda device: 0),
        (torch.cuda, "_maybe_exchange_device", lambda device: 0),
        (torch._C, "_cuda_getCurrentRawStream", lambda device: 0),
        (torch._C._dynamo.guards, "_empty_strided_cuda", allocate_strided),
        (torch._C._dynamo.guards, "_reinterpret_tensor", reinterpret_tensor),
        (CudaInterface, "is_available", staticmethod(lambda: True)),
        (CudaInterface, "is_bf16_supported", staticmethod(lambda including_emulation=True: True)),
        (CudaInterface, "device_count", staticmethod(lambda: 1)),
        (CudaInterface, "current_device", staticmethod(lambda: 0)),
        (CudaInterface, "get_device_properties", staticmethod(get_properties)),
        (CudaInterface.Worker, "get_device_properties", staticmethod(get_properties)),
        (UniformValueConstantFolder, "run", fold_constants_on_cpu),
        (CachingAutotuner, "_make_launchers", lambda autotuner: None),  # It loads the cubins.
    ]


def make_recording_patches(graph_calls):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    call_graph = CompiledFxGraph.__call__

    def record_graph_call(graph, inputs):
        graph_call = GraphCall(is_backward=graph.fx_kwargs["is_backward"], source=graph.source_code)
        graph_calls.append(graph_call)
        with OperatorRecorder(graph_call.operators):
            return call_graph(graph, inputs)

    def record_launch(autotuner, *arguments, stream):
        graph_calls[-1].launches.append(describe_launch(autotuner, arguments))

    return [(CompiledFxGraph, "__call__", record_graph_call), (CachingAutotuner, "run", record_launch)]


def describe_launch(autotuner, arguments):
    binaries = []
    for result in autotuner.compile_results:
        _, grid = autotuner._interpret_args_grid(arguments, result.config)
        kernel = result.kernel
        binaries.append(
            Binary(
                architecture=kernel.metadata.arch,
                cubin_bytes=len(kernel.asm["cubin"]),
                shared_bytes=kernel.metadata.shared,
                grid=grid,
            )
        )
    return KernelLaunch(
        name=autotuner.inductor_meta["kernel_name"],
        size_hints=autotuner.size_hints,
        argument_devices=set(get_device_types(arguments)),
        binaries=binaries,
    )


def get_device_types(values):
    return [leaf.device.type for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is not torch.ops.prim.device.default:  # How a fake tensor reports its device.
            self.operators.append(
                OperatorCall(
                    name=str(operator.overloadpacket),
                    input_devices=get_device_types((args, kwargs)),
                    output_devices=get_device_types(result),
                )
            )
        return result


class AllocateOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        return function(*args, **kwargs)


if __name__ == "__main__":
    pickle_path = Path(sys.argv[1])
    function, arguments = pickle.loads(pickle_path.read_bytes())
    pickle_path.write_bytes(pickle.dumps(function(*arguments)))
