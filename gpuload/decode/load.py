"""load: the one task that threads or Dask workers run."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Event

from gpuload.columns.layout import Layout, Numbers
from gpuload.decode.arrow import ArrowDecoder, unpack
from gpuload.decode.blocks import Block, Loaded, Part, Piece
from gpuload.decode.pack import Packer
from gpuload.decode.slabs import cut_into_slabs
from gpuload.device.base import Device
from gpuload.storage.files import reading

# A block should still be in cache when it is packed, yet be worth the Python spent on each of its columns.
_COLUMN_BYTES = 512 << 10


class Clock:
    """The seconds that one load spends in each stage."""

    def __init__(self, device: Device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device = device

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        with self._device.stage(stage):
            yield
        self.seconds[stage] += time.perf_counter() - start


class HostLoad:
    """Decodes with pyarrow and packs on the CPU; then uploads, if blocks live on a GPU."""

    def __init__(self, layout: Layout, device: Device, decoder: ArrowDecoder) -> None:
        self._layout, self._device, self._decoder = layout, device, decoder
        self._slabs = functools.cache(functools.partial(cut_into_slabs, layout))

    def __call__(self, pieces: Sequence[Piece], stop: Event) -> Loaded:
        clock, every = Clock(self._device), range(len(self._layout.outputs))
        blocks = [self.blocks(piece, every, clock, stop) for piece in pieces]
        decoders = {output.key[0]: "arrow" for output in self._layout.outputs if output.sources}
        return Loaded(blocks, dict(clock.seconds), decoders)

    def blocks(self, piece: Piece, outputs: range | tuple[int, ...], clock: Clock, stop: Event) -> list[Block]:
        """The piece's blocks, holding only `outputs`."""
        slabs = self._slabs(outputs)
        if not slabs:
            return [Block(piece, piece.start, piece.stop - piece.start, {}, {})]
        block_bytes = max(self._device.load_bytes, _COLUMN_BYTES * sum(len(slab.names) for slab in slabs))
        block_rows = max(1, int(block_bytes / self._layout.block_bytes))
        blocks: list[Block] = []
        packer = Packer(self._device.host)
        with reading(piece.file, piece.group):
            decoded = self._decoder.read(piece, slabs, block_rows, stop)
            while True:
                with clock("decode"):
                    item = next(decoded, None)
                if item is None:
                    return [uploaded(block, self._device, clock) for block in blocks]
                start, slab, batch = item
                if not blocks or blocks[-1].start != start:
                    blocks.append(Block(piece, start, len(batch), {}, {}))
                with clock("pack"):
                    columns = unpack(batch, slab.sources, piece)
                    for number, output in slab.outputs.items():
                        if isinstance(output, Numbers):
                            packer.pack(blocks[-1], number, output, columns)
                        else:
                            blocks[-1].objects[number] = columns[output.sources[0]]
                    packer.check()


def uploaded(block: Block, device: Device, clock: Clock) -> Block:
    """A host block with its numbers on `device`."""
    if device.on_host:
        return block
    with clock("upload"):
        parts = {
            number: Part(device.upload(values), mask and device.upload(mask), offsets)
            for number, (values, mask, offsets) in block.parts.items()
        }
    return block._replace(parts=parts)
