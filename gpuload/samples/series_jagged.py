"""Laying out a Jagged under Groups, where the values in all the rows of a sample make one list for each feature."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints, expand_repeats, offsets_from_sizes
from gpuload.columns.outputs import JaggedFeature
from gpuload.device.base import Buffer
from gpuload.gather.tables import GatherTables
from gpuload.samples.series_rows import RowSpans
from gpuload_kernels import cpu
from gpuload_kernels import tables as t


class JoinedPlan(NamedTuple):
    """What `plan_jagged` gives for rows."""

    spans: Ints
    lengths: Ints
    offsets: Ints
    counts: Ints  # of values, by batch and feature


def plan_joined_features(
    features: Mapping[int, JaggedFeature], rows: Mapping[int, RowSpans], tables: GatherTables, batch_sizes: list[int]
) -> JoinedPlan:
    """`rows` has the rows that each feature takes. The values of consecutive rows lie together, in one span."""
    sizes = np.array(batch_sizes)
    batches, sample_in_batch = expand_repeats(sizes)
    batch_lists = offsets_from_sizes(sizes * len(features))  # a batch has each feature's lists in turn
    first_lists = batch_lists[batches] + sample_in_batch

    by_feature = []
    for position, (number, feature) in enumerate(features.items()):
        spans, (offset_addresses, value_addresses) = rows[number], tables.list_addresses[number]
        starts = _read_offsets(spans.picks, offset_addresses)
        stops = _read_offsets(spans.picks + spans.lengths, offset_addresses)
        if feature.max_length:
            starts, stops = _cut(starts, stops, spans, feature.max_length, feature.keeps_end)
        lists = (first_lists + position * sizes[batches])[spans.samples]
        by_feature.append((lists, value_addresses[spans.blocks] + starts * feature.itemsize, stops - starts))
    lists, sources, span_lengths = map(np.concatenate, zip(*by_feature, strict=True))
    order = lists.argsort(kind="stable")

    table = np.zeros((len(order) + 1, t.SPAN_FIELDS), np.int64)
    table[:-1, t.SPAN_SOURCE], table[:-1, t.SPAN_LENGTH] = sources[order], span_lengths[order]
    table[:, t.SPAN_START] = offsets_from_sizes(table[:-1, t.SPAN_LENGTH])
    list_offsets = table[offsets_from_sizes(np.bincount(lists)), t.SPAN_START]

    batch, list_in_batch = expand_repeats(np.diff(batch_lists) + 1)
    offsets = list_offsets[batch_lists[batch] + list_in_batch] - list_offsets[batch_lists[batch]]
    counts = np.diff(list_offsets[offsets_from_sizes(np.repeat(sizes, len(features)))])
    return JoinedPlan(table, np.diff(list_offsets), offsets, counts.reshape(len(sizes), len(features)))


def _cut(starts: Ints, stops: Ints, spans: RowSpans, limit: int, keeps_end: bool) -> tuple[Ints, Ints]:
    """Narrow each span's range of values, so that those of one sample come to no more than `limit`."""
    offsets, first_spans = offsets_from_sizes(stops - starts), np.flatnonzero(spans.rows_before == 0)
    sample_offsets = np.append(offsets[first_spans], offsets[-1])
    first_kept = sample_offsets[1:] - limit if keeps_end else sample_offsets[:-1]
    lows = starts + first_kept[spans.samples] - offsets[:-1]
    return lows.clip(starts, stops), (lows + limit).clip(starts, stops)


def _read_offsets(picks: Ints, addresses: Ints) -> Ints:
    """Read the picked items of the blocks' list offsets, which are on the host at these addresses."""
    offsets = np.empty(len(picks), np.int64)
    picked, sources, target = map(Buffer.of, (picks, addresses, np.array([Buffer.of(offsets).address, 8])))
    cpu.gather_rows(picked.address, len(picks), target.address, 1, sources.address, len(addresses))
    return offsets
