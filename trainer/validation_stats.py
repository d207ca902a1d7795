"""Validation metrics under verl's names: statistics per prompt, averaged over each data source.

Shapes: V variables, P prompts, G samples of a prompt, D bootstrap draws, K samples in a draw.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.media.insets import marked
from trainer.outputs.values import is_finite_number
from trainer.records import Grade, Group

_DRAWS, _SEED = 1000, 42
_CHUNK = 1024  # Samples handled at once. It keeps the [P, D, G] arrays small.

Array = NDArray[Any]


def validation_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """`{val-core|val-aux}/<data_source>/<variable>/<statistic>`. Identical prompts count as one."""
    sources: dict[str, dict[tuple[int, ...], list[Grade]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        if grades := [episode.grade for episode in group.episodes]:
            sources[group.prompt.data_source][tuple(marked(group.prompt.token_ids, group.prompt.insets))] += (
                grades
            )

    metrics = {}
    for source, prompts in sources.items():
        core = _core_variables([grade for grades in prompts.values() for grade in grades])
        most = max(map(len, prompts.values()))
        for (variable, statistic), values in _per_prompt(list(prompts.values()), core).items():
            # Every mean is core: one repeated question must not push all the others out of sight.
            headline = statistic.startswith(("mean@", f"best@{most}/", f"maj@{most}/"))
            section = "val-core" if variable in core and headline else "val-aux"
            metrics[f"{section}/{source}/{variable}/{statistic}"] = float(np.concatenate(values).mean())
    return metrics


def _core_variables(grades: list[Grade]) -> set[str]:
    graded = [
        grade for grade in grades if grade.failure is None and is_finite_number(grade.extras.get("acc"))
    ]
    if not graded:
        return {"reward"}
    # A grader that returns a bare number leaves no `score`. The reward is no guide: it may hold a penalty.
    copies = all(
        not isinstance(grade.extras["acc"], bool | np.bool_)
        and grade.extras["acc"] == grade.extras.get("score", grade.extras["acc"])
        for grade in graded
    )
    return {"acc", "reward"} if copies else {"acc"}


def _variables(grade: Grade, core: set[str]) -> dict[str, float]:
    numbers = {name: float(value) for name, value in grade.extras.items() if is_finite_number(value)}
    if grade.failure and "acc" in core:  # A failure stays in the denominator.
        numbers.setdefault("acc", grade.reward if "reward" in core else 0.0)
    return numbers | {"reward": grade.reward}


def _per_prompt(prompts: list[list[Grade]], core: set[str]) -> dict[tuple[str, str], list[Array]]:
    """Each variable's statistics, taken over the samples that have a value for it."""
    voting = any("pred" in grade.extras for grades in prompts for grade in grades)
    alike = defaultdict(list)  # Prompts of one shape are computed together.
    for grades in prompts:
        rows = [_variables(grade, core) for grade in grades]
        names_by_samples = defaultdict(list)
        for name in dict.fromkeys(name for row in rows for name in row):
            names_by_samples[tuple(index for index, row in enumerate(rows) if name in row)].append(name)
        for samples, names in names_by_samples.items():
            table = [[rows[index][name] for index in samples] for name in names]
            answers = [str(grades[index].extras.get("pred")) for index in samples]
            alike[tuple(names), len(grades), len(samples)].append((table, list(map(answers.index, answers))))

    results = defaultdict(list)
    for (variables, n, present), members in alike.items():
        size = max(1, _CHUNK // present)
        for start in range(0, len(members), size):
            tables, votes = zip(*members[start : start + size], strict=True)
            values = np.array(tables, dtype=np.float64).swapaxes(0, 1)
            for statistic, result in _statistics(values, np.array(votes) if voting else None, n):
                for variable, per_prompt in zip(variables, result, strict=True):
                    results[variable, statistic].append(per_prompt)
    return results


def _statistics(values: Array, votes: Array | None, n: int) -> Iterator[tuple[str, Array]]:
    """From [V, P, G] values and [P, G] answer ids to named [V, P] statistics."""
    yield f"mean@{n}", values.mean(axis=2)
    if n == 1:
        return
    yield f"std@{n}", values.std(axis=2)
    by_sample = np.ascontiguousarray(values.transpose(2, 0, 1))
    for k in [*(2**power for power in range(1, n.bit_length()) if 2**power < n), n]:
        draws = _draws(values.shape[2], k)
        best, worst = by_sample[draws[:, 0]], by_sample[draws[:, 0]]
        for column in draws.T[1:]:
            drawn = by_sample[column]
            np.maximum(best, drawn, out=best)
            np.minimum(worst, drawn, out=worst)
        outcomes = {"best": best, "worst": worst}
        if votes is not None:
            outcomes["maj"] = np.take_along_axis(values, _majority(votes, k)[None], axis=2).transpose(2, 0, 1)
        for name, outcome in outcomes.items():
            yield f"{name}@{k}/mean", outcome.mean(axis=0)
            yield f"{name}@{k}/std", outcome.std(axis=0)


@lru_cache(maxsize=32)
def _draws(samples: int, k: int) -> Array:
    """[D, K] sample indices. The legacy generator makes them the draws that verl makes."""
    return np.random.RandomState(_SEED).randint(samples, size=(_DRAWS, k))


@lru_cache(maxsize=32)
def _tallies(samples: int, k: int) -> tuple[Array, Array]:
    """[D, G] each: how often a sample is drawn, and a penalty under one vote that grows with its place."""
    counts = np.zeros((_DRAWS, samples), dtype=np.float32)
    lateness = np.full_like(counts, np.inf)
    for place, column in reversed(list(enumerate(_draws(samples, k).T))):
        counts[np.arange(_DRAWS), column] += 1
        lateness[np.arange(_DRAWS), column] = place / k
    return counts, lateness


def _majority(votes: Array, k: int) -> Array:
    """[P, D]: the first sample drawn among those whose answer is drawn most often."""
    counts, lateness = _tallies(votes.shape[1], k)
    agree = (votes[:, :, None] == votes[:, None, :]).astype(np.float32)
    return (counts @ agree - lateness).argmax(axis=2)
