"""Sizes and checksums of files, which detect damage and edits."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

CHECKSUM_THREADS = 8  # zlib releases the GIL, so these also run beside training.
_BLOCK_BYTES = 8 << 20


class FileChecksum(BaseModel):
    size: int
    crc32: int


def compute_checksum(path: Path) -> FileChecksum:
    size = 0
    crc32 = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size += len(block)
            crc32 = zlib.crc32(block, crc32)
    return FileChecksum(size=size, crc32=crc32)


def compute_checksums(directory: Path, paths: Sequence[Path]) -> dict[str, FileChecksum]:
    """The checksum of each of `paths`, keyed by its path relative to `directory`."""
    names = [path.relative_to(directory).as_posix() for path in paths]
    with ThreadPoolExecutor(CHECKSUM_THREADS) as pool:
        return dict(zip(names, pool.map(compute_checksum, paths), strict=True))


def find_size_mismatch(path: Path, expected_size: int) -> str | None:
    """Describe how `path` is missing or has another size, without reading it."""
    if not path.is_file():
        return f"{path} is missing"
    size = path.stat().st_size
    if size != expected_size:
        return f"{path} has {size:,} bytes instead of {expected_size:,}"
    return None


def find_mismatch(path: Path, expected: FileChecksum) -> str | None:
    """Describe how `path` differs from `expected`. None if it is intact."""
    if mismatch := find_size_mismatch(path, expected.size):
        return mismatch
    if compute_checksum(path) != expected:
        return f"{path} does not match its checksum"
    return None
