"""Converting a file's column, or a partition value, to the type that it has in the data set's schema."""

import datetime
import functools
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import offsets_from_sizes
from gpuload.columns import arrow_types
from gpuload.columns.spellings import NULLS
from gpuload.storage.tables.column_mapping import Defaults, default_text, inner_defaults


def cast_exactly(array: pa.Array, target: pa.DataType, defaults: Defaults | None = None) -> pa.Array:
    """Cast `array` to `target`. Raise an ArrowException if that would change a value.

    A struct's field that `array` lacks is null, unless `defaults` has a value for it.
    """
    defaults = defaults or {}
    if array.type == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if isinstance(array, pa.ExtensionArray):
        return cast_exactly(array.storage, target)
    if isinstance(target, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(target, cast_exactly(array, target.storage_type))
    if isinstance(array, pa.DictionaryArray):
        return cast_exactly(array.dictionary_decode(), target)
    if isinstance(array, pa.StructArray) and pa.types.is_struct(target):  # fields may be missing, or in another order
        stored = {field.name: pc.struct_field(array, [i]) for i, field in enumerate(array.type)}
        children = [
            cast_exactly(stored[field.name], field.type, inner_defaults(defaults, field.name))
            if field.name in stored
            else repeat_value(default_text(defaults, field.name), field.type, len(array))
            for field in target
        ]
        return pa.StructArray.from_arrays(children, fields=list(target), mask=array.is_null())
    if (pa.types.is_list(target) or pa.types.is_large_list(target)) and hasattr(array, "value_lengths"):
        offsets = offsets_from_sizes(array.value_lengths().fill_null(0).to_numpy().astype(np.int64))
        list_class = pa.LargeListArray if pa.types.is_large_list(target) else pa.ListArray
        return list_class.from_arrays(
            offsets, cast_exactly(array.flatten(), target.value_type, defaults), target, mask=array.is_null()
        )
    if isinstance(array, pa.MapArray) and pa.types.is_map(target):
        offsets = array.offsets.to_numpy()
        entries = array.values[offsets[0] : offsets[-1]]
        keys = cast_exactly(entries.field(0), target.key_type, inner_defaults(defaults, "key"))
        items = cast_exactly(entries.field(1), target.item_type, inner_defaults(defaults, "value"))
        is_null = np.append(array.is_null().to_numpy(zero_copy_only=False), False)  # a null offset makes a null map
        return pa.MapArray.from_arrays(pa.array(offsets - offsets[0], mask=is_null), keys, items, target)
    return array.cast(target)


def repeat_value(text: str | None, arrow_type: pa.DataType, rows: int) -> pa.Array:
    """Make a column that a file lacks, from the text of its partition's value or its default."""
    if text is None:
        return pa.nulls(rows, arrow_type)
    if isinstance(arrow_type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(arrow_type, repeat_value(text, arrow_type.storage_type, rows))
    return pa.repeat(partition_value(text, arrow_type), rows)


@functools.lru_cache(1024)
def partition_value(text: str | None, arrow_type: pa.DataType) -> pa.Scalar:
    """Parse a partition key's value, which comes from a folder's name or a table's log."""
    if pa.types.is_dictionary(arrow_type):
        value = partition_value(text, arrow_type.value_type).as_py()
        return pa.array([value], arrow_type.value_type).dictionary_encode().cast(arrow_type)[0]
    if text is not None and arrow_types.is_bytes(arrow_types.unwrap(arrow_type)):
        return pa.scalar(text.encode(errors="surrogateescape"), arrow_type)
    if text is None or (text in NULLS and arrow_type not in (pa.string(), pa.large_string())):
        return pa.scalar(None, arrow_type)
    if pa.types.is_time(arrow_type):  # pyarrow does not parse these
        with suppress(ValueError):
            return pa.scalar(datetime.time.fromisoformat(text), arrow_type)
    return pa.scalar(text).cast(arrow_type)
