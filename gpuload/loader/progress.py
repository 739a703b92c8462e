"""Showing progress while a pass's first batch waits for a slow transform."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gpuload.decode.context import LoadContext
from gpuload.decode.load import Load, LoadedSlice, SampleSlice
from gpuload.plan.order import ShardSpan
from gpuload.plan.schedule import Chunk
from gpuload.threads import WeakFunction
from gpuload.transform import progress
from gpuload.transform.chain import TransformChain

_REFRESH_SECONDS = 0.2


class TransformMeter:
    """Counts the rows that one pipeline has transformed. Threads add to it without a lock, since it is only shown."""

    def __init__(self) -> None:
        self._needed = 0  # by the first batch
        self._returned = 0  # by a function in this process
        self._loaded = 0  # which is all that can be seen of Dask workers

    def watching(self, transform: TransformChain) -> TransformChain:
        """Return a weakly held copy of `transform` whose last step reports its rows."""
        if not transform:
            return transform
        *earlier, last = transform.held_weakly().steps
        counting = _CountingFunction(transform.steps[-1].function, self)
        return replace(transform, steps=(*earlier, replace(last, function=counting)))

    def watching_load(self, load: Load) -> Load:
        return functools.partial(self._load, load)

    def watching_chunks(
        self, chunks: Iterator[Chunk], slice_of: Callable[[int, ShardSpan], SampleSlice]
    ) -> Iterator[Chunk]:
        for chunk in chunks:
            if not self._needed:
                slices = {slice_of(window.source, span) for window in chunk.windows for span in window.spans}
                self._needed = sum(map(_rows_of, slices))
            yield chunk

    def add_returned(self, rows: int) -> None:
        self._returned += rows

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Show a progress bar if the `with` block takes long."""
        finished = threading.Event()
        thread = threading.Thread(target=self._show, args=[finished], name="gpuload-progress", daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()

    def _show(self, finished: threading.Event) -> None:
        if finished.wait(progress.QUIET_SECONDS):
            return
        name = "transform, for the first batch (gpuload.prepare would run it only once)"
        with progress.progress_bar(None, self._needed, name, " rows", initial=self._done, delay=0) as bar:
            while not finished.is_set():
                finished.wait(_REFRESH_SECONDS)
                bar.total = self._needed
                bar.update(self._done - bar.n)

    @property
    def _done(self) -> int:
        return min(self._needed, max(self._returned, self._loaded))

    def _load(self, load: Load, slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
        loaded = load(slices, context)
        self._loaded += sum(map(_rows_of, slices))
        return loaded


class _CountingFunction(WeakFunction):
    """Like its base, it is pickled as the plain function."""

    def __init__(self, function: Callable[[Any], Any], meter: TransformMeter) -> None:
        super().__init__(function)
        self._meter = meter

    def __call__(self, table: Any) -> Any:
        rows, result = len(table), super().__call__(table)
        self._meter.add_returned(rows)
        return result


def _rows_of(samples: SampleSlice) -> int:
    return samples.rows[0].shard_rows * (samples.stop - samples.start) // samples.shard_samples
