"""Choosing the width of each padded batch, where it is neither fixed nor simply that of the batch's longest list."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuload.arrays import Ints, offsets_from_sizes
from gpuload.columns.outputs import ListOutput, Padding
from gpuload_kernels import tables as t


class ListPlan(NamedTuple):
    """How one list output of a chunk is laid out. The first three fields come from `plan_spans`."""

    spans: Ints
    counts: Ints
    extents: Ints
    batch_rows: Ints
    output: ListOutput
    padding: Padding


def settle_widths(plans: Iterable[ListPlan]) -> None:
    """Apply `max_length`, `multiple_of` and `width_group`, by changing the plans in place."""
    groups: dict[str | int, list[ListPlan]] = {}
    for number, plan in enumerate(plans):
        if plan.padding.width_group is not None:
            groups.setdefault(plan.padding.width_group, []).append(plan)
        elif not plan.padding.length and (plan.padding.max_length or plan.padding.multiple_of > 1):
            groups[number] = [plan]
    for group in groups.values():
        widths = np.max([plan.padding.widths(_longest_lists(plan)) for plan in group], axis=0)
        for plan in group:
            plan.extents[:] = widths
            plan.spans[:, t.SPAN_START] = offsets_from_sizes(np.repeat(widths, plan.batch_rows))


def _longest_lists(plan: ListPlan) -> Ints:
    return np.maximum.reduceat(plan.counts, offsets_from_sizes(plan.batch_rows)[:-1])
