"""Parses the structure of an answer: lists, sets, tuples, intervals, matrices, relations and units."""

import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import product

from .expressions import MAX_NESTING_DEPTH, Expression, apply_operator, make_number, parse_expression
from .latex_tokens import (
    FUNCTION_NAMES,
    Token,
    Tokens,
    UnsupportedAnswerError,
    iterate_depths,
    split_tokens,
    tokenize,
)
from .units import CURRENCY_SIGNS, SCALE_FACTORS, Unit, parse_unit

_RELATIONS = ("=", "<", ">", "<=", ">=", r"\ne", r"\approx", r"\in")
_MAX_PLUS_MINUS_SIGNS = 3
_CHOICE_LETTERS = frozenset("ABCDE")
_TWO_LETTER_WORDS = ("no", "on", "up", "in")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
# The expression parser reads `f(x)` and `g(x)`. `A(x+1)` and `a(x)` remain products.
_FUNCTION_LABEL = re.compile(r"(?P<name>[A-Z]|[hpqrstuvy]|[fgh]\^\{-1\})[(\[][^-+]+[)\]]")
_FUNCTION_COMMANDS = frozenset(f"\\{name}" for name in FUNCTION_NAMES)


@dataclass(frozen=True)
class Quantity:
    expression: Expression
    unit: Unit = ()
    letters: str = ""  # Set if the expression could also be a word, in which the order of letters matters.


@dataclass(frozen=True)
class Text:
    """Anything without a value. It equals only the same tokens."""

    parts: tuple[str, ...]


@dataclass(frozen=True)
class Container:
    # "list" (no brackets), "and", "or", "set", "union", "ratio", "matrix", "row", or the brackets, as "[)".
    category: str
    elements: tuple["ParsedAnswer", ...]


@dataclass(frozen=True)
class Relation:
    operands: tuple["ParsedAnswer", ...]
    operators: tuple[str, ...]


ParsedAnswer = Quantity | Text | Container | Relation

POSITIVE_INFINITY = Text((r"\infty",))
NEGATIVE_INFINITY = Text(("-", r"\infty"))


def parse_answer(tokens: Tokens) -> ParsedAnswer:
    if max(iterate_depths(tokens), default=0) > MAX_NESTING_DEPTH:
        return make_text(tokens)
    elements, separators = _parse_elements(tokens)
    if len(elements) == 1:
        return elements[0]
    connectives = {"and", "or"}.intersection(separators)
    if len(connectives) > 1 or {",", ";"} <= set(separators):
        return make_text(tokens)  # The grouping matters, but is not explicit.
    return Container(connectives.pop() if connectives else "list", elements)


def split_choice(tokens: Tokens) -> tuple[Tokens, Tokens] | None:
    """Return the letter and the value of a multiple-choice option such as `(B) 12`."""
    texts = [token.text for token in tokens]
    if len(texts) < 4 or texts[0] != "(" or texts[1] not in _CHOICE_LETTERS or texts[2] != ")":
        return None
    # `(A) + 1` is an expression, and a second letter may be another choice.
    if texts[3] in ("+", "=") or re.search(r"\b[A-E]\b|\( [a-z] \)", " ".join(texts[3:])):
        return None
    value = parse_answer(tokens[3:])
    has_empty_operand = not all(split_tokens(tokens[3:], (*_RELATIONS, ",", ";", ":", "and", "or"))[0])
    return None if isinstance(value, Text) or has_empty_operand else (tokens[1:2], tokens[3:])


def make_text(tokens: Tokens) -> Text:
    """Normalize what does not change the meaning: the case of words, and braces around a single token."""
    parts: list[str] = []
    for token in tokens:
        if token.text == "}" and parts[-2:-1] == ["{"]:
            del parts[-2]
        elif token.category == "word":
            parts.extend(_normalize_case(token.text))
        else:
            parts.append(token.text)
    if all(token.category in ("letter", "word") for token in tokens):
        return Text(tuple(_normalize_case("".join(parts))))
    return Text(tuple(parts))


def _normalize_case(word: str) -> str:
    """Case is kept in variables and in unit symbols, such as `mW` and `MPa`."""
    is_word = len(word) > 2 or word.lower() in (*_TWO_LETTER_WORDS, "am", "pm")
    return word.lower() if is_word and (word.istitle() or word.isupper()) else word


