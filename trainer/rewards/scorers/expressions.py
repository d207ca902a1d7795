r"""Parses a scalar expression into a tree. It accepts all of the tokens or raises, and evaluates nothing.

Math-Verify's parser is unsuitable for a reward: it reads `2(3)` as 5, discards the `_2` of `101_2` and the
right side of `3 \approx 4`, and computes `\binom{n}{k}` of any size while it parses.
"""

import re
from dataclasses import dataclass
from fractions import Fraction

from .latex_tokens import FUNCTION_NAMES, Token, Tokens, UnsupportedAnswerError

MAX_NESTING_DEPTH = 32
_MAX_DECIMAL_EXPONENT = 10_000

_GREEK_LETTERS = """alpha beta gamma delta epsilon varepsilon zeta eta theta kappa lambda mu nu xi rho sigma
    tau phi chi psi omega Gamma Delta Theta Lambda Sigma Phi Omega ell"""
_VARIABLE_COMMANDS = frozenset(f"\\{name}" for name in _GREEK_LETTERS.split())
_ACCENTS = (r"\vec", r"\overrightarrow", r"\overline", r"\bar", r"\hat")
_CONSTANTS = (r"\pi", "e", "i")
_FUNCTION_LETTERS = ("f", "g")  # Before a parenthesis, any other letter is a factor, as in `n(n+1)`.
_TRIGONOMETRIC_FUNCTIONS = ("sin", "cos", "tan", "cot", "sec", "csc")
_GROUP_ENDS = {"(": ")", "[": "]", "{": "}"}
_ENCLOSING_FUNCTIONS = {"|": ("|", "abs"), r"\lfloor": (r"\rfloor", "floor"), r"\lceil": (r"\rceil", "ceil")}
_FACTOR_STARTS = (*_GROUP_ENDS, r"\lfloor", r"\lceil", r"\frac", r"\binom", r"\sqrt", r"\pi", *_ACCENTS)
_END = Token("symbol", "")


@dataclass(frozen=True)
class Expression:
    # "number", "variable", "constant", "call" (of an unknown function), or a function in `evaluation`.
    operator: str
    operands: tuple["Expression", ...] = ()
    text: str = ""  # A name, or a number as written.
    value: Fraction = Fraction(0)

    def collect_variables(self) -> set[str]:
        names = {self.text} if self.operator == "variable" else set()
        return names.union(*(operand.collect_variables() for operand in self.operands))


def make_number(value: int | Fraction) -> Expression:
    return Expression("number", value=Fraction(value))


def apply_operator(operator: str, *operands: Expression) -> Expression:
    return Expression(operator, operands)


def parse_expression(tokens: Tokens) -> Expression:
    parser = _ExpressionParser(tokens)
    expression = parser.parse_sum()
    parser.expect_token(_END.text)
    return expression


def _parse_number(text: str) -> Expression:
    if repeating := re.fullmatch(r"(\d*)\.(\d*)\\[a-z]+\{(\d+)\}", text):
        whole, fixed, period = repeating.groups()
        tail = Fraction(int(period), 10 ** len(period) - 1)
        return make_number((int(whole + fixed or "0") + tail) / 10 ** len(fixed))
    if abs(int(text.lower().partition("e")[2] or "0")) > _MAX_DECIMAL_EXPONENT:
        raise UnsupportedAnswerError(f"The exponent of {text} exceeds {_MAX_DECIMAL_EXPONENT}.")
    return Expression("number", text=text, value=Fraction(text))


def _is_function(token: Token) -> bool:
    return token.text.startswith("\\") and token.text[1:] in FUNCTION_NAMES


