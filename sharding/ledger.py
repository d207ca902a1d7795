"""Lets a rank that fails halfway through a micro-batch finish the collectives that the others wait in."""

from collections.abc import Callable


class Ledger:
    """Every micro-batch issues the same collectives in the same order, whatever its tokens.

    So a rank that ran out of memory can run an empty one, and leave out those that it has issued.
    """

    def __init__(self) -> None:
        self._issued = self._to_skip = 0

    def start(self) -> None:
        self._issued = self._to_skip = 0

    def replay(self) -> None:
        self._to_skip = self._issued

    def issue[T](self, collective: Callable[[], T]) -> T | None:
        if self._to_skip:
            self._to_skip -= 1
            return None
        result = collective()
        self._issued += 1
        return result
