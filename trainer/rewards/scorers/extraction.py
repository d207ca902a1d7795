"""Finding answers in text, in time linear in its length however degenerate the response."""

import re

from .latex_tokens import find_group_end
from .units import parse_unit
from .values import MAX_ANSWER_CHARS, number_value

_MAX_BOX_CHARS = 100_000
_INITIAL_WINDOW_CHARS = 8 * MAX_ANSWER_CHARS

_BOX_OPENING = re.compile(r"\\(?:boxed|fbox)(?: *\{| )")
_INLINE_MATH = re.compile(r"(?<!\\)\$+|(?<!\\)\\[()\[\]]")
# A display formula or a code block, whose content may be on lines of its own.
_BLOCK = re.compile(
    r"\$\$(.*?)\$\$|\\\[(.*?)\\\]|\\\((.*?)\\\)|```[a-z]*\n(.*?)```"
    r"|\\begin\{(?:equation|align|gather)\*?\}(.*?)\\end\{(?:equation|align|gather)\*?\}",
    re.DOTALL,
)
# Markdown, the rest of a `\text{Answer:}`, and markup such as a stop string or a special token.
_LEADING_MARKUP = re.compile(r"(?:[\s*_}]|\\[ ,;]|</[a-z]+>)*")
_TRAILING_TAG = re.compile(r"(?:</[a-zA-Z_]+>|<[|\uff5c][^<>]+[|\uff5c]>|<eos>|<end_of_turn>)$")
_LEAD_IN = re.compile(
    r"(?is).*(?:\b(?:is|are|be|get|equals?|so|thus|hence|therefore|approximately|about|exactly)\b[:,]?"
    r"|\b(?:was|were|has|have|had|makes|earns|needs|spends|pays|costs|takes|gets)\b|[a-z]{3}:)\s*"
)
_EXPLANATION = re.compile(
    r"(?:[.,;]\s|\s)\s*\(?(?:because|since|which|as|is the|are the|in total)\b|(?<!\.)\.\**\s+[A-Z][a-z ]"
)
_NEGATION = re.compile(r"(?i)\b(?:not|no|never|cannot|or|but|wrong|incorrect|maybe|perhaps)\b|n't\b")

# "Answer:", with Markdown or LaTeX emphasis that closes before the colon.
ANSWER_MARKER = r"answer(?:[*_}]{1,3}|</[a-z]{1,6}>)?\s{0,8}[:\uff1a]"


def last_match(pattern: str | re.Pattern[str], text: str) -> re.Match[str] | None:
    """Search growing suffixes of `text`, so that a response with millions of matches costs no more."""
    window_size = _INITIAL_WINDOW_CHARS
    while True:
        start = max(len(text) - window_size, 0)
        match = max(re.compile(pattern).finditer(text, start), key=re.Match.start, default=None)
        # A match near the start of the window may be the end of a longer one.
        if start == 0 or (match and match.start() > start + MAX_ANSWER_CHARS):
            return match
        window_size *= 16


def last_boxed_only_string(string: str) -> str | None:
    r"""The last box with its command, such as `\boxed{1}`. None if there is none or it never closes."""
    opening = last_match(_BOX_OPENING, string)
    if opening is None:
        return None
    rest = string[opening.end() : opening.end() + _MAX_BOX_CHARS]
    if not opening[0].endswith("{"):
        return opening[0] + re.split(r"[$\n]|\\[)\]]", rest, maxsplit=1)[0]
    end = find_group_end(rest, 0)
    return None if end is None else opening[0] + rest[: end + 1]


def remove_boxed(s: str) -> str:
    """The content of a box that `last_boxed_only_string` returned."""
    opening = _BOX_OPENING.match(s)
    if opening and not opening[0].endswith("{"):
        return s[opening.end() :]
    if opening and s.endswith("}"):
        return s[opening.end() : -1]
    raise ValueError(f"Expected text of the form \\boxed{{...}}, but got {s!r}.")


