"""`reader.dataset`: a gpuload Dataset as Petastorm sees it, with its row groups in Petastorm's order."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.dataset.dataset import Dataset
from gpuload.errors import OptionError, OptionTypeError, quoted_list
from gpuload.parquet.footer import Footer
from gpuload.parquet.row_group import DatasetView
from gpuload.petastorm import _partitions, _unpickle
from gpuload.petastorm.unischema import Unischema
from gpuload.storage.files import File, file_error_context
from gpuload.storage.local import path_in_url

# These are the keys that Petastorm writes to `_common_metadata`.
SCHEMA_KEY = b"dataset-toolkit.unischema.v1"
COUNTS_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"
INDEX_KEY = b"dataset-toolkit.rowgroups_index.v1"


class DatasetMetadata(NamedTuple):
    num_rows: int
    num_row_groups: int
    num_columns: int


@dataclass(frozen=True)
class FilePiece:
    """One of `reader.dataset.pieces`. As in Petastorm, it is a whole file."""

    _file: File
    row_group = None

    @property
    def path(self) -> str:
        return self._file.path

    def get_metadata(self) -> pq.FileMetaData:
        return Footer(self._file).metadata


class ParquetDataset:
    """Users may read `paths`, `pieces`, `metadata` and `schema`. The other attributes are for this package."""

    def __init__(
        self,
        urls: object,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
        filters: Any = None,
    ) -> None:
        dataset = Dataset(
            _urls_to_sources(urls, filesystem),
            storage_options=None if filesystem else storage_options,
            filesystem=filesystem,
        )
        self._index, self._roots = dataset._index, dataset._catalog.source
        self.paths = self._roots[0].path if isinstance(urls, str) else [root.path for root in self._roots]
        self._common_metadata_path = f"{self._roots[0].path}/_common_metadata"
        root_numbers = {root.path: number for number, root in enumerate(self._roots)}

        # The native Dataset also takes keys from the folders above a URL, which Petastorm does not.
        keys_in_paths = _partitions.keys_of(self._index.files)
        integer_keys = {key for key in keys_in_paths if self._index.view.types[key] == pa.int64()}
        if keys_in_paths and dataset.version is None:
            files, integer_keys = _partitions.parse_like_petastorm(self._index.files, root_numbers, self._stored_schema)
            self._index = replace(self._index, files=files)
        self._partition_keys = _partitions.keys_of(self._index.files)

        # Shards and stored indexes number the row groups in this order: by URL as given, and then by path.
        self._all_row_groups = sorted(
            map(self._index.shard, range(len(self._index.counts))),
            key=lambda row_group: (root_numbers.get(row_group.file.path, 0), row_group.file.path),
        )
        filter_keys = self._partition_keys
        if dataset.version is not None:  # An Iceberg table's older files may hold any value of a key that came later.
            filter_keys = [key for key in filter_keys if all(key in dict(file.partition) for file in self._index.files)]
        passes = _partitions.compile_filters(filters, filter_keys)
        self._row_groups = [row_group for row_group in self._all_row_groups if passes(row_group.file.partition)]
        self.pieces = [FilePiece(file) for file in dict.fromkeys(row_group.file for row_group in self._row_groups)]

        # A key that the files do not also store is a column only if it is below the URL. Such columns come first.
        stored_columns = Footer(self._index.files[0]).leaves if keys_in_paths else {}
        unstored_keys = [key for key in keys_in_paths if key not in stored_columns]
        self._partition_columns = [key for key in unstored_keys if key in self._partition_keys]
        self.schema = pa.schema(
            [
                *(
                    pa.field(key, pa.int64() if key in integer_keys else pa.string(), nullable=False)
                    for key in self._partition_columns
                ),
                *(field for field in self._index.view.schema if field.name not in unstored_keys),
            ]
        )
        self._view = DatasetView(self.schema, self._index.selection)
        self.metadata = DatasetMetadata(
            num_rows=sum(row_group.shard_rows for row_group in self._row_groups),
            num_row_groups=len(self._row_groups),
            num_columns=len(self.schema),
        )

    @functools.cached_property
    def _common_metadata(self) -> dict[bytes, bytes]:
        """The key-value metadata in `_common_metadata`. Only a data set that is one folder has any."""
        if len(self._roots) > 1 or any(file.path == self._roots[0].path for file in self._index.files[:1]):
            return {}
        try:
            file = self._roots[0].store.stat(self._common_metadata_path)
        except FileNotFoundError:
            return {}
        assert file
        with file_error_context(file):
            return dict(Footer(file).metadata.metadata or {})

    @functools.cached_property
    def _stored_schema(self) -> Unischema | None:
        if SCHEMA_KEY not in self._common_metadata:
            return None
        return _unpickle.load_schema(self._common_metadata[SCHEMA_KEY], self._common_metadata_path)


def url_to_source(url: object, filesystem: Any = None) -> str:
    """Check one of Petastorm's URLs, and return it in the form that `gpuload.Dataset` takes."""
    if not isinstance(url, str):
        raise OptionTypeError(f"A data set's URL must be a string, such as 'file:///data'; got {url!r}.")
    if local_prefix := re.match("file:(//(localhost)?(?=/)|(?=/[^/]))", url):
        return path_in_url(url[local_prefix.end() :])
    if url.startswith("file:"):
        raise OptionError(f"A local URL needs three slashes and an absolute path, as in 'file:///data'; got {url!r}.")
    if "://" not in url and filesystem is None:
        raise OptionError(f"{url!r} has no scheme. For a local folder, put 'file://' before its absolute path.")
    return re.sub("^s3n:", "s3:", url).rstrip("/")


def _urls_to_sources(urls: object, filesystem: Any) -> list[str]:
    sources = [url_to_source(url, filesystem) for url in (urls if isinstance(urls, list | tuple) else [urls])]
    if not sources:
        raise OptionError("The list of URLs is empty. Give at least one.")
    if len({tuple(source.split("/")[:3]) if "://" in source else () for source in sources}) > 1:
        raise OptionError(f"All URLs must have the same scheme and host; got {quoted_list(sources, 3)}.")
    return sources
