"""Regions give their memory back, keep their addresses, and can do so without limit."""

import ctypes
import gc
import mmap
import sys

import psutil
import pytest
import torch
from cuda_emulation import emulate_cuda
from test_engine import PARAMS, PROMPTS, start, tokens_of
from tiny import load_plain, make_model

from sharding.memory import allocate_region
from sharding.offload import Offload

MIB = 1 << 20
CPU = torch.device("cpu")


def resident_bytes():
    return psutil.Process().memory_info().rss


def touched_bytes(region):
    """Asks the kernel which of the region's pages are in memory."""
    pages = (ctypes.c_ubyte * -(-len(region.data) // mmap.PAGESIZE))()
    address, size = ctypes.c_void_p(region.data.data_ptr()), ctypes.c_size_t(len(region.data))
    assert ctypes.CDLL(None).mincore(address, size, pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


def test_a_cpu_region_is_released_and_its_views_stay_valid():
    region = allocate_region(32 * MIB + 4, CPU)
    view = region.data.view(torch.float32)
    for value in (1.0, 2.0):
        region.map()
        view.fill_(value)
        region.map()
        assert region.data[-4:].view(torch.float32) == value
        assert touched_bytes(region) > 32 * MIB
        region.release()
        region.release()
        assert touched_bytes(region) == 0


def test_a_cpu_region_takes_memory_only_for_the_prefix_in_use():
    region = allocate_region(32 * MIB, CPU)
    region.release()
    region.map(5 * MIB)
    region.data[: 5 * MIB] = 7
    assert 5 * MIB <= touched_bytes(region) <= 8 * MIB  # A huge page may reach past either end.
    region.map()
    assert (region.data[: 5 * MIB] == 7).all()


def test_a_cpu_region_that_cannot_exist_names_the_setting_to_lower():
    with pytest.raises(torch.OutOfMemoryError, match="num_blocks"):
        allocate_region(1 << 60, CPU)


def test_level_2_sleep_returns_every_touched_page_and_keeps_the_addresses(tmp_path):
    folder = make_model(tmp_path, hidden_size=256, intermediate_size=2048)
    engine = start(folder, num_blocks=8192)
    regions, slots = [engine.runner.weights.region, engine.runner.cache_region], engine.runner.weights.slots

    def addresses():
        return [tensor.data_ptr() for tensor in (*slots.values(), *(region.data for region in regions))]

    before, tokens = addresses(), tokens_of(engine.generate(PROMPTS[:2], PARAMS))
    regions[1].data.fill_(1)
    touched, awake = sum(map(touched_bytes, regions)), resident_bytes()
    assert touched >= engine.runner.weights.nbytes + 64 * MIB > 76 * MIB
    engine.sleep(level=2)
    assert sum(map(touched_bytes, regions)) == 0
    assert awake - resident_bytes() >= touched - 2 * MIB  # The kernel's count of a process is approximate.

    engine.wake()
    engine.load_weights(load_plain(folder).state_dict().items())
    assert addresses() == before
    assert tokens_of(engine.generate(PROMPTS[:2], PARAMS)) == tokens


def test_two_thousand_sleep_cycles_leave_memory_and_reference_counts_flat(tiny_llama):
    """F1: a reference that each cycle loses would free an object in use."""
    engine, weights = start(tiny_llama), list(load_plain(tiny_llama).named_parameters())
    expected = tokens_of(engine.generate(PROMPTS, PARAMS))
    runner = engine.runner
    watched = [engine, runner.cache_region.data, runner.weights.region.data, weights[0][1]]

    def measure_after(cycles):
        for cycle in range(cycles):
            engine.sleep(level=1 + cycle % 2)
            engine.wake()
            if cycle % 2:
                engine.load_weights(weights)
        gc.collect()
        return [sys.getrefcount(thing) for thing in watched], sys.getallocatedblocks(), resident_bytes()

    references, objects, resident = measure_after(200)
    references_after, objects_after, resident_after = measure_after(2000)
    assert references_after == references
    assert objects_after - objects < 500
    assert resident_after - resident < 4 * MIB
    assert tokens_of(engine.generate(PROMPTS, PARAMS)) == expected


@pytest.mark.parametrize("element_count", [0, 1, 259 << 10])
def test_offload_pins_only_powers_of_two(element_count):
    """torch's pinned allocator rounds any other size up, to as much as twice the request."""
    with emulate_cuda() as gpu:
        values = torch.arange(element_count, dtype=torch.int32, device="cuda")
        offload = Offload(lambda: [values], enabled=True)
        assert values.untyped_storage().nbytes() == 0
        assert sum(gpu.pinned_allocations) == 4 * element_count
        assert all(size.bit_count() == 1 for size in gpu.pinned_allocations)
        with offload.resident():
            assert values.tolist() == list(range(element_count))