def last_box_content(text: str) -> str | None:
    box = last_boxed_only_string(text)
    return None if box is None else remove_boxed(box)


def line_after_last(marker: str, text: str) -> str | None:
    """The first non-blank line, rest of a line or display formula after the last match of `marker`."""
    match = last_match(marker, text)
    if match is None:
        return None
    rest = text[match.end() : match.end() + _MAX_BOX_CHARS]
    markup = _LEADING_MARKUP.match(rest)
    rest = rest[markup.end() :] if markup else rest
    if block := _BLOCK.match(rest[: 2 * MAX_ANSWER_CHARS]):
        content = " ".join(block[block.lastindex or 0].split())
        return f"${content}$" + rest[block.end() :].partition("\n")[0]
    return rest.partition("\n")[0]


def unwrap_answer(line: str) -> str:
    """Remove markup, a lead-in and an explanation from a one-line answer. Keep what may affect its value."""
    if len(line) > 2 * MAX_ANSWER_CHARS:
        return line
    line = _strip_markup(line)
    pieces = _INLINE_MATH.split(line)
    # With several boxes or formulas, picking one would reward a response that hedges between them.
    if (box := last_boxed_only_string(line)) and len(_BOX_OPENING.findall(line)) == 1:
        before, _, after = (_INLINE_MATH.sub("", part) for part in line.partition(box))
        if before.rstrip().endswith("=") and not _NEGATION.search(before):
            before = ""
        is_operand = re.search(r"[-/^\d]\s*$", before)
        pieces = [before, box if is_operand else remove_boxed(box), after]
    if len(pieces) == 3 and _LEAD_IN.fullmatch(pieces[0].rstrip("* ")) and not _NEGATION.search(pieces[0]):
        pieces[0] = ""
    answer = _strip_markup(_join_pieces(pieces))
    lead_in = _LEAD_IN.match(re.split(r"[\d\\]", answer, maxsplit=1)[0])
    if lead_in and not _NEGATION.search(lead_in[0]):
        answer = answer[lead_in.end() :] or answer
    explanation = _EXPLANATION.search(answer)
    if explanation and not _NEGATION.search(answer, explanation.start()):
        answer = answer[: explanation.start()]
    return _strip_markup(answer)


def _join_pieces(pieces: list[str]) -> str:
    """Join text and formulas, with a space where two digits would otherwise form one number."""
    joined = ""
    for piece in pieces:
        joined += f" {piece}" if joined[-1:].isdigit() and piece[:1].isdigit() else piece
    return joined


def _strip_markup(text: str) -> str:
    previous = None
    while text != previous:
        previous = text
        text = _TRAILING_TAG.sub("", text.lstrip("*_` \t").rstrip("*_`\u3002 \t\r"))
        text = re.sub(r"(?<!\.)\.$", "", text)  # An ellipsis, as in `0.3...`, is part of the value.
        text = re.sub(r'^"([^"]+)"$', r"\1", text)
        if text.endswith("}") and text.count("}") > text.count("{"):  # The end of `\boxed{Answer: 1}`.
            text = text[:-1]
    return re.sub(r"(?<=\d)\*\*(?= )|(?<= )\*\*(?=[-\d])", "", text)


def normalize_final_answer(final_answer: str) -> str:
    """Unwrap a one-line answer. Equal numbers get one spelling, so that majority votes count them as one.

    The result has no trailing unit, so scorers compare the result of `unwrap_answer` instead.
    """
    answer = unwrap_answer(final_answer)
    if len(answer) > MAX_ANSWER_CHARS:
        return answer
    with_unit = re.fullmatch(r"(.*\d) ([a-zA-Z]{2}[a-zA-Z ]*)", answer)
    if with_unit and parse_unit(with_unit[2].split()):
        answer = with_unit[1]
    value = number_value(answer)
    return answer if value is None else str(value)