def _parse_elements(tokens: Tokens) -> tuple[tuple[ParsedAnswer, ...], list[str]]:
    parts, separators = split_tokens(tokens, (",", ";", "and", "or"))
    # The comma of "1, 2, and 3" leaves an empty part.
    parts = [
        part
        for part, before, after in zip(parts, ["", *separators], [*separators, ""], strict=True)
        if part or before != "," or after not in ("and", "or")
    ]
    elements = tuple(_parse_relation(variant) for part in parts for variant in _expand_plus_minus(part))
    return elements, separators


def _expand_plus_minus(tokens: Tokens) -> list[Tokens]:
    r"""Return a variant for each choice of signs. Signs are independent, unless `\mp` couples them."""
    texts = [token.text for token in tokens]
    indices = [index for index, text in enumerate(texts) if text in (r"\pm", r"\mp")]
    if r"\{" in texts or len(indices) > _MAX_PLUS_MINUS_SIGNS:
        return [tokens]
    choices = list(product("+-", repeat=len(indices)))
    if r"\mp" in texts:
        choices = [tuple(pair[texts[index] == r"\mp"] for index in indices) for pair in ("+-", "-+")]
    variants: list[Tokens] = []
    for signs in choices:
        variant = list(tokens)
        for index, sign in zip(indices, signs, strict=True):
            variant[index] = Token("symbol", sign)
        variants.append(variant)
    return variants


def _parse_relation(tokens: Tokens) -> ParsedAnswer:
    parts, operators = split_tokens(tokens, _RELATIONS)
    if not parts[0] and operators in (["="], [r"\approx"]):
        return _parse_operand(parts[1])
    if not operators:
        return _parse_operand(tokens)
    left = _parse_function_label(parts[0]) or _parse_operand(parts[0])
    return Relation((left, *map(_parse_operand, parts[1:])), tuple(operators))


def _parse_function_label(tokens: Tokens) -> Quantity | None:
    """On the left of a relation, `P(x)`, `E[X]` and `f^{-1}(x)` are function values, not products."""
    text = "".join(token.text for token in tokens)
    match = _FUNCTION_LABEL.fullmatch(text)
    if not match or tokens[0] in tokens[1:] or not _is_enclosed(tokens[len(match["name"]) :]):
        return None
    return Quantity(Expression("call", text=text))


def _parse_operand(tokens: Tokens) -> ParsedAnswer:
    for separator, category in ((r"\cup", "union"), (":", "ratio")):
        parts, _ = split_tokens(tokens, (separator,))
        if len(parts) > 1:
            return Container(category, tuple(map(_parse_operand, parts)))
    texts = [token.text for token in tokens]
    if texts == ["+", r"\infty"]:
        return POSITIVE_INFINITY
    if texts == [r"\reals"]:
        return Container("()", (NEGATIVE_INFINITY, POSITIVE_INFINITY))
    if texts[:3] in ([r"\reals", r"\setminus", r"\{"], [r"\reals", "-", r"\{"]) and _is_enclosed(tokens[2:]):
        point = parse_answer(tokens[3:-1])
        if isinstance(point, Quantity):
            bounds = ((NEGATIVE_INFINITY, point), (point, POSITIVE_INFINITY))
            return Container("union", tuple(Container("()", pair) for pair in bounds))
    if texts in ([r"\emptyset"], [r"\{", r"\}"]):
        return Container("set", ())
    try:
        return _parse_bracketed(tokens) or _parse_matrix(tokens) or _parse_quantity(tokens)
    except UnsupportedAnswerError:
        return make_text(tokens)


def _is_enclosed(tokens: Tokens) -> bool:
    depths = list(iterate_depths(tokens))
    return len(depths) > 2 and depths[-1] == 0 and min(depths[:-1]) > 0


def _parse_bracketed(tokens: Tokens) -> ParsedAnswer | None:
    if not _is_enclosed(tokens):
        return None
    brackets = tokens[0].text + tokens[-1].text
    content = tokens[1:-1]
    parts, _ = split_tokens(content, (",", ";"))
    if brackets == r"\{\}":
        variable = content[0]
        if [token.text for token in content[1:4]] in ([r"\in", r"\reals", mark] for mark in "|:"):
            content = [variable, *content[3:]]
        if len(content) > 2 and variable.category == "letter" and content[1].text in ("|", ":"):
            return _parse_set_builder(variable, content[2:])
        return Container("set", _parse_elements(content)[0])
    if brackets == "{}" or (brackets in ("()", "[]") and len(parts) == 1 and content[0].text == r"\begin"):
        return parse_answer(content)
    if brackets == "()" and len(parts) == 1:
        return parse_answer(content)
    if len(parts) == 1:
        return None
    return Container("()" if brackets == r"\langle\rangle" else brackets, tuple(map(_parse_relation, parts)))


