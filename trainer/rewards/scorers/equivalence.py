"""Decides whether an answer has the value of a ground truth. What cannot be shown equal is different."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction

from .answers import (
    NEGATIVE_INFINITY,
    POSITIVE_INFINITY,
    Container,
    ParsedAnswer,
    Quantity,
    Relation,
    Text,
    make_text,
    parse_answer,
    split_choice,
)
from .evaluation import SAMPLE_COUNT, Evaluator, UndefinedValueError, Value
from .expressions import Expression, apply_operator
from .latex_tokens import Tokens, UnsupportedAnswerError, tokenize

_MIN_ROUNDED_DIGITS = 6  # Of a decimal that stands for an irrational number: decimals and significant digits.
_MIN_FLOAT_DIGITS = 15  # Of a decimal that stands for a repeating one, as a float in a data file does.
_MIN_DEFINED_POINTS = 4
_LABEL_OPERATORS = ("product", "reciprocal", "abs")
_BARE_LISTS = ("list", "and", "or")
_REVERSED_OPERATORS = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "=": "=", r"\ne": r"\ne"}
_ASSIGNMENT_OPERATORS = {"=", r"\approx", r"\in"}


def are_equivalent(answer: str, truth: str) -> bool:
    answer_tokens = tokenize(answer)
    truth_tokens = tokenize(truth)
    if not answer_tokens:
        return False
    if make_text(answer_tokens) == make_text(truth_tokens):
        return True
    answer_choice = split_choice(answer_tokens)
    truth_choice = split_choice(truth_tokens)
    if answer_choice and truth_choice:
        return all(map(_compare_tokens, answer_choice, truth_choice))
    return any(
        _compare_tokens(answer_part, truth_part)
        for answer_part in answer_choice or [answer_tokens]
        for truth_part in truth_choice or [truth_tokens]
    )


def _compare_tokens(answer: Tokens, truth: Tokens) -> bool:
    try:
        return _Comparison().compare_answers(parse_answer(answer), parse_answer(truth))
    except (UnsupportedAnswerError, UndefinedValueError):
        return False


def _is_label(operand: ParsedAnswer, allow_sum: bool) -> bool:
    """Whether `operand` names a value, as the left side of `x = 3` or of `|AB| = 3` does.

    In an answer, an expression in several variables, such as `100m + n`, names the requested value. In a
    ground truth, `x + y = 3` is the requested equation.
    """
    if isinstance(operand, Container):
        is_tuple_or_ratio = operand.category in ("()", "ratio")
        return is_tuple_or_ratio and all(_is_label(element, allow_sum) for element in operand.elements)
    if isinstance(operand, Quantity):
        if allow_sum and len(operand.expression.collect_variables()) > 1:
            return True
        return bool(operand.letters) or _is_label_expression(operand.expression, allow_sum)
    return isinstance(operand, Text) and bool(re.fullmatch(r"(m?\\angle)?[a-zA-Z]+", "".join(operand.parts)))


def _is_label_expression(expression: Expression, allow_sum: bool) -> bool:
    if expression.operator in ("variable", "call") or expression.text == "e":
        return True
    if expression.operator in ("sin", "cos", "tan"):
        return bool(expression.collect_variables())
    is_allowed = expression.operator in _LABEL_OPERATORS or (allow_sum and expression.operator == "sum")
    return is_allowed and all(_is_label_expression(operand, allow_sum) for operand in expression.operands)


def _collect_variables(operand: ParsedAnswer) -> set[str]:
    if isinstance(operand, Container):
        return set().union(*map(_collect_variables, operand.elements))
    return operand.expression.collect_variables() if isinstance(operand, Quantity) else set()


def _convert_inequality(answer: ParsedAnswer) -> ParsedAnswer:
    r"""Rewrite `1 < x <= 2` as `x \in (1, 2]`, and alternatives for one variable as a union."""
    if isinstance(answer, Container) and answer.category == "or":
        labels: set[ParsedAnswer] = set()
        intervals: list[ParsedAnswer] = []
        for element in map(_convert_inequality, answer.elements):
            if not (isinstance(element, Relation) and element.operators == (r"\in",)):
                return answer
            labels.add(element.operands[0])
            intervals.append(element.operands[1])
        union = Container("union", tuple(intervals))
        return Relation((labels.pop(), union), (r"\in",)) if len(labels) == 1 else answer
    if not isinstance(answer, Relation):
        return answer

    operands = list(answer.operands)
    operators = list(answer.operators)
    if set(operators) <= {">", ">="}:
        operands.reverse()
        operators = [_REVERSED_OPERATORS[operator] for operator in reversed(operators)]
    indices = [index for index, operand in enumerate(operands) if _collect_variables(operand)]
    if not set(operators) <= {"<", "<="} or len(indices) != 1:
        return answer
    if indices == [0]:
        operands.insert(0, NEGATIVE_INFINITY)
        operators.insert(0, "<")
    elif indices == [len(operands) - 1]:
        operands.append(POSITIVE_INFINITY)
        operators.append("<")
    variable = operands[1]
    if len(operands) != 3 or not (
        isinstance(variable, Quantity) and variable.expression.operator == "variable"
    ):
        return answer
    brackets = ("(" if operators[0] == "<" else "[") + (")" if operators[1] == "<" else "]")
    return Relation((variable, Container(brackets, (operands[0], operands[2]))), (r"\in",))


def _is_interval_condition(answer: ParsedAnswer) -> bool:
    """Whether `answer` is a condition such as `1 < x < 2`, whose bounds are not the pair `1, 2`."""
    if not isinstance(answer, Relation) or answer.operators != (r"\in",):
        return False
    return isinstance(answer.operands[1], Container) and answer.operands[1].category == "()"


def _sort_assignments(container: Container) -> Container:
    """Put `y = 2, x = 1` in the order of the variables' names, which a tuple without labels implies."""
    by_name: dict[str, ParsedAnswer] = {}
    for element in container.elements:
        if isinstance(element, Relation) and isinstance(label := element.operands[0], Quantity):
            by_name[label.expression.text] = element
    if container.category not in _BARE_LISTS or len(by_name) != len(container.elements):
        return container
    return Container(container.category, tuple(by_name[name] for name in sorted(by_name)))


