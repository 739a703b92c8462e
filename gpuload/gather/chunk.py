"""Gather: shuffles and collates one chunk, from blocks straight into its final buffers."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuload.arrays import Ints
from gpuload.columns.outputs import DenseOutput, JaggedFeature, ListOutput, ObjectOutput, Output, Padding
from gpuload.columns.paths import format_column
from gpuload.decode.blocks import BlockPart
from gpuload.device.base import Buffer, Device
from gpuload.errors import DataError
from gpuload.gather.tables import GatherTables
from gpuload.gather.widths import ListPlan, settle_widths
from gpuload.plan.schedule import Chunk
from gpuload_kernels import tables as t
from gpuload_kernels.lists import plan_jagged, plan_spans
from gpuload_kernels.mixing import interleave

_NO_PADDING = Padding(t.RAGGED, 0, False, None)


class GatheredLists(NamedTuple):
    values: Buffer
    counts: Buffer  # on the host: each batch's offsets, or with padding its lengths
    extents: list[int]  # each batch's number of items, or with padding its width


class GatheredJagged(NamedTuple):
    values: Buffer
    lengths: Ints
    offsets: Ints
    counts: list[list[int]]  # of values, for each batch and feature


class SpanCopy(NamedTuple):
    """One output's row in the table of the `gather_spans` kernel."""

    spans: int  # the address of its table of spans
    target: int
    itemsize: int
    padding: int = 0
    pads_left: bool = False


