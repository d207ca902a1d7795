"""JSON and JSONL files. The content determines the layout, whatever the suffix."""

import io
import json
import re
from array import array
from collections.abc import Container, Iterator
from typing import Any

from sharding.errors import UserError
from trainer.data.column_names import find_matching_keys
from trainer.data.json_parser import describe_error, parse_value
from trainer.data.tables import ListTable, Row, Table
from trainer.data.text_files import NOT_UTF8, decode_text

_WHITESPACE = re.compile(r"[\s\ufeff]*")
_LINE_PADDING = re.compile(rb"(?:\xef\xbb\xbf|[ \t\r\n])*+")
_MESSAGE_KEYS = frozenset(("role", "content"))


class JsonLinesTable(Table):
    """Keeps the file's bytes: parsed rows would take several times their memory."""

    def __init__(self, content: bytes, name: str) -> None:
        self._content = memoryview(content)
        self._name = name
        self._starts = array("q")
        self._ends = array("q")
        self._line_numbers = array("q")
        end = 0
        for line_number, line in enumerate(io.BytesIO(content), 1):
            start = end
            end += len(line)
            if not line.startswith(b"{"):
                start += _match_end(_LINE_PADDING, line, 0)
            if start < end:
                self._starts.append(start)
                self._ends.append(end)
                self._line_numbers.append(line_number)

    def __len__(self) -> int:
        return len(self._starts)

    def row(self, index: int) -> Row:
        return Row(self._parse_line(index), self._get_origin(index))

    def scan(self, selected_columns: Container[str] | None = None) -> Iterator[Any]:
        return map(self._parse_line, range(len(self)))

    def _get_origin(self, index: int) -> str:
        return f"{self._name}, line {self._line_numbers[index]}"

    def _parse_line(self, index: int) -> Any:
        try:
            text = str(self._content[self._starts[index] : self._ends[index]], "utf-8")
            value, end = parse_value(text)
            if text[end:].strip():
                raise json.JSONDecodeError("Extra data", text, _match_end(_WHITESPACE, text, end))
            return value
        except UnicodeDecodeError:
            raise UserError(f"{self._get_origin(index)}: {NOT_UTF8}") from None
        except json.JSONDecodeError as error:
            error.colno = error.pos + 1  # An error at the end lies after the line break.
            problem = describe_error(error, "Write one whole JSON object on each line.")
            raise UserError(f"{self._get_origin(index)}: {problem}") from None


def read_json(content: bytes, prompt_key: str | None, name: str) -> Table:
    start = _match_end(_LINE_PADDING, content, 0)
    if content.startswith(b"{", start):
        lines = JsonLinesTable(content, name)
        if _is_json_lines(lines, prompt_key):
            return lines
    text = decode_text(content, name)
    values, line_numbers = _parse_values(text, name)
    rows = _extract_rows(values[0], prompt_key) if len(values) == 1 else None
    if rows is None:
        return ListTable(values, f"{name}, line", line_numbers)
    return ListTable(rows, f"{name}, row", range(1, len(rows) + 1))


def _is_json_lines(lines: JsonLinesTable, prompt_key: str | None) -> bool:
    try:
        first_value = lines.row(0).columns
    except UserError:  # The value may span lines. If it is invalid, parsing the whole text reports that.
        return False
    return len(lines) > 1 or _extract_rows(first_value, prompt_key) is None


def _parse_values(text: str, name: str) -> tuple[list[Any], list[int]]:
    """The top-level values, and the line on which each starts."""
    values: list[Any] = []
    line_numbers = []
    line_number = 1
    previous_start = 0
    start = _match_end(_WHITESPACE, text, 0)
    while start < len(text):
        line_number += text.count("\n", previous_start, start)
        try:
            if text.startswith(",", start) and values:
                raise json.JSONDecodeError("Extra data", text, start)
            value, end = parse_value(text, start)
        except json.JSONDecodeError as error:
            remedy = "Write one array of objects, or one object on each line."
            if error.lineno > line_number and text.startswith("{", start):
                remedy = f"The object starts on line {line_number}. {remedy}"
            raise UserError(f"{name}, line {error.lineno}: {describe_error(error, remedy)}") from None
        values.append(value)
        line_numbers.append(line_number)
        previous_start = start
        start = _match_end(_WHITESPACE, text, end)
    return values, line_numbers


def _extract_rows(document: Any, prompt_key: str | None) -> list[Any] | None:
    """The rows of an array or of a table in one of pandas' layouts. None if `document` is a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if prompt_key and (keys := find_matching_keys(document, prompt_key)):
        return _transpose_columns(document, document[keys[0]])
    if _is_split_layout(document):
        return [dict(zip(document["columns"], cells, strict=True)) for cells in document["data"]]
    values = list(document.values())
    if values and all(isinstance(value, dict) for value in values):
        if all(map(str.isdigit, document)) or (prompt_key and find_matching_keys(values[0], prompt_key)):
            return values  # orient="index"
        if values[0] and all(map(str.isdigit, values[0])):
            return _transpose_columns(document, values[0])
    # One array of rows beside metadata, as with orient="table".
    arrays = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(arrays) != 1:
        return None
    has_rows = find_matching_keys(arrays[0][0], prompt_key) if prompt_key else "data" in document
    return arrays[0] if has_rows else None


def _is_split_layout(document: dict[str, Any]) -> bool:
    names = document.get("columns")
    rows = document.get("data")
    return (
        isinstance(names, list)
        and isinstance(rows, list)
        and len({name for name in names if isinstance(name, str)}) == len(names)
        and all(isinstance(cells, list) and len(cells) == len(names) for cells in rows)
    )


def _transpose_columns(columns: dict[str, Any], prompts: Any) -> list[Any] | None:
    """Rows from columns that are all lists of one length, or all dicts with the same row labels."""
    if isinstance(prompts, dict) and _MESSAGE_KEYS.isdisjoint(prompts):
        if all(isinstance(cells, dict) and cells.keys() == prompts.keys() for cells in columns.values()):
            return [{name: cells[label] for name, cells in columns.items()} for label in prompts]
    elif (
        isinstance(prompts, list)
        and not any(isinstance(prompt, dict) for prompt in prompts)
        and all(isinstance(cells, list) and len(cells) == len(prompts) for cells in columns.values())
    ):
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return None


def _match_end(pattern: re.Pattern[Any], content: str | bytes, offset: int) -> int:
    match = pattern.match(content, offset)
    return match.end() if match else offset
