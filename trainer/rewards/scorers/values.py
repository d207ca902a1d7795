"""Validates ground truths, and compares answers with them by value."""

import re
from decimal import Decimal
from fractions import Fraction
from numbers import Rational, Real

GroundTruth = str | int | float

# Longer text is compared only for identity, because big-integer conversion is superlinear.
MAX_ANSWER_CHARS = 1000

_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
_PLAIN_NUMBER = re.compile(rf"([-+]?{_DECIMAL})(?:/({_DECIMAL}))?\.?")
_FLOAT_DIGITS = re.compile(r"\.\d{6}")  # Fewer decimals cannot be a float that stands for a fraction.


def plain_notation(text: str) -> str:
    """Drop currency signs, and respell typeset signs, separators and simple fractions in ASCII."""
    # Between two digits, removing a sign would join two numbers.
    text = re.sub(r"(?<=\d)\\?[$€£¥₹]{1,4}(?=\d)", "; ", text)
    text = re.sub(r"\\?[$€£¥₹]", "", text).replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    text = text.replace("{,}", ",").replace(r",\!", ",")
    # A neighbouring digit or operator would run into the fraction and change its value.
    return re.sub(r"(?<![\d./^])\\[dt]?frac\{(\d+)\}\{(\d+)\}(?![\d/^])", r"\1/\2", text)


def number_value(text: str) -> Fraction | None:
    """The exact value of `text` if the whole of it is one decimal or fraction."""
    if len(text) > MAX_ANSWER_CHARS or not (match := _PLAIN_NUMBER.fullmatch(plain_notation(text).strip())):
        return None
    numerator, denominator = (Fraction(part.replace(",", "")) for part in match.groups("1"))
    return numerator / denominator if denominator else None


def truth_text(ground_truth: object) -> str:
    """A ground truth as text. Call it before reading the response, so that bad data always raises."""
    if isinstance(ground_truth, str) and ground_truth.strip():
        return ground_truth.strip()
    if isinstance(ground_truth, Rational) and ground_truth.denominator != 1:
        return f"{ground_truth.numerator}/{ground_truth.denominator}"
    if isinstance(ground_truth, Real | Decimal) and not isinstance(ground_truth, bool):
        value = Decimal(str(ground_truth))
        if value.is_finite():
            return f"{value:f}"
    raise ValueError(
        f"The ground truth must be non-empty text or a finite number, but is {ground_truth!r}. "
        "Correct reward_model.ground_truth in this row of the dataset."
    )


def same_value(answer: str | None, truth: str) -> bool:
    """Whether an extracted answer equals the truth. docs/rewards.md lists the rules."""
    if answer is None or not answer.strip():
        return False
    if answer.strip() == truth:
        return True
    if max(len(answer), len(truth)) > MAX_ANSWER_CHARS:
        return False
    if _PLAIN_NUMBER.fullmatch(answer.strip()) and _PLAIN_NUMBER.fullmatch(truth):
        answer_value = number_value(answer)
        is_equal = answer_value is not None and answer_value == number_value(truth)
        if is_equal or not _FLOAT_DIGITS.search(f"{answer} {truth}"):
            return is_equal
    from .equivalence import are_equivalent  # Every worker loads this module, and most need no mpmath.

    return are_equivalent(answer, truth)
