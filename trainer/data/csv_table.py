"""CSV and TSV files: finding the header and the delimiter, and converting cells."""

import math
import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from sharding.errors import UserError
from trainer.data import csv_checks
from trainer.data.column_names import DICT_COLUMNS, GROUND_TRUTH_COLUMNS, normalize_name
from trainer.data.columns import parse_structure
from trainer.data.csv_records import CsvParser, CsvRecord, QuotedCell
from trainer.data.tables import Row, Table

MAX_TITLE_LINES = 100
_DELIMITER_LINE = re.compile(r'\s*"?sep=([^\n"])[^\w\n]*\n', re.IGNORECASE)  # Excel's declaration.
_LINE = re.compile(r"^.*$", re.MULTILINE)
_DICT_NAMES = frozenset(map(normalize_name, DICT_COLUMNS))
_GROUND_TRUTH_NAMES = frozenset(map(normalize_name, GROUND_TRUTH_COLUMNS))
_STANDARD_NAMES = _DICT_NAMES | _GROUND_TRUTH_NAMES | {normalize_name("data_source")}

CellConverter = Callable[[str], Any]


class HeaderLocation(NamedTuple):
    offset: int
    delimiter: str


class CsvTable(Table):
    """Keeps the cells as written, and converts a row when it is requested."""

    has_fixed_columns = True

    def __init__(self, text: str, default_delimiter: str, prompt_key: str | None, name: str) -> None:
        self._name = name
        offset, delimiter = _find_header(text, default_delimiter, prompt_key, name)
        records = CsvParser(text, delimiter, name).iterate_records(offset)
        header = next(records, CsvRecord(line_number=1, cells=[])).cells
        names = [cell.strip() for cell in header]
        self._records = [record for record in records if not _is_repeated_header(record.cells, names)]
        self._columns: list[tuple[int, str, CellConverter]] = []
        self._unstripped_converters: dict[int, CellConverter] = {}
        if not self._records:
            return

        if repeated := [column for column in names if column and names.count(column) > 1]:
            raise UserError(f"{name} has two columns named {repeated[0]!r}. Rename one.")
        if prompt_key and not _has_column(names, prompt_key):
            raise UserError(
                f"{name} has no column {prompt_key!r}; its first row names {names!r:.2000}. Set "
                f"data.prompt_key to one of them, or start the file with the column names, separated by "
                f"{delimiter!r}."
            )
        _check_cell_counts(self._records, names, delimiter, name)
        csv_checks.check_merged_rows(self._records, delimiter, name)
        for index, column in enumerate(names):
            if column:  # The index that pandas writes has no name.
                converter = self._prepare_column(index, header[index], delimiter, prompt_key)
                self._columns.append((index, column, converter))

    def __len__(self) -> int:
        return len(self._records)

    def row(self, index: int) -> Row:
        line_number, cells = self._records[index]
        return Row(self._convert_cells(cells), f"{self._name}, line {line_number}")

    def scan(self, selected_columns: Container[str] | None = None) -> Iterator[Any]:
        return (self._convert_cells(record.cells) for record in self._records)

    def get_checksum_row(self, index: int) -> Row:
        row = self.row(index)
        for position, column, _ in self._columns:
            if convert := self._unstripped_converters.get(position):
                row.columns[column] = convert(self._records[index].cells[position])
        return row

    def _convert_cells(self, cells: list[str]) -> dict[str, Any]:
        return {column: convert(cells[index]) for index, column, convert in self._columns}

    def _prepare_column(
        self, index: int, header_cell: str, delimiter: str, prompt_key: str | None
    ) -> CellConverter:
        """Check the column's cells, and return the function that converts one."""
        column = normalize_name(header_cell)
        cells = [record.cells[index] for record in self._records]
        if prompt_key and column == normalize_name(prompt_key):
            csv_checks.check_spreadsheet_errors(self._records, index, self._name)
            csv_checks.check_totals_row(self._records, index, self._name)
            self._unstripped_converters[index] = str
            # Writers do not quote a prompt for its indentation or trailing space, which affect its tokens.
            indents = {
                len(cell) - len(cell.lstrip(" ")) for cell in cells if not isinstance(cell, QuotedCell)
            }
            follows_space = index > 0 and min(indents, default=0) == 1
            return _strip_cell if follows_space or header_cell != header_cell.strip() else str
        if column in _DICT_NAMES:
            return _parse_dict_cell
        if column in _GROUND_TRUTH_NAMES:
            csv_checks.check_spreadsheet_errors(self._records, index, self._name)
            if delimiter != ",":
                csv_checks.check_decimal_commas(self._records, index, self._name)
            self._unstripped_converters[index] = _parse_number if all(map(_is_number, cells)) else str
        return _parse_number if all(map(_is_number, map(_strip_cell, cells))) else _strip_cell


