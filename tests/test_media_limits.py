"""The memory budget that all decoding threads share, and limits that apply before any allocation."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from tiny_media import as_file, make_sensing, picture

from rollout.media import files, reader
from rollout.media.files import BadMedia, decode_image, open_media
from rollout.media.memory_budget import MemoryBudget
from rollout.model import ModelSource

TIMEOUT = 30


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return make_sensing(tmp_path_factory.mktemp("model"), "qwen2_vl")


def test_reservations_that_fit_run_concurrently():
    budget = MemoryBudget(10)
    barrier = threading.Barrier(2, timeout=TIMEOUT)

    def wait_with_reservation(byte_count):
        with budget.reserve(byte_count):
            return barrier.wait()

    with ThreadPoolExecutor(2) as executor:
        assert sorted(executor.map(wait_with_reservation, [4, 6])) == [0, 1]


def test_oversized_nested_and_failed_reservations_do_not_block():
    budget = MemoryBudget(10)

    def fail_with_reservation():
        with budget.reserve(99), budget.reserve(5):
            raise ValueError("decoder failed")

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(fail_with_reservation) for _ in range(4)]
        assert [str(future.exception(TIMEOUT)) for future in futures] == ["decoder failed"] * 4


def test_images_of_the_maximum_size_are_decoded_one_at_a_time(model_directory, monkeypatch):
    """Two readers and direct calls share the budget. Only the headers are those of large images."""
    readers = [ModelSource.open(model_directory).media for _ in range(2)]
    items = [
        files.Media(kind="image", size=(8192, 8192), key=bytes([index]), data=as_file(picture(index)))
        for index in range(6)
    ]
    decoding_lock = threading.Lock()
    overlap_detected = threading.Event()
    decoded_images = []

    def convert_image(image):
        if not decoding_lock.acquire(blocking=False):
            overlap_detected.set()
            return image.convert("RGB")
        overlap_detected.wait(0.05)
        decoded_images.append(image)
        decoding_lock.release()
        return image.convert("RGB")

    monkeypatch.setattr(files, "_as_viewed", convert_image)
    with ThreadPoolExecutor(4) as executor:
        futures = [
            executor.submit(readers[0].verify, items[:2]),
            executor.submit(readers[1].verify, items[2:4]),
        ]
        futures += [executor.submit(decode_image, item) for item in items[4:]]
        for future in futures:
            future.result(TIMEOUT)
    assert not overlap_detected.is_set()
    assert len(decoded_images) == 6


def test_verify_keeps_no_processed_items_outside_the_cache(model_directory, monkeypatch):
    monkeypatch.setattr(reader, "INPUT_BYTES", 1)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    media_reader = ModelSource.open(model_directory).media
    prepare = media_reader.sense.prepare
    references = []
    live_counts = []

    def record_prepare(media):
        live_counts.append(sum(reference() is not None for reference in references))
        inputs = prepare(media)
        references.append(weakref.ref(inputs["pixel_values"]))
        return inputs

    monkeypatch.setattr(media_reader.sense, "prepare", record_prepare)
    media_reader.verify([picture(seed) for seed in range(4)])
    assert live_counts == [0] * 4


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("image", np.broadcast_to(np.uint8(0), (100_000, 100_000, 3)), "100,000 x 100,000 pixels"),
        ("image", b"P6 50000 50000 255 ", "limit of 67,108,864"),
        ("audio", (np.broadcast_to(np.int16(0), 10**10), 16_000), "10,000,000,000 samples"),
    ],
    ids=["image array", "image header", "audio array"],
)
def test_oversized_item_is_rejected_before_it_is_copied(kind, value, message):
    with pytest.raises(BadMedia, match=message):
        open_media(kind, value)


def test_oversized_base64_is_rejected_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES", 299)
    monkeypatch.delattr("base64.b64decode")
    with pytest.raises(BadMedia, match="300 bytes, over the limit of 299"):
        open_media("image", "data:image/png;base64," + "A" * 400)


def test_qwen_inputs_equal_those_of_the_processor(model_directory):
    media_reader = ModelSource.open(model_directory).media
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (130, 77, 3), dtype=np.uint8))
    expected = media_reader.sense._processor([image], return_tensors="pt")
    actual = media_reader.prepare(open_media("image", image))
    assert all(actual[name].equal(expected[name]) for name in expected)
