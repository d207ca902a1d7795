"""The built-in scorers, against answer forms whose scores were worked out without running them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.rewards import scorers
from trainer.rewards.scorers import (
    default_compute_score,
    extraction,
    free_form,
    geo3k,
    gsm8k,
    math_dapo,
    math_reward,
    problem_with,
    search_qa,
)

SOURCES = ["openai/gsm8k", "lighteval/MATH", "aime24", "hiyouga/geometry3k", "numina_cn_k12", "searchR1_nq"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.mark.parametrize(
    ("response", "truth", "strict", "flexible"),
    [
        ("#### 18", "18", 1, 1),
        ("#### 18.0", 18, 1, 1),
        ("#### 18.", 18.0, 1, 1),
        ("#### -7", "-7", 1, 1),
        ("#### -7", "7", 0, 0),
        ("#### \N{MINUS SIGN}7", -7, 1, 1),
        ("#### -$1,250.50", "-1250.5", 1, 1),
        (r"#### \$1{,}250", "1,250", 1, 1),
        ("#### 3/4", 0.75, 1, 1),
        (r"#### \frac{3}{4}", "0.75", 1, 1),
        ("#### .0000001", 1e-7, 1, 1),
        ("#### 3/0", "3", 0, 0),
        ("#### 18,5", "18", 0, 0),
        ("#### 18,5", "185", 0, 0),
        ("#### 9007199254740993", 9007199254740992, 0, 0),
        ("#### 4\n#### 5\n#### Notes", "5", 1, 1),
        ("#### 5 boxes of 12", "5", 1, 0),
        pytest.param("#### 5" + " and so on" * 100, "5", 1, 1, id="far from the end"),
        ("####5", "5", 0, 1),
        ("That makes 12, I think.", "12", 0, 1),
        ("pages 10-12", "12", 0, 1),
        ("so...5", "5", 0, 1),
        ("", "0", 0, 0),
    ],
)
def test_gsm8k(response, truth, strict, flexible):
    assert default_compute_score("openai/gsm8k", response, truth) == strict
    assert gsm8k.compute_score(response, truth, method="flexible") == flexible


def test_gsm8k_tells_wrong_from_absent():
    scores = [gsm8k.compute_score(text, "2", format_score=0.1, score=3) for text in ("#### 2", "#### 1", "2")]
    assert scores == [3, 0.1, 0]
    assert gsm8k.extract_solution("#### $1,200.") == "1200"
    with pytest.raises(ValueError, match="'strict' or 'flexible'"):
        gsm8k.extract_solution("2", method="loose")


@pytest.mark.parametrize(
    ("response", "truth", "expected"),
    [
        (r"\boxed{18.0}", 18, 1),
        (r"\boxed{-18}", 18, 0),
        (r"\boxed{10,\!000}", "10000", 1),
        (r"\boxed{\dfrac12}", "0.5", 1),
        (r"\boxed{2\frac{1}{2}}", "2.5", 1),
        (r"\boxed{\sqrt{8}}", r"2\sqrt2", 1),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", 1),
        (r"\boxed{x = 3}", "3", 1),
        (r"\boxed{30^\circ}", "30", 1),
        (r"\boxed{5 \text{ cm}}", "5", 1),
        (r"\boxed{\text{east}}", "east", 1),
        (r"\boxed{\text{east}}", r"\text{seat}", 0),
        (r"\boxed{\{2,1\}}", r"\{1,2\}", 1),
        (r"\boxed{(2,1)}", "(1,2)", 0),
        (r"\boxed{[1,2)}", "[1,2]", 0),
        (r"\boxed{3 \text{ or } 4}", "4", 0),
        (r"\boxed{3} no, \boxed{4}", "4", 1),
        (r"\boxed{4} no, \boxed{4", "4", 0),
        (r"$\boxed 4$ and 5", "4", 1),
        (r"\fbox{4}", "4", 1),
        (r"\boxed{}", "4", 0),
        (r"\boxed{\frac{4}{0}}", "4", 0),
        (r"\boxed{4 +* )}", "4", 0),
        ("It is 4", "4", 0),
    ],
)
def test_math(response, truth, expected):
    assert default_compute_score("HuggingFaceH4/MATH-500", response, truth) == expected


@pytest.mark.parametrize(
    ("response", "right", "pred"),
    [
        ("Answer: 1200", True, "1200"),
        ("ANSWER : $1,200.00.\nDone in 3 steps", True, "1200"),
        ("**Answer:**\n\n**1200**", True, "1200"),
        (r"Answer: it is \(\boxed{1200}\)", True, "1200"),
        ("Answer: $n = 1200$ ways", True, "n = 1200"),
        ("Answer: 1200 dollars", True, "1200"),
        ("Answer: 1200 million", False, "1200 million"),
        ("Answer: $1200$ or $7$", False, "1200 or 7"),
        ("Answer: 1200\nanswer: -1200", False, "-1200"),
        (r"\boxed{1200}", False, "[INVALID]"),
        ("Answer:", False, "[INVALID]"),
        pytest.param("Answer: 1200" + "\n" * 288, True, "1200", id="just inside the tail"),
        pytest.param("Answer: 1200" + "\n" * 289, False, "[INVALID]", id="just outside the tail"),
    ],
)
def test_dapo(response, right, pred):
    expected = {"score": 1 if right else -1, "acc": right, "pred": pred}
    assert default_compute_score("aime2025", response, "1200") == expected


@pytest.mark.parametrize(
    ("response", "expected"), [(r"\boxed{7.0}", 1), ("Answer: 7", -1), (r"\boxed{7}" + " " * 92, -1)]
)
def test_dapo_strict_box(response, expected):
    assert math_dapo.compute_score(response, 7, strict_box_verify=True)["score"] == expected


@pytest.mark.parametrize(
    ("source", "response", "truth", "expected"),
    [
        ("hiyouga/geometry3k", "<think>\nhm</think> \\boxed{4.0}", "4", 1),
        ("hiyouga/geometry3k", r"<think></think>\boxed{5}", "4", 0.1),
        ("hiyouga/geometry3k", r"<think>\boxed{4}</think>", "4", 0.9),
        ("hiyouga/geometry3k", r"So <think></think>\boxed{4}", "4", 0.9),
        ("hiyouga/geometry3k", "<think></think> 4", "4", 0),
        ("numina_olympiads", r"The answer is \boxed{\frac{\pi}{2}}.", r"\pi/2", 1),
        ("numina_olympiads", "The answer is: $1/2$. This is 3 less.", "0.5", 1),
        ("numina_olympiads", "So we get 12.", 12, 1),
        ("numina_olympiads", "Thus $x = 12$ is the answer.", 12, 1),
        ("numina_olympiads", "12", 12, 1),
        ("numina_olympiads", r"\boxed{\sqrt{12}}", r"$2\sqrt{3}$", 1),
        ("numina_olympiads", "12 fails, so the answer is 13", 12, 0),
        ("numina_olympiads", "", 12, 0),
        ("searchR1_nq", "<answer> the U.S.A! </answer>", {"target": ["America", "USA"]}, 1),
        ("searchR1_nq", "<answer>Oslo</answer><answer>Bern</answer>", {"target": ["Oslo"]}, 0),
        ("searchR1_nq", "<answer>Oslo</answer><answer>Bern", {"target": "Oslo"}, 1),
        ("searchR1_nq", "<answer>Oslo or Bern</answer>", {"target": ["Oslo"]}, 0),
        ("searchR1_nq", "<answer>1905</answer>" * 10, {"target": [1905]}, 1),
        ("searchR1_nq", "<answer>1905</answer>" + "</answer>" * 10, {"target": ["1905"]}, 0.25),
        ("searchR1_nq", "<answer></answer>", {"target": ["The The"]}, 0),
        ("searchR1_nq", "<answer>the the</answer>", {"target": ["The The"]}, 1),
        ("searchR1_nq", "Oslo", {"target": ["Oslo"]}, 0),
    ],
)
def test_other_sources(source, response, truth, expected):
    assert default_compute_score(source, response, truth) == pytest.approx(expected)


def test_scorers_that_only_plugins_reach():
    assert free_form.compute_score(r"So the answer is $\frac{2}{4}$.", 0.5) == 1
    assert free_form.compute_score(r"\boxed{3}, not 4", 4) == 0
    assert free_form.compute_score("No idea", 4) == 0
    assert geo3k.compute_score("4", "4", use_boxed=False, format_score=0.5) == 0.5
    assert math_reward.is_equiv("1/2", r"\frac12")
    assert not math_reward.is_equiv("1", None)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("truth", [None, " ", float("nan"), True, ["1"], {"target": []}])
def test_broken_truth_raises_even_without_an_answer(source, truth):
    with pytest.raises(ValueError, match="ground_truth"):
        default_compute_score(source, "", truth)


def test_gsm8k_truth_must_be_a_number():
    with pytest.raises(ValueError, match="one number"):
        gsm8k.compute_score("#### 2", "1 + 1\n#### 2")


def test_scoring_off_the_main_thread():
    responses = [rf"\boxed{{\sqrt{{{n}}}}}" for n in (4, 9, 16)]
    with ThreadPoolExecutor(3) as pool:
        for scorer in (math_reward, free_form):
            assert list(pool.map(scorer.compute_score, responses, "333")) == [0, 1, 0]


@pytest.mark.parametrize("unit", ["9", "1,", " ", "$", "#### ", r"\boxed{", "<answer>", "Answer:", "{"])
def test_degenerate_responses_are_wrong(unit):
    response = unit * (100_000 // len(unit))
    for source in SOURCES:
        result = default_compute_score(source, response, {"target": "7"} if "search" in source else "7")
        assert result == 0 or result["score"] == -1
    assert gsm8k.compute_score(response, "7", method="flexible") == 0


@pytest.mark.parametrize(
    ("source", "hint"), [("gsm8k", "did you mean 'openai/gsm8k'"), ("xyz", "math_dapo"), ("taco", "sandbox")]
)
def test_unscorable_sources_are_explained(source, hint):
    assert hint in problem_with(source)
    with pytest.raises(NotImplementedError, match="custom_reward_function.path"):
        default_compute_score(source, "", "1")


def test_known_sources_have_no_problem():
    assert not any(map(problem_with, SOURCES))


noise = st.lists(
    st.sampled_from([*"{}\\$-.,/07 \na", r"\boxed", r"\boxed{", "#### ", "<answer>", "</answer>"])
).map("".join)
balanced = st.recursive(
    st.sampled_from(["x", "1", " ", r"\{", r"\}", r"\\"]),
    lambda inner: st.lists(inner, max_size=3).map(lambda parts: "{" + "".join(parts) + "}"),
    max_leaves=8,
)


@seeded
@given(
    noise, st.integers(-(10**12), 10**12), st.sampled_from(["", "$", "€"]), st.sampled_from(["", ".", ","])
)
def test_final_number_survives_its_formatting(before, cents, currency, after):
    written = f"{'-' * (cents < 0)}{currency}{abs(cents) // 100:,}.{abs(cents) % 100:02}"
    for method in ("strict", "flexible"):
        assert Fraction(gsm8k.extract_solution(f"{before}#### {written}{after}", method)) * 100 == cents


@seeded
@given(noise, balanced)
def test_last_box_and_tag_are_found_after_any_noise(before, content):
    assert extraction.last_box_content(before + r"\boxed{" + content + "}}.") == content
    assert search_qa.extract_solution(f"{before}<answer>{content}</answer>") == content.strip()
    assert extraction.normalize_final_answer(before) is not None


def run_in_grader(code, cwd):
    """Run `code` in a fresh interpreter that has loaded the package by path, as a grader does."""
    prelude = f"""
        import importlib.util, sys, types
        spec = importlib.util.spec_from_file_location("hotbunk_scorers", {scorers.__file__!r})
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        from hotbunk_scorers.verl_names import provide, provide_reward_modules
    """
    subprocess.run([sys.executable, "-c", dedent(prelude) + dedent(code)], cwd=cwd, check=True)


def test_verl_imports_resolve_and_stay_light(tmp_path: Path):
    (tmp_path / "verl").mkdir()
    code = r"""
        dataset = types.ModuleType("dataset")
        provide_reward_modules()
        provide({"verl.utils.dataset.rl_dataset": dataset})
        provide_reward_modules()

        import verl.utils.dataset.rl_dataset
        import verl.utils.reward_score.math_dapo
        from verl.utils.reward_score import _default_compute_score, default_compute_score
        from verl.utils.reward_score import geo3k, gsm8k, math_reward, math_verify
        from verl.utils.reward_score.math import is_equiv, last_boxed_only_string, remove_boxed

        assert verl.utils.dataset.rl_dataset is dataset
        assert verl.utils.reward_score.math_dapo.compute_score("Answer: 2", "2")["acc"]
        assert gsm8k.compute_score(solution_str="#### 2.0", ground_truth="2") == 1
        assert _default_compute_score("openai/gsm8k", "#### 3", "2", sandbox_fusion_url=None) == 0
        assert remove_boxed(last_boxed_only_string(r"a \boxed{2} b")) == "2"
        assert not {"mpmath", "sympy", "torch", "trainer"} & set(sys.modules)
    """
    run_in_grader(code, tmp_path)


def test_an_installed_verl_is_left_alone(tmp_path: Path):
    (tmp_path / "verl").mkdir()
    (tmp_path / "verl" / "__init__.py").write_text("REAL = True\n")
    code = """
        provide_reward_modules()
        import verl
        provide_reward_modules()
        assert verl.REAL and "verl.utils" not in sys.modules
    """
    run_in_grader(code, tmp_path)
