"""How long training waited for batches, and for which stage."""

import threading
import time
from collections import deque
from dataclasses import dataclass, replace

from gpuload.checks import format_bytes
from gpuload.decode.context import QUEUED, LoadReport
from gpuload.errors import quoted_list

ADVICE = {
    "fetch": "Load fewer columns, move the data nearer, or keep it in a folder with cache=.",
    "decode": "Use more workers, fewer columns or a lighter codec.",
    "transform": (
        "Run it once with gpuload.prepare, and load the result. If it holds the GIL, threads cannot help: pass client= "
        "to run it in several processes."
    ),
    "pack": "Use more workers, or store columns in the types that training uses.",
    "upload": "Use narrower dtypes, or let cuDF decode.",
    "cache": "Use a faster disk, or cache='device', which copies nothing.",
    "transfer": "Use more Dask workers or narrower dtypes, or decode on threads.",
    "gather": "Use larger batches, Stack columns into fewer outputs, or leave out string columns.",
    "collate": "Use more workers. If it holds the GIL, threads cannot help: do that work in a transform, with client=.",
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
        shards: row groups decoded; each slice of one larger than a window counts.
        cache_hits: row groups that the cache gave instead.
        cache_bytes: what the cache holds now.
        device: where batches are delivered; None before the first pass.
        decoders: for each key of a batch, the decoders that have read it, with the reason for any fallback.
        dropped: the tokens of a Packed, or the rows of a Windows or Groups, that are in no sample of any epoch.
    """

    batches: int
    samples: int
    elapsed: float
    waited: float
    startup: float
    waited_for: dict[str, float]
    busy: dict[str, float]
    shards: int
    cache_hits: int
    cache_bytes: int
    device: str | None
    decoders: dict[str, list[str]]
    dropped: int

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
                for stage in ADVICE
                if stage in self.busy
            ),
        ]
        if self.cache_bytes or self.cache_hits:
            loads = self.cache_hits + self.shards
            lines.append(
                f"The cache holds {format_bytes(self.cache_bytes)}, and gave {self.cache_hits:,} of {loads:,} shards."
            )
        if self.dropped:
            lines.append(f"{self.dropped:,} tokens or rows of the data are in no sample.")
        if self.device != "cpu":
            for decoder in dict.fromkeys(decoder for used in self.decoders.values() for decoder in used):
                name, _, why = decoder.partition(": ")
                keys = quoted_list((key for key, used in self.decoders.items() if decoder in used), 5)
                lines.append(f"{name} decoded {keys}{why and ': '}{why}.")
        # Start-up is usually paid once, but each pass waits for a transform's first window again.
        avoidable = self.waited if self.bottleneck == "transform" else self.waited - self.startup
        if self.bottleneck and avoidable > 0.05 * self.elapsed:
            lines.append(f"The slowest stage is {self.bottleneck}. {ADVICE[self.bottleneck]}")
        return "\n".join(lines)


class StatsRecorder:
    """The running totals. Other threads call `record_load` and `record_work`; the rest is the training thread's."""

    def __init__(self) -> None:
        self.batches = self.samples = 0
        self.startup = self.waited_for_load = 0.0
        self.waited_for = {"gather": 0.0, "collate": 0.0}
        self.device: str | None = None
        self.warnings: deque[str] = deque()  # from loads, and not yet given to the user
        self._elapsed = self._latest = 0.0
        self._work, self._slices = LoadReport(), 0
        self._lock = threading.Lock()

    def begin_pass(self) -> None:
        self._latest = time.perf_counter()

    def record_batch(self, samples: int) -> None:
        now = time.perf_counter()
        self.batches += 1
        self.samples += samples
        self._elapsed += now - self._latest
        self._latest = now

    def record_load(self, report: LoadReport, slices: int) -> None:
        with self._lock:
            self._work.add(replace(report, warnings=[]))
            self._slices += slices
            self.warnings += report.warnings

    def record_work(self, stage: str, seconds: float) -> None:
        with self._lock:
            self._work.seconds[stage] += seconds

    def stats(self, cache_bytes: int, dropped: int) -> Stats:
        decoders: dict[str, list[str]] = {}
        with self._lock:
            busy, slices, cache_hits = dict(self._work.seconds), self._slices, self._work.cache_hits
            for key, decoder in sorted(self._work.decoders):
                decoders.setdefault(key, []).append(decoder)
        queued = busy.pop(QUEUED, 0)
        # A load's stages run back to back on one thread, so the wait for loads is shared out as their time is.
        loading = {stage: spent for stage, spent in busy.items() if stage not in self.waited_for} or {"decode": 1.0}
        # Many fetches run beside a few decodes, so a slice that has to queue shows that decoding is what is behind.
        loading["decode"] = loading.get("decode", 0) + queued
        waited_for = {stage: self.waited_for_load * spent / sum(loading.values()) for stage, spent in loading.items()}
        return Stats(
            batches=self.batches,
            samples=self.samples,
            elapsed=self._elapsed,
            waited=self.waited_for_load + sum(self.waited_for.values()),
            startup=self.startup,
            waited_for={stage: seconds for stage, seconds in (waited_for | self.waited_for).items() if seconds},
            busy=busy,
            shards=slices - cache_hits,
            cache_hits=cache_hits,
            cache_bytes=cache_bytes,
            device=self.device,
            decoders=decoders,
            dropped=dropped,
        )
