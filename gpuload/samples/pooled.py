"""What Buckets and whole packing share: a sample is a few rows of one *pool*, chosen by the lengths of their lists.

A pool is consecutive rows, and enough of them for the lengths to fit together well. Small shards are joined to make
one, and its samples belong to the first of them. A large shard has several. The index keeps a few numbers for each
pool, and a load works out which rows go together again, from the lengths in its blocks.

Saved states depend on every detail of how pools and samples are formed. docs/language-models.md states the rules.
"""

import functools
import itertools
import zlib
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuload import checks
from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.paths import ColumnPath
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.index import SampleCounts
from gpuload.dataset.reading import ShardReader
from gpuload.dataset.scans import scan_shards
from gpuload.decode.load import SampleSlice
from gpuload.decode.spec import DecodeSpec
from gpuload.parquet.footer import Footer
from gpuload.parquet.slices import ShardSlice
from gpuload.plan.order import ShardSpan, permutation
from gpuload.samples.kind import SampleIndex, SampleKind
from gpuload.samples.list_lengths import read_lengths

# By default a pool has the tokens for this many samples, or this many tokens if that is more.
_POOL_SAMPLES, _POOL_TOKENS = 128, 1 << 20
_POOL_BYTES = 256 << 20  # It ends sooner if other columns that come along, such as images, make it this large.


class Pool(NamedTuple):
    first_row: int  # in the data set
    rows: int
    samples: int
    digest: int  # of the lengths, so that a load notices if they are not those that were counted


class Pools(NamedTuple):
    """The placement of a slice: the pools that its samples come from."""

    pools: tuple[Pool, ...]
    skip: int  # the samples of the first pool that come before the slice
    start: int  # that pool's first row in its shard

    def key(self) -> list[object]:
        return [[(pool.rows, pool.samples, pool.digest) for pool in self.pools], self.skip, self.start]


class Arrangement(NamedTuple):
    """The samples of a pool. Sample i holds `rows[offsets[i]:offsets[i + 1]]`, which count from the pool's start."""

    offsets: Ints
    rows: Ints


class Tally(NamedTuple):
    """What became of a pool's tokens."""

    tokens: int  # in its samples
    slots: int  # the same, with the padding
    dropped: int


class _ShardLengths(NamedTuple):
    first_row: int
    lengths: Ints  # as `read_lengths` gives them
    tokens: int
    nbytes: int  # of all its columns


