"""A fingerprint of Python functions that is the same in every process, which their pickle is not."""

import dataclasses
import dis
import hashlib
import numbers
import os
import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch


def compute_function_fingerprint(functions: Sequence[Any]) -> str:
    """A digest of the functions' code, and of the constants and functions that they refer to."""
    modules = {getattr(_unwrap(function), "__module__", None) for function in functions}
    return _Describer({*modules, "__main__"}).describe(list(functions))[:16]


class _Describer:
    def __init__(self, user_modules: set[str | None]) -> None:
        """Functions, and objects other than plain data, count only by name outside `user_modules`."""
        self._user_modules = user_modules
        # By id, so that an object is visited once. Each entry holds its object, whose id is thus not reused.
        self._visited: dict[int, tuple[Any, str]] = {}

    def describe(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | float | bool):
            return repr(value)
        if isinstance(value, int):
            return hex(value)
        if id(value) in self._visited:
            return self._visited[id(value)][1]
        self._visited[id(value)] = (value, "<cycle>")
        parts = [self.describe(part) for part in self._list_parts(value)]
        if isinstance(value, set | frozenset):
            parts.sort()
        description = f"{type(value).__name__}({','.join(parts)})"
        digest = hashlib.sha256(description.encode(errors="backslashreplace")).hexdigest()
        self._visited[id(value)] = (value, digest)
        return digest

    def _list_parts(self, value: Any) -> list[Any]:
        if isinstance(value, list | tuple | deque):
            return list(value)
        if isinstance(value, set | frozenset):  # The digests in a cycle depend on where it is entered.
            return sorted(value, key=lambda item: getattr(item, "__qualname__", ""))
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: self.describe(item[0]))
        if isinstance(value, numbers.Number | range):
            return [str(value)]
        if isinstance(value, np.ndarray | np.generic):
            content = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
            return [str(value.dtype), value.shape, content]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
            tensor_bytes = value.detach().cpu().flatten().contiguous().view(torch.uint8)
            return [str(value.dtype), value.shape, tensor_bytes.numpy()]
        if isinstance(value, Enum):
            return [value.name, value.value]
        if isinstance(value, Namespace | SimpleNamespace):
            return [vars(value)]
        if isinstance(value, BuiltinFunctionType):
            return [value.__qualname__, value.__self__]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, os.PathLike):
            return [os.fspath(value)]
        if isinstance(value, CodeType):  # Without file name and line numbers, which a notebook changes.
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, FunctionType):
            return self._list_function_parts(value) if self._is_user_defined(value) else [value.__qualname__]
        if isinstance(value, type):
            members = vars(value).items() if self._is_user_defined(value) else ()
            return [value.__qualname__, [member for name, member in members if _is_definition(name, member)]]
        if self._is_user_defined(type(value)):
            return [type(value), getattr(value, "__dict__", None), _list_field_values(value)]
        # As of staticmethod and functools.cache.
        return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []

    def _list_function_parts(self, function: FunctionType) -> list[Any]:
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                parts.append(cell.cell_contents)
        names = sorted(set(_list_global_names(function.__code__)) & function.__globals__.keys())
        return parts + [function.__globals__[name] for name in names if not name.startswith("__")]

    def _is_user_defined(self, definition: Any) -> bool:
        return definition.__module__ in self._user_modules


def _list_field_values(value: Any) -> list[Any]:
    """A dataclass with `slots=True` has no `__dict__`."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [getattr(value, field.name, None) for field in fields]


def _is_definition(name: str, member: Any) -> bool:
    """Python adds entries such as `__firstlineno__` to a class."""
    return isinstance(member, FunctionType) or not name.startswith("__")


def _list_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_global_names(constant)


def _unwrap(function: Any) -> Any:
    return _unwrap(function.func) if isinstance(function, partial) else function
