"""Keeps tensors on the host between the phases that use them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Frees and refills the tensors' storage in place, so that every view and tie survives.

    Outside `resident` they have no memory at all, and must not be touched.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], enabled: bool, frozen: bool = False) -> None:
        self.enabled = enabled
        self._tensors, self._frozen = tensors, frozen
        self._parked: list[tuple[UntypedStorage, list[Tensor]]] = []
        self._users = 0
        self._park()

    @contextmanager
    def resident(self) -> Iterator[None]:
        if not self._users:
            for storage, host_chunks in self._parked:
                storage.resize_(sum(map(len, host_chunks)))
                for chunk, host_chunk in zip(_split_storage(storage), host_chunks, strict=True):
                    chunk.copy_(host_chunk)
            if not self._frozen:
                self._parked = []
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._park()

    def _park(self) -> None:
        if not self.enabled:
            return
        if not self._parked:  # Frozen tensors keep their first copy.
            storages = {
                tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in self._tensors()
            }
            for storage in storages.values():
                host_chunks = [_copy_to_host(chunk) for chunk in _split_storage(storage)]
                self._parked.append((storage, host_chunks))
                storage.resize_(0)
        for storage, _ in self._parked:
            storage.resize_(0)


def _split_storage(storage: UntypedStorage) -> tuple[Tensor, ...]:
    """Byte views whose sizes are powers of two, because torch rounds each pinned allocation up to one."""
    byte_count = storage.nbytes()
    powers_of_two = [1 << bit for bit in reversed(range(byte_count.bit_length()))]
    chunk_sizes = [size for size in powers_of_two if byte_count & size]
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return data.split_with_sizes(chunk_sizes)


def _copy_to_host(chunk: Tensor) -> Tensor:
    return torch.empty(len(chunk), dtype=torch.uint8, pin_memory=chunk.is_cuda).copy_(chunk)
