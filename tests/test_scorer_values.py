"""A built-in scorer accepts every form of the right value, rejects any other value, and never raises."""

import random
import resource
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest

from trainer.rewards.scorers import default_compute_score, free_form, gsm8k, math_dapo
from trainer.rewards.scorers.values import same_value

DIFFERENT_PAIRS = [
    # Small differences.
    (r"\frac{1}{2^{70}}", r"\frac{1}{2^{71}}"),
    (r"3 \times 10^{-19}", r"1.6 \times 10^{-19}"),
    (r"10^{-30}", "0"),
    (r"e^{-100}", r"e^{-101}"),
    (r"\frac{\pi}{10^{20}}", r"\frac{\sqrt{2}}{10^{20}}"),
    (r"2^{2024}", r"2^{2024}-1"),
    (r"x + 10^{-30}", "x"),
    (r"(0.0000001, 1)", r"(0.0000002, 1)"),
    (r"\sqrt{2}", "1.414213"),
    (r"\sqrt{2}", "1.41"),
    (r"\frac{1}{3}", "0.333333"),
    ("2/3", "0.6666666666666667"),
    ("0.66666666666666661", "0.66666666666666662"),
    ("0.333...", "0.333"),
    (r"\sqrt{10^{12}}", "1000000.4"),
    # Subscripts.
    ("101_2", "101_3"),
    ("101_2", "101"),
    ("1A_{16}", "A_{16}"),
    ("x_1", "x_2"),
    # Units, scale words and other text.
    (r"5 \text{ cm}", r"5 \text{ km}"),
    ("5 cm", "5 km"),
    (r"5 \text{ cm}^2", r"5 \text{ cm}^3"),
    (r"5 \text{ mW}", r"5 \text{ MW}"),
    (r"5 \text{ miles east}", r"5 \text{ miles west}"),
    (r"\$5", r"5 \text{ cents}"),
    (r"\$5", "€5"),
    (r"30^\circ", r"30 \text{ radians}"),
    (r"20^\circ C", r"20^\circ F"),
    (r"5 \text{ million}", "5"),
    (r"5 \text{ tenths}", "5"),
    (r"5 \text{ factorial}", "5"),
    (r"5 \text{ or more}", "5"),
    (r"5 \text{ degrees below zero}", "5"),
    (r"\text{not } 5", "5"),
    (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}"),
    (r"50\%", "50"),
    (r"5 \text{ quadrillion dollars}", "5"),
    (r"5 \text{ sixteenths}", "5"),
    (r"5 \text{ groups of twenty}", "5"),
    (r"5 \text{ more}", "5"),
    (r"5 \text{ times more apples}", "5"),
    (r"5 \text{ more apples}", r"5 \text{ fewer apples}"),
    (r"1 \text{ third}", "1"),
    (r"5 \text{ mph}", r"5 \text{ km/h}"),
    ("2t", "2"),
    ("2ab", "2"),
    ("east", "seat"),
    ("no", "on"),
    ("ABC", "ACB"),
    # Clock times and ratios.
    ("2:00", "11:00"),
    ("2:30", "1:15"),
    ("10:30", r"\frac{1}{3}"),
    ("3:4", "4:3"),
    # Notation.
    ("2(3)", "5"),
    ("2 3", "5"),
    ("0,500", "500"),
    ("1$2", "12"),
    (r"2\binom{4}{2}", "8"),
    (r"\sin 30^\circ", r"\sin 30"),
    ("5^T", "5"),
    ("5!!", "120"),
    ("R + r", "2r"),
    ("f'(x)", "f(x)"),
    ("f(2)", "2f"),
    ("|x|", "x"),
    ("|x - 1000|", "1000 - x"),
    ("|xy|", "xy"),
    (r"\ln x", r"\log x"),
    (r"\frac{1}{0}", r"\frac{2}{0}"),
    (r"\infty", r"-\infty"),
    (r"\pm 2", "2"),
    (r"\pm 1 \pm i", "1+i, -1-i"),
    # Relations and containers.
    ("2x + 1 = 3", "3"),
    ("1 + 1 = 3", "3"),
    (r"3 \approx 4", "3"),
    ("x = 3", "y = 3"),
    ("x > 3", r"x \ge 3"),
    ("x + y > 3", "-x - y > -3"),
    (r"x \ne 3", "3"),
    ("1 < x < 2", "1, 2"),
    (r"x > 1 \text{ or } x < 2", r"x > 1 \text{ and } x < 2"),
    ("x = 1, y = 2", "x = 2, y = 1"),
    ("y = 2, x = 1", "(2, 1)"),
    ("x_1 = 3, x_2 = 5", "(5, 3)"),
    ("P(x) = x^2", "Q(x) = x^2"),
    ("P(1) = 2", "P(3) = 2"),
    ("A(x+1) = 3x", "3x"),
    (r"\sin 1 = 2", "2"),
    (r"\frac12 \text{ or } 0.4", "0.5"),
    (r"\mathbb{R} \setminus \{1\}", r"(-\infty, 1] \cup (1, \infty)"),
    ("(B) 12", "(C) 12"),
    ("(B) 12", "(B) 13"),
    ("(B) 12", "C"),
    ("(B) (C)", "B"),
    ("(B) (c)", "B"),
    ("(A) + 1", "1"),
    (r"x = 1 \text{ or } y = 1", "1"),
    (r"1 \text{ grand}", "1"),
    ("3abcs", "3"),
    (r"(B) \text{ is wrong}", "B"),
    ("1, 1, 2", "1, 2, 2"),
    (r"\{1, 2\}", "(1, 2)"),
    ("(1,200)", "1200"),
    (r"\begin{pmatrix} 1 & 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
]

EQUAL_PAIRS = [
    (r"\frac{1}{2^{70}}", "2^{-70}"),
    (r"1.6 \times 10^{-19}", "16e-20"),
    ("2^{2024} - 1", "4^{1012} - 1"),
    (r"\sqrt{2}", "1.414214"),
    (r"0.1\overline{6}", r"\frac16"),
    (r"\frac{1}{\sqrt{3} - 1}", r"\frac{\sqrt3 + 1}{2}"),
    (r"\sqrt[3]{-8}", "-2"),
    (r"\log_2 8", "3"),
    (r"\lfloor \sqrt{49} \rfloor", r"\lceil 6.5 \rceil"),
    (r"\sin \pi", "0"),
    (r"\sin 30^\circ", "0.5"),
    (r"\sin^{-1} 1", "pi/2"),
    (r"e^{i\pi}", "-1"),
    ("(1+i)^2", "2i"),
    (r"\sin^2 x + \cos^2 x", "1"),
    (r"\binom{n}{2}", r"\frac{n(n-1)}{2}"),
    (r"{5 \choose 2}", r"\frac{5!}{2!3!}"),
    (r"\gcd(12, 18)", r"\max(5, 6)"),
    ("|x||y|", "|xy|"),
    ("xy", "yx"),
    ("2(3)", "6"),
    ("2√2", r"\sqrt{8}"),
    ("x² + ½", "x**2 + 0.5"),
    ("1 1/2", r"1\tfrac{1}{2}"),
    (r"1\,000", "10^3"),
    (r"1, \! 000", "1000"),
    (r"\frac{1,000}{4}", "250"),
    (r"50\%", "0.5"),
    (r"33\frac{1}{3}\%", "1/3"),
    (r"50 \text{ percent}", r"50\%"),
    (r"\$1.5 \text{ million}", "1,500,000"),
    (r"\$5", "5 dollars"),
    (r"5 \text{ cm}^2", r"5 \text{ square centimeters}"),
    (r"5 \text{ km/h}", "5 kilometers per hour"),
    (r"5 \text{ red marbles}", "5"),
    (r"30^{\circ}", r"30 \text{ degrees}"),
    ("101_2", "101_{2}"),
    ("02:00", "2:00"),
    (r"4:30 \text{ p.m.}", r"\text{4:30 PM}"),
    ("2:4", "1:2"),
    ("5:12", r"\frac{5}{12}"),
    (r"\textbf{(C)}", "C"),
    (r"\text{Yes}", "yes"),
    (r"\text{two}", "2"),
    (r"x = \frac{2}{4} = 0.5", "1/2"),
    (r"\frac{\pi}{2} \approx 1.57", r"\pi/2"),
    (r"\angle ABC = 30^\circ", "30"),
    (r"e = \frac12", "0.5"),
    ("f(x) = x^2 - 1", "(x-1)(x+1)"),
    ("y = 2x + 1", "4x - 2y + 2 = 0"),
    (r"1 \pm \sqrt{2}", r"1 - \sqrt2, 1 + \sqrt2"),
    (r"x = 1 \text{ or } x = 2", r"\{2, 1\}"),
    ("y = 2, x = 1", "(1, 2)"),
    (r"1 < x \le 2", r"\left(1, 2\right]"),
    (r"\{x \mid x < 0 \text{ or } x \ge 1\}", r"[1, +\infty) \cup (-\infty, 0)"),
    (r"\mathbb{R}", r"(-\infty, \infty)"),
    (r"\frac12 \begin{pmatrix} 2 \\ 1 \end{pmatrix}", r"\left[\begin{array}{c} 1 \\ 0.5 \end{array}\right]"),
    ("2/3", "0.6666666666666666"),
    (r"-\frac{100}{7}", "-14.285714285714286"),
    (r"0.\overline3", "1/3"),
    (r"{1 + 2 \over 5 + 1}", "0.5"),
    ("P(x) = x^2 + 1", "1 + x^2"),
    ("h(x) = 2x", "h(x) = x + x"),
    (r"f^{-1}(x) = \frac{x-1}{2}", "(x-1)/2"),
    (r"P(X = 1) = \frac12", "0.5"),
    (r"\cos 2\alpha = \frac35", "0.6"),
    ("x_1 = 3, x_2 = 5", "5, 3"),
    (r"\frac12 \text{ or } 0.5", "1/2"),
    (r"\textbf{(B)}\ 12", "12"),
    (r"\textbf{(B) } \frac12", "B"),
    (r"\text{(B) } \frac12", r"\textbf{(B)}\ 0.5"),
    (r"\mathbb{R} \setminus \{1\}", r"(-\infty, 1) \cup (1, \infty)"),
    (r"\left\{x \in \mathbb{R} \middle| x > 1\right\}", r"(1, \infty)"),
    (r"\begin{pmatrix} \dfrac13 \\[6pt] 2 \end{pmatrix}", r"\begin{pmatrix} 1/3 \\ 2 \end{pmatrix}"),
    (r"5 \text{ miles per hour}", r"5 \text{ mph}"),
    (r"4:30 \text{ p.m.}", "4:30"),
    (r"1 \text{ solution}", "1"),
    *(
        (template.format(unit), "5")
        for template in ("5 {}", r"5 \text{{ {}}}")
        for unit in ("eggs", "paths", "times", "roots", "teeth", "more apples", "sq units", "cups of flour")
    ),
    (r"\sum_{k=1}^{n} a_k", r"\sum_{k = 1}^n a_{k}"),
]


def is_accepted(source, response, truth):
    result = default_compute_score(source, response, truth)
    return result["acc"] if isinstance(result, dict) else result >= 0.9


def collect_verdicts(first, second):
    """Return the verdicts of every math scorer, with either value as the ground truth."""
    verdicts = set()
    for answer, truth in ((first, second), (second, first)):
        for source in ("lighteval/MATH", "hiyouga/geometry3k", "numina_cn_k12"):
            verdicts.add(is_accepted(source, rf"\boxed{{{answer}}}", truth))
        verdicts.add(is_accepted("math_dapo", f"Answer: {answer}", truth))
        verdicts.add(is_accepted("numina_cn_k12", f"The answer is ${answer}$.", truth))
    return verdicts


@pytest.mark.parametrize(("first", "second"), DIFFERENT_PAIRS)
def test_different_values_are_rejected(first, second):
    assert collect_verdicts(first, second) == {False}


@pytest.mark.parametrize(("first", "second"), EQUAL_PAIRS)
def test_equivalent_forms_are_accepted(first, second):
    assert collect_verdicts(first, second) == {True}


def test_a_sum_labels_an_answer_but_not_a_ground_truth():
    for label in ("m + n", "100m + n", "a^2 + b^2"):
        assert same_value(f"{label} = 73", "73")
    assert not same_value("73", "x + y = 73")


@pytest.mark.parametrize(
    "response",
    [
        "Answer:\n$$\n\\boxed{73}\n$$",
        "**Answer**: 73",
        "**Answer: 73**",
        "__Final Answer__: `73`",
        "### Answer:\n\n\\[\n73\n\\]\n\nDone.",
        "Answer:\n```\n73\n```",
        "$$\n\\text{Answer: } 73\n$$",
        r"\boxed{\textbf{Answer:} 73}",
        "<b>Answer</b>: 73",
        "Answer\N{FULLWIDTH COLON}73",
        "Answer: 73</answer><|im_end|>",
        "Answer: **73** apples",
        "Answer: The value of $m+n$ is $73$. I hope it is correct.",
        r"Answer: $70 + 3 = \boxed{73}$",
        'Answer: "73"',
        r"Answer: Alice has \boxed{73} coins.",
        "Answer: Janet makes $73 every day.",
        "Answer: 73, because 70 + 3 = 73",
    ],
)
def test_dapo_reads_common_layouts(response):
    assert math_dapo.compute_score(response, "73") == {"score": 1, "acc": True, "pred": "73"}


@pytest.mark.parametrize(
    "line",
    [
        "$73$ million",
        "-$73$",
        r"-\boxed{73}",
        r"$73$\%",
        "not $73$",
        "it cannot be 73",
        "at least $73$",
        "she has at least 73",
        "she never has 73",
        "$73$ or 74",
        r"\boxed{74} or \boxed{73}",
        "2x = 73",
        "x >= 73",
        "x = 74 or x = 73",
    ],
)
def test_text_around_an_answer_is_not_dropped(line):
    assert math_dapo.compute_score(f"Answer: {line}", "73")["score"] == -1
    if "boxed" not in line:  # A box decides the answer of the other scorers by itself.
        assert not is_accepted("numina_cn_k12", f"The answer is {line}", "73")
        assert not is_accepted("numina_cn_k12", f"Thus {line}.", "73")
        assert free_form.compute_score(f"The answer is {line}", "73") == 0


@pytest.mark.parametrize(
    ("response", "truth", "expected"),
    [
        ("She has $5 and then $12 left.", 12, 1),
        (r"We get $\sqrt{8}$ in the end.", r"2\sqrt2", 1),
        ("It grows by 50%.", 0.5, 1),
        ("It grows by 50%.", 50, 0),
        ("It is $5$ million.", 5, 0),
    ],
)
def test_free_form_takes_the_last_formula_or_number(response, truth, expected):
    assert free_form.compute_score(response, truth) == expected


@pytest.mark.parametrize(
    ("answer", "right_value", "wrong_values"),
    [
        ("5 million", 5_000_000, [5]),
        ("2^3", 8, [2, 3]),
        ("2e3", 2000, [2, 3]),
        (r"2 \times 10^{3}", 2000, [2, 3, 1000]),
        ("5 1/2", 5.5, [5, 0.5]),
        (r"5\frac{1}{2}", 5.5, [5, 2]),
        (r"\sqrt{16}", 4, [16]),
        ("12 500", 12_500, [12, 500]),
        ("\N{EN DASH}5", -5, [5]),
        ("**18**", 18, []),
        (r"$\boxed{18}$", 18, []),
        ("12 cm^2", 12, [2]),
        ("25%", 25, []),
        ("3:30", None, [3, 30]),
        ("101_2", None, [101, 2]),
        ("5k", None, [5]),
    ],
)
@pytest.mark.parametrize("method", ["strict", "flexible"])
def test_gsm8k_takes_the_whole_number(answer, right_value, wrong_values, method):
    for truth in wrong_values:
        assert gsm8k.compute_score(f"#### {answer}", truth, method) == 0
    if right_value is not None:
        assert gsm8k.compute_score(f"#### {answer}", right_value, method) == 1


def test_gsm8k_rejects_a_part_of_a_calculation_or_a_range():
    assert [gsm8k.compute_score(f"#### {text}", 5) for text in ("5 + 3", "5 or 6", "5-6", "2+3")] == [
        0,
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("answer", "target", "expected"),
    [
        ("3.5", "35", 0),
        ("-5", "5", 0),
        ("1/2", "12", 0),
        ("50%", "50", 0),
        ("C++", "C", 0),
        ("vitamin", "vitamin A", 0),
        ("1,000", "1000", 1),
        ("1914-1918", "1914\N{EN DASH}1918", 1),
        ("A Tale of Two Cities.", "tale of two cities", 1),
    ],
)
def test_search_keeps_punctuation_that_is_part_of_a_value(answer, target, expected):
    assert (
        default_compute_score("searchR1_nq", f"<answer>{answer}</answer>", {"target": [target]}) == expected
    )


def test_a_fraction_is_a_valid_ground_truth():
    assert default_compute_score("lighteval/MATH", r"\boxed{\frac13}", Fraction(1, 3)) == 1


def make_random_expression(generator, depth):
    """Return LaTeX for a positive number, and its exact value."""
    if depth == 0:
        digit = generator.randint(1, 9)
        exponent = generator.choice([0, 0, 1, -19, -70, 40])
        return rf"{digit} \times 10^{{{exponent}}}", digit * Fraction(10) ** exponent
    left_text, left = make_random_expression(generator, depth - 1)
    right_text, right = make_random_expression(generator, generator.randrange(depth))
    return generator.choice(
        [
            (f"{left_text} + {right_text}", left + right),
            (rf"\left({left_text}\right)({right_text})", left * right),
            (rf"\dfrac{{{left_text}}}{{{right_text}}}", left / right),
            (f"({left_text})^{{-2}}", left**-2),
            (f"|-({left_text})|", left),
        ]
    )


@pytest.mark.parametrize("template", ["{}", r"({})\sqrt{{2}}", "({}) x", r"[0, {}] \cup [1, 2]", "y = {}"])
def test_random_expressions_match_only_their_exact_value(template):
    generator = random.Random(0)
    for _ in range(40):
        text, value = make_random_expression(generator, depth=2)
        for factor, expected in ((1, True), (2, False), (-1, False), (1 + Fraction(1, 10**30), False)):
            assert same_value(template.format(text), template.format(value * factor)) == expected, text


FRAGMENTS = r"""0 1 2 99999 .5 1e9 x y e i \pi \infty + - * / ^ _ ! % ° : , ; = < \ge \approx \in \pm \mp \cup
    ( ) [ ] { } \{ \} | $ \$ ' & \\ \frac \sqrt \binom \log \ln \tan \cot \arcsin \gcd \max \lfloor \rfloor
    f( \text{ \boxed{ \overline{ \begin{pmatrix} \end{pmatrix} cm million or per squared ² ½ ٣""".split()  # noqa: SIM905


def test_random_text_never_raises():
    generator = random.Random(0)
    for _ in range(1500):
        answer, truth = (" ".join(generator.choices(FRAGMENTS, k=generator.randint(1, 7))) for _ in range(2))
        assert same_value(answer, answer)
        for reference in (truth, "7", "x = 7"):
            assert math_dapo.compute_score(f"Answer: {answer}", reference)["score"] in (1, -1)
        assert gsm8k.compute_score(f"#### {answer}", 7) in (0, 1)


EXPENSIVE_ANSWERS = [
    "9^{9^{9^{9^9}}}",
    r"\pi^{\pi^{\pi^{\pi^{\pi^\pi}}}}",
    "(10^{100})!",
    r"\binom{99999999}{9999999}",
    "1e999999999",
    r"\sin(10^{10000})",
    r"\lfloor e^{e^{40}} \rfloor",
    "(x+y+z+1)^{99999}",
    r"\sum_{k=1}^{10^{12}} k^k",
    "(" * 499 + "8" + ")" * 499,
    r"\sqrt" * 199 + "8",
    r"\pm 1" * 199,
    "+".join([r"\frac{3^{30000}}{7^{17000}}"] * 35),
    "+".join(["x!"] * 330),
]


def test_expensive_answers_are_rejected_within_cpu_and_memory_limits():
    def set_limits():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    script = rf"""
from trainer.rewards.scorers import default_compute_score
for answer in {EXPENSIVE_ANSWERS!r}:
    print(default_compute_score("lighteval/MATH", "\\boxed{{" + answer + "}}", "7"))
"""
    command = [sys.executable, "-c", script]
    root = Path(__file__).parents[1]
    output = subprocess.check_output(command, cwd=root, preexec_fn=set_limits, text=True)
    assert output.split() == ["0.0"] * len(EXPENSIVE_ANSWERS)
