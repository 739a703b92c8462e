"""Questions about Arrow types that pyarrow does not answer in one call, and walks over nested types."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from gpuload.columns.paths import ColumnPath

VECTOR_FIELDS = ("type", "size", "indices", "values")  # of a Spark ML vector
# pyarrow has few kernels for views. These types, by the id of a view's type, hold the same values.
WITHOUT_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
MAP_FIELDS = ("key", "value")  # as paths name them, whatever the file calls them
_LIST_FACTORIES = {make(pa.null()).id: make for make in (pa.large_list, pa.list_view, pa.large_list_view)}


def unwrap(arrow_type: pa.DataType) -> pa.DataType:
    """Remove any extension or dictionary around a type."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return unwrap(arrow_type.storage_type)
    return unwrap(arrow_type.value_type) if types.is_dictionary(arrow_type) else arrow_type


def element_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the plain type of a list's values, or the type itself if it is not a list."""
    return unwrap(arrow_type.value_type) if is_list(arrow_type) else arrow_type


def number_dtype(arrow_type: pa.DataType) -> str | None:
    """Return the dtype that values of this type have in a tensor, or None if they are not numbers."""
    arrow_type = unwrap(arrow_type)
    if types.is_boolean(arrow_type):
        return "bool"
    if types.is_decimal(arrow_type):
        return "float64"
    if types.is_floating(arrow_type):
        return f"float{arrow_type.bit_width}"
    if types.is_integer(arrow_type) or types.is_temporal(arrow_type):
        return f"{'u' if types.is_unsigned_integer(arrow_type) else ''}int{arrow_type.bit_width}"
    return None


def is_list(arrow_type: pa.DataType) -> bool:
    tests = (types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view)
    return any(test(arrow_type) for test in tests)


def is_text(arrow_type: pa.DataType) -> bool:
    return any(test(arrow_type) for test in (types.is_string, types.is_large_string, types.is_string_view))


def is_bytes(arrow_type: pa.DataType) -> bool:
    tests = (types.is_binary, types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view)
    return any(test(arrow_type) for test in tests)


def permutation_of(tensor: pa.FixedShapeTensorType) -> tuple[int, ...]:
    """Return which stored dimension each of a tensor's dimensions is, or () if they are stored in order."""
    order = tuple(tensor.permutation or ())
    return () if order == tuple(sorted(order)) else order


def is_vector(arrow_type: pa.DataType) -> bool:
    """Recognise a Spark ML vector by its fields, since not every tool keeps Spark's metadata."""
    if not types.is_struct(arrow_type) or tuple(field.name for field in arrow_type) != VECTOR_FIELDS:
        return False
    tag, size, indices, values = (field.type for field in arrow_type)
    has_indices = is_list(indices) and types.is_integer(indices.value_type)
    has_values = is_list(values) and values.value_type == pa.float64()
    return bool(tag == pa.int8() and types.is_integer(size) and has_indices and has_values)


def vector_paths(fields: Iterable[pa.Field], parent: ColumnPath = ()) -> Iterator[ColumnPath]:
    """Find the Spark ML vectors among `fields`, and inside their structs."""
    for field in fields:
        if is_vector(arrow_type := unwrap(field.type)):
            yield (*parent, field.name)
        elif types.is_struct(arrow_type):
            yield from vector_paths(arrow_type, (*parent, field.name))


def column_at(column: pa.Array, path: ColumnPath) -> pa.Array:
    """Return the field of `column` that `path` names, or `column` itself, without any extension around it."""
    for name in path[1:]:
        column = _field_of(column, name)
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _field_of(column: pa.Array, name: str) -> pa.Array:
    """Select a field of a struct. In a list or a map, that gives the same lists with only this field's values."""
    column = getattr(column, "storage", column)
    if isinstance(column, pa.StructArray):
        return pc.struct_field(column, [name])  # Unlike StructArray.field, this keeps the struct's nulls.
    if isinstance(column, pa.MapArray):
        values = column.keys if name == MAP_FIELDS[0] else column.items
    else:
        values = _field_of(column.values, name)
    list_type, own_buffers = list_like(column.type, values.type), column.buffers()[: column.type.num_buffers]
    return pa.Array.from_buffers(list_type, len(column), own_buffers, column.null_count, column.offset, [values])


def list_like(list_type: pa.DataType, element: pa.DataType) -> pa.DataType:
    """Return the type of list that has the layout of `list_type`, which may be a map, and holds `element`."""
    if types.is_fixed_size_list(list_type):
        return pa.list_(element, list_type.list_size)
    return _LIST_FACTORIES.get(list_type.id, pa.list_)(element)


def field_types(arrow_type: pa.DataType) -> dict[str, pa.DataType]:
    """Return the fields that a path can name in this type, each with the type that `column_at` gives it."""
    arrow_type = unwrap(arrow_type)
    if types.is_struct(arrow_type):
        return {field.name: field.type for field in arrow_type}
    if types.is_map(arrow_type):
        inner = dict(zip(MAP_FIELDS, (arrow_type.key_type, arrow_type.item_type), strict=True))
    else:
        inner = field_types(arrow_type.value_type) if is_list(arrow_type) else {}
    return {name: list_like(arrow_type, element) for name, element in inner.items()}


def leaves(fields: Iterable[pa.Field], parent: ColumnPath = ()) -> Iterator[tuple[ColumnPath, pa.DataType]]:
    """For each of Parquet's leaf columns, in order, yield the column or struct field that holds it, and its type."""
    for field in fields:
        path, arrow_type = (*parent, field.name), unwrap(field.type)
        if types.is_struct(arrow_type):
            yield from leaves(arrow_type, path)
        else:
            yield from [(path, arrow_type)] * _count_leaves(arrow_type)


def _count_leaves(arrow_type: pa.DataType) -> int:
    return sum(_count_leaves(unwrap(arrow_type.field(i).type)) for i in range(arrow_type.num_fields)) or 1


def map_leaf_types(arrow_type: pa.DataType, convert: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Apply `convert` to the types inside structs, maps and lists, or else to the type itself."""

    def child(field: pa.Field) -> pa.Field:
        converted = map_leaf_types(field.type, convert)
        return field if converted == field.type else field.with_type(converted)  # equal types may differ in names

    if types.is_struct(arrow_type):
        return pa.struct(list(map(child, arrow_type)))
    if types.is_map(arrow_type):
        return pa.map_(child(arrow_type.key_field), child(arrow_type.item_field), arrow_type.keys_sorted)
    if types.is_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        return pa.list_(child(arrow_type.value_field), getattr(arrow_type, "list_size", -1))
    return pa.large_list(child(arrow_type.value_field)) if types.is_large_list(arrow_type) else convert(arrow_type)
