"""Looking columns up in an Arrow schema by the names and globs that users write."""

from fnmatch import fnmatchcase

import pyarrow as pa

from gpuload.columns import roles
from gpuload.columns.arrow_types import field_types, unwrap
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.errors import ColumnError, OptionTypeError, did_you_mean, quoted_list
from gpuload.storage.names import natural_sort_key


class Fields:
    """A schema's columns, by the names that users write."""

    def __init__(self, schema: pa.Schema) -> None:
        self._schema, self._types = schema, dict(zip(schema.names, schema.types, strict=True))

    def role_of(self, path: ColumnPath) -> str:
        return roles.role_of(self._schema.field(path[0]))

    def find(self, name: object) -> tuple[ColumnPath, pa.DataType]:
        """Return the path and the plain type of a column, or of a field in it. Raise if there is none.

        A field of a list of structs is a list, and so are a map's "key" and "value".
        """
        path, declared = self.find_declared(name)
        return path, unwrap(declared)

    def find_declared(self, name: object) -> tuple[ColumnPath, pa.DataType]:
        """Like `find`, but the type keeps any extension or dictionary around it."""
        path = (name,) if isinstance(name, str) else name
        if not (isinstance(path, tuple) and path and all(isinstance(part, str) for part in path)):
            raise OptionTypeError(f"A column is named by a string, and a struct's field by a tuple; got {name!r}.")
        children = self._types
        for depth, part in enumerate(path):
            if part not in children:
                raise ColumnError(self._not_found_message(path[:depth], part, list(children)))
            declared = children[part]
            children = field_types(declared) if depth + 1 < len(path) else {}
        return path, declared

    def match(self, name: object) -> list[tuple[ColumnPath, pa.DataType]]:
        """Like `find`, but a string that is no column's name may be a glob.

        The matches come in natural order of name, since files may differ in the order of their columns.
        """
        if not isinstance(name, str) or name in self._types or set(name).isdisjoint("*?["):
            return [self.find(name)]
        matches = sorted((column for column in self._types if fnmatchcase(column, name)), key=natural_sort_key)
        if columns := [self.find(column) for column in matches if self.role_of((column,)) != roles.PANDAS_INDEX]:
            return columns
        if matches:
            raise ColumnError(f"{name!r} matches only pandas' index, which no glob takes. Name {quoted_list(matches)}.")
        hint = did_you_mean(name, self._types) or f" The columns are {quoted_list(self._types, 20)}."
        if ".*" in name and any(fnmatchcase(column, name.replace(".*", "*")) for column in self._types):
            hint = f" It is a glob, not a regular expression: try {name.replace('.*', '*')!r}."
        raise ColumnError(f"No column matches {name!r}.{hint}")

    def is_struct(self, name: object) -> bool:
        return isinstance(name, str) and name in self._types and pa.types.is_struct(unwrap(self._types[name]))

    def has_fields(self, name: object) -> bool:
        """Say whether this names a struct, a list of structs or a map."""
        return isinstance(name, str) and name in self._types and bool(field_types(self._types[name]))

    def _not_found_message(self, parent: ColumnPath, name: str, known: list[str]) -> str:
        if parent:
            hint = did_you_mean(name, known) or f" It has {quoted_list(known)}."
            hint = hint if known else " It is not a struct, a list of structs or a map."
            return f"Column {format_column(parent)} has no field {name!r}.{hint}"
        if self.has_fields(name.split(".")[0]):
            hint = f" A struct's field is named by a tuple: {tuple(name.split('.'))!r}."
        elif any(fnmatchcase(column, name) for column in known):
            hint = f" Only Stack and Jagged take a glob: Stack({name!r}), or for ids Stack(Hashed({name!r}, n))."
        else:
            hint = did_you_mean(name, known) or f" The columns are {quoted_list(known, 20)}."
        return f"There is no column {name!r}.{hint}"
