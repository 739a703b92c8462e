"""load on a GPU: cuDF for the outputs that it decodes faithfully, and pyarrow for the rest."""

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from threading import Event, Semaphore

from gpuload.columns.layout import Layout, Numbers
from gpuload.decode.arrow import ArrowDecoder
from gpuload.decode.blocks import Block, Loaded, Piece
from gpuload.decode.calls import prepare
from gpuload.decode.clock import Clock
from gpuload.decode.cudf import Call, CudfDecoder
from gpuload.decode.footers import Footers
from gpuload.decode.load import FETCHES, HostLoad
from gpuload.decode.pack import pack
from gpuload.decode.routes import NOT_STORED, Route, route, too_large
from gpuload.decode.rowgroup import View
from gpuload.decode.sample import check_sample
from gpuload.device.choose import is_out_of_memory
from gpuload.device.cuda import CudaDevice
from gpuload.errors import DeviceError, Error, is_blamed, one_line
from gpuload.storage.files import File, blaming
from gpuload.threads import Threads, in_parallel

# RMM cannot use what torch keeps idle, so pyarrow may well find room where cuDF has found none.
_NO_MEMORY = "it ran out of memory"
_NO_MEMORY_CAUTION = (
    "cuDF ran out of GPU memory, so pyarrow decodes whenever it does. It cannot use the memory that torch keeps idle: "
    "call torch.cuda.empty_cache() before a pass, lower memory_limit, or pass decoder='arrow'."
)


