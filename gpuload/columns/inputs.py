"""Finding the columns of numbers that a name, a glob, or a spec of ids stands for inside a spec."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from gpuload.columns import arrow_types, roles, times
from gpuload.columns.coders import WHOLE_HASH, Coder, CoderCache, check_keys, hashing_coder
from gpuload.columns.fields import Fields
from gpuload.columns.outputs import Conversion
from gpuload.columns.paths import ColumnPath, dotted_name, format_column
from gpuload.columns.specs import Category, Crossed, Hashed, Ids
from gpuload.columns.table_info import TableInfo
from gpuload.errors import DataError, OptionError, OptionTypeError


class NumericColumn(NamedTuple):
    """A column or struct field that can be read as numbers, while a spec is being resolved."""

    path: ColumnPath
    dtype: str  # of its numbers
    element_type: pa.DataType  # of its innermost values, as they are decoded
    shape: tuple[int | None, ...]  # of one row: () for a scalar, and None for a level of lists of any length
    coder: Coder | None = None
    conversion: Conversion = Conversion()
    crossed: tuple["NumericColumn", ...] = ()  # the columns of hashes that a Crossed combines

    @property
    def name(self) -> str:
        """Its name where a string is needed, as for a feature of a Jagged."""
        return "_x_".join(dotted_name(column.path) for column in self.crossed or [self])

    @property
    def form(self) -> Literal["scalar", "list"]:
        return "list" if self.shape else "scalar"

    @property
    def width(self) -> int | None:
        """The number of values in a row, or None if that may vary."""
        return None if None in self.shape else math.prod(side or 0 for side in self.shape)

    @property
    def is_nested(self) -> bool:
        """Whether it has lists inside lists."""
        return bool(self.conversion.inner_sides)

    def with_conversion(self, **fields: Any) -> "NumericColumn":
        return self._replace(conversion=self.conversion._replace(**fields))

    def with_unit(self, unit: str) -> "NumericColumn":
        """Read a timestamp, a duration or a time of day as an int64 count of `unit`."""
        is_as_stored = (self.element_type.unit, self.element_type.bit_width) == (unit, 64)
        return self._replace(dtype="int64").with_conversion(unit=None if is_as_stored else unit)


class NumericColumnFinder:
    """In its methods, `spec` is the spec in which the names stand. Errors name it."""

    def __init__(self, info: TableInfo, coders: CoderCache | None = None) -> None:
        self.fields = Fields(info.schema)
        self._vector_sizes, self._coders = info.vectors, coders or CoderCache()

    def find_one(self, spec: object, name: object) -> NumericColumn:
        return self._find(spec, name, allow_glob=False)[0]

    def find_all(self, spec: object, names: Any) -> list[NumericColumn]:
        """Find the columns of a name, a glob, or a list of them, in order."""
        return [column for name in self._listed(spec, names) for column in self._find(spec, name, allow_glob=True)]

    def as_numbers(self, path: ColumnPath) -> NumericColumn | None:
        """Describe the column at `path`, or return None if it does not hold numbers."""
        if path in self._vector_sizes:
            return NumericColumn(path, "float64", pa.float64(), (self._vector_sizes[path],))
        column = self._as_ids(path)
        if not (dtype := arrow_types.number_dtype(column.element_type)):
            return None
        if self.fields.role_of(path) == roles.UNSCALED_SECONDS:
            raise DataError(
                f"Column {format_column(path)} was timedelta64[s], whose seconds fastparquet stores as if they were "
                "microseconds. Write it with engine='pyarrow' or as timedelta64[us], or leave it out."
            )
        if pa.types.is_date64(column.element_type):
            return column._replace(dtype="int32").with_conversion(unit="D")
        if times.has_unit(column.element_type) and self.fields.role_of(path) != roles.GIVEN_UNIT:
            return column.with_unit(times.DEFAULT_UNIT)
        return column._replace(dtype=dtype)

    def _as_ids(self, path: ColumnPath) -> NumericColumn:
        """Describe the column at `path`, whatever it holds, as int64 in the shape of its rows."""
        declared, shape = self.fields.find_declared(path)[1], list[int | None]()
        element_type = arrow_types.unwrap(declared)
        while arrow_types.is_list(element_type):
            shape.append(getattr(element_type, "list_size", None))
            element_type = arrow_types.element_type(element_type)
        conversion = Conversion(inner_sides=tuple(side or 0 for side in shape[1:]))
        column = NumericColumn(path, "int64", element_type, tuple(shape), conversion=conversion)
        if not isinstance(declared, pa.FixedShapeTensorType) or column.is_nested:
            return column
        stored_shape = tuple(declared.shape)
        if permutation := arrow_types.permutation_of(declared):
            column = column.with_conversion(stored_shape=stored_shape, permutation=permutation)
            return column._replace(shape=tuple(stored_shape[i] for i in permutation))
        return column._replace(shape=stored_shape or (1,))

    def _listed(self, spec: object, names: Any) -> list[Any]:
        if isinstance(names, str | Ids) or self._is_struct_field(names):
            return [names]
        if isinstance(names, set | frozenset) or not isinstance(names, Iterable) or not (listed := list(names)):
            raise OptionTypeError(f"{type(spec).__name__} takes a glob or a list of names, in order; got {names!r}.")
        return listed

    def _is_struct_field(self, names: object) -> bool:
        """Say whether a tuple is the path of one struct's field, and not the names of several columns."""
        if not isinstance(names, tuple) or len(names) < 2 or not self.fields.has_fields(names[0]):
            return False
        return names[:1] not in self._vector_sizes or names[1] in arrow_types.VECTOR_FIELDS

    def _find(self, spec: object, name: Any, allow_glob: bool) -> list[NumericColumn]:
        if isinstance(name, Crossed):
            return [self._crossed(name)]
        gives_ids = isinstance(name, Category | Hashed)
        column_name = name.name if gives_ids else name
        matches = self.fields.match(column_name) if allow_glob else [self.fields.find(column_name)]
        if not gives_ids:
            return [self._require_numbers(spec, path, arrow_type) for path, arrow_type in matches]
        columns = []
        for path, _ in matches:
            column = self._as_ids(path)
            coder = self._coders.coder_for(name, format_column(path), column.element_type)
            columns.append(self._with_coder(column, coder))
        return columns

    def _with_coder(self, column: NumericColumn, coder: Coder) -> NumericColumn:
        if coder.vocabulary is None and self.fields.role_of(column.path) == roles.MIXED_KEY:
            column = column.with_conversion(spelled_key=column.path[0])
        return column._replace(coder=coder)

    def _crossed(self, spec: Crossed) -> NumericColumn:
        """Describe a Crossed as one column, which has the path and the shape of its first list if it has any."""
        members = []
        for name in self._listed(spec, spec.names):
            if isinstance(name, Ids):
                raise OptionTypeError(f"Crossed hashes the columns itself, so give it their names; got {name!r}.")
            for path, _ in self.fields.match(name):
                column = self._as_ids(path)
                check_keys(spec, format_column(path), column.element_type)
                if len(column.shape) > 1:
                    raise OptionTypeError(f"Crossed takes scalars and lists, but {format_column(path)} is nested.")
                members.append(self._with_coder(column, WHOLE_HASH))
        if len(members) < 2:
            raise OptionError(f"Crossed takes two columns or more; got {spec.names!r}. For one, use Hashed.")
        first = next((column for column in members if column.shape), members[0])
        return NumericColumn(first.path, "int64", pa.int64(), first.shape, hashing_coder(spec), crossed=tuple(members))

    def _require_numbers(self, spec: object, path: ColumnPath, arrow_type: pa.DataType) -> NumericColumn:
        if column := self.as_numbers(path):
            return column
        is_text = arrow_types.is_text(arrow_types.element_type(arrow_type))
        raise OptionTypeError(
            f"{type(spec).__name__} takes numbers, but column {format_column(path)} is {str(arrow_type)!r}. Give its "
            f"bare name to get it as it is.{' Category and Hashed make ids of strings.' if is_text else ''}"
        )