def _is_root_label(label: ParsedAnswer) -> bool:
    """The indices of `x_1 = 3, x_2 = 5` number the roots of an equation in no particular order."""
    return isinstance(label, Quantity) and re.fullmatch(r"x_\d", label.expression.text) is not None


def _is_clock_time(ratio: Container) -> bool:
    texts = [element.expression.text if isinstance(element, Quantity) else "" for element in ratio.elements]
    return re.fullmatch(r"\d\d?(:[0-5]\d){1,2}", ":".join(texts)) is not None


def _get_decimal_count(expression: Expression) -> tuple[int, int]:
    """Return the decimals and the significant digits of a decimal literal, or zeros for anything else."""
    literal = expression.operands[0] if expression.operator == "negate" else expression
    if literal.operator != "number" or not re.fullmatch(r"\d*\.\d+", literal.text):
        return 0, 0
    return len(literal.text.partition(".")[2]), len(literal.text.replace(".", "").lstrip("0"))


def _is_nearest_float(decimal: Expression, value: Fraction) -> bool:
    """Whether `value` is a simple fraction with no finite decimal form, and `decimal` spells its float."""
    if _get_decimal_count(decimal)[1] < _MIN_FLOAT_DIGITS or abs(value) > 1e15 or value.denominator > 10**6:
        return False
    if 10**20 % value.denominator == 0:
        return False
    literal = -decimal.operands[0].value if decimal.operator == "negate" else decimal.value
    return literal == Fraction(repr(float(value)))


