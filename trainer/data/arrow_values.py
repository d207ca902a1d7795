"""Removes the null fields that Arrow adds to give the structs of all rows the same keys."""

from typing import Any

import pyarrow as pa

from trainer.data.json_parser import parse_value

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def find_padded_columns(table: pa.Table) -> dict[str, pa.DataType]:
    """The types of the columns that `restore_row` must visit. Most files have none."""
    return {
        name: column.type
        for name, column in zip(table.column_names, table.columns, strict=True)
        if any(map(_needs_restoring, column.chunks))
    }


def restore_row(
    row: dict[str, Any], column_types: dict[str, pa.DataType], *, decode_json: bool
) -> dict[str, Any]:
    """Update `row` in place. A null column stays, as every row of a table has every column.

    Args:
        decode_json: Whether values of Arrow's JSON type are still strings. `datasets` decodes them itself.
    """
    for name, data_type in column_types.items():
        if name in row:
            row[name] = _restore_value(row[name], data_type, decode_json)
    return row


def remove_null_fields(value: Any) -> Any:
    """For a value whose Arrow type is unknown, because user code has moved it."""
    if isinstance(value, dict):
        return {key: remove_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [remove_null_fields(item) for item in value]
    return value


def _needs_restoring(values: pa.Array) -> bool:
    if isinstance(values.type, pa.StructType):
        fields = [values.field(index) for index in range(values.type.num_fields)]
        return any(field.null_count or _needs_restoring(field) for field in fields)
    if isinstance(values.type, _LIST_TYPES):
        return _needs_restoring(values.values)
    return isinstance(values.type, pa.JsonType)


def _restore_value(value: Any, data_type: pa.DataType, decode_json: bool) -> Any:
    if isinstance(data_type, pa.StructType) and isinstance(value, dict):
        return {
            field.name: _restore_value(value[field.name], field.type, decode_json)
            for field in data_type
            if value.get(field.name) is not None
        }
    if isinstance(data_type, pa.MapType) and isinstance(value, list):
        return [(key, _restore_value(item, data_type.item_type, decode_json)) for key, item in value]
    if isinstance(data_type, _LIST_TYPES) and isinstance(value, list):
        return [_restore_value(item, data_type.value_type, decode_json) for item in value]
    if decode_json and isinstance(data_type, pa.JsonType) and isinstance(value, str):
        return parse_value(value.strip())[0]
    return value
