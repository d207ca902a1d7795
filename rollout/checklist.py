"""Checks that a load has every weight of a model exactly once, and in its shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from sharding.errors import UserError
from sharding.sync import Rows


class Checklist:
    def __init__(self, wanted: Mapping[str, Any]) -> None:
        """Each name leads to something with a `shape`. Tied names lead to the same, and one will do."""
        self._wanted = wanted
        self._seen = {name: np.zeros(weight.shape[0], dtype=bool) for name, weight in wanted.items()}
        self._first_names: dict[int, str] = {}

    def tick(self, name: str, sent: Tensor | Rows) -> tuple[Rows, str]:
        """The rows that were sent, and the name under which their weight came first."""
        if name not in self._wanted:
            raise UserError(f"The model has no weight named {name[:200]}. Send its state_dict names.")
        shape, marks = self._wanted[name].shape, self._seen[name]
        if isinstance(sent, Rows):
            rows, marks = sent, marks[sent.first : sent.first + len(sent.values)]
        else:
            rows = Rows(sent, 0)
        if rows.values.shape != (len(marks), *shape[1:]):
            raise UserError(f"{name} has shape {tuple(rows.values.shape)}, not the engine's {tuple(shape)}.")
        if marks.any():
            raise UserError(f"{name} was sent twice. Send each weight once.")
        marks[:] = True
        return rows, self._first_names.setdefault(id(self._wanted[name]), name)

    def require_all(self) -> None:
        first, seen = self._first_names, self._seen
        if missing := [name for name, x in self._wanted.items() if not seen[first.get(id(x), name)].all()]:
            raise UserError(
                f"{len(missing)} weights were not sent, starting with {missing[0]}. Send them all."
            )


def require_tied(name: str, first: str, values: Tensor, earlier: Tensor) -> None:
    if not earlier.equal(values.to(earlier)):
        raise UserError(f"{name} and {first} are tied in this model, but were sent different values.")