def _find_header(text: str, default_delimiter: str, prompt_key: str | None, name: str) -> HeaderLocation:
    """The first line that has the prompt column, or else the first line that is not blank."""
    declaration = _DELIMITER_LINE.match(text)
    start = declaration.end() if declaration else 0
    delimiters = [declaration[1]] if declaration else [default_delimiter, ",", ";", "\t"]
    lines = list(islice(_LINE.finditer(text, start), MAX_TITLE_LINES + 1))
    header: HeaderLocation | None = None
    for index, line in enumerate(lines if prompt_key else ()):
        assert prompt_key
        for delimiter in delimiters:
            cells = _split_line(line[0], delimiter)
            if not _has_column(cells, prompt_key) or (header and len(cells) == 1):
                continue
            preceding_lines = [preceding[0] for preceding in lines[:index]]
            if _is_title(preceding_lines, cells, delimiter):
                header = HeaderLocation(offset=line.start(), delimiter=delimiter)
                if len(cells) > 1:  # A single cell may itself be a title, such as "Prompt".
                    return header
                break
            if not header:
                raise UserError(
                    f"{name} has no column {prompt_key!r} in its first row, {preceding_lines[0]!r:.200}. "
                    "Set data.prompt_key to one of these columns. If the column names are those in "
                    f"{line[0]!r:.200}, remove the lines above them."
                )
        if header and header.offset < line.start() and line[0].strip(",;\t "):
            break
    if header:
        return header
    first_line = next((line[0] for line in lines if line[0].strip()), "")
    delimiter = next((mark for mark in delimiters if mark in first_line), delimiters[0])
    return HeaderLocation(offset=start, delimiter=delimiter)


def _split_line(line: str, delimiter: str) -> list[str]:
    """The cells of one line that are not blank. A title need not be valid CSV."""
    with suppress(UserError):
        cells, _ = CsvParser(line[:100_000], delimiter, "").parse_record(0, 1)
        return [cell for cell in cells if cell.strip()]
    return [line]


def _has_column(names: Sequence[str], column: str) -> bool:
    return any(normalize_name(name) == normalize_name(column) for name in names if len(name) < 1000)


def _is_title(lines: list[str], header_cells: list[str], delimiter: str) -> bool:
    """Whether `lines` precede the table. Otherwise `header_cells` may be a data row under another header."""
    cell_counts = [len(_split_line(line, delimiter)) for line in lines if not line.startswith("#")]
    if not cell_counts or cell_counts[-1] == 0 or max(cell_counts) < len(header_cells):
        return True
    return any(normalize_name(cell) in _STANDARD_NAMES for cell in header_cells)


def _is_repeated_header(cells: list[str], names: list[str]) -> bool:
    """Concatenating files repeats the header, with its byte-order mark."""
    if len(names) < 2 or len(cells) != len(names) or cells[-1].strip() != names[-1]:
        return False
    return [cell.removeprefix("\ufeff").strip().strip('"') for cell in cells] == names


def _check_cell_counts(records: list[CsvRecord], names: list[str], delimiter: str, name: str) -> None:
    """Either the header or all rows may end in extra delimiters. In one row alone, they shift its cells."""
    first_cells = records[0].cells
    unpaired_cells = [*names[len(first_cells) :], *first_cells[len(names) :]]
    expected_count = len(names) if any(map(str.strip, unpaired_cells)) else len(first_cells)
    for record in records:
        if len(record.cells) != expected_count or any(map(str.strip, record.cells[len(names) :])):
            # If this row agrees with the header, the first row is the exception.
            line_number, cells = records[0] if len(record.cells) == len(names) else record
            raise UserError(
                f"{name}, line {line_number}: {len(cells)} cells under {len(names)} column names. "
                f"Give every row each column, and put double quotes around a cell that holds {delimiter!r}."
            )


def _strip_cell(cell: str) -> str:
    return str(cell) if isinstance(cell, QuotedCell) else cell.strip()


def _parse_dict_cell(cell: str) -> Any:
    return parse_structure(_strip_cell(cell)) if cell.strip() else None


def _parse_number(cell: str) -> int | float:
    return int(cell) if cell.strip().lstrip("-").isdigit() else float(cell)


def _is_number(cell: str) -> bool:
    """Whether the number would be written back as the same text, so that `007` and `1.50` stay strings."""
    try:
        number = _parse_number(cell)
        return str(number) == cell and math.isfinite(number)
    except (ValueError, OverflowError):
        return False