@dataclass(frozen=True)
class PooledKind(SampleKind):
    """In its methods, `lengths` has a row for each of `columns`, as `read_lengths` gives it."""

    columns: tuple[ColumnPath, ...]
    capacity: int  # the tokens that fit in a sample
    pool_tokens: int | None

    @abstractmethod
    def check_lengths(self, lengths: Ints, shard: ShardSlice) -> None:
        """Refuse rows that no sample could hold."""

    @abstractmethod
    def sizes(self, lengths: Ints) -> Ints:
        """Return the room that each row takes, which is 0 if it is in no sample."""

    @abstractmethod
    def assign(self, lengths: Ints) -> tuple[Ints, Ints]:
        """List the rows of a pool that are in some sample, and the number of each one's sample."""

    @abstractmethod
    def tally(self, lengths: Ints, arrangement: Arrangement) -> Tally: ...

    @abstractmethod
    def list_outputs(self, spec: DecodeSpec) -> list[int]:
        """For each of `columns`, give the number of an output that holds its lists in a block."""

    def arrange(self, lengths: Ints) -> Arrangement:
        """Form a pool's samples, with two shuffles that are the same in every epoch.

        Without the first, neighbours of equal length would stay together. Without the second, the samples would be
        sorted by length, and so would each lane's share of them.
        """
        key, count = self.digest(lengths), lengths.shape[1]
        shuffled = permutation(count, key)
        rows, numbers = self.assign(lengths[:, shuffled])
        places = permutation(int(numbers.max(initial=-1)) + 1, key)[numbers]
        return Arrangement(offsets_from_sizes(np.bincount(places)), np.sort(places * count + shuffled[rows]) % count)

    def digest(self, lengths: Ints) -> int:
        return zlib.crc32(np.ascontiguousarray(lengths).data)

    def pool_samples(self, counts: SampleCounts) -> int:
        return int(np.diff(counts.details["pool_sample_offsets"]).max())

    def counted_columns(self) -> set[str]:
        return {path[0] for path in self.columns}

    def counted_lists(self) -> ColumnPath:
        return self.columns[0]

    def count(self, dataset: Dataset) -> SampleCounts:
        index, reader = dataset._index, dataset._table.reader(sorted(self.counted_columns()))
        by_file = scan_shards(index, reader, dataset._catalog.runner, "lengths", functools.partial(_measure, self))
        row_offsets, samples, reach = offsets_from_sizes(index.counts), *np.zeros((2, len(index.counts)), np.int64)
        pools, tallies, fewest_rows = list[Pool](), list[Tally](), list[int]()
        for joined in self._join_small_shards(itertools.chain.from_iterable(by_file)):
            first_row, lengths = joined[0].first_row, np.concatenate([one.lengths for one in joined], axis=1)
            shard, rows = row_offsets.searchsorted(first_row, "right") - 1, lengths.shape[1]
            count = min(rows, max(1, self._whole_pools(sum(s.tokens for s in joined), sum(s.nbytes for s in joined))))
            for start, stop in itertools.pairwise(rows * i // count for i in range(count + 1)):
                arrangement = self.arrange(own := lengths[:, start:stop])
                pools.append(Pool(first_row + start, stop - start, len(arrangement.offsets) - 1, self.digest(own)))
                tallies.append(self.tally(own, arrangement))
                fewest_rows.append(int(np.diff(arrangement.offsets).min(initial=stop - start)))
                samples[shard] += pools[-1].samples
            reach[shard] = rows
        tokens, slots, dropped = np.array(tallies, np.int64).reshape(-1, len(Tally._fields)).sum(axis=0)
        _, pool_rows, pool_samples, digests = np.array(pools, np.int64).reshape(-1, len(Pool._fields)).T
        details = {
            "pool_row_offsets": offsets_from_sizes(pool_rows),
            "pool_sample_offsets": offsets_from_sizes(pool_samples),
            "pool_digests": digests,
        }
        totals = {"tokens": tokens, "slots": slots, "fewest_rows": min(fewest_rows, default=0)}
        details |= {name: np.array([total], np.int64) for name, total in totals.items()}
        return SampleCounts(samples, index.counts, reach, int(dropped), details)

    def sample_slice(self, index: SampleIndex, span: ShardSpan) -> SampleSlice:
        first, details = index.first_sample(span.shard) + span.slice_start, index.counts.details
        sample_offsets, row_offsets = details["pool_sample_offsets"], details["pool_row_offsets"]
        low = int(sample_offsets.searchsorted(first, "right")) - 1
        high = int(sample_offsets.searchsorted(first + span.slice_stop - span.slice_start))
        pool_rows, pool_samples = (np.diff(offsets[low : high + 1]) for offsets in (row_offsets, sample_offsets))
        fields = row_offsets[low:high], pool_rows, pool_samples, details["pool_digests"][low:high]
        pools = tuple(map(Pool, *(field.tolist() for field in fields)))
        shards = map(index.rows.shard, index.shards_reached(span.shard))
        rows = tuple(rows_between(shards, pools[0].first_row, int(row_offsets[high])))
        return SampleSlice(
            rows=rows,
            start=span.slice_start,
            stop=span.slice_stop,
            first=first,
            shard_samples=int(index.counts.samples[span.shard]),
            placement=Pools(pools, skip=first - int(sample_offsets[low]), start=rows[0].start),
        )

    def _whole_pools(self, tokens: int, nbytes: int) -> int:
        """Count the pools that so much data fills."""
        if self.pool_tokens:
            return tokens // self.pool_tokens
        by_tokens = tokens // max(_POOL_SAMPLES * self.capacity, _POOL_TOKENS)
        return max(by_tokens, nbytes // _POOL_BYTES) if self.delivers_columns else by_tokens

    def _join_small_shards(self, shards: Iterable[_ShardLengths]) -> Iterator[list[_ShardLengths]]:
        """Yield runs of shards that each fill a pool. The last run also takes any shards that are left over."""
        full, filling, tokens, nbytes = list[_ShardLengths](), list[_ShardLengths](), 0, 0
        for shard in shards:
            filling.append(shard)
            tokens, nbytes = tokens + shard.tokens, nbytes + shard.nbytes
            if self._whole_pools(tokens, nbytes):
                if full:
                    yield full
                full, filling, tokens, nbytes = filling, [], 0, 0
        if full or filling:
            yield full + filling


def check_pool_tokens(pool_tokens: object) -> int | None:
    return None if pool_tokens is None else checks.check_int("pool_tokens", pool_tokens, 1)


def padding_share(counts: SampleCounts) -> float:
    slots = int(counts.details["slots"][0])
    return (slots - int(counts.details["tokens"][0])) / max(1, slots)


def rows_between(slices: Iterable[ShardSlice], start: int, stop: int) -> Iterator[ShardSlice]:
    """Cut the slices down to rows `start` to `stop` of the data set, and leave out those that have none of them."""
    for one in slices:
        low, high = max(0, start - one.first), min(one.stop - one.start, stop - one.first)
        if low < high:
            yield one._replace(start=one.start + low, stop=one.start + high, first=one.first + low)


def _measure(kind: PooledKind, reader: ShardReader, shard: ShardSlice, footer: Footer) -> _ShardLengths:
    lengths, group = read_lengths(kind.columns, reader, shard, footer), footer.metadata.row_group(shard.group)
    kind.check_lengths(lengths, shard)
    nbytes = group.total_byte_size * shard.shard_rows // group.num_rows
    return _ShardLengths(shard.first, lengths, int(kind.sizes(lengths).sum()), nbytes)
