"""Carrying a window's last rows over, so that it can be dropped before the next one is loaded.

A batch seldom ends where a window does. Without this, the one that spans two would need both in memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuload.columns.layout import Layout, Objects, SampleNumbers
from gpuload.decode.blocks import Block, Part
from gpuload.device.base import Device
from gpuload.pipeline.gather import Gather
from gpuload.pipeline.resident import Resident
from gpuload.plan.order import Span, Window, edges_of
from gpuload.plan.schedule import Chunk
from gpuload_kernels import tables as t


def split_off(chunk: Chunk, leaving: Sequence[Window]) -> tuple[Chunk, Chunk]:
    """What `chunk` takes from `leaving`, as one batch; and `chunk` with a last window in which those rows lie."""
    staying = [window for window in chunk.windows if window not in leaving]
    runs = chunk.runs[:-1]
    leaves = np.array([window in leaving for window in chunk.windows])
    moved = leaves[runs[:, t.RUN_WINDOW]]
    edges = edges_of(np.diff(chunk.runs[:, t.RUN_SLOT])[moved])
    count = int(edges[-1])

    taken = chunk.runs[np.append(moved, True)]
    taken[:, t.RUN_SLOT] = edges
    taken[:-1, t.RUN_WINDOW] = (np.cumsum(leaves) - 1)[taken[:-1, t.RUN_WINDOW]]
    rest = chunk.runs.copy()
    rest[:-1, t.RUN_WINDOW] = np.where(moved, len(staying), (np.cumsum(~leaves) - 1)[runs[:, t.RUN_WINDOW]])
    rest[np.flatnonzero(moved), t.RUN_START] = edges[:-1]

    carried = Window(-1, count, None, [Span(-1, 0, count, 0, count)])
    left = [window for window in chunk.windows if window in leaving]
    return Chunk(chunk.epoch, [count], count, left, taken), replace(chunk, windows=[*staying, carried], runs=rest)


def make_block(chunk: Chunk, resident: Resident, layout: Layout, device: Device) -> Block:
    gather = Gather(chunk, resident, device)
    block = Block(resident.blocks[0].piece, 0, chunk.real, gather.dense(layout), {})
    for number, (values, offsets, _) in gather.lists(layout, final=False).items():
        block.parts[number] = Part(values, None, offsets)
    for number, output in enumerate(layout.outputs):
        if isinstance(output, Objects):
            block.objects[number] = gather.objects(number, output)
        elif isinstance(output, SampleNumbers):  # since its rows are scattered
            block.parts[number] = Part(gather.numbers(number, output.seeded))
    return block
