"""How long training waited for batches, and for which stage."""

import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

_ADVICE = {
    "decode": "Use more workers, fewer columns or a lighter codec.",
    "pack": "Use more workers, or store columns in the types that training uses.",
    "upload": "Use narrower dtypes, or let cuDF decode.",
    "transfer": "Use more Dask workers or narrower dtypes, or decode on threads.",
    "gather": "Use larger batches, Stack columns into fewer outputs, or leave out string columns.",
}


@dataclass(frozen=True)
class Stats:
    """Totals since the loader was made. Times are in seconds.

    Attributes:
        batches: delivered to this rank.
        samples: in those batches.
        elapsed: time inside passes, from asking for a pass's first batch to receiving its latest.
        waited: the part of `elapsed` that training spent waiting for batches.
        startup: the part of `waited` spent on first batches that could not be read ahead.
        waited_for: `waited`, by the stage that was behind.
        busy: the time that each stage worked, summed over threads.
        shards: row groups decoded; each piece of one larger than a window counts.
        device: where batches are delivered; None before the first pass.
        decoders: for each key of a batch, the decoders that have read it, with the reason for any fallback.
    """

    batches: int
    samples: int
    elapsed: float
    waited: float
    startup: float
    waited_for: dict[str, float]
    busy: dict[str, float]
    shards: int
    device: str | None
    decoders: dict[str, list[str]]

    @property
    def bottleneck(self) -> str | None:
        """The stage that training waited for longest, if it waited at all."""
        return max(self.waited_for, key=self.waited_for.__getitem__, default=None)

    def __str__(self) -> str:
        if not self.batches:
            return "No batch has been delivered."
        lines = [
            f"{self.batches:,} batches, {self.samples:,} samples in {self.elapsed:.2f} s on {self.device}",
            f"Training waited {self.waited:.2f} s ({self.waited / self.elapsed:.0%}), {self.startup:.2f} s of it "
            "at start-up.",
            f"  {'stage':10}{'waited for':>12}{'busy':>12}",
            *(
                f"  {stage:10}{self.waited_for.get(stage, 0):10.2f} s{self.busy[stage]:10.2f} s"
                for stage in _ADVICE
                if stage in self.busy
            ),
        ]
        if self.bottleneck and self.waited - self.startup > 0.05 * self.elapsed:
            lines.append(f"The slowest stage is {self.bottleneck}. {_ADVICE[self.bottleneck]}")
        return "\n".join(lines)


class Tally:
    """The running totals. Plain attributes belong to the training thread; workers call `worked`."""

    def __init__(self) -> None:
        self.batches = self.samples = 0
        self.startup = self.waited_for_load = self.waited_for_gather = 0.0
        self.device: str | None = None
        self._elapsed = self._latest = 0.0
        self._busy: dict[str, float] = {}
        self._shards = 0
        self._decoders = Counter[tuple[str, str]]()
        self._lock = threading.Lock()

    def begin_pass(self) -> None:
        self._latest = time.perf_counter()

    def delivered(self, samples: int) -> None:
        now = time.perf_counter()
        self.batches += 1
        self.samples += samples
        self._elapsed += now - self._latest
        self._latest = now

    def worked(self, seconds: Mapping[str, float], shards: int = 0, decoders: Mapping[str, str] | None = None) -> None:
        with self._lock:
            for stage, spent in seconds.items():
                self._busy[stage] = self._busy.get(stage, 0) + spent
            self._shards += shards
            self._decoders.update((decoders or {}).items())

    def stats(self) -> Stats:
        decoders: dict[str, list[str]] = {}
        with self._lock:
            busy, shards = dict(self._busy), self._shards
            for key, decoder in self._decoders:
                decoders.setdefault(key, []).append(decoder)
        # A load's stages run back to back on one thread, so they share the blame as they share the time.
        loading = {stage: spent for stage, spent in busy.items() if stage != "gather"} or {"decode": 1.0}
        blame = {stage: self.waited_for_load * spent / sum(loading.values()) for stage, spent in loading.items()}
        blame["gather"] = self.waited_for_gather
        return Stats(
            batches=self.batches,
            samples=self.samples,
            elapsed=self._elapsed,
            waited=self.waited_for_load + self.waited_for_gather,
            startup=self.startup,
            waited_for={stage: seconds for stage, seconds in blame.items() if seconds},
            busy=busy,
            shards=shards,
            device=self.device,
            decoders=decoders,
        )
