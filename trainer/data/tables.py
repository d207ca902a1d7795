"""Rows by number, from any source. A row keeps its own keys and types, whatever the others hold."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from sharding.errors import UserError, brief
from trainer.data.arrow_values import find_padded_columns, restore_row

_CONVERSION_ERRORS = (ValueError, OverflowError, pa.ArrowException)


def batch_rows(size: int, rows: int) -> int:
    """How many to take at a time from so many bytes. A row with media may have megabytes."""
    return max(1, min(2048, (8 << 20) * rows // max(1, size)))


def compute_file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@dataclass(frozen=True)
class Row:
    columns: Any  # A private copy. A dict, unless the row is malformed.
    origin: str
    token_ids: list[int] | None = None  # From a source that tokenises its own prompts.


class Table(ABC):
    file_digest = b""  # Of the files that the rows were read from, taken when they were read.
    has_fixed_columns = False  # Whether all rows have the columns of the first.
    has_token_ids = False  # Whether any row fetched so far came with `token_ids`.

    def compute_digest(self) -> bytes:
        """A digest of every column of every row."""
        return self.file_digest

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, index: int) -> Row: ...

    def get_checksum_row(self, index: int) -> Row:
        """The row as checkpoint format 1 checksums it: with its cells' spaces and Arrow's null padding."""
        return self.row(index)

    def scan(self, selected_columns: Container[str] | None = None) -> Iterator[Any]:
        """Each row's columns, not to be changed. Those outside `selected_columns` may be left out."""
        return (self.row(index).columns for index in range(len(self)))


class ListTable(Table):
    def __init__(self, rows: list[Any], label: str, numbers: Sequence[int]) -> None:
        self._rows, self._label, self._numbers = rows, label, numbers

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> Row:
        return Row(copy.deepcopy(self._rows[index]), f"{self._label} {self._numbers[index]}")

    def scan(self, selected_columns: Container[str] | None = None) -> Iterator[Any]:
        return iter(self._rows)


class ArrowTable(Table):
    has_fixed_columns = True

    def __init__(self, table: pa.Table, name: str) -> None:
        if repeated := [column for column in table.column_names if table.column_names.count(column) > 1]:
            raise UserError(f"{name} has two columns named {repeated[0]!r}. Rename one.")
        self._table = table
        self._name = name
        self._column_types = find_padded_columns(table)

    def __len__(self) -> int:
        return self._table.num_rows

    def row(self, index: int) -> Row:
        return self._convert_row(index, self._column_types)

    def get_checksum_row(self, index: int) -> Row:
        # Messages in Arrow's JSON type are valid only once decoded.
        column_types = {
            name: data_type
            for name, data_type in self._column_types.items()
            if "arrow.json" in str(data_type)
        }
        return self._convert_row(index, column_types)

    def _convert_row(self, index: int, column_types: dict[str, pa.DataType]) -> Row:
        origin = f"{self._name}, row {index + 1}"
        try:
            [columns] = self._table.slice(index, 1).to_pylist()
            return Row(restore_row(columns, column_types, decode_json=True), origin)
        except _CONVERSION_ERRORS as error:
            raise UserError(f"{origin}: a value cannot be read: {brief(error)}. Correct it.") from None

    def scan(self, selected_columns: Container[str] | None = None) -> Iterator[Any]:
        table = self._table.select(_present(selected_columns, self._table.column_names))
        column_types = find_padded_columns(table)
        start = 0
        for batch in table.to_batches(batch_rows(table.nbytes, len(table))):
            try:
                rows = [restore_row(row, column_types, decode_json=True) for row in batch.to_pylist()]
            except _CONVERSION_ERRORS:  # Converting row by row names the invalid one.
                rows = [self.row(index).columns for index in range(start, start + len(batch))]
            start += len(batch)
            yield from rows


class DatasetTable(Table):
    """A `datasets.Dataset`. Its own indexing decodes the features that Arrow stores in another form."""

    has_fixed_columns = True

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name = dataset.with_format(None), name
        _leave_encoded(self._dataset.info.features)
        self._column_types = find_padded_columns(self._dataset.data.table)

    def __len__(self) -> int:
        return len(self._dataset)

    def row(self, index: int) -> Row:
        row = self.get_checksum_row(index)
        return Row(restore_row(row.columns, self._column_types, decode_json=False), row.origin)

    def get_checksum_row(self, index: int) -> Row:
        return Row(self._dataset[index], f"{self._name}, row {index + 1}")

    def compute_digest(self) -> bytes:
        digest = hashlib.sha256(json.dumps(self._dataset.column_names).encode())
        batch_size = batch_rows(self._dataset.data.nbytes, len(self._dataset.data))
        for table in self._dataset.with_format("arrow").iter(batch_size):
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.digest()

    def scan(self, selected_columns: Container[str] | None = None) -> Iterator[Any]:
        dataset = self._dataset.select_columns(_present(selected_columns, self._dataset.column_names))
        for batch in dataset.iter(batch_rows(dataset.data.nbytes, len(dataset.data))):
            for cells in zip(*batch.values(), strict=True):
                yield restore_row(dict(zip(batch, cells, strict=True)), self._column_types, decode_json=False)


def _leave_encoded(feature: Any) -> None:
    """Images and audio then come as bytes or a path, and are decoded only when they are needed."""
    if hasattr(feature, "decode") and type(feature).__name__ in ("Image", "Audio", "Video"):
        feature.decode = False
    inner = (
        feature.values()
        if isinstance(feature, dict)
        else [feature.feature]
        if hasattr(feature, "feature")
        else ()
    )
    for child in inner:
        _leave_encoded(child)


def _present(selected_columns: Container[str] | None, names: list[str]) -> list[str]:
    # Never none of them: a table without columns yields no rows, and so nothing to complain about.
    return [name for name in names if selected_columns is not None and name in selected_columns] or names
