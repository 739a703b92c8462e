"""`reader.dataset`: a gpuload Dataset as Petastorm sees it, with its row groups in Petastorm's order."""

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.dataset.dataset import Dataset
from gpuload.decode.blocks import Piece
from gpuload.decode.rowgroup import View
from gpuload.errors import OptionError, OptionTypeError, listed, warn
from gpuload.petastorm import _unpickle
from gpuload.petastorm.unischema import Unischema
from gpuload.storage.access import Access
from gpuload.storage.files import File, blaming
from gpuload.storage.footer import Footer

SCHEMA_KEY = b"dataset-toolkit.unischema.v1"
COUNTS_KEY = b"dataset-toolkit.num_row_groups_per_file.v1"
INDEX_KEY = b"dataset-toolkit.rowgroups_index.v1"
_COMPARISONS = {"=": operator.eq, "==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
_COMPARISONS |= {"<=": operator.le, ">=": operator.ge}


class Metadata(NamedTuple):
    num_rows: int
    num_row_groups: int
    num_columns: int


@dataclass(frozen=True)
class FilePiece:
    """One of `reader.dataset.pieces`."""

    _file: File
    row_group = None  # a piece is a whole file

    @property
    def path(self) -> str:
        return self._file.path

    def get_metadata(self) -> pq.FileMetaData:
        return Footer(self._file).metadata


class ParquetDataset:
    def __init__(
        self,
        urls: object,
        storage_options: Mapping[str, Any] | None = None,
        filesystem: Any = None,
        filters: Any = None,
    ) -> None:
        given = [source_of(url, filesystem) for url in _listed(urls)]
        if len({tuple(url.split("/")[:3]) if "://" in url else () for url in given}) > 1:
            raise OptionError(f"All URLs must have the same scheme and host; got {listed(given, 3)}.")
        options = None if filesystem else storage_options
        self._index = index = Dataset(given, storage_options=options, filesystem=filesystem)._index
        self._places = list(map(Access(options, filesystem).place, given))
        self.paths = self._places[0].path if isinstance(urls, str) else [place.path for place in self._places]

        # As given, and then by the bytes of their paths: shards and indexes number row groups in this order.
        places = {place.path: number for number, place in enumerate(self._places)}
        self._all = sorted(
            map(index.shard, range(len(index.counts))), key=lambda p: (places.get(p.file.path, 0), p.file.path)
        )
        self._keys = list(dict.fromkeys(key for file in index.files for key, _ in file.partition))
        passes = _passing(filters, self._keys)
        self._groups: list[Piece] = [piece for piece in self._all if passes(piece.file)]
        self.pieces = [FilePiece(file) for file in dict.fromkeys(piece.file for piece in self._groups)]
        self.metadata = Metadata(
            sum(piece.samples for piece in self._groups), len(self._groups), len(index.view.schema)
        )

    @property
    def _common_path(self) -> str:
        return f"{self._places[0].path}/_common_metadata"

    @functools.cached_property
    def _common(self) -> dict[bytes, bytes]:
        """The keys of `_common_metadata`, which only a folder has."""
        if len(self._places) > 1 or any(file.path == self._places[0].path for file in self._index.files[:1]):
            return {}
        try:
            file = self._places[0].store.stat(self._common_path)
        except FileNotFoundError:
            return {}
        assert file
        with blaming(file):
            return dict(Footer(file).metadata.metadata or {})

    @functools.cached_property
    def _stored(self) -> Unischema | None:
        return _unpickle.schema_in(self._common[SCHEMA_KEY], self._common_path) if SCHEMA_KEY in self._common else None

    @functools.cached_property
    def _folder_keys(self) -> list[str]:
        """Those that the files do not store too."""
        in_files = Footer(self._index.files[0]).leaves if self._keys else {}
        return [name for name in self._keys if name not in in_files]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """Partition keys come first, as int64 or as strings, unless the stored schema says what they are."""
        schema, stored = self._index.view.schema, self._stored.fields if self._stored else {}

        def key(field: pa.Field) -> pa.Field:
            is_text = (
                stored[field.name].numpy_dtype in (np.str_, np.bytes_, str)
                if field.name in stored
                else field.type != pa.int64()
            )
            return pa.field(field.name, pa.string() if is_text else field.type, nullable=False)

        keys = [key(schema.field(name)) for name in self._folder_keys]
        return pa.schema([*keys, *(field for field in schema if field.name not in self._folder_keys)])

    @functools.cached_property
    def _view(self) -> View:
        return View(self.schema, self._index.selection)


def source_of(url: object, filesystem: Any = None) -> str:
    """One of Petastorm's URLs, as `gpuload.Dataset` takes it."""
    if not isinstance(url, str):
        raise OptionTypeError(f"A data set's URL must be a string, such as 'file:///data'; got {url!r}.")
    if local := re.match("file:(//(localhost)?(?=/)|(?=/[^/]))", url):
        return url[local.end() :]
    if url.startswith("file:"):
        raise OptionError(f"A local URL needs three slashes and an absolute path, as in 'file:///data'; got {url!r}.")
    if "://" not in url and filesystem is None:
        raise OptionError(f"{url!r} has no scheme. For a local folder, put 'file://' before its absolute path.")
    return re.sub("^s3n:", "s3:", url).rstrip("/")


def _listed(urls: object) -> Sequence[object]:
    if isinstance(urls, list | tuple) and not urls:
        raise OptionError("The list of URLs is empty. Give at least one.")
    return urls if isinstance(urls, list | tuple) else [urls]


def _passing(filters: Any, keys: Sequence[str]) -> Any:
    """Whether a file's partition passes. A folder's text takes the type of the value that it is compared with."""
    if filters is None:
        return lambda file: True
    wanted = "filters must be a list of (key, operator, value), or a list of such lists"
    try:
        given = [filters] if isinstance(filters[0][0], str) else filters
        alternatives = [[(key, op, value) for key, op, value in terms] for terms in given]
    except (TypeError, ValueError, IndexError, KeyError):
        raise OptionTypeError(f"{wanted}; got {filters!r}.") from None
    if odd := [op for terms in alternatives for _, op, _ in terms if op not in (*_COMPARISONS, "in", "not in")]:
        raise OptionError(f"{wanted}, with the operators {listed([*_COMPARISONS, 'in', 'not in'], 9)}; got {odd[0]!r}.")
    if idle := sorted({key for terms in alternatives for key, *_ in terms if key not in keys}):
        warn(
            f"As in Petastorm, filters choose partitions only, so the terms on {listed(idle)} drop no row. Use a "
            "predicate, or gpuload.Dataset(filters=)."
        )

    def holds(key: str, text: str | None, op: str, value: Any) -> bool:
        if op in ("in", "not in"):
            return text is not None and any(holds(key, text, "=", own) for own in value) == (op == "in")
        try:
            read = {bool: lambda own: own.lower() in ("true", "1")}.get(type(value)) or getattr(
                value, "fromisoformat", type(value)
            )
            return text is not None and bool(_COMPARISONS[op](read(text), value))
        except (TypeError, ValueError, ArithmeticError):
            raise OptionTypeError(
                f"filters compare {key!r} with {value!r}, but a folder has {text!r} for it."
            ) from None

    @functools.cache
    def passes(partition: Any) -> bool:
        texts = dict(partition)
        return any(all(key not in texts or holds(key, texts[key], *rest) for key, *rest in own) for own in alternatives)

    return lambda file: passes(file.partition)
