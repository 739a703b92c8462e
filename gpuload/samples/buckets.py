"""Buckets: whole batches of rows with similar lengths, each within a budget of tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuload import checks
from gpuload.arrays import Ints
from gpuload.columns import arrow_types
from gpuload.columns.fields import Fields
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import JaggedFeature, ListOutput, Output, Padding
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.columns.resolve import columns_as_dict
from gpuload.columns.specs import Name, Ragged
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.dataset.index import SampleCounts
from gpuload.decode.chain import DecoderChain
from gpuload.decode.load import Load
from gpuload.decode.spec import DecodeSpec
from gpuload.digests import fields_beyond
from gpuload.errors import ColumnError, DataError, OptionError, OptionTypeError
from gpuload.gather.chunk import GatherFactory
from gpuload.gather.tables import LoadedWindows
from gpuload.parquet.slices import ShardSlice
from gpuload.samples.buckets_gather import BucketsGather
from gpuload.samples.kind import OutputRequest, SampleIndex, SampleSource
from gpuload.samples.list_lengths import checking_lengths
from gpuload.samples.pooled import Arrangement, PooledKind, Tally, check_pool_tokens, padding_share
from gpuload.samples.pooled_load import PooledBlocks, PooledLoad
from gpuload.storage.listing import Paths
from gpuload_kernels.packing import fill_buckets

_MOST_TOKENS = 1 << 40


class Buckets(SampleSource):
    """Batches of rows with similar lengths, whose padded size is within `max_tokens`. Give it to a Loader.

    A sample is a whole batch, so the loader takes `batch_size=None`. Any columns come along, and lists arrive padded.
    Making one reads the lengths of the lists. The data set's `index` keeps the counts.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` takes.
        column: of lists. With a list of columns, a row's length is that of its longest, and each is within the budget.
        max_tokens: the limit on a batch's rows times its width.
        multiple_of: round the widths up to a multiple of this.
        max_length: cut the column's lists to this length, and with them any others that are as long, such as labels.
            Without it, a row that exceeds `max_tokens` is an error.
        max_rows: a limit on the rows of a batch.
        pool_tokens: rows are sorted by length within pools of at least this many tokens.
    """

    def __init__(
        self,
        dataset: Dataset | Paths,
        column: Name | list[Name],
        max_tokens: int,
        *,
        multiple_of: int = 1,
        max_length: int | None = None,
        max_rows: int | None = None,
        pool_tokens: int | None = None,
    ) -> None:
        max_tokens = checks.check_int("max_tokens", max_tokens, 1, _MOST_TOKENS)
        multiple_of = checks.check_int("multiple_of", multiple_of, 1, max_tokens)
        if max_length is not None:
            max_length = checks.check_int("max_length", max_length, 1, max_tokens // multiple_of * multiple_of)
        max_rows = None if max_rows is None else checks.check_int("max_rows", max_rows, 1, _MOST_TOKENS)
        dataset = as_dataset(dataset, "Buckets")
        paths = _list_columns(Fields(dataset.schema), column)
        kind = BucketsKind(paths, max_tokens, check_pool_tokens(pool_tokens), multiple_of, max_length, max_rows)
        self._samples = SampleIndex.of(dataset, kind)

    @property
    def padding(self) -> float:
        """The share of the batches' positions that are padding, in the columns that were named."""
        return padding_share(self._samples.counts)

    @property
    def dropped(self) -> int:
        """The number of tokens that `max_length` cuts off those columns."""
        return self._samples.counts.dropped

    def __repr__(self) -> str:
        return (
            f"<Buckets: {len(self):,} batches from {len(self._samples.dataset):,} rows; {self.padding:.2%} is padding, "
            f"and {self.dropped:,} tokens are dropped>"
        )


