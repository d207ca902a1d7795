"""Maths in any format: the last box, or else an announced answer, or else the last formula or number."""

import re

from .extraction import last_box_content, last_match
from .gsm8k import extract_solution
from .numina import extract_announced_answer
from .values import MAX_ANSWER_CHARS, GroundTruth, same_value, truth_text

# With the sign before it, and the percent sign or scale word after it.
_FORMULA = re.compile(
    r"(?:(?<!\S)-)?(?:\$\$.+?\$\$|(?<!\\)\$[^$\n]+\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\])"
    r"(?: ?\\?%| (?:percent|dozen|hundred|thousand|[a-z]+illion)\b)?",
    re.DOTALL,
)


def _extract_final_value(text: str) -> str | None:
    formula = last_match(_FORMULA, text)
    if formula and not re.search(r"\d", text[formula.end() :]):
        return formula[0]
    number = extract_solution(text, method="flexible")
    is_percentage = re.search(r"\d ?(?:\\?%|percent\b)\D*$", text)
    return f"{number}%" if number and is_percentage else number


def compute_score(
    model_output: str, ground_truth: GroundTruth, timeout_score: float = 0.0, timeout: float | None = None
) -> float:
    """1 or 0. The two timeout arguments are unused, since the deadline belongs to the grader process."""
    truth = truth_text(ground_truth)
    tail = model_output[-MAX_ANSWER_CHARS:]
    answer = last_box_content(model_output)
    if answer is None:
        answer = extract_announced_answer(tail) or _extract_final_value(tail)
    return float(same_value(answer, truth))
