"""The emulation raises and synchronizes where CUDA does, and nowhere else."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cuda_emulation import emulate_cuda

VALUES = [0.0, 1.0, 2.0, 3.0]

# Each operation takes a host tensor and a device tensor, both of VALUES.
DEVICE_RESULTS = {
    "host scalar operand": lambda host, device: device * torch.tensor(2.0),
    "host index": lambda host, device: device[torch.tensor([1])],
    "slice": lambda host, device: device[1:],
    "new_zeros": lambda host, device: device.new_zeros(2),
    "new_tensor": lambda host, device: device.new_tensor([1]),
    "tensor": lambda host, device: torch.tensor([1], device="cuda"),
    "to a tensor": lambda host, device: host.to(device),
    "type_as": lambda host, device: host.type_as(device),
    "to a dtype": lambda host, device: device.to(torch.half),
}
HOST_RESULTS = {
    "cpu": lambda host, device: device.cpu(),
    "copy_": lambda host, device: torch.empty(4).copy_(device),
    "zeros_like": lambda host, device: torch.zeros_like(device, device="cpu"),
}
REJECTED_OPERATIONS = {
    "add": lambda host, device: host + device,
    "cat": lambda host, device: torch.cat((host, device)),
    "matmul": lambda host, device: host @ device,
    "where": lambda host, device: torch.where(host > 1, device, 0),
    "stack of scalars": lambda host, device: torch.stack((device.sum(), host.sum())),
    "write to a host scalar": lambda host, device: torch.zeros(()).add_(device.sum()),
    "device index": lambda host, device: host[device.long()],
    "index_select": lambda host, device: device.index_select(0, torch.tensor([0])),
    "embedding": lambda host, device: F.embedding(torch.tensor([0]), device[None]),
    "numpy": lambda host, device: device.numpy(),
    "asarray": lambda host, device: np.asarray(device),
    "pin_memory": lambda host, device: device.pin_memory(),
    "integer matmul": lambda host, device: device.long() @ device.long(),
    "host generator": lambda host, device: torch.rand(2, device="cuda", generator=torch.Generator()),
    "host generator in place": lambda host, device: device.random_(3, generator=torch.Generator()),
    "device generator": lambda host, device: torch.rand(2, generator=torch.Generator("cuda")),
}
SYNCHRONIZING_OPERATIONS = {
    "item": lambda host, device: device[0].item(),
    "bool": lambda host, device: bool(device[0]),
    "float": lambda host, device: float(device[0]),
    "tolist": lambda host, device: device.tolist(),
    "nonzero": lambda host, device: device.nonzero(),
    "boolean mask": lambda host, device: device[device > 1],
    "host index": lambda host, device: device[host.long()],
    "repeat_interleave": lambda host, device: device.repeat_interleave(device.long()),
    "blocking download": lambda host, device: device.cpu(),
    "blocking upload": lambda host, device: host.pin_memory().to("cuda"),
    "upload of pageable memory": lambda host, device: host.to("cuda", non_blocking=True),
    "download to pageable memory": lambda host, device: host.copy_(device, non_blocking=True),
}
ASYNCHRONOUS_OPERATIONS = {
    "reduction": lambda host, device: device.sum(),
    "device index": lambda host, device: device[device.long()],
    "repeat_interleave": lambda host, device: device.repeat_interleave(device.long(), output_size=6),
    "upload": lambda host, device: host.pin_memory().to("cuda", non_blocking=True),
    "download": lambda host, device: device.to("cpu", non_blocking=True),
}


def parametrize_operations(operations):
    return pytest.mark.parametrize("operation", operations.values(), ids=operations)


@pytest.fixture
def gpu():
    with emulate_cuda() as gpu:
        yield gpu


@pytest.fixture(params=[torch.no_grad, torch.inference_mode], ids=["no_grad", "inference_mode"])
def operands(request, gpu):
    """Composite ops reach the emulation undecomposed only in inference mode."""
    with request.param():
        host = torch.tensor(VALUES)
        device = host.to("cuda")
        gpu.syncs.clear()
        yield host, device


def test_an_upload_is_a_copy_that_reports_its_device(operands):
    host, device = operands
    assert host.is_cpu
    assert device.is_cuda
    assert not device.is_cpu
    assert device.device == torch.device("cuda", 0)
    assert device.untyped_storage().device.type == "cuda"
    assert device.data_ptr() != host.data_ptr()
    assert device.cpu().data_ptr() != device.data_ptr()
    assert device.to("cuda") is device


@parametrize_operations(DEVICE_RESULTS)
def test_the_result_is_on_the_device(operands, operation):
    assert operation(*operands).is_cuda


@parametrize_operations(HOST_RESULTS)
def test_the_result_is_on_the_host(operands, operation):
    assert operation(*operands).is_cpu


@parametrize_operations(REJECTED_OPERATIONS)
def test_the_operation_is_rejected(operands, operation):
    with pytest.raises((RuntimeError, TypeError), match="(?i)cuda|device"):
        operation(*operands)


@parametrize_operations(SYNCHRONIZING_OPERATIONS)
def test_the_operation_is_one_host_sync(gpu, operands, operation):
    operation(*operands)
    assert len(gpu.syncs) == 1


@parametrize_operations(ASYNCHRONOUS_OPERATIONS)
def test_the_operation_is_no_host_sync(gpu, operands, operation):
    operation(*operands)
    assert gpu.syncs == []


def test_a_download_is_invalid_until_a_later_event_is_awaited(operands):
    _, device = operands
    first = device.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    second = device.to("cpu", non_blocking=True)
    assert first.tolist() != VALUES
    event.synchronize()
    assert first.tolist() == VALUES
    assert second.tolist() != VALUES


def test_a_pinned_buffer_must_not_change_during_its_upload(gpu):
    pinned = torch.tensor(VALUES).pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="pinned buffer was modified"):
        torch.cuda.synchronize()


def test_a_graph_reads_device_tensors_again_but_not_host_values(operands):
    _, device = operands
    scale = torch.tensor(2.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = device * scale
    device.fill_(3)
    scale.fill_(5)
    graph.replay()
    assert output.tolist() == [6.0] * 4


def test_a_host_sync_is_rejected_during_a_capture(operands):
    _, device = operands
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="capturing"):
        device.tolist()


def test_gradients_are_on_the_device(gpu):
    weight = torch.ones(3, 4, device="cuda", requires_grad=True)
    weight[1:].softmax(1)[0, 0].backward()
    assert weight.grad.is_cuda


def test_the_rules_apply_on_new_threads(operands):
    with ThreadPoolExecutor(1) as executor, pytest.raises(RuntimeError, match="same device"):
        executor.submit(torch.add, *operands).result()


def test_torch_is_restored_on_exit():
    with emulate_cuda():
        assert torch.cuda.is_available()
    assert not torch.cuda.is_available()
    assert torch.zeros(1).untyped_storage().device.type == "cpu"
