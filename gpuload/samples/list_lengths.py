"""Finding the lengths of list columns: in files when samples are counted, and in blocks when they are loaded."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from gpuload.arrays import Ints
from gpuload.columns import arrow_types
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.dataset.reading import ShardReader
from gpuload.decode.blocks import Block
from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, LoadedSlice, SampleSlice
from gpuload.errors import DataError
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload_kernels import thrift

# These writers count an empty list among a column's nulls. Arrow's has done so since its release 6.
_COUNTS_EMPTY_LISTS = re.compile(r"parquet-mr |parquet-cpp-arrow version ([6-9]|[1-9][0-9]+)\.")


def read_lengths(paths: Sequence[ColumnPath], reader: ShardReader, shard: ShardSlice, footer: Footer) -> Ints:
    """Return an array with a row for each column, which has the length of each of its lists. A null is empty."""
    by_batch = [
        [arrow_types.column_at(batch[path[0]], path).value_lengths().fill_null(0).to_numpy() for path in paths]
        for batch in reader.read(shard, footer)
    ]
    return np.concatenate(by_batch, axis=1, dtype=np.int64)


def lengths_in_blocks(blocks: Sequence[Block], numbers: Sequence[int]) -> Ints:
    """Like `read_lengths`, for the list outputs with these numbers."""
    return np.concatenate([np.diff([offsets_in(block, number) for number in numbers]) for block in blocks], axis=1)


def checking_lengths(load: Load, numbers: Sequence[int], check: Callable[[Ints, ShardSlice, int], None]) -> Load:
    """Make a load that calls `check` for each block, with the lengths of these outputs, its shard and its first row."""

    def checked_load(slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
        loaded = load(slices, context)
        for block in (block for one in loaded for block in one.blocks):
            check(lengths_in_blocks([block], numbers), block.shard_slice, block.first)
        return loaded

    return checked_load


def offsets_in(block: Block, number: int) -> Ints:
    offsets = block.parts[number].offsets
    assert offsets
    return offsets.view(np.int64)


def count_tokens(paths: Sequence[ColumnPath], reader: ShardReader, shard: ShardSlice, footer: Footer) -> int:
    """Count the values that each of some aligned columns has in a shard. Rows are read unless the footer tells."""
    totals = {_tokens_in_footer(path, reader, shard, footer) for path in paths}
    if len(totals) == 1 and (total := totals.pop()) is not None:
        return total
    lengths = read_lengths(paths, reader, shard, footer)
    check_aligned(paths, lengths, shard, shard.first)
    return int(lengths[0].sum())


def check_aligned(paths: Sequence[ColumnPath], lengths: Ints, shard: ShardSlice, first_row: int) -> None:
    """Refuse a row whose lists differ in length. `first_row` is the number of the first row of `lengths`."""
    if len(differing := np.argwhere((lengths != lengths[0]).T)):
        row, other = differing[0]
        raise DataError(
            f"Row {first_row + row} of the data set, in {shard}, has {lengths[0, row]} values in column "
            f"{format_column(paths[0])} but {lengths[other, row]} in {format_column(paths[other])}. Packed keeps its "
            "columns aligned, so their lists must be equally long. Correct the row, or filter it out."
        )


def _tokens_in_footer(path: ColumnPath, reader: ShardReader, shard: ShardSlice, footer: Footer) -> int | None:
    is_stored = len(path) == 1 and not reader.transform
    is_as_stored = is_stored and reader.view.is_as_stored(path[0], footer) and not shard.digest
    if is_as_stored and _COUNTS_EMPTY_LISTS.match(footer.metadata.created_by or ""):
        (chunk,) = footer.chunks[shard.group, footer.leaves_of(path)]
        if chunk[thrift.NULLS] == 0:  # then every value is a token; each load checks that
            return int(chunk[thrift.VALUES])
    return None
