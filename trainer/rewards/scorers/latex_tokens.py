"""Splits an answer in LaTeX, Unicode or plain text into tokens. Only typesetting is discarded."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from .units import SHORT_UNITS, get_canonical_unit


class UnsupportedAnswerError(ValueError):
    """The answer is outside the grammar or exceeds a limit, so it can only be compared as text."""


class Token(NamedTuple):
    # "numeral": a number with its base, as in `101_2`. "symbol": an operator, a bracket or a command.
    category: Literal["number", "numeral", "letter", "word", "symbol"]
    text: str


Tokens = Sequence[Token]

FUNCTION_NAMES = frozenset(
    """sin cos tan cot sec csc arcsin arccos arctan arccot sinh cosh tanh log ln lg exp min max gcd lcm
    """.split()  # noqa: SIM905
)
OPENING_BRACKETS = ("(", "[", "{", r"\{", r"\langle", r"\begin")
CLOSING_BRACKETS = (")", "]", "}", r"\}", r"\rangle", r"\end")

# Each canonical symbol is followed by its other spellings.
_SYMBOL_SPELLINGS = r"""
    \frac \dfrac \tfrac \cfrac; \binom \dbinom \tbinom; * \cdot \times \ast × · ⋅; / \div ÷ ⁄;
    <= \le \leq \leqslant ≤ ⩽; >= \ge \geq \geqslant ≥ ⩾; \ne \neq ≠; < \lt; > \gt; \approx ≈;
    \in ∈; \cup ∪; \pm ±; \mp ∓; \pi π; \infty ∞; \sqrt √; \emptyset \varnothing ∅; % \%; ° \degree;
    | \vert \lvert \rvert \mid; \{ \lbrace; \} \rbrace; [ \lbrack; ] \rbrack; \angle ∠; \setminus \backslash;
    \dots \ldots \cdots …; \alpha α; \beta β; \theta θ; \lambda λ; \phi \varphi φ; \omega ω;
    \langle ⟨; \rangle ⟩; \lfloor ⌊; \rfloor ⌋; \lceil ⌈; \rceil ⌉; \reals ℝ
