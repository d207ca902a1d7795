"""The geometry of a line chart, in percent of its area."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

Series = dict[int, float]  # By step.

_MOST_POINTS = 300  # Neighbours are averaged beyond that.


class Line(NamedTuple):
    label: str
    points: list[tuple[float, float]]
    last: float


class Chart(NamedTuple):
    lines: list[Line]
    ticks: list[tuple[float, float]]  # Each value, and its distance from the top.
    steps: tuple[int, int]


def line_chart(named: Mapping[str, Series]) -> Chart:
    tables = {label: np.array(sorted(series.items()), dtype=np.float64) for label, series in named.items()}
    thinned = {
        label: np.array([part.mean(axis=0) for part in np.array_split(table, min(len(table), _MOST_POINTS))])
        for label, table in tables.items()
    }
    steps, values = np.concatenate(list(tables.values()))[:, 0], np.concatenate(list(thinned.values()))[:, 1]
    ticks, first, last = _ticks(values.min(), values.max()), int(steps.min()), int(steps.max())

    def down(value: float) -> float:
        return round(100 * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)

    lines = [
        Line(
            label,
            [(round(100 * (x - first) / max(1, last - first), 1), down(y)) for x, y in table.tolist()],
            tables[label][-1, 1],
        )
        for label, table in thinned.items()
    ]
    return Chart(lines, [(tick, down(tick)) for tick in ticks], (first, last))


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers around the range."""
    span = high - low if high - low > 1e-3 * abs(high) + 1e-12 else abs(high) or 1
    unit = 10.0 ** math.floor(math.log10(span / 4))
    unit *= next(factor for factor in (1, 2, 5, 10) if factor * unit >= span / 4)
    first = math.floor(low / unit)
    return [float(number * unit) for number in range(first, max(first + 1, math.ceil(high / unit)) + 1)]