class _Comparison:
    def __init__(self) -> None:
        self._evaluator = Evaluator()

    def compare_answers(self, answer: ParsedAnswer, truth: ParsedAnswer) -> bool:
        self._evaluator.charge_budget(5)
        if answer == truth:
            return True
        if isinstance(answer, Relation) and isinstance(truth, Relation):
            with suppress(UndefinedValueError):
                if self._compare_relations(answer, truth):
                    return True
        answer = _convert_inequality(answer)
        truth = _convert_inequality(truth)
        for condition, other in ((answer, truth), (truth, answer)):
            if (
                _is_interval_condition(condition)
                and isinstance(other, Container)
                and other.category in _BARE_LISTS
            ):
                return False
        answer_label, answer_value = self._split_label(answer, allow_sum=True)
        truth_label, truth_value = self._split_label(truth, allow_sum=False)
        if answer_label and truth_label and not self.compare_answers(answer_label, truth_label):
            return False
        if isinstance(answer_value, Quantity) and isinstance(truth_value, Quantity):
            return self._compare_quantities(answer_value, truth_value)
        if isinstance(answer_value, Container) and isinstance(truth_value, Container):
            return self._compare_containers(answer_value, truth_value)
        for container, other in ((answer_value, truth_value), (truth_value, answer_value)):
            if isinstance(container, Container) and isinstance(other, Quantity):
                return self._compare_with_scalar(container, other)
        return answer_value == truth_value

    def _split_label(self, answer: ParsedAnswer, allow_sum: bool) -> tuple[ParsedAnswer | None, ParsedAnswer]:
        r"""Return the label and the value of `x = 1/2 = 0.5` or `\pi \approx 3.14`. Each step must hold."""
        if not isinstance(answer, Relation) or not set(answer.operators) <= _ASSIGNMENT_OPERATORS:
            return None, answer
        label = answer.operands[0] if _is_label(answer.operands[0], allow_sum) else None
        start = 1 if label else 0
        value = answer.operands[start]
        is_definition = isinstance(label, Quantity) and label.expression.operator == "call"
        if not is_definition and _collect_variables(value) & _collect_variables(answer.operands[0]):
            return None, answer
        for operator, operand in zip(answer.operators[start:], answer.operands[start + 1 :], strict=True):
            if not (isinstance(value, Quantity) and isinstance(operand, Quantity)):
                return None, answer
            if operator == r"\approx" and self._is_rounding(operand.expression, value.expression):
                continue
            if operator != "=" or not self._compare_quantities(operand, value):
                return None, answer
            value = operand if operand.unit else value
        return label, value

    def _compare_quantities(self, answer: Quantity, truth: Quantity) -> bool:
        if answer.unit and truth.unit and answer.unit != truth.unit:
            return False
        if answer.letters and truth.letters:
            return answer.letters == truth.letters
        return self._compare_expressions(answer.expression, truth.expression)

    def _compare_expressions(self, answer: Expression, truth: Expression) -> bool:
        if answer == truth:
            return True
        try:
            pairs = self._sample_values(answer, truth)
            if all(self._evaluator.are_equal(left, right) for left, right in pairs):
                return True
            for decimal, other in ((answer, truth), (truth, answer)):
                if min(_get_decimal_count(decimal)) >= _MIN_ROUNDED_DIGITS and not other.collect_variables():
                    value = self._evaluator.evaluate(other)
                    if isinstance(value, Fraction):
                        return _is_nearest_float(decimal, value)
                    return self._is_rounding(decimal, other)
        except UndefinedValueError:
            pass
        return False

    def _is_rounding(self, decimal: Expression, exact: Expression) -> bool:
        if decimal.collect_variables() or exact.collect_variables():
            return False
        evaluator = self._evaluator
        error = evaluator.evaluate(apply_operator("sum", decimal, apply_operator("negate", exact)))
        max_error = Fraction(1, 2 * 10 ** _get_decimal_count(decimal)[0])
        return abs(evaluator.to_float(error)) <= evaluator.to_float(max_error)

    def _sample_values(self, left: Expression, right: Expression) -> Iterator[tuple[Value, Value]]:
        """Yield both values at each sample point where both are defined. Raise if too few points are."""
        variables = left.collect_variables() | right.collect_variables()
        if not variables:
            yield self._evaluator.evaluate(left), self._evaluator.evaluate(right)
            return
        defined_count = 0
        for point_index in range(SAMPLE_COUNT):
            self._evaluator.select_point(variables, point_index)
            try:
                values = (self._evaluator.evaluate(left), self._evaluator.evaluate(right))
            except UndefinedValueError:
                continue
            defined_count += 1
            yield values
        if defined_count < _MIN_DEFINED_POINTS:
            raise UndefinedValueError(f"The expressions are defined at only {defined_count} sample points.")

    def _compare_relations(self, answer: Relation, truth: Relation) -> bool:
        reversed_operators = tuple(_REVERSED_OPERATORS.get(operator) for operator in answer.operators[::-1])
        for operands, operators in (
            (answer.operands, answer.operators),
            (answer.operands[::-1], reversed_operators),
        ):
            if operators == truth.operators and (
                self._compare_in_order(operands, truth.operands)
                or self._are_proportional(operands, truth.operands, operators[0])
            ):
                return True
        return False

    def _are_proportional(
        self, answer_sides: Sequence[ParsedAnswer], truth_sides: Sequence[ParsedAnswer], operator: str | None
    ) -> bool:
        """Whether two relations differ only by moved terms and a factor, as `2y = 2x` and `x = y` do."""
        sides = [side for side in (*answer_sides, *truth_sides) if isinstance(side, Quantity)]
        if len(sides) != 4 or len(answer_sides) != 2 or operator not in _REVERSED_OPERATORS:
            return False
        if any(side.unit or (side.letters and len(side.letters) > 1) for side in sides):
            return False
        answer, truth = (
            apply_operator("sum", left.expression, apply_operator("negate", right.expression))
            for left, right in (sides[:2], sides[2:])
        )
        if not answer.collect_variables() or not truth.collect_variables():
            return False
        ratio = None
        for answer_value, truth_value in self._sample_values(answer, truth):
            if answer_value == 0 or truth_value == 0:
                return False
            point_ratio = self._evaluator.multiply(answer_value, 1 / truth_value)
            if ratio is not None and not self._evaluator.are_equal(ratio, point_ratio):
                return False
            ratio = point_ratio
        return ratio is not None and (operator in ("=", r"\ne") or (ratio.imag == 0 and ratio > 0))

    def _compare_containers(self, answer: Container, truth: Container) -> bool:
        answer = _sort_assignments(answer)
        truth = _sort_assignments(truth)
        categories = {answer.category, truth.category}
        if len(answer.elements) != len(truth.elements):
            return False
        if categories == {"ratio"} and not (_is_clock_time(answer) or _is_clock_time(truth)):
            return self._compare_ratios(answer, truth)
        if categories == {"union"}:
            return self._compare_in_any_order(answer.elements, truth.elements)
        if categories <= {*_BARE_LISTS, "set"}:
            relations = [item for item in (*answer.elements, *truth.elements) if isinstance(item, Relation)]
            is_condition = any("=" not in relation.operators for relation in relations)
            labels = {relation.operands[0] for relation in relations}
            if categories == {"and", "or"} and (is_condition or len(labels) > 1):
                return False
            is_ordered = len(labels) > 1 and not all(map(_is_root_label, labels))
            if is_ordered and len(relations) < 2 * len(truth.elements):
                # `x = 1, y = 2` matches `1, 2`, but not `2, 1`.
                return self._compare_in_order(answer.elements, truth.elements)
            return self._compare_in_any_order(answer.elements, truth.elements)
        if len(categories) == 1 or categories in ({"()", "list"}, {"()", "and"}):
            return self._compare_in_order(answer.elements, truth.elements)
        return False

    def _compare_in_order(self, answers: Sequence[ParsedAnswer], truths: Sequence[ParsedAnswer]) -> bool:
        return all(self.compare_answers(answer, truth) for answer, truth in zip(answers, truths, strict=True))

    def _compare_in_any_order(self, answers: Sequence[ParsedAnswer], truths: Sequence[ParsedAnswer]) -> bool:
        unmatched = list(truths)
        for answer in answers:
            match = next((truth for truth in unmatched if self.compare_answers(answer, truth)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _compare_ratios(self, answer: Container, truth: Container) -> bool:
        if self._compare_in_order(answer.elements, truth.elements):
            return True
        answer_quotients = _divide_by_last_term(answer)
        truth_quotients = _divide_by_last_term(truth)
        if not answer_quotients or not truth_quotients:
            return False
        return all(map(self._compare_expressions, answer_quotients, truth_quotients))

    def _compare_with_scalar(self, container: Container, scalar: Quantity) -> bool:
        if container.category == "set" and len(container.elements) == 1:
            return self.compare_answers(container.elements[0], scalar)
        if container.category == "or":  # Several forms of one value, as in `1/2 or 0.5`.
            return all(
                isinstance(element, Quantity) and self._compare_quantities(element, scalar)
                for element in container.elements
            )
        quotients = _divide_by_last_term(container) if container.category == "ratio" else []
        if len(quotients) != 1 or scalar.unit:
            return False
        if _is_clock_time(container):  # `5:12` may be a ratio, but `10:30` is not in lowest terms.
            terms = [int(term.expression.value) for term in container.elements if isinstance(term, Quantity)]
            if math.gcd(*terms) != 1 or terms[1] < 10:
                return False
        return self._compare_expressions(quotients[0], scalar.expression)


def _divide_by_last_term(ratio: Container) -> list[Expression]:
    """Return the other terms divided by the last one, or nothing if a term is not a plain expression."""
    terms = [term.expression for term in ratio.elements if isinstance(term, Quantity) and not term.unit]
    if len(terms) != len(ratio.elements):
        return []
    return [apply_operator("product", term, apply_operator("reciprocal", terms[-1])) for term in terms[:-1]]
