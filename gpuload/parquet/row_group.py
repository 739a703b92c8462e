"""Reading one row group with pyarrow as its data set sees it: in the merged schema, with its partition's columns."""

import functools
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpuload.arrays import Bools
from gpuload.errors import DataError, one_line
from gpuload.parquet import times
from gpuload.parquet.conform import cast_exactly, repeat_value
from gpuload.parquet.filtering import filter_batch
from gpuload.parquet.footer import Footer
from gpuload.parquet.renaming import rename_batch
from gpuload.parquet.selection import RowMaskDigest, Selection
from gpuload.parquet.slices import ShardSlice
from gpuload.storage.files import File
from gpuload.storage.ranges import ColumnChunkFile
from gpuload.storage.tables.column_mapping import inner_defaults
from gpuload_kernels import thrift

_READ_BUFFER_BYTES = 64 << 10  # for each column; without a buffer, pyarrow reads each column chunk whole
_HEAD_FETCH_BYTES = 256 << 10  # of a remote column chunk at a time, when only the first rows are wanted
_PAGE_HEADER_BYTES = 64 << 10  # an allowance for a chunk's page headers, whose statistics may hold whole strings
_SCAN_BYTES = 16 << 20
_MOST_REUSED_BYTES = 64 << 20  # of the columns that were decoded for a filter and are wanted too


@dataclass(frozen=True, eq=False)
class DatasetView:
    """How a data set sees its files: in one schema, and with only the selected rows."""

    schema: pa.Schema
    selection: Selection
    exact_times: tuple[str, ...] = ()  # the timestamp columns that are delivered, in which INT96 must lose no digit

    @functools.cached_property
    def types(self) -> dict[str, pa.DataType]:
        return dict(zip(self.schema.names, self.schema.types, strict=True))

    def is_as_stored(self, name: str, footer: Footer) -> bool:
        """Say whether the file has this column, in the same type as the data set."""
        return name in footer.types and bool(footer.types[name] == self.types[name])


