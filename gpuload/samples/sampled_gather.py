"""Drawing an epoch's rows from the blocks of a Sampled, and gathering them."""

import weakref
from collections.abc import Sequence

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.decode.load import LoadedSlice
from gpuload.device.base import Buffer, Device
from gpuload.errors import DataError
from gpuload.gather.chunk import Gather
from gpuload.gather.tables import GatherTables, LoadedWindows, Segment
from gpuload.plan.order import ShardSpan, Window, hash_key
from gpuload.plan.schedule import Chunk
from gpuload.samples.sampled_rates import RateSpec
from gpuload_kernels import tables as t
from gpuload_kernels.mixing import draw

# Gathers are prepared anew whenever any lane or source moves on. This spares the other windows another draw.
_drawn_by_window = weakref.WeakKeyDictionary[Window, list[Ints]]()


class DrawnRows:
    """The rows that some windows have drawn. Each span is one segment, whose sample table lists its rows."""

    def __init__(self, loaded: LoadedWindows, rates: Sequence[RateSpec | None]) -> None:
        """`rates` has an item for each source of a Mix, which is None if the source is a plain data set."""
        by_window = []
        for window, slices in zip(loaded.windows, loaded.slices, strict=True):
            if window not in _drawn_by_window:
                pairs = zip(window.spans, slices, strict=True)
                _drawn_by_window[window] = [_draw_rows(window, *pair, rates[window.source]) for pair in pairs]
            drawn = zip(slices, _drawn_by_window[window], strict=True)
            by_window.append([one._replace(sample_table=rows) for one, rows in drawn])

        self._slices = [one for slices in by_window for one in slices]  # These keep the addresses below valid.
        blocks = [block for one in self._slices for block in one.blocks]
        self.tables = GatherTables(loaded._replace(slices=by_window), _one_segment, blocks)
        self.first_rows = self.tables.device.upload(Buffer.of(np.array([block.first for block in blocks])))
        self._first_blocks = offsets_from_sizes(np.array([len(one.blocks) for one in self._slices])) << t.ROW_BITS
        self._addresses = np.array([np.asarray(one.sample_table).ctypes.data for one in self._slices])

    def row_picks(self, sample_picks: Buffer, count: int) -> Buffer:
        """Turn picks of samples into picks of a block and a row, on the host. Each table is gathered as a block is."""
        picks, kernels = np.empty(count, np.int64), self.tables.device.host.kernels
        target, tables = Buffer.of(np.array([picks.ctypes.data, 8])), Buffer.of(self._addresses)
        kernels.gather_rows(sample_picks.address, count, target.address, 1, tables.address, len(self._addresses))
        picks += self._first_blocks.take(sample_picks.view(np.int64) >> t.ROW_BITS)
        return Buffer.of(picks)


class SampledGather(Gather):
    """An Index numbers the row. A Seed comes from the sample, so a row that is drawn twice has two."""

    def __init__(self, drawn: DrawnRows, chunk: Chunk) -> None:
        super().__init__(drawn.tables, chunk)
        self._drawn, self._sample_picks = drawn, super().picks(self.device.host)
        self._on_host = drawn.row_picks(self._sample_picks, self.samples)
        self._on_device = self.device.upload(self._on_host)

    def picks(self, device: Device) -> Buffer:
        return self._on_host if device.on_host else self._on_device

    def sample_numbers(self, number: int, is_seed: bool) -> Buffer:
        device, target = self.device, self.device.empty(8 * self.samples)
        if is_seed:
            picks, bases, numbered = (
                device.upload(self._sample_picks),
                self.tables.address(number, device),
                self.samples,
            )
        else:
            picks, bases, numbered = self._on_device, self._drawn.first_rows.address, self.chunk.real_samples
        device.kernels.number(picks.address, self.samples, numbered, bases, target.address)
        return target


def _draw_rows(window: Window, span: ShardSpan, loaded: LoadedSlice, rate: RateSpec | None) -> Ints:
    """Return the row of each of the slice's samples, as a pick of one of the slice's own blocks."""
    shard = loaded.samples.rows[0]
    if rate is None:
        rows = np.arange(shard.start, shard.stop)
    else:
        assert window.shard_counts is not None
        rates, count = rate.of_rows(loaded.sample_table, shard.shard_rows), int(window.shard_counts[span.shard])
        try:
            rows = draw(rates, count, np.uint64(hash_key("rows", window.salt, shard.first)))
        except ValueError:
            shard.file.check_unchanged()
            raise DataError(
                f"The rates in {shard} are not those that were counted. If a transform gives them, it must be "
                "deterministic; if that has changed, give it a new version. Otherwise delete the data set's index file."
            ) from None
    firsts = [*rows.searchsorted([block.start for block in loaded.blocks]), len(rows)]
    for number, block in enumerate(loaded.blocks):
        if shift := (number << t.ROW_BITS) - block.start:
            rows[firsts[number] : firsts[number + 1]] += shift
    return rows


def _one_segment(loaded: LoadedSlice) -> list[Segment]:
    assert loaded.sample_table is not None
    return [Segment(loaded.samples.start, len(loaded.sample_table), loaded.samples.first)]
