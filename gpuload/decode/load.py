"""load: the one task that threads or Dask workers run."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from threading import Event
from typing import Any

from gpuload.columns.layout import Layout, Numbers, Objects, Source
from gpuload.decode.arrow import ArrowDecoder, unpack
from gpuload.decode.blocks import Block, Loaded, Part, Piece
from gpuload.decode.pack import Packer
from gpuload.device.base import Device
from gpuload.storage.files import reading

# A block should still be in cache when it is packed, yet be worth the Python spent on each of its columns.
_BLOCK_BYTES, _COLUMN_BYTES = 4 << 20, 512 << 10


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


def sources_of(layout: Layout, outputs: Sequence[int]) -> list[Source]:
    return list(dict.fromkeys(source for number in outputs for source in layout.outputs[number].sources))


class HostLoad:
    """Decodes with pyarrow and packs on the CPU; then uploads, if blocks live on a GPU."""

    def __init__(self, layout: Layout, device: Device, decoder: ArrowDecoder) -> None:
        self._layout, self._device, self._decoder = layout, device, decoder

    def __call__(self, pieces: Sequence[Piece], stop: Event) -> Loaded:
        clock, every = Clock(self._device), range(len(self._layout.outputs))
        blocks = [self.blocks(piece, every, clock, stop) for piece in pieces]
        decoders = {output.key[0]: "arrow" for output in self._layout.outputs if output.sources}
        return Loaded(blocks, dict(clock.seconds), decoders)

    def blocks(self, piece: Piece, outputs: Sequence[int], clock: Clock, stop: Event) -> list[Block]:
        """The piece's blocks, holding only `outputs`."""
        sources = sources_of(self._layout, outputs)
        if not sources:
            return [Block(piece, piece.start, piece.stop - piece.start, {}, {})]
        names = tuple(dict.fromkeys(source.path[0] for source in sources))
        text = frozenset(
            source.path[0] for source in sources if source.form == "object" and not source.path[1:]
        )
        block_bytes = max(_BLOCK_BYTES, self._device.load_bytes, _COLUMN_BYTES * len(sources))
        batches = self._decoder.read(piece, names, text, max(1, int(block_bytes / self._layout.block_bytes)))
        blocks: list[Block] = []
        start, packer = piece.start, Packer(self._device.host)
        with reading(piece.file, piece.group):
            while not stop.is_set():
                with clock("decode"):
                    batch: Any = next(batches, False)
                if batch is False:
                    return blocks
                if batch is None or not len(batch):
                    continue
                block = Block(piece, start, len(batch), {}, {})
                with clock("pack"):
                    columns = unpack(batch, sources)
                    for number in outputs:
                        output = self._layout.outputs[number]
                        if isinstance(output, Numbers):
                            block.parts[number] = packer.pack(output, columns, block.rows, piece)
                        elif isinstance(output, Objects):
                            block.objects[number] = columns[output.sources[0]]
                    packer.check()
                blocks.append(uploaded(block, self._device, clock))
                start += block.rows
        raise CancelledError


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
