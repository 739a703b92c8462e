"""Dataset, the public class through which users choose files and rows."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, overload

import pyarrow as pa

from gpuload import checks
from gpuload.columns import roles, times
from gpuload.columns.specs import Name
from gpuload.dataset.catalog import Catalog
from gpuload.dataset.filters import check_filters
from gpuload.dataset.partitions import check_partition_types
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.statistics import statistics
from gpuload.dataset.subsets import SubsetSpec
from gpuload.dataset.transform_trial import MappedTable, try_transforms
from gpuload.dataset.vocabulary import vocabulary
from gpuload.errors import OptionError, OptionTypeError, UnsupportedError
from gpuload.storage.access import StoreOpener
from gpuload.storage.listing import FileSelection, PathLike, Paths
from gpuload.storage.tables.iceberg_source import is_table_object, store_options
from gpuload.transform.spec import Transform, check_transform, function_name

if TYPE_CHECKING:
    import distributed

K = TypeVar("K")


class Dataset:
    """Parquet files as one table. Making one reads their footers, and the columns that `filters` needs.

    Args:
        source: a file, a folder, a glob or a URL, or a list of them. Files are sorted by path, with numbers compared
            as numbers, whatever order they were given in. It may also be a Delta table's folder, or an Iceberg table:
            pyiceberg's `Table`, or the path of its metadata file.
        split: which splits to take from a folder whose files are named for them. Give a name such as "train", a list
            of names, or "all".
        exclude: globs for the files and folders to leave out, such as "*.bak".
        filters: which rows to keep. Give a pyarrow expression, or lists of terms such as `[("day", "<", 23)]`.
        partition_types: the types of partition keys whose folders' names would suggest the wrong type, as in
            `{"zip": "string"}`.
        storage_options: options for the fsspec file system of a URL.
        filesystem: an fsspec or a pyarrow file system in which `source` lies.
        index: a file that keeps the list of files and the counts. It is written if it does not exist. If it does,
            nothing is listed or counted again.
        client: a `distributed.Client` whose workers read the footers and count the rows.
        version: the version of a Delta table to read, or the id of an Iceberg snapshot. The default is the latest.
    """

    def __init__(
        self,
        source: Paths,
        *,
        split: str | Sequence[str] | None = None,
        exclude: Paths | None = None,
        filters: Any = None,
        partition_types: Mapping[str, str | pa.DataType] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
        index: PathLike | None = None,
        client: "distributed.Client | None" = None,
        version: int | None = None,
    ) -> None:
        self._subset = SubsetSpec(check_filters(filters), key_types=check_partition_types(partition_types))
        file_choice = FileSelection.checked(split, exclude)
        if is_table_object(source) and storage_options is None and filesystem is None:
            storage_options = store_options(source)
        self._has_store_options = bool(storage_options) or filesystem is not None
        access, cluster = StoreOpener(storage_options, filesystem), None
        if client is not None:
            from gpuload.cluster.connection import Cluster

            cluster = Cluster(client)
        index_location = None if index is None else access.place(index, "index", by_url=True)
        version = None if version is None else checks.check_int("version", version)
        self._catalog = Catalog(
            source, access, file_choice, index=index_location, version=version, runner=FileRunner(cluster)
        )
        (self._index,) = self._catalog.indexes([self._subset])
        self._transforms: tuple[Transform, ...] = ()
        self._tried: MappedTable | None = None

    @property
    def schema(self) -> pa.Schema:
        """The merged schema of all the files, with the partition keys, after any `map`. Times are in microseconds."""
        # That one role decides a column's ids, so `to_batch` must find it in a saved schema.
        return roles.without_roles(times.schema_with_unit(self._table.info.schema), keep=roles.MIXED_KEY)

    @property
    def files(self) -> list[str]:
        """The files' absolute paths or URLs, in stored order. A file is left out if filters select none of its rows."""
        return [file.path for file in self._index.files]

    @property
    def metadata(self) -> dict[bytes, bytes]:
        """The key-value metadata of the first file that has rows."""
        return dict(self._index.info.schema.metadata or {})

    @property
    def version(self) -> int | None:
        """The Delta version or the Iceberg snapshot's id that this reads, even if the table changes; or else None."""
        return self._catalog.listing.version

    def map(self, transform: Callable[[Any], Any] | Transform, **options: Any) -> "Dataset":
        """Return a data set whose columns are the results of `transform`, which runs whenever rows are read.

        Args:
            transform: a deterministic function from an Arrow table to a table, or a dict of arrays or lists, with
                the same rows. Or a `Transform`.
            options: those of `Transform`. With `reads=["text"], passthrough=True`, the function is given only that
                column, and its results are added to the data set's columns.
        """
        transform = check_transform(transform, **options)
        if transform.format != "cudf" and any(earlier.format == "cudf" for earlier in self._transforms):
            raise OptionError(
                "A transform on the host cannot follow one with format='cudf', since it is tried on the first rows "
                "without a GPU. Put it first, or give it that format too."
            )
        mapped = copy.copy(self)
        mapped._transforms, mapped._tried = (*self._transforms, transform), None
        return mapped

    def filter(self, filters: Any) -> "Dataset":
        """Return a data set of those of these rows that also pass `filters`."""
        if not (row_filter := check_filters(filters)):
            return self
        return self._with_subsets([self._subset.filter(self._table, row_filter)])[0]

    @overload
    def split(self, key: Name, fractions: Mapping[K, float], *, seed: int = 0) -> dict[K, "Dataset"]: ...

    @overload
    def split(self, key: Name, fractions: Sequence[float], *, seed: int = 0) -> list["Dataset"]: ...

    def split(self, key: Name, fractions: Any, *, seed: int = 0) -> Any:
        """Return a data set for each fraction, as a list or a dict. Each row is in exactly one of them.

        A hash of the row's value for `key` decides, so rows with the same key stay together. They also stay in
        their part when data is added.
        """
        if isinstance(fractions, str) or not isinstance(fractions, Iterable):
            raise OptionTypeError(f"fractions must be a list or a dict, such as [0.9, 0.1]; got {fractions!r}.")
        numbers = list(fractions.values() if isinstance(fractions, Mapping) else fractions)
        parts = self._with_subsets(self._subset.split(self._table, key, numbers, seed))
        return dict(zip(fractions, parts, strict=True)) if isinstance(fractions, Mapping) else parts

    def vocabulary(self, columns: Name | Sequence[Name], *, min_count: int = 1, max_size: int | None = None) -> Any:
        """List the distinct values of a string or integer column, or of its lists, for use in `Category`.

        The most frequent come first, and equally frequent ones in order of value. Nulls are left out. For a glob
        or a list of names, this reads the data once, and returns a dict from each column's name to its list.
        """
        max_size = None if max_size is None else checks.check_int("max_size", max_size, 1)
        min_count = checks.check_int("min_count", min_count)
        return vocabulary(self._table, self._catalog.runner, columns, min_count=min_count, max_size=max_size)

    def statistics(
        self, columns: Name | Sequence[Name], *, quantiles: Iterable[float] = ()
    ) -> dict[str, dict[str, Any]]:
        """Describe the columns of a name, a glob or a list of them, in one pass. The result can be saved as JSON.

        Each column's dict has the "count" of values that are not null, the "nulls", and how many values are
        "not_finite". Its "min", "max", "mean" and "std" are those of the finite values, or None if there are none.
        A column of lists is described by their values, and also has "lengths".

        Args:
            quantiles: fractions from 0 to 1. Each column then has a list of approximate "quantiles", one for each.
        """
        return statistics(self._table, self._catalog.runner, columns, quantiles)

    def __len__(self) -> int:
        return self._index.size.samples

    def __getitem__(self, index: object) -> NoReturn:
        raise UnsupportedError(
            "A gpuload.Dataset is not a torch Dataset, and cannot be indexed. Pass it to gpuload.Loader."
        )

    def __repr__(self) -> str:
        files, shards = len(self._index.files), self._index.size.shards
        if self._transforms:  # its columns are not known without calling the functions
            columns = f"mapped by {' and '.join(function_name(transform.fn) for transform in self._transforms)}"
        else:
            columns = f"{len(self.schema)} columns"
        return f"<Dataset: {len(self):,} rows, {columns}, {files:,} files, {shards:,} shards>"

    @property
    def _table(self) -> MappedTable:
        """The rows after the transforms, which are tried on the first rows when this is first needed."""
        if not self._transforms:
            return try_transforms((), self._index)
        if self._tried is None:
            self._tried = try_transforms(self._transforms, self._index, identify=self._catalog.has_index_file)
        return self._tried._replace(rows=self._index)  # the parts of a split share one trial, and so one schema

    def _without_transforms(self) -> "Dataset":
        stored = copy.copy(self)
        stored._transforms, stored._tried = (), None
        return stored

    def _upgrade_index(self) -> None:
        """Add what a loader needs to an index that came from release 0.1.0."""
        if not self._index.has_content_digests:
            self._index, self._tried = self._catalog.upgrade(self._subset, self._index), None

    def _with_subsets(self, subsets: Sequence[SubsetSpec]) -> list["Dataset"]:
        parts = [copy.copy(self) for _ in subsets]
        for part, subset, index in zip(parts, subsets, self._catalog.indexes(subsets, self._index), strict=True):
            part._subset, part._index = subset, index
        return parts


def as_dataset(source: Dataset | Paths, caller: str) -> Dataset:
    """Make a Dataset of a path. `caller` is the class that was given `source`, for the error."""
    if type(source).__module__.startswith("gpuload.") and not isinstance(source, Dataset):
        raise OptionTypeError(f"{caller} takes a Dataset or a path; got {source!r}.")
    return source if isinstance(source, Dataset) else Dataset(source)
