"""One row group through pyarrow, as its data set sees it: in the settled schema, with its partition's columns."""

import functools
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpuload.decode.blocks import Piece
from gpuload.decode.conform import conformed, key_value
from gpuload.decode.selection import Flags, Selection, Tick
from gpuload.errors import DataError, one_line
from gpuload.storage.files import File
from gpuload.storage.footer import Footer
from gpuload.storage.ranges import Fetched
from gpuload_kernels import thrift

_READ_BUFFER = 64 << 10  # a column; without one, pyarrow reads each column chunk whole
_PEEK_BYTES = 256 << 10
_PAGE_HEADERS = 64 << 10  # an allowance: their statistics may hold whole strings
_SCAN_BYTES = 16 << 20


@dataclass(frozen=True, eq=False)
class View:
    """What makes files into a data set."""

    schema: pa.Schema
    selection: Selection

    @functools.cached_property
    def types(self) -> dict[str, pa.DataType]:
        return dict(zip(self.schema.names, self.schema.types, strict=True))

    def is_as_stored(self, name: str, footer: Footer) -> bool:
        return name in footer.types and bool(footer.types[name] == self.types[name])


class RowGroup:
    """Making one fetches the columns `names` of a remote file. Use it under `blaming`."""

    def __init__(
        self,
        file: File,
        group: int,
        footer: Footer,
        view: View,
        names: Collection[str],
        text: Collection[str] = (),
        peek: bool = False,
    ) -> None:
        """Strings in the columns `text` may come as dictionaries. With `peek`, only the first rows are wanted."""
        self._file, self._group, self._footer, self._view = file, group, footer, view
        self.rows = footer.rows[group]
        if stored := {name for name in names if name in footer.leaves}:
            # Not memory-mapped: that is no faster, and a file cut short under a mapping kills the process.
            source, buffer = None if file.store.remote else pa.OSFile(file.path), _READ_BUFFER
            if source is None:
                fetched = Fetched(file, footer.ranges(group, stored), _PEEK_BYTES * peek)
                source, buffer = pa.PythonFile(fetched, "r"), buffer * fetched.streams
            dictionaries = self._dictionaries(stored.intersection(text)) if text else None
            self._reader = footer.open(source, buffer_size=buffer, read_dictionary=dictionaries).reader

    def batches(self, names: Sequence[str], rows: int, kept: pa.Array | None = None) -> Iterator[pa.RecordBatch]:
        """These columns, in any order, in batches of up to `rows`; with `kept`, only the rows that it marks."""
        if leaves := self._footer.leaves_of(names):
            stored = self._reader.iter_batches(rows, [self._group], leaves, use_threads=False)
        else:
            stored = (_no_columns(min(rows, self.rows - start)) for start in range(0, self.rows, rows))
        start, unlike = 0, set[str]()
        if not self._footer.schema.equals(self._view.schema):
            unlike = {name for name in names if not self._view.is_as_stored(name, self._footer)}
        for batch in stored:
            if (stop := start + len(batch)) > self.rows:
                break
            if unlike:
                columns = [self._conformed(batch, name) if name in unlike else batch[name] for name in names]
                batch = pa.RecordBatch.from_arrays(columns, list(names))
            yield batch if kept is None else batch.filter(kept[start:stop])
            start = stop
            del batch  # or it would outlive its use, while this waits
        else:
            if start == self.rows:
                return
        raise DataError(
            f"There are {'fewer' if start < self.rows else 'more'} rows in {self} than its footer says. The file is "
            "damaged: write it again."
        )

    def scan(self, names: Sequence[str], kept: pa.Array | None = None) -> Iterator[pa.RecordBatch]:
        """As `batches`, of a size that is cheap in both time and memory."""
        chunks = self._footer.chunks[self._group, self._footer.leaves_of(names)]
        nbytes = 8.0 * (chunks[:, thrift.VALUES].sum() + self.rows) + chunks[:, thrift.PLAIN_BYTES].sum()
        return self.batches(names, max(1, int(self.rows * min(1, _SCAN_BYTES / max(1, nbytes)))), kept)

    def verdicts(self, selections: Sequence[Selection]) -> Iterator[list[Flags]]:
        """For each stretch of rows, which of them each selection holds. The selections read the same columns."""
        start, deleted = 0, self._deleted()
        for batch in self.scan(selections[0].reads):
            try:
                found = [own.holds(batch.select(own.reads) if own.reads else batch) for own in selections]
            except pa.ArrowException as error:
                raise DataError(f"The filters fail on {self}. pyarrow said: {one_line(error)!r}") from error
            start += len(batch)
            yield found if deleted is None else [flags & ~deleted[start - len(batch) : start] for flags in found]

    def kept(self, piece: Piece) -> pa.Array | None:
        """The rows that are the shard's samples, held to what the index says of them; None if all are."""
        tick, parts = Tick(), []
        for (flags,) in self.verdicts([self._view.selection]) if piece.digest else ():
            tick.add(flags)
            parts.append(pa.array(flags))
        if (tick.count if piece.digest else self.rows, tick.digest) != (piece.samples, piece.digest):
            self._file.check_unchanged()
            raise DataError(
                f"The rows of {self} are not those that were counted. Filters must be deterministic. If they are, "
                "make a new Dataset, and delete its index file if it has one."
            )
        return pa.concat_arrays(parts) if parts else None

    def __str__(self) -> str:
        return f"row group {self._group} of {self._file.path!r}"

    def _conformed(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        kind = self._view.types[name]
        try:
            if name in self._footer.leaves:
                return conformed(batch[name], kind)
            text = dict(self._file.partition).get(name)
            return pa.nulls(len(batch), kind) if text is None else pa.repeat(key_value(text, kind), len(batch))
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} is {str(kind)!r} in the data set, and a value in {self} does not fit that. Write "
                f"the files with one type. pyarrow said: {one_line(error)!r}"
            ) from error

    def _deleted(self) -> Flags | None:
        if not self._file.deleted:
            return None
        first = sum(self._footer.rows[: self._group])
        bits = np.frombuffer(zlib.decompress(self._file.deleted), np.uint8)[first // 8 :]
        return np.unpackbits(np.append(bits, np.uint8(0)), count=first % 8 + self.rows)[first % 8 :].view(bool)

    def _dictionaries(self, names: set[str]) -> list[int]:
        """The string leaves whose data pages are small enough to be all indices.

        As dictionaries they stay near their stored size; a column that fell back to plain would be hashed for nothing.
        """
        footer, found = self._footer, []
        for leaf in footer.leaves_of(name for name in names if self._view.is_as_stored(name, footer)):
            chunk = footer.chunks[self._group, leaf]
            if chunk[thrift.DICTIONARY_PAGE] > 0 and footer.columns.stored[leaf].physical_type == "BYTE_ARRAY":
                data_bytes = chunk[thrift.STORED_BYTES] - (chunk[thrift.DATA_PAGE] - chunk[thrift.DICTIONARY_PAGE])
                if data_bytes <= 3 * chunk[thrift.VALUES] + _PAGE_HEADERS:
                    found.append(leaf)
        return found


def open_piece(
    piece: Piece, footer: Footer, view: View, names: Collection[str], text: Collection[str] = (), peek: bool = False
) -> RowGroup:
    """The piece's row group, with what `kept` needs too."""
    judged = view.selection.reads if piece.digest else ()
    return RowGroup(piece.file, piece.group, footer, view, {*names, *judged}, set(text).difference(judged), peek)


def _no_columns(rows: int) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], [""]).select([])