class RowGroup:
    """An open row group. Make it and use it under `file_error_context`.

    Args:
        names: the columns that may be read. If the file is remote, they are fetched now.
        as_dictionaries: the columns whose strings may come as dictionary arrays.
        head_only: whether only the first rows are wanted, so that little should be fetched ahead.
        reused: the columns that both the selection and the caller read. If they are small, `row_mask` holds on to
            them, so that they are decoded only once.
    """

    def __init__(
        self,
        file: File,
        group: int,
        footer: Footer,
        view: DatasetView,
        *,
        names: Collection[str],
        as_dictionaries: Collection[str] = (),
        head_only: bool = False,
        reused: Collection[str] = (),
    ) -> None:
        self._file, self._group, self._footer, self._view = file, group, footer, view
        self.rows = footer.rows[group]
        self._exact_int96 = footer.file_schema.nanosecond_int96.intersection(view.exact_times)
        self._reused, self._already_decoded = reused, dict[str, pa.ChunkedArray]()
        if stored := {name for name in names if name in footer.leaves}:
            if file.store.remote:
                fetched = ColumnChunkFile(
                    file, footer.byte_ranges(group, stored), _HEAD_FETCH_BYTES if head_only else 0
                )
                source, buffer_size = pa.PythonFile(fetched, "r"), _READ_BUFFER_BYTES if fetched.streams else 0
            else:  # memory-mapping is no faster, and a file that is truncated under a mapping kills the process
                source, buffer_size = pa.OSFile(file.path), _READ_BUFFER_BYTES
            dictionaries = self._dictionary_leaves(stored.intersection(as_dictionaries)) if as_dictionaries else None
            self._reader = footer.open(source, buffer_size=buffer_size, read_dictionary=dictionaries).reader
            if self._exact_int96 & stored:
                self._nanosecond_reader = footer.open(source, "ns", buffer_size=buffer_size).reader

    def __str__(self) -> str:
        return f"row group {self._group} of {self._file.path!r}"

    def decode(self, names: Sequence[str], batch_size: int, mask: pa.Array | None = None) -> Iterator[pa.RecordBatch]:
        """Decode `batch_size` stored rows at a time, and yield those of them that `mask` marks, if there are any.

        The columns come in any order. pyarrow has one batch size for an open file, so iterators that are read in
        turn must have the same `batch_size`.
        """
        reused = {name: self._already_decoded.pop(name) for name in names if name in self._already_decoded}
        to_read = [name for name in names if name not in reused]
        start, to_convert = 0, self._exact_int96.intersection(to_read)
        if not self._footer.schema.equals(self._view.schema):
            to_convert |= {name for name in to_read if not self._view.is_as_stored(name, self._footer)}
        for batch in self._stored_batches(to_read, batch_size):
            if (stop := start + len(batch)) > self.rows:
                raise self._row_count_error("more")
            if mask is None or mask[start:stop].true_count:
                if to_convert or reused:
                    replacements = {name: self._convert(batch, name) for name in to_convert}
                    replacements |= {name: _as_one_array(column[start:stop]) for name, column in reused.items()}
                    batch = pa.RecordBatch.from_arrays(
                        [replacements[name] if name in replacements else batch[name] for name in names], list(names)
                    )
                    del replacements
                if mask is not None:
                    batch = filter_batch(batch, mask[start:stop])
                yield batch
            start = stop
            del batch  # or it would stay in memory while the next one is decoded
        if start < self.rows:
            raise self._row_count_error("fewer")

    def batches(self, names: Sequence[str], rows: int, mask: pa.Array | None = None) -> Iterator[pa.RecordBatch]:
        """Like `decode`, but `rows` limits the rows that are yielded at a time, and not those that are decoded."""
        if mask is None:
            return self.decode(names, rows)
        decoded = self.decode(names, self.batch_size_for(names, rows, mask), mask)
        return (batch.slice(start, rows) for batch in decoded for start in range(0, len(batch), rows))

    def scan(self, names: Sequence[str], mask: pa.Array | None = None) -> Iterator[pa.RecordBatch]:
        """Like `decode`, with a batch size that is cheap in both time and memory."""
        return self.decode(names, self.rows_within(names, _SCAN_BYTES), mask)

    def batch_size_for(self, names: Sequence[str], rows: int, mask: pa.Array) -> int:
        """Choose how many stored rows to decode at a time to get `rows` that `mask` marks, within a limit on bytes."""
        size, largest = rows, max(rows, self.rows_within(names, _SCAN_BYTES))
        while size < largest and (mask[:size].true_count < rows or size * mask.true_count < rows * self.rows):
            size *= 2
        return min(size, largest)

    def rows_within(self, names: Sequence[str], nbytes: int) -> int:
        """Estimate how many stored rows of these columns decode to `nbytes`. The result is at least 1."""
        chunks = self._footer.chunks[self._group, self._footer.leaves_of(names)]
        total = 8.0 * (chunks[:, thrift.VALUES].sum() + self.rows) + chunks[:, thrift.PLAIN_BYTES].sum()
        return max(1, int(self.rows * min(1, nbytes / max(1, total))))

    def count_selected(self, selections: Sequence[Selection]) -> list[RowMaskDigest]:
        """Count and digest the rows of each selection. They must all read the same columns.

        Each selection keeps its mask if it has room, so that `row_mask` need not evaluate it again.
        """
        digests = [RowMaskDigest(keeps_mask=selection.masks.has_room(self.rows)) for selection in selections]
        for _, flags_by_selection in self._evaluate(selections, check_repeatable=True):
            for digest, flags in zip(digests, flags_by_selection, strict=True):
                digest.add(flags)
        for selection, digest in zip(selections, digests, strict=True):
            if digest.keeps_mask and digest.digest:
                selection.masks.put(digest.digest, digest.mask())
        return digests

    def row_mask(self, shard: ShardSlice) -> pa.Array | None:
        """Return a mask of the shard's rows, or None if it has all rows. They must be those that the index counted."""
        masks, mask, digest = self._view.selection.masks, None, shard.digest
        if digest and (mask := masks.get(self.rows, digest)) is None:
            mask, digest = self._compute_mask()
        if (self.rows if mask is None else mask.true_count, digest) != (shard.shard_rows, shard.digest):
            self._file.check_unchanged()
            raise DataError(
                f"The rows of {self} are not those that were counted. Filters must be deterministic. If they are, "
                "make a new Dataset, and delete its index file if it has one."
            )
        if mask is not None:
            masks.put(digest, mask)
        return mask

    def _stored_batches(self, names: Sequence[str], batch_size: int) -> Iterator[pa.RecordBatch]:
        """Decode those of the columns that the file has, in its own types."""
        if not (leaves := self._footer.leaves_of(names)):
            return (_no_columns(min(batch_size, self.rows - start)) for start in range(0, self.rows, batch_size))
        batches = self._read_leaves(self._reader, leaves, batch_size)
        if int96_leaves := self._footer.leaves_of(self._exact_int96.intersection(names)):
            second_read = self._read_leaves(self._nanosecond_reader, int96_leaves, batch_size)
            return map(functools.partial(times.restore_nanoseconds, where=self), batches, second_read)
        return batches

    def _read_leaves(self, reader: Any, leaves: Sequence[int], batch_size: int) -> Iterator[pa.RecordBatch]:
        batches: Iterator[pa.RecordBatch] = reader.iter_batches(batch_size, [self._group], leaves, use_threads=False)
        renames = self._footer.file_schema.renames
        return map(functools.partial(rename_batch, renames=renames), batches) if renames else batches

    def _row_count_error(self, more_or_fewer: str) -> DataError:
        return DataError(
            f"There are {more_or_fewer} rows in {self} than its footer says. The file is damaged: write it again."
        )

    def _convert(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """Return a column in the data set's type. One that the file lacks has the same value in every row."""
        target = self._view.types[name]
        if name in self._view.exact_times and name in self._footer.leaves and pa.types.is_timestamp(batch[name].type):
            return times.convert_unit(batch[name], target.unit, (name,), self).view(target)
        try:
            if name in self._footer.leaves:
                return cast_exactly(batch[name], target, inner_defaults(self._file.defaults, name))
            return repeat_value(self._footer.value_if_missing(name), target, len(batch))
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} is {str(target)!r} in the data set, and a value in {self} does not fit that. Write "
                f"the files with one type. pyarrow said: {one_line(error)!r}"
            ) from error

    def _compute_mask(self) -> tuple[pa.Array, int]:
        """Evaluate the view's selection, and return its mask and digest. Hold on to the reused columns."""
        digest, reused, nbytes = RowMaskDigest(keeps_mask=True), list[pa.RecordBatch](), 0
        # The caller compares the digest with the index's, so a filter that is not repeatable shows there.
        for batch, (flags,) in self._evaluate([self._view.selection], check_repeatable=False):
            digest.add(flags)
            reused.append(batch.select(list(self._reused)))
            if (nbytes := nbytes + reused[-1].nbytes) > _MOST_REUSED_BYTES:
                reused.clear()
        if reused:
            self._already_decoded = {name: pa.chunked_array([batch[name] for batch in reused]) for name in self._reused}
        return digest.mask(), digest.digest

    def _evaluate(
        self, selections: Sequence[Selection], check_repeatable: bool
    ) -> Iterator[tuple[pa.RecordBatch, list[Bools]]]:
        """Yield batches of the columns that the selections read, each with the flags of each selection's rows."""
        start, deleted = 0, self._deleted_rows()
        for batch in self.scan(selections[0].reads):
            matches = [self._matches(selection, batch, check_repeatable) for selection in selections]
            if deleted is not None:
                matches = [flags & ~deleted[start : start + len(batch)] for flags in matches]
            start += len(batch)
            yield batch, matches

    def _matches(self, selection: Selection, batch: pa.RecordBatch, check_repeatable: bool) -> Bools:
        batch = batch.select(selection.reads) if selection.reads else batch
        try:
            flags = selection.matches(batch)
            if not check_repeatable or selection.is_repeatable(batch, flags):
                return flags
        except pa.ArrowException as error:
            raise DataError(f"The filters fail on {self}. pyarrow said: {one_line(error)!r}") from error
        raise DataError(
            f"The filters chose other rows of {self} when they were applied again. Filters must be deterministic. "
            "For a random share of the rows, use Dataset.split."
        )

    def _deleted_rows(self) -> Bools | None:
        """Flag the rows that the file's table deletes."""
        if not self._file.deleted:
            return None
        first_byte, skipped = divmod(sum(self._footer.rows[: self._group]), 8)
        bitmap = np.frombuffer(zlib.decompress(self._file.deleted), np.uint8)[first_byte:]
        return np.unpackbits(np.append(bitmap, np.uint8(0)), count=skipped + self.rows)[skipped:].view(bool)

    def _dictionary_leaves(self, names: set[str]) -> list[int]:
        """List the string leaves whose data pages are small enough to hold only dictionary indices.

        Read as dictionaries, they stay near their stored size. A column that fell back to plain encoding would be
        hashed for nothing.
        """
        footer, leaves = self._footer, []
        for leaf in footer.leaves_of(name for name in names if self._view.is_as_stored(name, footer)):
            chunk = footer.chunks[self._group, leaf]
            if chunk[thrift.DICTIONARY_PAGE] > 0 and footer.file_schema.leaves[leaf].physical_type == "BYTE_ARRAY":
                data_bytes = chunk[thrift.STORED_BYTES] - (chunk[thrift.DATA_PAGE] - chunk[thrift.DICTIONARY_PAGE])
                if data_bytes <= 3 * chunk[thrift.VALUES] + _PAGE_HEADER_BYTES:
                    leaves.append(leaf)
        return leaves


def open_slice(
    shard_slice: ShardSlice,
    footer: Footer,
    view: DatasetView,
    names: Collection[str],
    as_dictionaries: Collection[str] = (),
    head_only: bool = False,
) -> RowGroup:
    """Open a slice's row group for the columns `names`, and for those that `RowGroup.kept` needs to find its rows."""
    selection, stored_rows = view.selection, footer.rows[shard_slice.group]
    needs_mask = shard_slice.digest and selection.masks.get(stored_rows, shard_slice.digest) is None
    filter_columns = selection.reads if needs_mask else ()
    # A row group that is read in several slices stays open between them, and should hold little meanwhile.
    is_read_at_once = shard_slice.is_whole and not head_only
    return RowGroup(
        shard_slice.file,
        shard_slice.group,
        footer,
        view,
        names={*names, *filter_columns},
        as_dictionaries=set(as_dictionaries).difference(filter_columns),
        head_only=head_only,
        reused=[name for name in filter_columns if name in names] if is_read_at_once else [],
    )


def _as_one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _no_columns(rows: int) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(rows)], [""]).select([])
