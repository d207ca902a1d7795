"""Search-R1 (arXiv:2503.09516): exact match of the last `<answer>` element with any target."""

import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from .values import truth_text

_OPEN, _CLOSE = "<answer>", "</answer>"
_MAX_TAGS = 10
# Punctuation that is part of a value: `3.5`, `1/2`, `-5`, `.5`, `50%`, `C++`, `C#`, `A-`, `<5`.
_SIGNIFICANT_PUNCTUATION = (
    r"(?<=\d)[-./:,^+*](?=\d)|(?<![\w.])(?:-\.?|[.<>])(?=\$?\d)|(?<=[\w+])[%+#]|(?<=\b[a-z])-(?!\S)"
)
_PUNCTUATION = re.compile(rf"({_SIGNIFICANT_PUNCTUATION})|[{re.escape(string.punctuation)}]")
_MAX_ANSWER_CHARS = 100_000


def _words(text: str) -> list[str]:
    """What is compared. Text such as "The The" or "!!!" is kept whole, or it would match a blank answer."""
    text = text.lower().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    normalized = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    normalized = re.sub(r"(?<=\d) %", "%", normalized)
    normalized = _PUNCTUATION.sub(r"\1", normalized)
    # An "a" that no word follows is a name, as in "vitamin A".
    return re.sub(r"\bthe\b|\ban?(?=\s+\w)", " ", normalized).split() or text.split()


def _targets(ground_truth: object) -> list[str]:
    target = ground_truth.get("target") if isinstance(ground_truth, Mapping) else None
    listed = target if isinstance(target, Iterable) and not isinstance(target, str) else [target]
    targets = [truth_text(item) for item in listed if item not in (None, "")]
    if not targets:
        raise ValueError(
            f"A searchR1 ground truth must list its answers, but is {ground_truth!r}. "
            "Give reward_model.ground_truth the form {'target': ['an answer', ...]}."
        )
    return targets


def extract_solution(solution_str: str) -> str | None:
    _, opened, rest = solution_str.rpartition(_CLOSE)[0].rpartition(_OPEN)
    return rest.partition(_CLOSE)[0].strip() if opened else None


def compute_score(solution_str: str, ground_truth: Mapping[str, Any]) -> float:
    """1 for a match, cut to 0.25 if the response has more than ten opening or closing tags."""
    targets = [_words(target) for target in _targets(ground_truth)]
    answer = extract_solution(solution_str)
    if answer is None or len(answer) > _MAX_ANSWER_CHARS or _words(answer) not in targets:
        return 0.0
    return 0.25 if max(solution_str.count(_OPEN), solution_str.count(_CLOSE)) > _MAX_TAGS else 1.0
