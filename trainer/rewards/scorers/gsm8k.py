"""GSM8K (arXiv:2110.14168): the answer is one number."""

from .extraction import last_match
from .units import SCALE_FACTORS
from .values import GroundTruth, number_value, plain_notation, same_value, truth_text

# A match includes all that affects the value of its digits, so that no part of `18,5`, `2^3` or `5 million`
# can pass for the answer. Quantifiers are possessive, which keeps the search linear.
_DIGITS = r"\d++(?:[.,]\d++)*+"
# The lookbehinds tell a sign from a subtraction, and a decimal point from a full stop.
_SIGN = r"(?:(?<![\w)])[-+±]|\\pm ?|\b(?i:negative) )?"
_COMMAND = r"(?:\\(?:sqrt|[dt]?frac)\{?-?|√|(?<![\w.)])\.)?"
_JOINER = (
    r"[/:]|[\^_]\{?-?|[eE][-+]?|\}\{| ?(?:\\times|[x*×]) ?(?=10\^)"  # noqa: RUF001
    r"| (?=\d{3}\b|\d++/\d)| ?\\(?:sqrt|[dt]?frac)\{?"
)
# GSM8K stores the answer to "what percentage" as a bare number, so a percent sign is a unit here.
_SCALE_WORDS = "|".join(word for word in SCALE_FACTORS if word != "percent")
_SUFFIX = (
    rf"(?:[²³¼-¾]|[kKMB]\b|!(?= ?=)| ?(?:\\pi\b|π)|[ -](?i:{_SCALE_WORDS}|squared|cubed|factorial|and a half"
    r"|or (?:more|less|fewer)|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths)\b)*+"
)
_NUMBER = rf"{_SIGN}{_COMMAND}{_DIGITS}(?:(?:{_JOINER}){_DIGITS})*+{_SUFFIX}"
_OPERATOR = r" ?(?:[-+*/=x×÷]|\\times|\\cdot) ?| (?:or|to) "  # noqa: RUF001
_MARKUP = r"(?:[ *`]|\\[(\[]|\\(?:boxed|text|textbf|mathbf)\{){0,8}"
_PATTERNS = {
    "strict": rf"#### {_MARKUP}({_NUMBER}(?:(?:{_OPERATOR}){_NUMBER})*+)",
    # The exponent of a unit, as in `12 cm^2`, is not a number of its own.
    "flexible": rf"(?=[-+±\\√.\dnN])(?<!\d)(?<![a-z]\^)(?<![a-z]\^\{{)({_NUMBER})",
}


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """The last number that follows `#### ` (strict) or the last anywhere (flexible), without separators."""
    if method not in _PATTERNS:
        raise ValueError(f"method must be 'strict' or 'flexible', but is {method!r}.")
    match = last_match(_PATTERNS[method], plain_notation(solution_str))
    if match is None:
        return None
    answer = match[1] + "}" * (match[1].count("{") - match[1].count("}"))
    return answer if number_value(answer) is None else answer.replace(",", "")


def compute_score(
    solution_str: str,
    ground_truth: GroundTruth,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """`score` for the right number, `format_score` for a wrong one and 0 for none."""
    truth = number_value(truth_text(ground_truth))
    if truth is None:
        raise ValueError(
            f"A GSM8K ground truth must be one number, but is {ground_truth!r}. "
            "Keep only the final number in reward_model.ground_truth."
        )
    answer = extract_solution(solution_str, method)
    if answer is None:
        return 0.0
    return score if same_value(answer, str(truth)) else format_score