class _ExpressionParser:
    """Recursive descent. Implicit multiplication binds tighter than `/`, so `1/2x` is `1/(2x)`."""

    def __init__(self, tokens: Tokens) -> None:
        self._remaining = list(reversed(tokens))
        self._previous = _END
        self._depth = 0
        self._in_absolute_value = False
        self._in_angle = False

    def parse_sum(self) -> Expression:
        left = self._parse_terms()
        if self._accept_token(r"\over"):
            denominator = apply_operator("reciprocal", self._parse_terms())
            return apply_operator("product", left, denominator)
        if self._accept_token(r"\choose"):
            return apply_operator("binomial", left, self._parse_terms())
        return left

    def _parse_terms(self) -> Expression:
        terms = [self._parse_product()]
        while self._peek_token().text in ("+", "-"):
            terms.append(self._parse_product())
        return terms[0] if len(terms) == 1 else apply_operator("sum", *terms)

    def expect_token(self, text: str) -> None:
        if not self._accept_token(text):
            raise UnsupportedAnswerError(f"Expected {text!r}, but found {self._peek_token().text!r}.")

    def _peek_token(self, offset: int = 0) -> Token:
        return self._remaining[-1 - offset] if offset < len(self._remaining) else _END

    def _pop_token(self) -> Token:
        self._previous = self._remaining.pop() if self._remaining else _END
        return self._previous

    def _accept_token(self, text: str) -> bool:
        if self._peek_token().text != text:
            return False
        self._pop_token()
        return True

    def _accept_sign(self) -> bool:
        """Consume a sign if there is one, and return whether it is a minus."""
        return not self._accept_token("+") and self._accept_token("-")

    def _parse_product(self) -> Expression:
        is_negative = self._accept_sign()
        factors = [self._parse_implicit_product()]
        while self._peek_token().text in ("*", "/"):
            is_divisor = self._pop_token().text == "/"
            factor = self._parse_implicit_product()
            if is_divisor and self._previous.text == "%":
                raise UnsupportedAnswerError("A percent sign after a divisor is ambiguous.")
            factors.append(apply_operator("reciprocal", factor) if is_divisor else factor)
        product = factors[0] if len(factors) == 1 else apply_operator("product", *factors)
        return apply_operator("negate", product) if is_negative else product

    def _parse_implicit_product(self, stop_at_function: bool = False) -> Expression:
        is_negative = self._accept_sign()
        factors = [self._parse_mixed_number() or self._parse_power()]
        while self._is_at_factor() and not (stop_at_function and _is_function(self._peek_token())):
            factors.append(self._parse_power())
        product = factors[0] if len(factors) == 1 else apply_operator("product", *factors)
        return apply_operator("negate", product) if is_negative else product

    def _is_at_factor(self) -> bool:
        token = self._peek_token()
        if token.category == "number":  # `2 3` and `x2` are not products.
            return self._previous.text in (")", "}", "!")
        if token.text == "|":
            return not self._in_absolute_value
        is_variable = token.category == "letter" or token.text in _VARIABLE_COMMANDS
        return is_variable or token.text in _FACTOR_STARTS or _is_function(token)

    def _parse_mixed_number(self) -> Expression | None:
        r"""Parse `2\frac{1}{3}`, `2\frac13` or `2 1/3`."""
        if not self._peek_token().text.isdecimal():
            return None
        upcoming = " ".join(self._peek_token(offset).text for offset in range(8)) + " "
        fraction = r"\\frac (?:\{ (\d+) \} |(\d) ?)(?:\{ (\d+) \}|(\d))|(\d+) / (\d+)"
        if not (match := re.match(rf"(\d+) (?:{fraction}) ", upcoming, re.ASCII)):
            return None
        whole, numerator, denominator = (int(group) for group in match.groups() if group)
        if numerator >= denominator:
            raise UnsupportedAnswerError(f"{match[0]} is ambiguous: a mixed number or a product.")
        for _ in match[0].split():
            self._pop_token()
        value = whole + Fraction(numerator, denominator)
        return make_number(value / 100 if self._accept_token("%") else value)

    def _parse_power(self) -> Expression:
        base = self._parse_atom()
        if self._accept_token("!"):
            base = apply_operator("double_factorial" if self._accept_token("!") else "factorial", base)
        if self._accept_token("^"):
            base = apply_operator("power", base, self._parse_exponent())
        if self._accept_token("%"):
            return apply_operator("product", base, make_number(Fraction(1, 100)))
        if self._in_angle and self._accept_token("°"):
            radians = (Expression("constant", text=r"\pi"), make_number(Fraction(1, 180)))
            return apply_operator("product", base, *radians)
        return base

    def _parse_exponent(self) -> Expression:
        is_negative = self._accept_sign()
        exponent = self._parse_atom()
        return apply_operator("negate", exponent) if is_negative else exponent

    def _parse_argument(self) -> Expression:
        r"""Parse an argument of `\frac`, `\binom` or `\log_`. Without braces, it is a single digit."""
        digits = self._peek_token().text
        if digits.isdecimal() and len(digits) > 1:
            self._remaining[-1:] = [Token("number", digits[1:]), Token("number", digits[0])]
        return self._parse_atom()

    def _parse_atom(self) -> Expression:
        self._depth += 1
        if self._depth > MAX_NESTING_DEPTH:
            raise UnsupportedAnswerError(f"The expression is nested over {MAX_NESTING_DEPTH} levels deep.")
        atom = self._parse_atom_from(self._pop_token())
        self._depth -= 1
        return atom

    def _parse_atom_from(self, token: Token) -> Expression:
        if token.category == "number":
            return _parse_number(token.text)
        if token.category == "numeral":  # The base is part of the answer, so it equals only itself.
            return Expression("variable", text=token.text)
        if token.text in _GROUP_ENDS:
            return self._parse_group(_GROUP_ENDS[token.text])
        if token.text in _ENCLOSING_FUNCTIONS:
            closing, operator = _ENCLOSING_FUNCTIONS[token.text]
            return apply_operator(operator, self._parse_group(closing))
        if token.text == r"\frac":
            numerator = self._parse_argument()
            return apply_operator("product", numerator, apply_operator("reciprocal", self._parse_argument()))
        if token.text == r"\binom":
            return apply_operator("binomial", self._parse_argument(), self._parse_argument())
        if token.text == r"\sqrt":
            index = self._parse_group("]") if self._accept_token("[") else make_number(2)
            return apply_operator("power", self._parse_atom(), apply_operator("reciprocal", index))
        if _is_function(token):
            return self._parse_function(token.text[1:])
        if token.text in _ACCENTS:
            return self._parse_variable(f"{token.text} {self._read_label()}")
        is_letter = token.category in ("letter", "word") and len(token.text) == 1
        if is_letter or token.text in _VARIABLE_COMMANDS or token.text in _CONSTANTS:
            return self._parse_variable(token.text)
        raise UnsupportedAnswerError(f"An expression cannot start with {token.text!r}.")

    def _parse_group(self, closing: str) -> Expression:
        was_in_absolute_value = self._in_absolute_value
        self._in_absolute_value = closing == "|"
        content = self.parse_sum()
        self.expect_token(closing)
        self._in_absolute_value = was_in_absolute_value
        return content

    def _parse_argument_list(self) -> tuple[Expression, ...]:
        arguments = [self.parse_sum()]
        while self._accept_token(","):
            arguments.append(self.parse_sum())
        self.expect_token(")")
        return tuple(arguments)

    def _parse_variable(self, name: str) -> Expression:
        if self._accept_token("_"):
            name += f"_{self._read_label()}"
        while self._accept_token("'"):
            name += "'"
        if name[0] in _FUNCTION_LETTERS and self._accept_token("("):
            return Expression("call", self._parse_argument_list(), text=name)
        return Expression("constant" if name in _CONSTANTS else "variable", text=name)

    def _read_label(self) -> str:
        """Return the text of a subscript or of an accent's argument."""
        if not self._accept_token("{"):
            return self._pop_token().text
        parts: list[str] = []
        while self._peek_token().text not in ("{", "}", _END.text):
            parts.append(self._pop_token().text)
        self.expect_token("}")
        return " ".join(parts)

    def _parse_function(self, name: str) -> Expression:
        base = self._parse_argument() if name == "log" and self._accept_token("_") else make_number(10)
        exponent = self._parse_exponent() if self._accept_token("^") else None
        if exponent and exponent.operator == "negate":
            if exponent.operands[0].value != 1 or f"arc{name}" not in FUNCTION_NAMES:
                raise UnsupportedAnswerError(f"A negative power of {name} is ambiguous.")
            name = f"arc{name}"
            exponent = None

        was_in_angle = self._in_angle
        self._in_angle = name in _TRIGONOMETRIC_FUNCTIONS
        if self._accept_token("("):
            arguments = self._parse_argument_list()
        elif self._peek_token().text in ("{", "["):
            arguments = (self._parse_power(),)
        else:
            arguments = (self._parse_implicit_product(stop_at_function=True),)
        self._in_angle = was_in_angle

        if len(arguments) > 1 and name not in ("min", "max", "gcd", "lcm"):
            raise UnsupportedAnswerError(f"{name} takes one argument, but has {len(arguments)}.")
        if name in ("log", "lg"):
            divisor = apply_operator("reciprocal", apply_operator("ln", base))
            call = apply_operator("product", apply_operator("ln", *arguments), divisor)
        else:
            call = apply_operator(name, *arguments)
        return apply_operator("power", call, exponent) if exponent else call
