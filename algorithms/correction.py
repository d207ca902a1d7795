"""Corrections for tokens that a slightly different policy sampled.

`log_ratio` [T] is the trainer's log-prob less the engine's, with no gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from algorithms.segments import reduce, spread

_SCOPES = {"token": None, "seq_sum": "sum", "seq_mean": "mean", "seq_max": "amax"}
_DIVERGENCES = {"k1": lambda x: -x, "k2": lambda x: x.square() / 2, "k3": lambda x: x.expm1() - x}
REJECTION_TESTS = [f"{s}_{d}" for s in _SCOPES for d in _DIVERGENCES if (s, d) != ("seq_max", "k1")]


class Bounds(NamedTuple):
    low: float | None
    high: float

    @classmethod
    def parse(cls, text: str | float) -> Self:
        """From `high` or `low_high`."""
        try:
            *low, high = numbers = [float(part) for part in str(text).split("_")]
        except ValueError:
            numbers = []
        if len(numbers) not in (1, 2) or not all(n > 0 for n in numbers) or numbers != sorted(numbers):
            raise ValueError(f"{text!r} is not a positive number, or two rising ones as in 0.5_2.0")
        return cls(low[0] if low else None, high)


def importance_weights(log_ratio: Tensor, response: Tensor, level: str, bounds: Bounds) -> Tensor:
    """A weight for each token or each "sequence". One bound caps it; two zero what is outside."""
    exponent = spread(log_ratio, response, "sum") if level == "sequence" else log_ratio
    weights = exponent.clamp(-20, 20).exp()
    if bounds.low is None:
        return weights.clamp(max=bounds.high)
    return weights * ((bounds.low <= weights) & (weights <= bounds.high))


def mean_weight(weights: Tensor, response: Tensor, level: str) -> float:
    """What batch normalisation divides by. Sequence weights count once for each response."""
    if level == "sequence":
        weights = reduce(weights, response, "mean")[response.unique()]
    mean = float(weights.mean())
    return mean if mean > 1e-8 else 1.0


def accepted_tokens(log_ratio: Tensor, response: Tensor, tests: Sequence[tuple[str, Bounds]]) -> Tensor:
    """[T] bool: the tokens that pass every rejection test."""
    accepted = torch.ones_like(log_ratio, dtype=torch.bool)
    for name, (low, high) in tests:
        scope, divergence = name.rsplit("_", 1)
        measure = _DIVERGENCES[divergence](log_ratio.clamp(-20, 20))
        if how := _SCOPES[scope]:
            measure = spread(measure, response, how)
        if divergence == "k1":
            floor = -math.log(high) if low is None else math.log(low)
            accepted &= (floor <= measure) & (measure <= math.log(high))
        else:
            accepted &= measure <= high
    return accepted