def _parse_set_builder(variable: Token, condition: Tokens) -> ParsedAnswer:
    if {token for token in condition if token.category == "letter"} != {variable}:
        raise UnsupportedAnswerError(f"The condition on {variable.text} has other variables.")
    return parse_answer(condition)


def _parse_matrix(tokens: Tokens) -> Container | None:
    """A scalar factor before the matrix is applied to each cell."""
    texts = [token.text for token in tokens]
    if texts[-2:] != [r"\end", "matrix"] or texts.count(r"\begin") != 1:
        return None
    start = texts.index(r"\begin")
    if texts[start + 1] != "matrix":
        return None
    factor = parse_expression([*tokens[:start], *tokenize("{1}")]) if start else None
    if factor and factor.operator == "sum":
        return None
    rows: list[Container] = []
    for row in filter(None, split_tokens(tokens[start + 2 : -2], ("\\\\",))[0]):
        cells = [parse_expression(cell) for cell in split_tokens(row, ("&",))[0]]
        scaled = (apply_operator("product", factor, cell) if factor else cell for cell in cells)
        rows.append(Container("row", tuple(map(Quantity, scaled))))
    return Container("matrix", tuple(rows))


def _parse_quantity(tokens: Tokens) -> Quantity:
    texts = [token.text for token in tokens]
    if all(token.category in ("letter", "word") for token in tokens):
        letters = "".join(texts)
        if letters.lower() in _NUMBER_WORDS:
            return Quantity(make_number(_NUMBER_WORDS.index(letters.lower())))
        is_word = len(letters) > 2 or letters.isupper() or letters.lower() in _TWO_LETTER_WORDS
        return Quantity(parse_expression(tokens), letters=letters if is_word else "")

    unit_start = _find_unit_start(tokens)
    value_tokens = list(tokens[:unit_start])
    scale, words = _read_unit_words(tokens[unit_start:])
    signs = {token.text for token in value_tokens}
    # Inside a function, a degree sign converts an angle. Elsewhere it is the unit, like a currency sign.
    unit_signs = CURRENCY_SIGNS if signs & _FUNCTION_COMMANDS else CURRENCY_SIGNS | {"°": "degree"}
    for sign, name in unit_signs.items():
        if sign in signs and not any(word.startswith(name) for word in words):
            words.insert(0, name)
    unit = parse_unit(words, allow_singular=signs == {"1"}) if words else ()
    if unit is None:
        raise UnsupportedAnswerError(f"{' '.join(words)} is not a unit.")

    expression = parse_expression([token for token in value_tokens if token.text not in unit_signs])
    if scale != 1:
        if expression.operator == "sum":
            raise UnsupportedAnswerError("A scale factor after a sum is ambiguous.")
        expression = apply_operator("product", expression, make_number(scale))
    return Quantity(expression, unit)


def _find_unit_start(tokens: Tokens) -> int:
    for index, depth in enumerate(iterate_depths(tokens)):
        token = tokens[index]
        previous = tokens[index - 1].text if index else "_"
        is_temperature_scale = previous == "°" and token.text in ("C", "F")
        if depth == 0 and previous != "_" and (token.category == "word" or is_temperature_scale):
            return index
    return len(tokens)


def _read_unit_words(tokens: Tokens) -> tuple[Fraction, list[str]]:
    """Return the product of the leading scale words, such as "million", and the words after them."""
    text = " ".join(token.text for token in tokens if token.text not in ("*", "."))
    text = re.sub(r"\^ (\{ )?(- )?([0-9])(?(1) \})(?!\S)", r"^\2\3", text).replace("^- ", "^-")
    words = text.replace("per cent", "percent").split()
    if any(word.startswith("^") and not re.fullmatch(r"\^-?[0-9]", word) for word in words):
        raise UnsupportedAnswerError(f"{text} has an exponent that is not one digit.")
    scale = Fraction(1)
    while words and words[0].lower() in SCALE_FACTORS:
        scale *= SCALE_FACTORS[words.pop(0).lower()]
    return scale, words
