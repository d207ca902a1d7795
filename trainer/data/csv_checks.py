"""Rejects CSV and TSV content that parses, but probably not to what its author meant."""

import math
import re
from collections.abc import Sequence

from sharding.errors import UserError
from trainer.data.csv_records import CsvRecord, QuotedCell

_NUMBER = re.compile(r"\s*[-+]?\d{1,300}(\.\d+)?\s*")
_SEPARATED_NUMBER = re.compile(r"[-+]?\d{1,3}([.\s]\d{3})*(,\d+)?|[-+]?\d+,\d+")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Text whose commas do not separate cells: `f(1,2)`, `[0,1)` and `$1,200`.
_ENCLOSED_TEXT = re.compile(r"[(\[{][^()\[\]{}\n]*+[)\]}]|[$€£]\d{1,3}(?:,\d{3})+\b")
_TOTAL_LABEL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_SPREADSHEET_ERRORS = frozenset(
    ("#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!")
)


def check_merged_rows(records: Sequence[CsvRecord], delimiter: str, name: str) -> None:
    """Two stray quotes in one column enclose the rows between them, which is valid CSV."""
    multiline_records = [record for record in records if "\n" in "".join(record.cells)]
    if not multiline_records or len(multiline_records) > max(2, len(records) // 2):
        return
    single_line_rows = [record.cells for record in records if "\n" not in "".join(record.cells)]
    numeric_columns = {
        index
        for index, cells in enumerate(zip(*single_line_rows, strict=True))
        if all(map(_NUMBER.fullmatch, cells))
    }
    merged = [record for record in multiline_records if _is_merged(record.cells, delimiter, numeric_columns)]
    # Where most multi-line cells are clearly intended, commas in the rest resemble rows by coincidence.
    if merged and (delimiter == "\t" or 2 * len(merged) >= len(multiline_records)):
        line_number, cells = merged[0]
        last_line_number = line_number + "".join(cells).count("\n")
        raise UserError(
            f"{name}, line {line_number}: a double quote opens a cell that ends on line {last_line_number}, "
            "but each of these lines is a complete row. Remove the stray quote, or quote that cell and "
            "double the quotes inside it. If the cell does span lines, quote every cell of its row."
        )


def _is_merged(cells: list[str], delimiter: str, numeric_columns: set[int]) -> bool:
    if all(isinstance(cell, QuotedCell) for cell in cells):
        return False
    index = next(index for index, cell in enumerate(cells) if "\n" in cell)
    is_padded = any(cell.startswith(" ") for cell in cells[1:])
    # In prose, a space follows every comma and semicolon.
    if delimiter != "\t" and not is_padded and not re.search(rf"{re.escape(delimiter)}\S", cells[index]):
        return False
    text = cells[index]
    if delimiter != "\t":
        text = _ENCLOSED_TEXT.sub(lambda match: match[0].replace(delimiter, "_"), text)
    rows = [line.split(delimiter) for line in text.split("\n")]
    rows[0] = cells[:index] + rows[0]
    rows[-1] = rows[-1] + cells[index + 1 :]
    return all(
        len(row) == len(cells) and all(_NUMBER.fullmatch(row[column]) for column in numeric_columns - {index})
        for row in rows
        if row != [""]
    )


def check_totals_row(records: Sequence[CsvRecord], prompt_index: int, name: str) -> None:
    line_number, last_cells = records[-1]
    if not _TOTAL_LABEL.fullmatch(last_cells[prompt_index].strip()):
        return
    for index, cell in enumerate(last_cells):
        numbers = [float(cells[index]) for _, cells in records[:-1] if _NUMBER.fullmatch(cells[index])]
        if len(numbers) > 1 and _NUMBER.fullmatch(cell) and math.isclose(float(cell), sum(numbers)):
            raise UserError(
                f"{name}, line {line_number}: this is a totals row: {cell.strip()} is the sum of the "
                "cells above it. Remove the row."
            )


def check_spreadsheet_errors(records: Sequence[CsvRecord], index: int, name: str) -> None:
    for line_number, cells in records:
        if cells[index] in _SPREADSHEET_ERRORS and not isinstance(cells[index], QuotedCell):
            raise UserError(
                f"{name}, line {line_number}: the cell {cells[index]} is a spreadsheet's formula error. "
                "Restore its value, or put double quotes around it to keep it as text."
            )


def check_decimal_commas(records: Sequence[CsvRecord], index: int, name: str) -> None:
    """In a file with decimal commas, neither `0,5` nor `1.234` in column `index` means what it spells."""
    columns = zip(*(record.cells for record in records), strict=True)
    if not any(map(_has_decimal_commas, columns)):
        return
    for line_number, cells in records:
        content = cells[index].strip()
        has_separator = _SEPARATED_NUMBER.fullmatch(content) and not content.lstrip("+-").isdigit()
        has_decimal_point = re.fullmatch(r"[-+]?0\.\d+", content)  # No group of thousands follows a 0.
        if has_separator and not has_decimal_point and not isinstance(cells[index], QuotedCell):
            raise UserError(
                f"{name}, line {line_number}: the ground truth {content!r} is ambiguous, because the file "
                "has numbers with a decimal comma. Write numbers as in 1234.5, or put double quotes "
                "around the cell to keep it as written."
            )


def _has_decimal_commas(cells: Sequence[str]) -> bool:
    found = False
    for cell in filter(None, map(str.strip, cells)):
        if not (cell.lstrip("+-").isdigit() or _SEPARATED_NUMBER.fullmatch(cell)):
            return False
        if "," in cell and not _THOUSANDS_COMMA.fullmatch(cell):
            found = True
    return found
