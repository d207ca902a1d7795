"""Sleeping GPU memory: against a strict fake of the driver, and on a real GPU where there is one."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cuda.bindings.driver import CUresult
from fake_cuda import GPU, GRANULE, FakeCuda, is_readable
from ranks import on_ranks
from test_engine import PARAMS, PROMPTS, assert_matches, disturb, start
from tiny import load_plain

from sharding.errors import UserError
from sharding.memory import allocate_region

GIB = 1 << 30
RESERVE = ["cuMemGetAllocationGranularity", "cuMemAddressReserve"]
MAP = ["cuMemCreate", "cuMemMap", "cuMemSetAccess"]
UNMAP = ["cuMemUnmap", "cuMemRelease"]
FULL, INVALID = CUresult.CUDA_ERROR_OUT_OF_MEMORY, CUresult.CUDA_ERROR_INVALID_VALUE


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda(monkeypatch)
    yield fake
    if fake.reservations:
        gc.collect()
    assert (fake.broken_rules, fake.reservations, fake.used) == ([], {}, 0)


def readable_granules(region):
    return [is_readable(region.data.data_ptr() + at) for at in range(0, len(region.data), GRANULE)]


def on_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(action).result()


@pytest.mark.parametrize(("size", "granules"), [(1, 1), (2 * GRANULE, 2), (2 * GRANULE + 1, 3)])
def test_a_region_reserves_once_and_comes_back_at_the_same_address(cuda, size, granules):
    region = allocate_region(size, GPU)
    assert (cuda.take_calls(), len(region.data)) == (RESERVE + MAP, size)
    last = region.data[-1:]
    for value in (1, 2):
        last.fill_(value)
        cuda.busy = True
        region.release()
        region.release()
        assert (cuda.take_calls(), cuda.used, any(readable_granules(region))) == (UNMAP, 0, False)
        region.map()
        region.map()
        assert (cuda.take_calls(), cuda.used, last.item()) == (MAP, granules * GRANULE, 0xFF)


def test_a_prefix_can_be_mapped_where_the_whole_does_not_fit_and_can_grow_later(cuda):
    region = allocate_region(4 * GRANULE - 5, GPU)
    region.release()
    cuda.capacity = 3 * GRANULE
    with pytest.raises(torch.OutOfMemoryError):
        region.map()
    region.map(GRANULE + 1)
    region.data[: GRANULE + 1] = 7
    with pytest.raises(torch.OutOfMemoryError):
        region.map()
    region.map(1)
    assert readable_granules(region) == [True, True, False, False]

    cuda.capacity = 4 * GRANULE
    region.map(100 * GRANULE)
    assert all(readable_granules(region)) and (region.data[: GRANULE + 1] == 7).all()
    region.release()
    assert cuda.used == 0


def test_sizes_pass_32_bits(cuda):
    cuda.poisoned = 0
    region = allocate_region(4 * GIB + 2, GPU)
    region.release()
    region.map(4 * GIB + 1)
    assert cuda.used == 4 * GIB + GRANULE and is_readable(region.data[-1:].data_ptr())


def test_a_wake_takes_the_memory_that_torch_has_cached(cuda):
    region = allocate_region(GRANULE, GPU)
    region.release()
    cuda.capacity = cuda.cached = GRANULE
    region.map()
    assert cuda.used == GRANULE


def test_a_thread_without_a_context_can_sleep_and_wake(cuda):
    region = allocate_region(GRANULE, GPU)
    on_another_thread(region.release)
    on_another_thread(region.map)
    assert cuda.calls == RESERVE + MAP + UNMAP + MAP


@pytest.mark.parametrize("failing", RESERVE + MAP)
def test_a_region_that_cannot_be_made_leaves_nothing(cuda, failing):
    cuda.failures[failing] = INVALID
    with pytest.raises(RuntimeError, match=f"{failing}.*{INVALID.name}"):
        allocate_region(GRANULE, GPU)
    assert cuda.used == 0


@pytest.mark.parametrize("kept", [0, 1])
@pytest.mark.parametrize("result", [FULL, INVALID])
@pytest.mark.parametrize(("failing", "undone"), list(zip(MAP, [[], UNMAP[1:], UNMAP], strict=True)))
def test_a_failed_map_is_rolled_back_and_can_be_retried(cuda, failing, undone, result, kept):
    """F12."""
    region = allocate_region(2 * GRANULE, GPU)
    region.release()
    region.map(kept * GRANULE)
    cuda.take_calls()
    cuda.failures[failing], cuda.busy = result, True
    advice = "gpu_memory_utilization" if result == FULL else result.name
    with pytest.raises(RuntimeError, match=f"{failing}.*{advice}") as caught:
        region.map()
    assert isinstance(caught.value, torch.OutOfMemoryError) == (result == FULL)
    assert cuda.take_calls() == MAP[: MAP.index(failing) + 1] + undone
    assert (cuda.used, readable_granules(region)) == (kept * GRANULE, [bool(kept), False])
    region.map()
    assert all(readable_granules(region))
    del caught, region


@pytest.mark.parametrize("retry", ["map", "release"])
@pytest.mark.parametrize("in_rollback", [False, True])
@pytest.mark.parametrize("failing", UNMAP)
def test_a_failed_unmap_is_finished_by_the_next_call(cuda, failing, in_rollback, retry):
    region = allocate_region(GRANULE, GPU)
    if in_rollback:
        region.release()
        cuda.failures["cuMemSetAccess"] = INVALID
    cuda.failures[failing] = INVALID
    with pytest.raises(RuntimeError, match=failing):
        region.map() if in_rollback else region.release()
    getattr(region, retry)()
    assert (cuda.used, readable_granules(region)) == ((GRANULE, [True]) if retry == "map" else (0, [False]))


def test_a_failure_to_free_the_addresses_is_reported(cuda, monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: reports.append(str(report.exc_value)))
    cuda.failures["cuMemAddressFree"] = INVALID
    allocate_region(GRANULE, GPU)
    assert len(reports) == 1 and "cuMemAddressFree" in reports[0]
    cuda.reservations.clear()


@pytest.mark.parametrize("mapped", [False, True])
def test_the_last_view_to_go_waits_for_the_device_and_frees_everything(cuda, mapped):
    region = allocate_region(GRANULE, GPU)
    view = region.data[4:].view(torch.float32)
    if not mapped:
        region.release()
    cuda.take_calls()
    del region
    assert cuda.calls == []
    cuda.busy = True
    del view
    assert cuda.calls == [*UNMAP * mapped, "cuMemAddressFree"]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_region_collected_during_a_capture_is_freed_before_the_next_is_mapped(cuda, elsewhere):
    cuda.capacity = GRANULE
    regions = [allocate_region(GRANULE, GPU)]
    with cuda.capture():
        on_another_thread(regions.clear) if elsewhere else regions.clear()
    assert cuda.used == GRANULE
    regions.append(allocate_region(GRANULE, GPU))
    assert len(cuda.reservations) == 1


def test_ten_thousand_cycles_keep_no_handle_and_no_object(cuda):
    """F1."""
    cuda.poisoned = 0
    region = allocate_region(GRANULE, GPU)
    blocks, references = sys.getallocatedblocks(), sys.getrefcount(region.data)
    for _ in range(10_000):
        region.map()
        region.release()
        cuda.take_calls()
    assert cuda.used == 0
    assert sys.getallocatedblocks() - blocks < 500
    references -= sys.getrefcount(region.data)  # Outside the assert, which holds one itself.
    assert references == 0


def test_a_missing_binding_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(UserError, match="cuda-bindings"):
        allocate_region(GRANULE, GPU)


def sleep_and_wake_on_the_fake(folder):
    patch = pytest.MonkeyPatch()
    cuda = FakeCuda(patch)
    patch.setattr("sharding.memory.CpuRegion", lambda size, _: allocate_region(size, GPU))
    engine, model = start(folder), load_plain(folder)
    awake = cuda.used
    for level, failing in zip((1, 2, 1), MAP, strict=True):
        cuda.busy = True
        engine.sleep(level)
        assert cuda.used == 0
        for wake in (engine.wake_weights, engine.wake):
            before, cuda.failures[failing] = cuda.used, INVALID
            with pytest.raises(RuntimeError, match=failing):
                wake()
            assert cuda.used == before
            wake()
        if level == 2:
            engine.load_weights(disturb(model).state_dict().items())
        assert cuda.used == awake > 0
        assert_matches(model, PROMPTS, engine.generate(PROMPTS, PARAMS))
    del engine, wake
    gc.collect()
    assert (cuda.broken_rules, cuda.reservations, cuda.used) == ([], {}, 0)


def test_an_engine_touches_no_sleeping_memory_and_survives_failed_wakes(tiny_llama):
    on_ranks(1, sleep_and_wake_on_the_fake, tiny_llama)  # A stray access ends the process.


# On a real GPU

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU.")
SLACK = 64 << 20  # For page tables and kernels that load on first use.


def free_bytes(device):
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@needs_gpu
@pytest.mark.kernel
def test_a_gpu_gets_its_memory_back_and_a_graph_survives_the_remap(triton_device):
    size = 4 * GIB + 4096
    allocated = torch.cuda.memory_allocated(triton_device)
    region = allocate_region(size, triton_device)
    assert torch.cuda.memory_allocated(triton_device) <= allocated, "torch made a copy"
    values, address = region.data.view(torch.float32), region.data.data_ptr()
    assert (region.data.device, len(region.data)) == (triton_device, size)
    graph = torch.cuda.CUDAGraph()
    values.add_(1)
    with torch.cuda.graph(graph):
        values.add_(1)
    for value in range(3):
        awake = free_bytes(triton_device)
        graph.replay()  # Still running when the release begins.
        region.release()
        assert free_bytes(triton_device) - awake == pytest.approx(size, abs=SLACK)
        region.map()
        values.fill_(value)
        graph.replay()
        assert [x.item() for x in values.aminmax()] == [value + 1] * 2
        assert region.data.data_ptr() == address
    awake = free_bytes(triton_device)
    del graph, values, region
    assert free_bytes(triton_device) - awake >= size - SLACK


@needs_gpu
@pytest.mark.kernel
def test_a_full_gpu_refuses_the_whole_and_maps_a_prefix(triton_device):
    region = allocate_region(2 * GIB, triton_device)
    region.release()
    ballast = allocate_region(free_bytes(triton_device) - 3 * GIB // 2, triton_device)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            region.map()
        region.map(GIB)
        region.data[:GIB] = 7
    finally:
        ballast.release()
    region.map()
    region.data[GIB:] = 8
    assert region.data[GIB - 1 : GIB + 1].tolist() == [7, 8]


BESIDE_EXPANDABLE_SEGMENTS = """
import torch
from sharding.memory import allocate_region

region = allocate_region(2 << 30, torch.device("cuda", 0))
for value in (1, 2):
    region.release()
    activations = torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    del activations
    region.map()
    region.data.fill_(value)
    assert region.data[-1].item() == value
"""


@needs_gpu
@pytest.mark.kernel
def test_a_region_takes_turns_with_expandable_segments(triton_device):
    free_bytes(triton_device)
    setting = dict.fromkeys(["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"], "expandable_segments:True")
    command = [sys.executable, "-c", BESIDE_EXPANDABLE_SEGMENTS]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | setting, check=True)