class GpuLoad:
    def __init__(
        self,
        layout: Layout,
        view: View,
        device: CudaDevice,
        host: HostLoad,
        footers: Footers,
        insist: bool,
        reads: Semaphore,
        cores: int,
    ) -> None:
        """Each cuDF call holds `reads`. `cores` is the most threads in pyarrow."""
        self._layout, self._device, self._host, self._footers = layout, device, host, footers
        self._view, self._insist, self._cores, self._reads = view, insist, cores, reads
        self._cudf = CudfDecoder(device)
        self._numbers = {n: output for n, output in enumerate(layout.outputs) if isinstance(output, Numbers)}
        self._routes: dict[File, Route] = {}
        self._distinct: dict[Route, Route] = {}
        self._checked: set[tuple[Route, bool]] = set()  # with whether the call had several row groups
        self._failed: dict[Route, str] = {}

    def __call__(self, pieces: Sequence[Piece], stop: Event) -> Loaded:
        clock = Clock(self._device)
        found: dict[Piece, list[Block]] = {}
        decoders, cautions = set[tuple[str, str]](), list[str]()
        one_a_file = list({piece.file: piece for piece in pieces if piece.file not in self._routes}.values())
        with clock.fetching(pieces[0]):  # remote footers, side by side
            in_parallel("gpuload-fetch", self._threads(pieces), self._route, one_a_file)
        # In stored order, so that nothing rests on cuDF keeping any other: 26.6 does not promise to.
        for way, group in itertools.groupby(sorted(pieces), self._route):
            run = list(group)
            if self._insist and (reasons := [why for number, why in way.refused if self._is_owed(number, why)]):
                raise _refusal(run[0], reasons[0])
            blocks = self._on_host(run, way, clock, stop)
            if way.stored and (failure := self._on_gpu(run, blocks, way, clock, stop)):
                # All of it: if rows came in the wrong order, a column of equal values would still pass.
                failed, way = way, self._all_refused(way, f"cuDF failed: {failure}")
                blocks = self._on_host(run, way, clock, stop)  # which raises if the file is at fault
                if failure == _NO_MEMORY:
                    cautions.append(_NO_MEMORY_CAUTION)
                elif self._failed.setdefault(failed, failure) is failure:
                    cautions.append(_caution(run[0], failure))
            found.update(zip(run, blocks, strict=True))
            why = dict(way.refused)
            decoders.update(
                (output.key[0], f"arrow: {why[number]}" if number in why else "cudf")
                for number, output in enumerate(self._layout.outputs)
                if output.sources
            )
        return Loaded([found[piece] for piece in pieces], clock.seconds, decoders, tuple(cautions))

    def _route(self, piece: Piece) -> Route:
        with blaming(piece.file):
            footer = self._footers.of(piece.file)
            if piece.file not in self._routes:
                way = route(self._layout, self._view, piece.file, footer)
                self._routes[piece.file] = self._distinct.setdefault(way, way)
            way = self._routes[piece.file]
            why = too_large(way, footer, piece)
        if self._failed and way in self._failed:
            why = f"cuDF failed: {self._failed[way]}"
        return self._all_refused(way, why) if why else way

    def _is_owed(self, number: int, why: str) -> bool:
        """Whether `decoder="cudf"` asks for this output. A lone column that no file stores is not decoded at all."""
        return number in self._numbers and not (why.endswith(NOT_STORED) and len(self._numbers[number].sources) == 1)

    def _threads(self, pieces: Sequence[Piece]) -> int:
        return self._cores + FETCHES * pieces[0].file.store.remote

    def _all_refused(self, way: Route, why: str) -> Route:
        return Route((), tuple((dict.fromkeys(self._numbers, why) | dict(way.refused)).items()))

    def _on_host(self, pieces: list[Piece], way: Route, clock: Clock, stop: Event) -> list[list[Block]]:
        """Each piece's blocks, with the outputs that cuDF does not take."""
        outputs = tuple(sorted(number for number, _ in way.refused))

        def load(piece: Piece) -> list[Block]:
            return self._host.blocks(piece, outputs, clock, stop)

        if not outputs or len(pieces) == 1:
            return list(map(load, pieces))
        # Loads that are large enough for cuDF are too few to keep the cores busy.
        with Threads("gpuload-load", self._threads(pieces), self._device.attach, stop) as threads:
            loads = [threads.submit(functools.partial(load, piece)) for piece in pieces]
        return [own.result() for own in loads]

    def _on_gpu(
        self, pieces: list[Piece], blocks: list[list[Block]], way: Route, clock: Clock, stop: Event
    ) -> str | None:
        """Give the blocks their other outputs. If that fails and pyarrow may take over, say how it failed."""
        refused, check = dict(way.refused), (way, len(pieces) > 1)
        outputs = {number: output for number, output in self._numbers.items() if number not in refused}
        rewrite, as_bytes = self._layout.rewrite, way.checksums or pieces[0].file.store.remote
        names = rewrite.reads if rewrite else {source.path[0] for source, _ in way.stored}
        with clock.fetching(pieces[0]):
            call = prepare(pieces, names, as_bytes, self._view, self._footers, self._threads(pieces))
        try:
            with clock.holding(self._reads):
                if stop.is_set():
                    raise CancelledError
                self._decode(call, list(itertools.chain(*blocks)), outputs, way, _where(pieces), clock)
            if check not in self._checked:
                with clock("decode"):
                    for own in blocks[:1] + blocks[1:][-1:]:  # the last shows that the row groups came in order
                        decoder = ArrowDecoder(self._footers, self._view, open_readers=1)
                        check_sample(own[0], list(outputs), self._layout, self._device, decoder, stop)
                self._checked.add(check)
        except Exception as error:
            is_plain = isinstance(error, Error) or is_out_of_memory(error) or is_blamed(error)
            if stop.is_set() or (self._insist and is_plain):
                raise
            if self._insist:
                raise _refusal(pieces[0], one_line(error)) from error
            return _NO_MEMORY if is_out_of_memory(error) else one_line(error)
        finally:
            with clock.fetching(pieces[0]):
                files = list({piece.file for piece in pieces})
                in_parallel("gpuload-fetch", self._threads(pieces), File.check_unchanged, files)
        return None

    def _decode(
        self, call: Call, blocks: list[Block], outputs: dict[int, Numbers], way: Route, where: str, clock: Clock
    ) -> None:
        rewrite, stored = self._layout.rewrite, dict(way.stored)
        with clock("decode"):
            table = self._cudf.table(call, rewrite.reads if rewrite else [".".join(own.path) for own in stored])
        with self._cudf.rewritten(rewrite, table, where, clock) if rewrite else nullcontext(table) as table:
            with clock("decode"):
                columns = self._cudf.unpack(table, stored, where)
            with clock("pack"):
                pack(blocks, outputs, columns, self._device)


def _where(pieces: Sequence[Piece]) -> str:
    return f"{pieces[0]}" + f", or in one of the {len(pieces) - 1} that were read with it" * (len(pieces) > 1)


def _refusal(piece: Piece, why: str) -> DeviceError:
    return DeviceError(
        f"decoder='cudf' cannot decode {piece}: {why}. Pass decoder='auto', which sends such columns through pyarrow."
    )


def _caution(piece: Piece, failure: str) -> str:
    return (
        f"cuDF failed on {piece.file.path!r}: {failure}. pyarrow decodes that file instead, and others written like "
        "it, so the batches are right but come more slowly. Please report this with the output of `gpuload doctor`."
    )
