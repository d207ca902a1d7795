"""Parses JSON values, and reports invalid ones and those beyond the limits with their offset."""

import json
import re
import sys
from typing import Any

MAX_NESTING_DEPTH = 100  # Rows are copied and pickled recursively.
_TOKEN = re.compile(r'(?P<string>"[^"\\]*+(?:\\.[^"\\]*+)*+")(?P<colon>\s*:)?|[\[\]{}]|\d[\d.eE+-]*')
_CONTAINERS = (dict, list, tuple)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("an object has a duplicate key")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


class JsonLimitError(json.JSONDecodeError):
    """The syntax is valid, but the value cannot be used."""


def parse_value(text: str, offset: int = 0) -> tuple[Any, int]:
    """The value that starts at `offset`, and the offset of its end. Raises only JSONDecodeError."""
    try:
        value, end = _DECODER.raw_decode(text, offset)
    except json.JSONDecodeError:
        raise
    except (ValueError, RecursionError):
        raise _find_limit_error(text, offset) from None
    bracket_count = text.count("{", offset, end) + text.count("[", offset, end)
    if bracket_count > MAX_NESTING_DEPTH and _is_too_deep(value):
        raise _find_limit_error(text, offset)
    return value, end


def describe_error(error: json.JSONDecodeError, remedy: str) -> str:
    """`remedy` is for syntax errors. A limit error includes its own."""
    if isinstance(error, JsonLimitError):
        return error.msg
    cause = error.msg
    if error.doc.startswith(("//", "/*", "#"), error.pos):
        cause = "JSON has no comments"
    elif error.doc.startswith(("'", "\u201c"), error.pos):
        cause = 'strings must be in straight double quotes (")'
    elif error.doc.startswith(",", error.pos) and cause == "Extra data":
        cause = "a comma follows the object"
    return f"not valid JSON ({cause}: column {error.colno}). {remedy}"


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_NESTING_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, _CONTAINERS)
        ]
    return bool(level)


def _find_limit_error(text: str, offset: int) -> JsonLimitError:
    """The decoder reports no position for these errors, so the text is scanned again."""
    max_digits = sys.get_int_max_str_digits()
    open_containers: list[set[str]] = []  # The keys so far of each.
    for token in _TOKEN.finditer(text, offset):
        problem = None
        if token["colon"]:
            key = json.loads(token["string"])
            if key in open_containers[-1]:
                problem = f"an object has the key {key!r:.60} twice. Remove one."
            open_containers[-1].add(key)
        elif token[0] in ("[", "{"):
            open_containers.append(set())
            if len(open_containers) > MAX_NESTING_DEPTH:
                problem = f"the JSON is nested more than {MAX_NESTING_DEPTH} levels deep. Flatten it."
        elif token[0] in ("]", "}"):
            open_containers.pop()
        elif token[0].isdigit() and 0 < max_digits < len(token[0]):
            problem = (
                f"an integer has {len(token[0]):,} digits, over the limit of {max_digits:,}. "
                "Write it as a string."
            )
        if problem:
            return JsonLimitError(problem, text, token.start())
    return JsonLimitError("the JSON is nested too deeply. Flatten it.", text, offset)
