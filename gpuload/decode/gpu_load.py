"""load on a GPU: cuDF for the outputs that it decodes faithfully, and pyarrow for the rest."""

import itertools
from collections.abc import Iterable, Sequence
from threading import Event

from gpuload.columns.casts import storage
from gpuload.columns.layout import Layout, Numbers, Source
from gpuload.decode.blocks import Block, Loaded, Piece, Values
from gpuload.decode.cudf import CudfDecoder
from gpuload.decode.footers import Footers
from gpuload.decode.load import Clock, HostLoad
from gpuload.decode.pack import Packer
from gpuload.decode.routes import Route, route
from gpuload.decode.slabs import sources_of
from gpuload.device.cuda import CudaDevice
from gpuload.errors import DeviceError
from gpuload.storage.files import File, reading


class GpuLoad:
    def __init__(self, layout: Layout, device: CudaDevice, host: HostLoad, footers: Footers, insist: bool) -> None:
        self._layout, self._device, self._host, self._footers = layout, device, host, footers
        self._insist = insist
        self._cudf = CudfDecoder(device)
        self._routes: dict[File, Route] = {}
        self._distinct: dict[Route, Route] = {}

    def __call__(self, pieces: Sequence[Piece], stop: Event) -> Loaded:
        clock = Clock(self._device)
        loaded = Loaded([], clock.seconds, {})
        for way, run in itertools.groupby(pieces, self._route):
            self._load(list(run), dict(way.refused), loaded, clock, stop)
        return loaded

    def _route(self, piece: Piece) -> Route:
        with reading(piece.file):
            footer = self._footers.of(piece.file)
            if piece.file not in self._routes:
                way = route(self._layout, footer, piece.file.open(metadata=footer).schema_arrow)
                self._routes[piece.file] = self._distinct.setdefault(way, way)
        if piece.stop - piece.start < footer.row_group(piece.group).num_rows:
            why = "the row group is larger than a window, and cuDF cannot stream it"
            return Route((), tuple((number, why) for number in range(len(self._layout.outputs))))
        return self._routes[piece.file]

    def _load(self, pieces: list[Piece], refused: dict[int, str], loaded: Loaded, clock: Clock, stop: Event) -> None:
        outputs = {n: output for n, output in enumerate(self._layout.outputs) if isinstance(output, Numbers)}
        if self._insist and (reasons := [refused[number] for number in outputs if number in refused]):
            raise DeviceError(
                f"decoder='cudf' cannot decode {pieces[0]}: {reasons[0]}. Pass decoder='auto', which sends such "
                "columns through pyarrow."
            )
        outputs = {number: output for number, output in outputs.items() if number not in refused}
        columns = {}
        if outputs:
            try:
                with clock("decode"):
                    columns = self._cudf.read(pieces, sources_of(self._layout, list(outputs)))
            except MemoryError:
                raise
            except Exception as error:  # pyarrow will read it, or else say which file is at fault
                self._load(pieces, refused | dict.fromkeys(outputs, f"cuDF failed: {error}"), loaded, clock, stop)
                return
        blocks = [self._host.blocks(piece, tuple(refused), clock, stop) for piece in pieces]
        for piece in pieces:
            piece.file.check_unchanged()
        with clock("pack"):
            self._pack(outputs, columns, itertools.chain(*blocks))
        loaded.blocks.extend(blocks)
        for number, output in enumerate(self._layout.outputs):
            if output.sources:
                loaded.decoders[output.key[0]] = f"arrow: {refused[number]}" if number in refused else "cudf"

    def _pack(self, outputs: dict[int, Numbers], columns: dict[Source, Values], blocks: Iterable[Block]) -> None:
        """Give each block its rows of `columns`, in which the blocks lie end to end."""
        packer, start = Packer(self._device), 0
        for block in blocks:
            own = {s: v.rows(start, start + block.rows, storage(s.dtype).itemsize) for s, v in columns.items()}
            for number, output in outputs.items():
                packer.pack(block, number, output, own)
            start += block.rows
        packer.check()