@dataclass(frozen=True)
class BucketsKind(PooledKind):
    multiple_of: int
    max_length: int | None
    max_rows: int | None

    samples_are_batches = True
    may_shuffle_rows = True

    def key(self) -> list[object]:
        return ["buckets", *fields_beyond(self)]

    def describe(self) -> str:
        columns, limits = ", ".join(map(format_column, self.columns)), f"max_rows={self.max_rows}"
        return (
            f"Buckets([{columns}], {self.capacity}, {self._width_options()}, {limits}, pool_tokens={self.pool_tokens})"
        )

    def shape_name(self) -> str:
        return f"buckets with {self._width_options()}"

    def can_halve(self, counts: SampleCounts) -> bool:
        return bool(counts.details["fewest_rows"][0] >= 2)

    def keeps_rows_apart(self, counts: SampleCounts) -> bool:
        return len(counts.details["pool_digests"]) > 1

    def check_lengths(self, lengths: Ints, shard: ShardSlice) -> None:
        sizes = self.sizes(lengths)
        if sizes[row := int(sizes.argmax())] > self.capacity:
            column = int(lengths[:, row].argmax())
            raise DataError(
                f"Row {shard.first + row} of the data set, in {shard}, has {lengths[column, row]:,} values in column "
                f"{format_column(self.columns[column])}, so even a batch of that row alone would exceed "
                f"max_tokens={self.capacity}. Raise max_tokens, or give Buckets a max_length= to cut such rows."
            )

    def sizes(self, lengths: Ints) -> Ints:
        return self._widths(lengths.max(axis=0).clip(1))

    def assign(self, lengths: Ints) -> tuple[Ints, Ints]:
        sizes = self.sizes(lengths)
        ties = -self._widths(lengths[::-1]) if len(lengths) > 1 else ()
        rows = np.lexsort((*ties, -sizes))
        return rows, fill_buckets(sizes[rows], self.capacity, self.max_rows or self.capacity)

    def tally(self, lengths: Ints, arrangement: Arrangement) -> Tally:
        offsets, rows = arrangement
        widths = self._widths(np.maximum.reduceat(lengths[:, rows], offsets[:-1], axis=1))
        kept = int(lengths.clip(0, self.max_length).sum())
        return Tally(tokens=kept, slots=int((widths * np.diff(offsets)).sum()), dropped=int(lengths.sum()) - kept)

    def list_outputs(self, spec: DecodeSpec) -> list[int]:
        return self._list_outputs(spec.layout)

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        blocks, specs = request.row_layout(), {} if request.columns is None else columns_as_dict(request.columns)
        self._list_outputs(blocks)
        as_asked = tuple(_padded_by_default(output, specs.get(output.key[0])) for output in blocks.outputs)
        blocks = replace(blocks, outputs=as_asked)
        outputs = tuple(map(self._padded, blocks.outputs))
        self._check_cut_on_one_side(blocks)
        # Rows of similar lengths have next to no padding.
        unpadded = (replace(one, padding=None) if isinstance(one, ListOutput) else one for one in outputs)
        sizes = Layout.of(tuple(unpadded), request.info)
        rows = max(index.rows.size.samples / index.size.samples for index in request.sources)
        return blocks, replace(sizes, outputs=outputs, batch_bytes=sizes.batch_bytes * rows)

    def make_load(self, decoders: DecoderChain) -> Load:
        load, blocks = PooledLoad(self, decoders), decoders.spec.layout
        cut = self._cut_by_default(blocks)
        if not (others := {number: output for number, output in cut.items() if output.column.path not in self.columns}):
            return load
        check = functools.partial(self._check_cuts, list(others.values()))
        return checking_lengths(load, [*self._list_outputs(blocks), *others], check)

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        return functools.partial(BucketsGather, PooledBlocks(loaded))

    def _widths(self, lengths: Ints) -> Ints:
        return np.asarray(-(-lengths.clip(0, self.max_length) // self.multiple_of) * self.multiple_of)

    def _width_options(self) -> str:
        return f"multiple_of={self.multiple_of}, max_length={self.max_length}"

    def _list_outputs(self, layout: Layout) -> list[int]:
        numbers = {output.column.path: number for number, output in layout.outputs_of(ListOutput).items()}
        if missing := [path for path in self.columns if path not in numbers]:
            raise ColumnError(
                f"The Buckets go by the lengths of column {format_column(missing[0])}, so columns must deliver it as "
                "lists: by its bare name, or in Padded or Ragged. Lists of a fixed size need Padded, and lists of "
                "strings need Category or Hashed."
            )
        return [numbers[path] for path in self.columns]

    def _leaves_width_open(self, own: Padding) -> bool:
        return not own.length and own.max_length in (None, self.max_length) and own.multiple_of in (1, self.multiple_of)

    def _padded(self, output: Output) -> Output:
        """Pad a list by the options of the Buckets, so that columns with equal lengths get equal widths."""
        if not isinstance(output, ListOutput):
            return output
        if (own := output.padding) and self._leaves_width_open(own):
            truncate = own.truncate or ("right" if self.max_length else None)
            padding = own._replace(multiple_of=self.multiple_of, max_length=self.max_length, truncate=truncate)
            return replace(output, padding=padding)
        if output.column.path in self.columns and (own or self.max_length):
            raise OptionError(
                f"The Buckets decide the width of {format_column(output.key)}, with {self._width_options()}, and its "
                "spec does not agree. Give those options to Buckets, and use Padded without a length= for the column."
            )
        return output

    def _cut_by_default(self, blocks: Layout) -> dict[int, ListOutput]:
        """Select the lists that `max_length` cuts although their specs say nothing of it, by number."""
        return {
            number: output
            for number, output in blocks.outputs_of(ListOutput).items()
            if self.max_length and (own := output.padding) and self._leaves_width_open(own) and not own.truncate
        }

    def _check_cut_on_one_side(self, blocks: Layout) -> None:
        """Labels that lost their end would not belong to tokens that lost their start."""
        named = (output for output in blocks.outputs_of(ListOutput).values() if output.column.path in self.columns)
        on_left = [output for output in named if output.padding and output.padding.truncate == "left"]
        if on_left and (unsaid := list(self._cut_by_default(blocks).values())):
            raise OptionError(
                f"{format_column(on_left[0].key)} loses its start, so say where to cut {format_column(unsaid[0].key)} "
                f"too: Padded({format_column(unsaid[0].column.path)}, max_length={self.max_length}, truncate='left') "
                "keeps the two aligned, and truncate='right' cuts off its end."
            )

    def _check_cuts(self, others: Sequence[ListOutput], lengths: Ints, shard: ShardSlice, first_row: int) -> None:
        """Refuse to cut a list that has nothing to do with the tokens. `lengths` are the columns', then the others'."""
        named, own = lengths[: len(self.columns)], lengths[len(self.columns) :]
        is_unrelated = (own[:, None] != named).all(axis=1)
        if len(wrongly_cut := np.argwhere(is_unrelated & (own.clip(0, self.max_length) < own))):
            other, row = wrongly_cut[0]
            name = format_column(others[other].column.path)
            raise DataError(
                f"Row {first_row + row} of the data set, in {shard}, has {own[other, row]:,} values in column {name}, "
                f"which max_length={self.max_length} would cut, although they are not one for each token in "
                f"{format_column(self.columns[0])}. In the loader's columns, give Ragged({name}) to keep them all, or "
                f"Padded({name}, max_length=...) to cut them; or leave the column out."
            )


def _padded_by_default(output: Output, spec: object) -> Output:
    if isinstance(output, ListOutput) and not (isinstance(spec, Ragged) or isinstance(output, JaggedFeature)):
        return replace(output, padding=output.padding or Padding(length=None, value=0, left=False, truncate=None))
    return output


def _list_columns(fields: Fields, column: object) -> tuple[ColumnPath, ...]:
    found = dict(map(fields.find, column if isinstance(column, list) else [column]))
    if not found:
        raise OptionError("Buckets needs a column to take the lengths from; got an empty list.")
    for path, arrow_type in found.items():
        if not arrow_types.is_list(arrow_type):
            is_text = arrow_types.is_text(arrow_type)
            hint = " Tokenise it once with gpuload.prepare, or on the fly with Dataset.map." if is_text else ""
            raise OptionTypeError(
                f"Buckets goes by the lengths of lists, but column {format_column(path)} is {str(arrow_type)!r}.{hint}"
            )
    return tuple(found)
