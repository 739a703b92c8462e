"""Transform, which holds a user's function and its options, and BoundTransform, which fits it to a data set."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import pyarrow as pa

from gpuload import checks
from gpuload.columns import times
from gpuload.columns.paths import ColumnPath
from gpuload.columns.specs import Unit
from gpuload.errors import OptionError, OptionTypeError, did_you_mean

TableFormat = Literal["arrow", "pandas", "cudf"]


@dataclass(frozen=True)
class Transform:
    """A function for `Dataset.map` or the loader's `transform`, together with options for it.

    Args:
        reads: the columns that `fn` is given. By default it is given all of them.
        passthrough: also keep every column that `fn` does not return. Those are decoded only where they are used.
        schema: the types of the columns that `fn` returns, as a `pyarrow.Schema` or a dict. Results are converted to
            them. By default, and for columns that it leaves out, the first rows decide.
        format: what `fn` takes and returns: an "arrow" table, or a "pandas" or "cudf" DataFrame. A cuDF DataFrame
            is on the GPU, and needs a `schema` of all the columns.
        unit: the unit of the times that `fn` is given. A time with finer digits is an error.
        version: names what `fn` does, for a folder cache or an index file. Change it when `fn` would give other results
            for a reason that its code and plain values do not show, such as a new model or library.
    """

    fn: Callable[[Any], Any]
    _: KW_ONLY
    reads: Sequence[str] | None = None
    passthrough: bool = False
    schema: pa.Schema | Mapping[str, Any] | None = None
    format: TableFormat = "arrow"
    version: str | int | None = None
    unit: Unit = "us"


def check_transform(option: Transform | Callable[[Any], Any], **options: Any) -> Transform:
    """Check a transform, as far as that needs no data, and return it as a Transform. `options` replace its own."""
    transform = option if isinstance(option, Transform) else Transform(option)
    known = [field.name for field in dataclasses.fields(Transform) if field.kw_only]
    for name in options.keys() - set(known):
        hint = did_you_mean(name, known) or " See help(gpuload.Transform)."
        raise OptionTypeError(f"A transform has no option {name!r}.{hint}")
    transform = dataclasses.replace(transform, **options)
    if not callable(transform.fn):
        raise OptionTypeError(f"transform must be a function from a pyarrow.Table to one; got {transform.fn!r}.")
    if (reads := transform.reads) is not None and not (
        isinstance(reads, list | tuple) and reads and all(isinstance(name, str) for name in reads)
    ):
        raise OptionTypeError(f"A Transform's reads must be a list of column names; got {reads!r}.")
    checks.check_bool("A Transform's passthrough", transform.passthrough)
    if not isinstance(transform.version, str | int | None):
        raise OptionTypeError(f"A Transform's version must be a string or an integer; got {transform.version!r}.")
    checks.check_choice("A Transform's format", transform.format, ("arrow", "pandas", "cudf"))
    checks.check_choice("A Transform's unit", transform.unit, times.UNITS)
    if transform.format == "pandas" and not importlib.util.find_spec("pandas"):
        raise OptionError("The Transform's format is 'pandas', which is not installed. Run: pip install pandas")
    if transform.format == "cudf" and not transform.schema:
        raise OptionError(
            "A Transform with format='cudf' needs schema=, the types of all the columns that it returns. It cannot "
            "be tried on the first rows, since making a loader touches no GPU."
        )
    return transform


def function_name(function: Callable[[Any], Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


@dataclass(frozen=True)
class BoundTransform:
    """One of the user's transforms, with what a trial on a data set's first rows has shown about it."""

    function: Callable[[Any], Any]
    format: TableFormat
    reads: tuple[str, ...]
    read_bytes: float  # the decoded size of one row of `reads`
    time_types: dict[str, pa.DataType]  # the types in which it is given the columns that store another unit of time
    declared: dict[str, pa.DataType]  # the types that its results are converted to
    may_reorder: bool  # whether its code has a join or a sort
    passthrough: bool = False
    keeps_rows: bool = True  # False if it may drop, add and reorder rows, which only a rewrite of the data allows
    is_versioned: bool = False  # whether the user gave it a version
    renames: tuple[tuple[str, str], ...] = ()  # the new and the old name of each column that it only renames
    keeps_stored_type: frozenset[str] = frozenset()  # the columns of `declared` whose type is from the files
    counted_lists: ColumnPath | None = None  # a column whose lists must keep their lengths
    schema: pa.Schema | None = None  # of the columns that the function returns; None during the trial
    version: str | None = None  # for stored results: a digest of the user's version, its name and its first results
    mutated_values: tuple[tuple[str, ...], ...] = ()  # the paths of values that it changes itself, such as a counter

    @functools.cached_property
    def results(self) -> dict[str, pa.DataType]:
        """The names and types of the columns that the function returns."""
        return {field.name: field.type for field in self.schema or ()}
