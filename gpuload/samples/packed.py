"""Packed: a column of token lists, joined into one stream and divided into sequences of one length."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from gpuload import checks
from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns import arrow_types
from gpuload.columns.casts import INTEGERS, dtype_name, storage_dtype, to_storage
from gpuload.columns.fields import Fields
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import InputColumn, Output
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.columns.resolve import Columns, columns_as_dict, resolve
from gpuload.columns.specs import Index, Name, Ragged, Seed
from gpuload.columns.table_info import TableInfo
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.dataset.index import SampleCounts
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.scans import scan_column, scan_shards
from gpuload.decode.blocks import Block
from gpuload.decode.chain import DecoderChain
from gpuload.decode.load import Load
from gpuload.device.base import Buffer
from gpuload.digests import fields_beyond
from gpuload.errors import ColumnError, OptionError, OptionTypeError, quoted_list
from gpuload.gather.chunk import Gather, GatherFactory, SpanCopy
from gpuload.gather.tables import LoadedWindows
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload.plan.schedule import Chunk
from gpuload.samples.kind import OutputRequest, SampleIndex, SampleSource
from gpuload.samples.strided import StridedKind
from gpuload.samples.strided_gather import ConcatenatedBlocks
from gpuload.samples.strided_load import StridedLoad
from gpuload.storage.listing import Paths
from gpuload_kernels import tables as t
from gpuload_kernels import thrift
from gpuload_kernels.samples import plan_tokens

# These writers count an empty list among a column's nulls. Arrow's has done so since its release 6.
_COUNTS_EMPTY_LISTS = re.compile(r"parquet-mr |parquet-cpp-arrow version ([6-9]|[1-9][0-9]+)\.")


class Packed(SampleSource):
    """A column's token lists, joined in stored order and cut into `[B, length]` sequences. Give it to a Loader.

    Making one counts the tokens, from the footers where they tell. The data set's `index` keeps the counts. Tokens
    that come from `Dataset.map` are counted by running its function over all the rows.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` takes.
        column: of lists of integers. Each row is a document, and a null is an empty one.
        bos: a token to put before each document.
        eos: a token to put after each document.
        overlap: the tokens that a sequence shares with the next. With 1, `tokens[:, :-1]` and `tokens[:, 1:]` are
            inputs and labels that miss no token.
        positions: the name of an output that counts from 0 at the start of each document, and of each sequence.
        segments: the name of an output that numbers the documents of each sequence, from 0.
    """

    def __init__(
        self,
        dataset: Dataset | Paths,
        column: Name,
        length: int,
        *,
        bos: int | None = None,
        eos: int | None = None,
        overlap: int = 0,
        dtype: Any = "int64",
        positions: str | None = None,
        segments: str | None = None,
    ) -> None:
        length, overlap = checks.check_int("length", length, 1, 1 << 32), checks.check_int("overlap", overlap)
        if overlap >= length:
            raise OptionError(f"overlap={overlap} must be less than length={length}, or no sequence would move on.")
        if (dtype := dtype_name(dtype)) not in INTEGERS:
            raise OptionError(f"Packed delivers tokens, so dtype must be an integer type; got {dtype!r}.")
        limits = np.iinfo(dtype)
        bos = None if bos is None else checks.check_int("bos", bos, limits.min, limits.max)
        eos = None if eos is None else checks.check_int("eos", eos, limits.min, limits.max)
        dataset = as_dataset(dataset, "Packed")
        path = _token_column(dataset.schema, column)

        outputs = [SequenceOutput((".".join(path),), (InputColumn(path, "list"),), "tokens", dtype, length)]
        optional: dict[_Content, str | None] = {"positions": positions, "segments": segments}
        for option, name in optional.items():
            if not isinstance(name, str | None):
                raise OptionTypeError(f"{option} names an output, as in {option}={option!r}; got {name!r}.")
            if (name,) in [output.key for output in outputs]:
                raise OptionError(f"{option}={name!r} is the name of another output. Choose a new one.")
            if name is not None:
                outputs.append(SequenceOutput((name,), (), option, "int64", length))
        self._kind = PackedKind(length, length - overlap, path, bos, eos, tuple(outputs))
        self._samples = SampleIndex.of(dataset, self._kind)

    @property
    def tokens(self) -> int:
        """The number of tokens in the whole stream, with BOS and EOS."""
        return int(self._samples.counts.units.sum())

    @property
    def dropped(self) -> int:
        """The number of tokens at the end of the stream that do not fill a sequence. No others are left out."""
        return self._samples.counts.dropped

    def __repr__(self) -> str:
        return (
            f"<Packed: {len(self):,} sequences of {self._kind.length:,} from {self.tokens:,} tokens; the last "
            f"{self.dropped:,} are dropped>"
        )


_Content = Literal["tokens", "positions", "segments"]


@dataclass(frozen=True)
class SequenceOutput(Output):
    """An output of a Packed. All are gathered from output 0 of the blocks, which holds the documents as lists."""

    content: _Content
    dtype: str
    length: int
    block_itemsize: int = 0  # of a token in the blocks

    def deliver(self, number: int, deliverer: Any) -> list[Any]:
        return list(deliverer.export_samples(deliverer.gather.sequences(self), self.dtype, (self.length,)))

    def batch_bytes(self, info: TableInfo) -> float:
        return 8 + self.length * storage_dtype(self.dtype).itemsize

    def describe(self) -> str:
        return f"{self.dtype} {self.content}"


@dataclass(frozen=True)
class PackedKind(StridedKind):
    """A unit is a token, and the whole stream is one run."""

    column: ColumnPath
    bos: int | None
    eos: int | None
    outputs: tuple[SequenceOutput, ...]  # the tokens come first

    units_are_rows = False
    delivers_columns = False

    @property
    def _added_tokens(self) -> int:
        return (self.bos is not None) + (self.eos is not None)

    def key(self) -> list[object]:
        later = fields_beyond(self, "length", "stride", "column", "bos", "eos", "outputs")
        return ["packed", self.length, self.stride, self.column, self.bos, self.eos, *later]

    def describe(self) -> str:
        overlap = self.length - self.stride
        return f"Packed({format_column(self.column)}, {self.length}, bos={self.bos}, eos={self.eos}, overlap={overlap})"

    def shape_name(self) -> str:
        return f"sequences of {self.length}"

    def count(self, dataset: Dataset) -> SampleCounts:
        rows = dataset._index
        count_tokens = functools.partial(_count_tokens, self.column)
        by_file = scan_shards(
            rows, dataset._table.reader(self.column[:1]), dataset._catalog.runner, "tokens", count_tokens
        )
        tokens = rows.counts * self._added_tokens
        tokens[rows.counts > 0] += np.array([count for shards in by_file for count in shards], np.int64)
        offsets = offsets_from_sizes(tokens)
        samples, first_tokens = self.samples_between(np.zeros(1, np.int64), offsets[-1:], offsets[:-1], offsets[1:])
        skips = np.where(samples > 0, first_tokens - offsets[:-1], 0)
        dropped = int(offsets[-1]) - self.units_covered(samples.sum(keepdims=True))
        return SampleCounts(
            samples, tokens, self.reach_of(skips, samples), dropped, {"skips": skips, "leading": samples}
        )

    def counted_columns(self) -> set[str]:
        return {self.column[0]}

    def counted_lists(self) -> ColumnPath:
        return self.column

    def units_in(self, block: Block) -> int:
        offsets = block.parts[0].offsets
        assert offsets
        return int(offsets.view(np.int64)[-1]) + block.rows * self._added_tokens

    def layouts(self, request: OutputRequest) -> tuple[Layout, Layout]:
        source_outputs = request.source_outputs([output.key[0] for output in self.outputs])
        _token_column(request.info.schema, self.column)  # a transform may have changed it
        # Blocks hold int64 tokens as int32 where that is safe, which leaves half the memory to fill.
        is_narrow = not request.is_transformed and all(_fits_int32(index, request.fill) for index in request.sources)
        tokens, block_dtype = self.outputs[0], "int32" if is_narrow else self.outputs[0].dtype
        blocks = resolve({tokens.key[0]: Ragged(self.column, dtype=block_dtype)}, request.info, request.fill)
        itemsize = storage_dtype(block_dtype).itemsize
        outputs = [*(replace(output, block_itemsize=itemsize) for output in self.outputs), *source_outputs]
        no_columns = TableInfo(pa.schema([]), {}, {}, {})
        return blocks, resolve(self._check_renames(request.columns, outputs), no_columns, None, outputs)

    def make_load(self, decoders: DecoderChain) -> Load:
        return StridedLoad(self, decoders)

    def prepare_gather(self, loaded: LoadedWindows, kinds: Sequence[Self]) -> GatherFactory:
        documents = ConcatenatedBlocks(loaded, kinds)
        # A token of a narrower type is the first bytes of one of these.
        markers = np.array([[(token or 0) % 2**64 for token in (kind.bos, kind.eos)] for kind in kinds], np.uint64)
        uploaded = loaded.device.upload(Buffer.of(markers))
        table = np.zeros((len(documents.blocks), t.BLOCK_FIELDS), np.int64)
        for row, block, source in zip(table, documents.blocks, documents.block_sources, strict=True):
            (values, _, offsets), kind = block.parts[0], kinds[source]
            assert offsets
            bos = 0 if kind.bos is None else uploaded.address + 16 * source
            eos = 0 if kind.eos is None else uploaded.address + 16 * source + 8
            row[:] = offsets.address, block.rows, bos, values.address, eos
        return functools.partial(PackedGather, documents, table, uploaded)

    def _check_renames(self, columns: Columns | None, outputs: Sequence[Output]) -> Any:
        """A Packed gives only its own outputs, so `columns` can do no more than rename them."""
        if columns is None:
            return None
        names = [output.key[0] for output in outputs]
        specs = {
            key: names[0] if isinstance(spec, tuple) and spec == self.column else spec
            for key, spec in columns_as_dict(columns).items()
        }
        for spec in specs.values():
            if not (isinstance(spec, Index | Seed) or (isinstance(spec, str) and spec in names)):
                raise ColumnError(
                    f"A Packed gives {quoted_list(names)}, Index() and Seed(), and columns can only rename those; got "
                    f"{spec!r}. Its sequences join many rows, so other columns cannot go with them."
                )
        return specs


class PackedGather(Gather):
    """Gathers each sequence as a few spans: the parts of its documents, with their BOS and EOS."""

    def __init__(self, documents: ConcatenatedBlocks, block_table: Ints, markers: Buffer, chunk: Chunk) -> None:
        super().__init__(documents.tables, chunk)
        self._markers = markers  # `block_table` points into this
        model = next(iter(self.layout.outputs_of(SequenceOutput).values()))
        starts = documents.first_units(self.picks(self.device.host).view(np.int64))
        self._spans, self._marks = plan_tokens(
            starts, model.length, documents.offsets, block_table, model.block_itemsize
        )

    def sequences(self, output: SequenceOutput) -> Buffer:
        kernels, itemsize = self.device.kernels, storage_dtype(output.dtype).itemsize
        rows = self._spans if output.content == "tokens" else self._marks
        table, target = self.device.upload(Buffer.of(rows)), self.device.empty(self.samples * output.length * itemsize)
        if output.content != "tokens":
            kernels.mark(table.address, len(rows) - 1, target.address, int(output.content == "positions"))
        elif itemsize > output.block_itemsize:
            kernels.widen_spans(table.address, len(rows) - 1, target.address)
        else:
            self.copy_spans({len(rows) - 1: [SpanCopy(table.address, target.address, itemsize)]})
        return target


def _token_column(schema: pa.Schema, name: object) -> ColumnPath:
    path, arrow_type = Fields(schema).find(name)
    if not (arrow_types.is_list(arrow_type) and pa.types.is_integer(arrow_types.unwrap(arrow_type.value_type))):
        is_text = arrow_types.is_text(arrow_type)
        hint = " Tokenise it once with gpuload.prepare, or on the fly with Dataset.map." if is_text else ""
        raise OptionTypeError(
            f"Packed takes lists of integers, but column {format_column(path)} is {str(arrow_type)!r}.{hint}"
        )
    return path


def _fits_int32(index: SampleIndex, fill: object) -> bool:
    """Whether a source delivers int64, though every token of it would fit int32."""
    kind = index.kind
    assert isinstance(kind, PackedKind)
    stored = arrow_types.number_dtype(Fields(index.rows.info.schema).find(kind.column)[1].value_type)
    extras_fit = all(token is None or to_storage(token, "int32") is not None for token in (kind.bos, kind.eos, fill))
    return extras_fit and kind.outputs[0].dtype == "int64" and np.can_cast(str(stored), np.int32)


def _count_tokens(path: ColumnPath, reader: ShardReader, shard: ShardSlice, footer: Footer) -> int:
    is_stored = len(path) == 1 and not reader.transform
    is_as_stored = is_stored and reader.view.is_as_stored(path[0], footer) and not shard.digest
    if is_as_stored and _COUNTS_EMPTY_LISTS.match(footer.metadata.created_by or ""):
        (chunk,) = footer.chunks[shard.group, footer.leaves_of(path)]
        if chunk[thrift.NULLS] == 0:  # then every value is a token; each load checks that
            return int(chunk[thrift.VALUES])
    lengths = (lists.value_lengths().fill_null(0).to_numpy() for lists in scan_column(reader, shard, footer, path))
    return sum(int(batch.sum(dtype=np.int64)) for batch in lengths)
