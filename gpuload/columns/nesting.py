"""How Parquet stores a nested Arrow type: as leaf columns, whose levels say which lists and structs are there."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from gpuload.columns.arrow_types import MAP_FIELDS, is_list, unwrap
from gpuload.columns.paths import ColumnPath


class ListLevel(NamedTuple):
    level: int  # the least definition level at which this list is not empty
    size: int | None  # of a fixed-size list


class StoredLeaf(NamedTuple):
    path: ColumnPath  # as users name it, even inside a list of structs or a map
    type: pa.DataType  # of one value
    lists: tuple[ListLevel, ...]  # the lists and maps around it, from the outside in
    max_level: int  # the definition level of a value that is not null
    map_path: ColumnPath = ()  # of the outermost map around it, if there is one


def stored_leaves(fields: Iterable[pa.Field]) -> Iterator[StoredLeaf]:
    """Yield the leaf columns in the order in which Parquet numbers them."""
    for field in fields:
        yield from _leaves(field, (field.name,), (), 0)


def _leaves(field: pa.Field, path: ColumnPath, lists: tuple[ListLevel, ...], level: int) -> Iterator[StoredLeaf]:
    arrow_type, level = unwrap(field.type), level + field.nullable
    if pa.types.is_struct(arrow_type):
        for child in arrow_type:
            yield from _leaves(child, (*path, child.name), lists, level)
    elif pa.types.is_map(arrow_type):
        for name, child in zip(MAP_FIELDS, (arrow_type.key_field, arrow_type.item_field), strict=True):
            inner = _leaves(child, (*path, name), (*lists, ListLevel(level + 1, None)), level + 1)
            yield from (leaf._replace(map_path=path) for leaf in inner)
    elif is_list(arrow_type):
        this_list = ListLevel(level + 1, getattr(arrow_type, "list_size", None))
        yield from _leaves(arrow_type.value_field, path, (*lists, this_list), level + 1)
    else:
        yield StoredLeaf(path, arrow_type, lists, level)
