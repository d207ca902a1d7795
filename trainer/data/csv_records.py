"""Splits CSV and TSV text into records.

The `csv` module does not report which cells were quoted, and spaces are significant only in those.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sharding.errors import UserError


class QuotedCell(str):
    """The content of a cell that was enclosed in double quotes."""

    __slots__ = ()


class CsvRecord(NamedTuple):
    line_number: int  # Of its first line.
    cells: list[str]


class CsvParser:
    def __init__(self, text: str, delimiter: str, name: str) -> None:
        self._text = text
        self._delimiter = delimiter
        self._name = name
        terminators = re.escape(delimiter) + r"\n"
        self._quoted_cell = re.compile(rf' *"([^"]*+(?:""[^"]*+)*+)" *(?![^{terminators}])')
        self._unquoted_cell = re.compile(rf"[^{terminators}]*")

    def iterate_records(self, offset: int = 0) -> Iterator[CsvRecord]:
        """The records that are not blank, from the line that starts at `offset`."""
        text = self._text
        line_number = text.count("\n", 0, offset) + 1
        while offset < len(text):
            cells, end = self.parse_record(offset, line_number)
            if any(map(str.strip, cells)):
                yield CsvRecord(line_number=line_number, cells=cells)
            line_number += text.count("\n", offset, end)
            offset = end

    def parse_record(self, offset: int, line_number: int) -> tuple[list[str], int]:
        """The cells of the record at `offset`, and the offset of the next record."""
        text = self._text
        line_end = text.find("\n", offset)
        if line_end < 0:
            line_end = len(text)
        if text.find('"', offset, line_end) < 0:
            return text[offset:line_end].split(self._delimiter), line_end + 1
        cells: list[str] = []
        while True:
            if match := self._quoted_cell.match(text, offset):
                cells.append(QuotedCell(match[1].replace('""', '"')))
            else:
                match = self._unquoted_cell.match(text, offset)
                assert match
                self._check_unquoted_cell(match[0], line_number)
                cells.append(match[0])
            offset = match.end() + 1
            if not text.startswith(self._delimiter, match.end()):
                return cells, offset

    def _check_unquoted_cell(self, cell: str, line_number: int) -> None:
        """A cell such as `"Hello" in French` is literal text, unless its quotes may be broken quoting."""
        content = cell.strip()
        if not content.startswith('"'):
            return
        is_balanced = content.count('"') % 2 == 0
        has_unescaped_quotes = content.endswith('"') and self._delimiter != "\t"
        if not is_balanced or has_unescaped_quotes:
            raise UserError(
                f"{self._name}, line {line_number}: the cell {content!r:.60} starts with a double quote "
                f"that does not enclose it. Separate cells by {self._delimiter!r}, close every quoted "
                "cell, and double the quotes inside it."
            )
