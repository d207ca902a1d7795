"""NuminaMath: the prompt fixes no format, so the answer is boxed or stated in words."""

import re

from .extraction import ANSWER_MARKER, last_box_content, last_match, line_after_last, unwrap_answer
from .values import MAX_ANSWER_CHARS, GroundTruth, same_value, truth_text

_ANNOUNCEMENT = rf"(?i)\b(?:answers? (?:is|are)\b:?|answers:|{ANSWER_MARKER})"
_AFTERTHOUGHT = r"(?i)\b(?:is|are) (?:the )?answers?\b"
_LEAD_IN = r"(?i)\b(?:is|are|(?<!not )(?<!n't )be|get)\b:?|:\s"
_SENTENCE_END = r"\.\s|\n"


def extract_announced_answer(text: str) -> str | None:
    """Return what follows the last phrase such as "the answer is", up to the end of its sentence."""
    line = line_after_last(_ANNOUNCEMENT, text)
    return unwrap_answer(line.partition(". ")[0]) if line else None


def _stated_answer(text: str) -> str:
    if afterthought := last_match(_AFTERTHOUGHT, text):
        text = text[: afterthought.start()]
    if answer := extract_announced_answer(text):
        return answer
    lead_in = last_match(_LEAD_IN, text)
    equals_index = text.rfind("=")
    if equals_index < (lead_in.end() if lead_in else 0):
        return unwrap_answer((line_after_last(_LEAD_IN, text) or text).partition(". ")[0])
    # The whole equation counts: `2x = 12`, `x >= 12` and `x = 3 or x = 12` do not state that x is 12.
    start = max(lead_in.end() if lead_in else 0, equals_index - MAX_ANSWER_CHARS)
    before = re.split(_SENTENCE_END, text[start:equals_index])[-1]
    after = re.split(_SENTENCE_END, text[equals_index : equals_index + 2 * MAX_ANSWER_CHARS])[0]
    return unwrap_answer(re.sub(r"^\s*(?:[a-zA-Z]{2,},? +)*", "", before) + after)


def compute_score(solution_str: str, ground_truth: GroundTruth) -> float:
    answer = last_box_content(solution_str) or _stated_answer(solution_str)
    return float(same_value(answer, truth_text(ground_truth)))
