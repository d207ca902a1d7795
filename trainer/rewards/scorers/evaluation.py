"""Evaluates expressions at sample points: rational values exactly, others with 512 bits.

Every operation checks the size of its operands first, and one comparison has a fixed budget of operations.
The result therefore never depends on the speed of the machine.
"""

import math
import random
import threading
from collections.abc import Collection
from fractions import Fraction
from functools import reduce
from typing import Any

from mpmath.ctx_mp import MPContext

from .expressions import Expression
from .latex_tokens import UnsupportedAnswerError

Value = Any  # A `Fraction`, or an mpmath real or complex number.

_PRECISION_BITS = 512
_TOLERANCE_BITS = 400  # A relative error below 2^-400, about 4e-121, is rounding.
_MAX_EXACT_BITS = 100_000
_MAX_ARGUMENT_BITS = 64  # Of an exponent or an angle, whose size determines the cost of the operation.
_OPERATION_BUDGET = 100_000
_TRANSCENDENTAL_COST = 10
_GAMMA_COST = 200
# The magnitude of the variables at each sample point. Large and small ones expose a kink far from 1.
_SAMPLE_SCALES = (1, 1, 1, 1, 10, 10, Fraction(1, 100), Fraction(1, 100), 10**9, 10**9)
SAMPLE_COUNT = len(_SAMPLE_SCALES)

_thread_state = threading.local()


class UndefinedValueError(ArithmeticError):
    """The expression has no value at this sample point, or one that is too large to compute."""


def _get_context() -> Any:
    """mpmath changes a context's precision during a call, so threads cannot share one."""
    if not hasattr(_thread_state, "context"):
        _thread_state.context = MPContext()
    _thread_state.context.prec = _PRECISION_BITS
    return _thread_state.context


def _count_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _is_integer(value: Value) -> bool:
    return isinstance(value, Fraction) and value.denominator == 1