class Gather:
    """Each method returns outputs for the whole chunk, with its batches end to end.

    Here a sample is one row. Other kinds of sample override how picks become rows.
    """

    joins_rows = False  # whether `jagged` makes one list of several rows

    def __init__(self, tables: GatherTables, chunk: Chunk) -> None:
        self.tables, self.chunk, self.layout, self.device = tables, chunk, tables.layout, tables.device
        self.samples = sum(chunk.sizes)
        self._picks: dict[bool, Buffer] = {}  # on the host, and on a GPU
        # For a Mix: each sample's position when they are listed by source, and its source.
        self._turns: Any = chunk.interleaving and interleave(*chunk.interleaving)

    def dense(self) -> dict[int, BlockPart]:
        """Gather all the dense outputs, in one launch."""
        device, parts = self.device, self.empty_dense_parts()
        if buffers := [buffer for part in parts.values() for buffer in part.device_buffers()]:
            targets = device.upload(Buffer.of(np.array([(one.address, one.nbytes // self.samples) for one in buffers])))
            picks, sources = self.picks(device).address, self.tables.address("dense", device)
            device.kernels.gather_rows(
                picks, self.samples, targets.address, len(buffers), sources, len(self.tables.blocks)
            )
        return parts

    def lists(self, as_in_blocks: bool = False) -> dict[int, GatheredLists]:
        """Gather all the list outputs, in one launch. The host lays them out, so it need not wait for a GPU.

        With `as_in_blocks` there is no padding, and the features of a Jagged come too, each on its own.
        """
        plans, left_out = {}, {} if as_in_blocks else self.layout.outputs_of(JaggedFeature)
        for number, output in self.layout.outputs_of(ListOutput).items():
            if number in left_out:
                continue
            padding = _NO_PADDING if as_in_blocks else output.padding or _NO_PADDING
            picks, batch_rows = self.row_picks(output)
            tables = plan_spans(
                picks.address,
                batch_rows,
                *self.tables.list_addresses[number],
                output.item_bytes,
                padding.limit or t.LONGEST,
                padding.truncate == "left",
            )
            plans[number] = ListPlan(*tables, batch_rows, output, padding)
        settle_widths(plans.values())
        return self.copy_lists(plans)

    def copy_lists(self, plans: Mapping[int, ListPlan]) -> dict[int, GatheredLists]:
        gathered, copies, uploads = {}, dict[int, list[SpanCopy]](), []
        for number, (spans, counts, extents, _, output, padding) in plans.items():
            itemsize = output.itemsize
            if output.item_shape:  # they were planned in items, but are copied and padded value by value
                spans[:, [t.SPAN_LENGTH, t.SPAN_START]] *= output.item_width
            uploads.append(self.device.upload(Buffer.of(spans)))
            target = self.device.empty(int(spans[-1, t.SPAN_START]) * itemsize)
            copy = SpanCopy(uploads[-1].address, target.address, itemsize, padding.value, padding.left)
            copies.setdefault(len(spans) - 1, []).append(copy)
            gathered[number] = GatheredLists(target, Buffer.of(counts), extents.tolist())
        self.copy_spans(copies)
        return gathered

    def jagged(self, features: Mapping[int, JaggedFeature]) -> GatheredJagged:
        """Gather features that have one type as one output."""
        first = next(iter(features.values()))
        (picks, batch_rows), addresses = self.row_picks(first), self.tables.jagged_addresses(features)
        limits = np.array([feature.max_length or 0 for feature in features.values()])
        spans, lengths, offsets, counts = plan_jagged(
            picks.address, batch_rows, *addresses, first.itemsize, limits, first.keeps_end
        )
        uploaded, target = self.device.upload(Buffer.of(spans)), self.device.empty(int(counts.sum()) * first.itemsize)
        self.copy_spans({len(lengths): [SpanCopy(uploaded.address, target.address, first.itemsize)]})
        return GatheredJagged(target, lengths, offsets, counts.tolist())

    def objects(self, number: int, output: ObjectOutput) -> Any:
        """Gather Python values, as a NumPy array of objects."""
        picks = self.row_picks(output)[0].view(np.int64)
        order = picks.argsort()
        block_numbers, rows = np.divmod(picks[order], 1 << t.ROW_BITS)
        values = np.empty(len(picks), object)
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(block_numbers)) + 1, len(picks)]):
            block = self.tables.blocks[block_numbers[start]]
            try:
                values[order[start:stop]] = _python_values(block.objects[number], rows[start:stop], output)
            except (pa.ArrowException, ValueError, OverflowError) as error:
                raise DataError(
                    f"Column {format_column(output.inputs[0].path)} has a value in {block.shard_slice} that Python "
                    f"cannot hold: {str(error)!r}. Correct the value, or leave the column out."
                ) from error
        return values

    def sample_numbers(self, number: int, is_seed: bool) -> Buffer:
        """Gather an Index, in which padding is -1; or the numbers that a Seed is hashed from."""
        device, numbered = self.device, self.samples if is_seed else self.chunk.real_samples
        target, bases = device.empty(8 * self.samples), self.tables.address(number, device)
        device.kernels.number(self.picks(device).address, self.samples, numbered, bases, target.address)
        return target

    def seeds(self, number: int, bits: int) -> Buffer:
        seeds, task = self.sample_numbers(number, is_seed=True), np.zeros(t.ENCODE_FIELDS, np.int64)
        task[t.KEYS] = task[t.IDS] = seeds.address  # they are hashed in place
        task[t.KEY_SIZE], task[t.KEY_COUNT], task[t.BUCKETS] = 8, self.samples, min(2**bits, 2**63 - 1)
        table = self.device.upload(Buffer.of(task))
        self.device.kernels.encode(table.address, 1, self.samples)
        return seeds

    def source_numbers(self) -> Buffer:
        return self.device.upload(Buffer.of(self._turns[1].copy()))

    def picks(self, device: Device) -> Buffer:
        """Return each sample's pick, on the host or on the GPU."""
        if device.on_host not in self._picks:
            picks = self.tables.picks(self.chunk.runs, self.samples, device)
            self._picks[device.on_host] = self._in_turn(picks, device) if self._turns else picks
        return self._picks[device.on_host]

    def row_picks(self, output: Output) -> tuple[Buffer, Ints]:
        """Return, on the host, the block and row of each row that `output` takes; and how many each batch has."""
        return self.picks(self.device.host), np.array(self.chunk.sizes)

    def empty_dense_parts(self) -> dict[int, BlockPart]:
        parts, empty = {}, self.device.empty
        for number, output in self.layout.outputs_of(DenseOutput).items():
            count = self.samples * output.width
            parts[number] = BlockPart(empty(count * output.itemsize), empty(count) if output.mask else None)
        return parts

    def copy_spans(self, copies: Mapping[int, list[SpanCopy]]) -> None:
        """Launch `gather_spans` once for each number of spans."""
        for span_count, outputs in copies.items():
            table = self.device.upload(Buffer.of(np.array(outputs, np.int64)))
            self.device.kernels.gather_spans(table.address, len(outputs), span_count)

    def _in_turn(self, picks: Buffer, device: Device) -> Buffer:
        """A mixture's picks come listed by source. Treat them as the rows of one block, and gather them into turn."""
        positions, target = device.upload(Buffer.of(self._turns[0])), device.empty(picks.nbytes)
        table = device.upload(Buffer.of(np.array([target.address, 8, picks.address])))
        device.kernels.gather_rows(positions.address, self.samples, table.address, 1, table.address + 16, 1)
        return target


# Made once for some windows, and called for each chunk that draws on them.
GatherFactory = Callable[[Chunk], Gather]


def _python_values(array: pa.Array, rows: Ints, output: ObjectOutput) -> Any:
    if isinstance(array, np.ndarray):  # a carried block has Python values already
        return array[rows]
    try:
        taken = array.take(rows)
    except pa.ArrowNotImplementedError:  # for string and binary views
        return np.fromiter((array[row].as_py() for row in rows.tolist()), object, len(rows))
    if output.value_type == "other":
        return np.fromiter(taken.to_pylist(), object, len(rows))
    if not isinstance(taken, pa.DictionaryArray):
        return taken.to_numpy(zero_copy_only=False)
    # Equal strings share one object, so that a chunk stays as small as its dictionary.
    used, positions = np.unique(taken.indices.cast(pa.int64()).fill_null(-1).to_numpy(), return_inverse=True)
    return taken.dictionary.take(pa.array(used, mask=used < 0)).to_numpy(zero_copy_only=False)[positions]
