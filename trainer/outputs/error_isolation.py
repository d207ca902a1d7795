"""Keeps the failure of an output from ending the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sharding.errors import brief


class ErrorIsolator:
    """Suppresses errors, and calls `report(output_name, cause)` for the first one of each output."""

    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._failed_outputs: set[str] = set()

    @contextmanager
    def isolate_errors(self, output_name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if output_name not in self._failed_outputs:
                self._failed_outputs.add(output_name)
                self._report(output_name, brief(error))