class Evaluator:
    """Serves one comparison of an answer with a ground truth."""

    def __init__(self) -> None:
        self._context = _get_context()
        self._tolerance = self._context.ldexp(1, -_TOLERANCE_BITS)
        self._remaining_budget = _OPERATION_BUDGET
        self._point: dict[str, Fraction] = {}

    def charge_budget(self, cost: int) -> None:
        self._remaining_budget -= cost
        if self._remaining_budget < 0:
            raise UnsupportedAnswerError(f"The comparison needs over {_OPERATION_BUDGET:,} operations.")

    def select_point(self, variables: Collection[str], point_index: int) -> None:
        """Assign every variable a value. The first four points cover the sign patterns of two variables."""
        self._point = {}
        self.charge_budget(len(variables))
        for variable_index, name in enumerate(sorted(variables)):
            generator = random.Random(f"{name} {point_index}")
            sign_bit = variable_index % 2 if point_index < 4 else 0
            is_negative = point_index >> sign_bit & 1
            if point_index in (4, 5):
                is_negative = generator.random() < 0.5
            magnitude = Fraction(generator.randrange(2**29, 2**32) | 1, 2**30) * _SAMPLE_SCALES[point_index]
            self._point[name] = -magnitude if is_negative else magnitude

    def evaluate(self, expression: Expression) -> Value:
        operands = [self.evaluate(operand) for operand in expression.operands]
        try:
            value = self._apply_operator(expression, operands)
        except ZeroDivisionError as error:
            raise UndefinedValueError("Division by zero.") from error
        return self._check_result(value)

    def are_equal(self, left: Value, right: Value) -> bool:
        return self._add(left, -right) == 0

    def multiply(self, left: Value, right: Value) -> Value:
        if isinstance(left, Fraction) and isinstance(right, Fraction):
            return self._check_result(left * right)
        return self._check_result(self.to_float(left) * self.to_float(right))

    def to_float(self, value: Value) -> Value:
        return (
            self._context.mpf(value.numerator) / value.denominator if isinstance(value, Fraction) else value
        )

    def _check_result(self, value: Value) -> Value:
        """Charge for the operation, and remove a real or imaginary part that is only rounding error."""
        if isinstance(value, Fraction):
            bit_count = _count_bits(value)
            self.charge_budget(1 + (bit_count // 3000) ** 2)  # The cost of a GCD is quadratic.
            if bit_count > _MAX_EXACT_BITS:
                raise UndefinedValueError(f"A rational value has over {_MAX_EXACT_BITS:,} bits.")
            return value
        self.charge_budget(2)
        if not self._context.isfinite(value):
            raise UndefinedValueError("A value is not finite.")
        if abs(value.imag) <= self._tolerance * abs(value.real):
            return value.real
        if abs(value.real) <= self._tolerance * abs(value.imag):
            return self._context.mpc(0, value.imag)
        return value

    def _add(self, left: Value, right: Value) -> Value:
        if isinstance(left, Fraction) and isinstance(right, Fraction):
            return self._check_result(left + right)
        left = self.to_float(left)
        total = left + self.to_float(right)
        return Fraction(0) if abs(total) <= self._tolerance * abs(left) else self._check_result(total)

    def _apply_operator(self, expression: Expression, operands: list[Value]) -> Value:
        context = self._context
        match expression.operator:
            case "number":
                return expression.value
            case "variable":
                return self._point[expression.text]
            case "constant":
                return +{r"\pi": context.pi, "e": context.e, "i": context.j}[expression.text]
            case "call":
                return self._call_unknown_function(expression.text, operands)
            case "sum":
                return reduce(self._add, operands)
            case "product":
                return reduce(self.multiply, operands)
            case "negate":
                return -operands[0]
            case "reciprocal":
                return 1 / operands[0]
            case "abs":
                return abs(operands[0])
            case "power":
                return self._compute_power(*operands)
            case "floor":
                return self._compute_floor(operands[0])
            case "ceil":
                return -self._compute_floor(-operands[0])
            case "factorial":
                return self._compute_factorial(operands[0])
            case "binomial":
                return self._compute_binomial(*operands)
            case "double_factorial" if _is_integer(operands[0]) and 0 <= operands[0] <= 5000:
                self.charge_budget(_GAMMA_COST)
                return Fraction(math.prod(range(int(operands[0]), 0, -2)))
            case "min" | "max" if all(operand.imag == 0 for operand in operands):
                select = min if expression.operator == "min" else max
                is_exact = all(isinstance(operand, Fraction) for operand in operands)
                return select(operands if is_exact else map(self.to_float, operands))
            case "gcd" | "lcm" if all(map(_is_integer, operands)):
                function = getattr(math, expression.operator)
                return reduce(lambda a, b: self._check_result(Fraction(function(int(a), int(b)))), operands)
            case "double_factorial" | "min" | "max" | "gcd" | "lcm":
                raise UndefinedValueError(f"{expression.operator} is undefined for these arguments.")
        return self._apply_transcendental(expression.operator, operands[0])

    def _call_unknown_function(self, name: str, arguments: list[Value]) -> Value:
        """Substitute a function that depends on `name` and has no symmetry or simple identity."""
        generator = random.Random(name)
        weighted = (generator.uniform(0.1, 1) * self.to_float(argument) for argument in arguments)
        return self._apply_transcendental("arctan", sum(weighted) + generator.uniform(0.1, 1))

    def _apply_transcendental(self, name: str, argument: Value) -> Value:
        self.charge_budget(_TRANSCENDENTAL_COST)
        context = self._context
        if name == "ln" and self.are_equal(self.to_float(argument), Fraction(1)):
            return self._add(argument, Fraction(-1))  # Exact to first order, and 0 within rounding error.
        argument = self.to_float(argument)
        if name != "ln":
            self._check_argument_size(argument)
        if name in ("sin", "cos", "tan", "cot", "sec", "csc") and argument != 0:
            # A multiple of pi/2 is exact, so that sin(pi) is 0 and tan(pi/2) is undefined.
            quarter_turns = context.nint((2 * argument / context.pi).real)
            if self.are_equal(argument, quarter_turns * context.pi / 2):
                sine = Fraction((0, 1, 0, -1)[int(quarter_turns) % 4])
                cosine = Fraction((1, 0, -1, 0)[int(quarter_turns) % 4])
                numerator = {"sin": sine, "tan": sine, "cos": cosine, "cot": cosine}.get(name, Fraction(1))
                return numerator / {"tan": cosine, "sec": cosine, "cot": sine, "csc": sine}.get(name, 1)
        return getattr(context, name.replace("arc", "a"))(argument)

    def _check_argument_size(self, argument: Value) -> None:
        magnitude_bits = self._context.mag(argument) if argument != 0 else 0
        # mpmath raises its working precision for a tiny argument too.
        if not -4 * _PRECISION_BITS < magnitude_bits <= _MAX_ARGUMENT_BITS:
            raise UndefinedValueError("The argument of a function is too large or too close to zero.")

    def _compute_power(self, base: Value, exponent: Value) -> Value:
        if isinstance(base, Fraction) and _is_integer(exponent):
            if abs(exponent) * (_count_bits(base) - 1) > _MAX_EXACT_BITS:
                raise UndefinedValueError(f"A power has over {_MAX_EXACT_BITS:,} bits.")
            return base ** int(exponent)
        if base == 0:
            if exponent.real <= 0:
                raise UndefinedValueError("Zero has no power with a non-positive exponent.")
            return Fraction(0)
        if base.imag == 0 and base < 0 and isinstance(exponent, Fraction) and exponent.denominator % 2:
            # An odd root of a negative number is real.
            magnitude = self._compute_power(-base, exponent)
            return -magnitude if exponent.numerator % 2 else magnitude
        logarithm = self._apply_transcendental("ln", base)
        return self._apply_transcendental("exp", self.multiply(logarithm, exponent))

    def _compute_floor(self, value: Value) -> Fraction:
        if isinstance(value, Fraction):
            return Fraction(math.floor(value))
        if value.imag != 0 or abs(value) > 2**_MAX_ARGUMENT_BITS:
            raise UndefinedValueError("The argument of floor is complex or too large.")
        nearest = self._context.nint(value)
        return Fraction(int(nearest if self.are_equal(value, nearest) else self._context.floor(value)))

    def _compute_factorial(self, value: Value) -> Value:
        self.charge_budget(_GAMMA_COST)
        if _is_integer(value):
            if value < 0 or value * _count_bits(value) > _MAX_EXACT_BITS:
                raise UndefinedValueError("The argument of a factorial is negative or too large.")
            return Fraction(math.factorial(int(value)))
        argument = self.to_float(value)
        self._check_argument_size(argument)
        if argument.imag != 0 or (argument < 0 and self.are_equal(argument, self._context.nint(argument))):
            raise UndefinedValueError("The argument of a factorial is complex or a negative integer.")
        return self._context.factorial(argument)

    def _compute_binomial(self, total: Value, chosen: Value) -> Value:
        if _is_integer(total) and _is_integer(chosen) and min(total, chosen) >= 0:
            self.charge_budget(_GAMMA_COST)
            if min(chosen, total - chosen) * _count_bits(total) > _MAX_EXACT_BITS:
                raise UndefinedValueError(f"A binomial coefficient may have over {_MAX_EXACT_BITS:,} bits.")
            return Fraction(math.comb(int(total), int(chosen)))
        remainder = self._add(total, -chosen)
        denominator = self.multiply(self._compute_factorial(chosen), self._compute_factorial(remainder))
        return self.multiply(self._compute_factorial(total), 1 / denominator)
