"""Built-in scorers, chosen by a row's `data_source`.

Graders load this package by file path under another name, so its modules import only each other
(relatively), the standard library and, on first use, mpmath.

An absent or unreadable answer is a wrong answer. Only a broken ground truth raises.
"""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from . import geo3k, gsm8k, math_dapo, math_reward, numina, search_qa

Score = float | dict[str, Any]
Scorer = Callable[[str, Any], Score]

_SEARCH_SETS = ("nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")
_NUMINA_SETS = ("aops_forum", "synthetic_math", "amc_aime", "synthetic_amc", "cn_k12", "olympiads")
_CODE_SOURCES = ("codecontests", "apps", "codeforces", "taco")
_SCORERS: dict[str, Scorer] = {
    "openai/gsm8k": gsm8k.compute_score,
    "lighteval/MATH": math_reward.compute_score,
    "DigitalLearningGmbH/MATH-lighteval": math_reward.compute_score,
    "HuggingFaceH4/MATH-500": math_reward.compute_score,
    "math": math_dapo.compute_score,
    "math_dapo": math_dapo.compute_score,
    "math_dapo_reasoning": math_dapo.compute_score,
    "aime*": math_dapo.compute_score,
    "hiyouga/geometry3k": geo3k.compute_score,
    **{f"searchR1_{name}": search_qa.compute_score for name in _SEARCH_SETS},
    **{f"numina_{name}": numina.compute_score for name in _NUMINA_SETS},
}


def _scorer_for(data_source: str) -> Scorer | None:
    return _SCORERS.get("aime*" if str(data_source).startswith("aime") else data_source)


def problem_with(data_source: str) -> str | None:
    """Why no built-in scorer can grade `data_source` and what to do about it, or None if one can."""
    if _scorer_for(data_source):
        return None
    if data_source in _CODE_SOURCES:
        return (
            f"data_source {data_source!r} is graded by running model-written code, which no built-in "
            "scorer does. Set custom_reward_function.path to a scorer that runs it in your own sandbox."
        )
    close = get_close_matches(str(data_source), _SCORERS, n=1, cutoff=0.5)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return (
        f"No built-in scorer exists for data_source {data_source!r}{guess}. Set "
        f"custom_reward_function.path to your own scorer, or use one of: {', '.join(_SCORERS)}."
    )


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **kwargs: Any
) -> Score:
    """Score one response. `extra_info` and `kwargs` let plugins forward their arguments, and are unused."""
    scorer = _scorer_for(data_source)
    if scorer is None:
        raise NotImplementedError(problem_with(data_source))
    return scorer(solution_str, ground_truth)