"""  # noqa: RUF001
_CANONICAL_SYMBOLS = {
    spelling: entry.split()[0] for entry in _SYMBOL_SPELLINGS.split(";") for spelling in entry.split()
}
_NAMED_SYMBOLS = {
    **{name: f"\\{name}" for name in (*FUNCTION_NAMES, "sqrt", "pi")},
    **dict.fromkeys(("inf", "infinity", "Infinity"), r"\infty"),
}
_CONNECTIVES = ("and", "or")

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺ⁿ", "0123456789-+n")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_FULL_WIDTH_FORMS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_DASHES = dict.fromkeys(map(ord, "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}"), ord("-"))

_TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|mbox|mathrm|operatorname)"
_STYLE_COMMAND = re.compile(r"\\(?:boxed|fbox|mathbf|mathit|mathsf|boldsymbol|bm)\s*\{")
_IGNORED = re.compile(
    r"\\(?:left|middle|right|[bB]igg?[lr]?|displaystyle|textstyle|q?quad|blacksquare|checkmark)(?![a-zA-Z])"
    r"|\\[,;:! ()\[\]]|[\s~$\N{WHITE HEAVY CHECK MARK}\N{CHECK MARK}]"
)
_TOKEN = re.compile(
    rf"""(?P<text_command>{_TEXT_COMMAND}\s*\{{)
    | (?P<environment>\\(?:begin|end)\{{[a-zA-Z]+\}})
    | (?P<numeral>[0-9][0-9A-F]*_(?:\{{(?:1[1-9]|[23][0-9])\}}|1[1-9])|[0-9.]*[0-9]_(?:\{{[0-9]+\}}|[0-9]+))
    | (?P<number>
        [0-9]*\.[0-9]*\\(?:overline|bar)\{{[0-9]+\}}
        | (?:[0-9]*\.[0-9]+|[0-9]+(?!e[-+][12](?![0-9])))[eE][-+]?[0-9]+
        | [0-9]*\.[0-9]+ | [0-9]+)
    | (?P<letters>[a-zA-Z]+)
    | (?P<symbol>\\[a-zA-Z]+|\\.|<=|>=|.)""",
    re.VERBOSE | re.DOTALL,
)
_TYPESET_THOUSANDS = re.compile(
    r"(?<![0-9.^_])(?<!frac )[1-9][0-9]{0,2}"
    r"(?:(?:\{,\}|, ?\\! *|\\[, ]|[ \u00a0\u202f\u2009])[0-9]{3})+(?![0-9])"
)
_COMMA_THOUSANDS = re.compile(r"(?<![0-9.^_])(?<![0-9],)[1-9][0-9]{0,2}(?:,[0-9]{3})+(?!,?[0-9])")


def tokenize(answer: str) -> list[Token]:
    """Never raises: an unknown character or command becomes a symbol that no parser accepts."""
    text = _remove_style_commands(_normalize_notation(answer))
    tokens = list(_scan_tokens(text, in_text=False))
    if [token.text for token in tokens[-2:]].count(".") == 1 and tokens[-1].text == ".":  # Not `0.3...`.
        tokens.pop()
    return tokens


def find_group_end(text: str, start: int) -> int | None:
    r"""Return the index of the `}` that closes the group whose content begins at `start`."""
    depth = 1
    # Escapes are consumed whole, because `\{` need not be balanced.
    for match in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None


def split_tokens(tokens: Tokens, separators: Collection[str]) -> tuple[list[Tokens], list[str]]:
    """Split at the `separators` outside all brackets. Return the parts and the separators between them."""
    parts: list[Tokens] = []
    found: list[str] = []
    start = 0
    for index, depth in enumerate(iterate_depths(tokens)):
        if depth == 0 and tokens[index].text in separators:
            parts.append(tokens[start:index])
            found.append(tokens[index].text)
            start = index + 1
    return [*parts, tokens[start:]], found


def iterate_depths(tokens: Tokens) -> Iterator[int]:
    """Yield the bracket depth after each token. Brackets need not be of one type, as in `[1, 2)`."""
    depth = 0
    for token in tokens:
        if token.text in OPENING_BRACKETS:
            depth += 1
        elif token.text in CLOSING_BRACKETS:
            depth -= 1
        yield depth


def _normalize_notation(text: str) -> str:
    text = text.translate(_FULL_WIDTH_FORMS | _DASHES).replace("℃", "°C").replace("℉", "°F")
    if r"\begin" not in text:  # Data that was escaped twice. In a matrix, `\\` ends a row.
        text = re.sub(r"\\\\(?=[a-zA-Z]{2})", r"\\", text)
    text = re.sub(r"\\begin\{array\}\{[clr]+\}", r"\\begin{matrix}", text).replace("{array}", "{matrix}")
    text = re.sub(r"\\\\\s*\[-?[0-9.]+ ?(?:pt|e[mx]|[cm]m)\]", r"\\\\", text)  # The space between rows.
    text = re.sub(r"\\(?:overline|bar) ?([0-9])(?![0-9])", r"\\overline{\1}", text)
    text = re.sub(r"(?<=[a-zA-Z\s])!=", "≠", text)
    text = re.sub(r"\b(?:percentage(?! point)|pct)\b", "percent", text)
    text = re.sub(r"[⁰¹²³⁴-⁹⁻⁺ⁿ]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"[₀-₉]+", lambda match: f"_{{{match[0].translate(_SUBSCRIPTS)}}}", text)
    text = re.sub(r"[¼-¾⅐-⅞]", lambda match: _format_vulgar_fraction(match[0]), text)
    text = re.sub(r"(?:\{\})?\^\s*(?:\\circ(?![a-zA-Z])|\{\s*\\circ\s*\})", "°", text)
    text = re.sub(r"\\mathbb\s*(?:\{R\}|R)", r"\\reals ", text)
    text = re.sub(r"(?i)(?<![a-z])([ap])\.m\b\.?", r"\1m", text)
    text = re.sub(r"(?<=[0-9a-zA-Z)])\*\*(?=[-0-9a-zA-Z(])", "^", text)
    text = _TYPESET_THOUSANDS.sub(lambda match: re.sub(r"[^0-9]", "", match[0]), text)
    return _COMMA_THOUSANDS.sub(_join_thousands, text)


def _format_vulgar_fraction(character: str) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", character).split("\N{FRACTION SLASH}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _join_thousands(match: re.Match[str]) -> str:
    """Inside brackets a comma separates elements, so `(1,200)` stays a pair."""
    prefix = re.sub(r"\\[()\[\]]", "", match.string[: match.start()])
    is_in_brackets = len(re.findall(r"[(\[]|\\\{", prefix)) > len(re.findall(r"[)\]]|\\\}", prefix))
    return match[0] if is_in_brackets else match[0].replace(",", "")


def _remove_style_commands(text: str) -> str:
    """Keep the braces where they delimit an operand, as in `2\\mathbf{x+1}`."""
    while (match := _STYLE_COMMAND.search(text)) and (end := find_group_end(text, match.end())) is not None:
        before = text[: match.start()]
        after = text[end + 1 :]
        content = text[match.end() : end]
        is_operand = re.search(r"[-*/^_0-9]\s*$", before) or re.match(r"\s*[*/^_!]", after)
        text = f"{before}{{{content}}}{after}" if is_operand else f"{before} {content} {after}"
    return text


def _scan_tokens(text: str, in_text: bool) -> Iterator[Token]:
    position = 0
    while position < len(text):
        if ignored := _IGNORED.match(text, position):
            position = ignored.end()
            continue
        match = _TOKEN.match(text, position)
        assert match is not None
        position = match.end()
        if match.lastgroup == "text_command" and (end := find_group_end(text, position)) is not None:
            yield from _scan_tokens(text[position:end], in_text=True)
            position = end + 1
        elif match.lastgroup == "environment":
            command, name = match[0].removesuffix("}").split("{")
            yield Token("symbol", command)
            yield Token("symbol", "matrix" if name in ("pmatrix", "bmatrix") else name)
        elif match.lastgroup == "numeral":
            yield Token("numeral", re.sub(r"[{}]", "", match[0]))
        elif match.lastgroup == "number":
            yield Token("number", match[0])
        elif match.lastgroup == "letters":
            yield from _classify_letters(match, in_text)
        else:
            yield Token("symbol", _CANONICAL_SYMBOLS.get(match[0], match[0]))


def _classify_letters(match: re.Match[str], in_text: bool) -> Iterator[Token]:
    """A run of letters is a function name, a word, or a product of variables."""
    letters = match[0]
    following = match.string[match.end() :].lstrip()
    # "min" and "sec" are units unless an argument follows.
    if letters in _NAMED_SYMBOLS and not (get_canonical_unit(letters) and not following.startswith("(")):
        yield Token("symbol", _NAMED_SYMBOLS[letters])
        return
    if len(letters) == 1:
        is_word = in_text and get_canonical_unit(letters) is not None
    elif len(letters) == 2:
        is_preposition = letters == "of" and match.string[: match.start()].endswith(" ")
        is_word = in_text or letters in SHORT_UNITS or letters in _CONNECTIVES or is_preposition
    else:
        follows_word_or_value = re.search(r"[\w}$%)]\s+$", match.string[: match.start()]) is not None
        is_product = list(letters) == sorted(letters) or not re.search(r"[aeiou]", letters)
        # The letters of a plural such as "eggs" are in alphabetical order too.
        if follows_word_or_value and re.fullmatch(r"(?=.{4}).*[aeiou].*s", letters):
            is_product = False
        is_word = in_text or get_canonical_unit(letters) is not None or letters in _CONNECTIVES
        is_word |= not is_product and (follows_word_or_value or len(letters) > 3)
    if is_word:
        yield Token("word", letters)
    else:
        yield from (Token("letter", letter) for letter in letters)
