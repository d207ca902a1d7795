"""Reads the argument values of tool calls. Every function raises ValueError for text that it cannot read."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

MAX_NESTING_DEPTH = 32  # Chat templates render arguments recursively.
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_WHITESPACE = re.compile(r"\s*")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def skip_whitespace(text: str, offset: int) -> int:
    match = _WHITESPACE.match(text, offset)
    return match.end() if match else offset


def build_object(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Unlike `dict`, reject a repeated key, of which one value would be lost."""
    result = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("a key is not a string")
        if key in result:
            raise ValueError(f"the key {key[:80]!r} is repeated")
        result[key] = value
    return result


# Models often write a line break inside a string, which has only one reading.
_JSON_DECODER = json.JSONDecoder(object_pairs_hook=build_object, strict=False)


def read_json(text: str, offset: int) -> tuple[Any, int]:
    """Return the JSON value at `offset` and its end. A string in it may contain any delimiter."""
    try:
        return _JSON_DECODER.raw_decode(text, skip_whitespace(text, offset))
    except json.JSONDecodeError as error:
        raise ValueError(f"the JSON is invalid ({error.msg.removesuffix(' at')})") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def parse_json(text: str) -> Any:
    value, end = read_json(text, 0)
    if text[end:].strip():
        raise ValueError("text follows the JSON value")
    return value


def validate_value(value: Any, depth: int = 0) -> None:
    """Reject what cannot be sent to a tool as JSON, or be tokenized in the next prompt."""
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_NESTING_DEPTH} levels deep")
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            validate_value(item, depth + 1)
        return
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        raise ValueError("a value is not valid in JSON") from None


def parse_python(source: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):  # Of invalid escape sequences.
            return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError("the Python syntax is invalid") from None


def evaluate_literal(node: ast.expr | None) -> Any:
    """Return the value of a Python literal, which may use JSON's true, false and null."""
    match node:
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [evaluate_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return build_object(zip(map(evaluate_literal, keys), map(evaluate_literal, values), strict=True))
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
    raise ValueError("a value is not a literal")


def parse_literal(text: str) -> Any:
    """Return the value of `text` in JSON, or as Jinja's `string` filter writes it."""
    text = text.strip()
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    try:
        value = parse_json(text)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
        value = evaluate_literal(parse_python(text))
    validate_value(value)
    return value


def convert_argument(text: str, name: str, parameters: Any) -> Any:
    """Return the value of an argument that is written without quotes, by its type in the tool's schema."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    types = get_schema_types(properties.get(name), parameters) if isinstance(properties, dict) else set()
    if "number" in types:
        types.add("integer")
    with suppress(ValueError):
        value = parse_literal(text)
        is_allowed = "string" not in types or _JSON_TYPES[type(value)] in types
        if is_allowed and not isinstance(value, str):
            return value
    if "string" not in types:  # Such as 007, +1 and .5, which JSON does not allow.
        if "integer" in types and _INTEGER.fullmatch(text.strip()):
            return int(text)
        if "number" in types and _DECIMAL.fullmatch(text.strip()):
            return float(text)
    return text


def get_schema_types(schema: Any, root: dict[str, Any]) -> set[str]:
    """Return the JSON types that `schema` allows, or an empty set if it names none."""
    types: set[str] = set()
    pending = [schema]
    visited = set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in visited:
            continue
        visited.add(id(node))
        declared = node.get("type")
        types.update(name for name in _get_list(node, "type") or [declared] if isinstance(name, str))
        constants = [node["const"]] if "const" in node else _get_list(node, "enum")
        types.update(_JSON_TYPES.get(type(constant), "string") for constant in constants)
        if node.get("nullable"):
            types.add("null")
        for key in ("anyOf", "oneOf", "allOf"):
            pending += _get_list(node, key)
        if isinstance(reference := node.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
    return types


def _get_list(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
