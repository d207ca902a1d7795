"""Detects whether tool calls have changed the variables of their module."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

_MAX_DEPTH = 3
_MAX_ITEMS = 32  # Of one container. Its length is always compared, and this runs after every call.


class ModuleState:
    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._initial_snapshot = self._take_snapshot()
        self._has_changed = False

    def has_changed(self) -> bool:
        """Return whether a variable has been assigned, or a container or object in one modified."""
        self._has_changed = self._has_changed or self._take_snapshot() != self._initial_snapshot
        return self._has_changed

    def _take_snapshot(self) -> list[int] | None:
        variables = [value for name, value in vars(self._module).copy().items() if not name.startswith("__")]
        try:
            return [number for value in variables for number in self._describe_value(value, depth=0)]
        except RuntimeError:  # A call on another thread is modifying a container.
            return None

    def _describe_value(self, value: Any, depth: int) -> Iterator[int]:
        yield id(value)
        if isinstance(value, ModuleType | FunctionType | type) or depth == _MAX_DEPTH:
            return
        if type(value).__module__ == self._module.__name__:  # A library's objects have caches of their own.
            value = getattr(value, "__dict__", value)
        if isinstance(value, dict | list | set | deque):
            yield len(value)
            for item in islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS):
                yield from self._describe_value(item, depth + 1)
