"""DAPO (arXiv:2503.14476): the response ends on an `Answer:` line, and scores +1 or -1."""

from collections.abc import Sequence
from typing import Any

from .extraction import (
    ANSWER_MARKER,
    last_box_content,
    last_boxed_only_string,
    line_after_last,
    normalize_final_answer,
    remove_boxed,
    unwrap_answer,
)
from .math_reward import is_equiv
from .values import GroundTruth, number_value, same_value, truth_text

__all__ = ["compute_score", "is_equiv", "last_boxed_only_string", "normalize_final_answer", "remove_boxed"]

_TAIL_CHARS = 300
_BOX_TAIL_CHARS = 100


def compute_score(
    solution_str: str,
    ground_truth: GroundTruth,
    strict_box_verify: bool = False,
    pause_tokens_index: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Score the last `Answer:` line of the response's tail, or its last box with `strict_box_verify`.

    The box must lie in the tail's last 100 characters, or start at most 100 before the last offset in
    `pause_tokens_index`.
    """
    truth = truth_text(ground_truth)
    tail = solution_str[-_TAIL_CHARS:]
    if strict_box_verify:
        end = pause_tokens_index[-1] if pause_tokens_index else len(tail)
        answer = last_box_content(tail[max(end - _BOX_TAIL_CHARS, 0) :])
    else:
        answer = line_after_last(f"(?i){ANSWER_MARKER}", tail)
    if not answer:
        return {"score": -1.0, "acc": False, "pred": "[INVALID]"}
    unwrapped = unwrap_answer(answer)
    right = same_value(unwrapped, truth) or same_value(answer, truth)
    # Units distinguish the votes of a majority only if the ground truth can have one.
    prediction = unwrapped if number_value(truth) is None else normalize_final_answer(answer)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": prediction or "[INVALID]"}
