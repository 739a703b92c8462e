"""Dictionary columns travel as plain values, since every small block would otherwise carry a whole dictionary.

A column's *categories* are all the values of its dictionaries, in their order. They are collected where they matter:
if that order has a meaning, or if the indices are narrow, as they are for pandas' categoricals.
"""

from collections.abc import Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from gpuload.columns import arrow_types
from gpuload.errors import DataError, one_line, warn
from gpuload.parquet.conform import cast_exactly

Categories = dict[str, pa.Array]


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Return the schema in which rows travel: without dictionaries, and without views, which Arrow cannot reorder."""
    return pa.schema([(field.name, _plain_type(field.type)) for field in schema])


def _plain_type(arrow_type: pa.DataType) -> pa.DataType:
    def convert(leaf: pa.DataType) -> pa.DataType:
        if isinstance(leaf, pa.BaseExtensionType):
            return _plain_type(leaf.storage_type)
        if pa.types.is_dictionary(leaf):
            return _plain_type(leaf.value_type)
        if pa.types.is_list_view(leaf) or pa.types.is_large_list_view(leaf):
            return pa.large_list(_plain_type(leaf.value_type))
        return arrow_types.WITHOUT_VIEWS.get(leaf.id, leaf)

    return arrow_types.map_leaf_types(arrow_type, convert)


def categories_in(batch: pa.RecordBatch, schema: pa.Schema) -> Categories:
    return {
        field.name: batch[field.name].dictionary
        for field in schema
        if pa.types.is_dictionary(field.type) and (field.type.ordered or field.type.index_type.bit_width < 32)
    }


def merge_categories(parts: Iterable[Mapping[str, pa.Array]]) -> Categories:
    merged: Categories = {}
    for name, values in (item for part in parts for item in part.items()):
        if name not in merged:
            merged[name] = values
        elif not merged[name].equals(values):
            merged[name] = pc.unique(pa.concat_arrays([merged[name], values]))
    return merged


def widen_full_indices(schema: pa.Schema, categories: Categories) -> tuple[pa.Schema, Categories]:
    """Files may each have few enough categories for their indices, and too many together."""
    fields, kept = [], dict(categories)
    for field in schema:
        if field.name in categories and len(categories[field.name]) > _most_categories(field.type.index_type):
            wider = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            warn(
                f"Column {field.name!r} has {len(categories[field.name]):,} distinct values in all, which is too many "
                f"for {str(field.type)!r}. It is written as {str(wider)!r}."
            )
            field = field.with_type(wider)
            if not wider.ordered:
                del kept[field.name]
        fields.append(field)
    return pa.schema(fields, schema.metadata), kept


def _most_categories(index_type: pa.DataType) -> int:
    return int(2 ** (index_type.bit_width - pa.types.is_signed_integer(index_type)))


def restore_types(table: pa.Table, schema: pa.Schema, categories: Categories) -> pa.Table:
    """Convert rows that have travelled back to `schema`. Any further columns are dropped."""
    columns = []
    for field, column in zip(schema, table.combine_chunks().columns, strict=False):
        try:
            columns.append(_restore(column.chunk(0), field.type, categories.get(field.name)))
        except pa.ArrowException as error:
            raise DataError(
                f"Column {field.name!r} cannot be written as {str(field.type)!r} with its rows in their new order. "
                f"Cast it to a wider type in a transform. pyarrow said: {one_line(error)!r}"
            ) from error
    return pa.Table.from_arrays(columns, schema=schema)


def _restore(values: pa.Array, target: pa.DataType, categories: pa.Array | None) -> pa.Array:
    if categories is not None:
        indices = pc.index_in(values, categories, skip_nulls=True).cast(target.index_type)
        return pa.DictionaryArray.from_arrays(indices, categories, ordered=target.ordered)
    if pa.types.is_dictionary(target):
        return values.dictionary_encode().cast(target)
    return cast_exactly(values, target)
