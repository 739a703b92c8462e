"""The interface of a decoder.

A decoder says from a file's footer which outputs it cannot decode, and why, and it decodes the others into blocks.
`choose.py` lists the decoders in order of preference, and `chain.py` gives each output to the first that accepts it.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from threading import Semaphore
from typing import NamedTuple, TypeVar

from gpuload.decode.blocks import Block, BlockPart
from gpuload.decode.context import LoadContext
from gpuload.device.base import Device
from gpuload.parquet.footer_cache import FooterCache
from gpuload.parquet.slices import ShardSlice
from gpuload.storage.files import File
from gpuload.threads import ThreadPool

T = TypeVar("T")
R = TypeVar("R")

FETCH_THREADS = 16  # slices of remote files that may be on their way, beside those that are being decoded


class Cause(Enum):
    """Why a decoder leaves an output to the next one."""

    NOT_STORED = auto()  # the column is a partition key, or this file lacks it
    UNSUPPORTED = auto()  # the decoder cannot read this type, codec or size, or would change the values
    HOST_WORK = auto()  # the values need a conversion or a transform that runs on the host
    UNAVAILABLE = auto()  # the decoder cannot run here at all
    OUT_OF_MEMORY = auto()
    FAILED = auto()  # it raised an error, or disagreed with pyarrow


class Fallback(NamedTuple):
    """Code branches on `cause`. The `reason` is for users."""

    cause: Cause
    reason: str

    def led_by(self, words: str) -> "Fallback":
        return self._replace(reason=f"{words} {self.reason}")


class DecoderFailure(Exception):
    """A decoder has failed, and the next one may do its work. Raise it from the error that shows the failure."""

    def __init__(self, fallback: Fallback, warning: str, hint: str = "") -> None:
        """Any `warning` is given if the next decoder succeeds. If it blames the data, `hint` is added to its error."""
        super().__init__(fallback.reason)
        self.fallback, self.warning, self.hint = fallback, warning, hint


@dataclass(frozen=True)
class DecodePlan:
    """What a decoder has learnt from a footer. Slices with equal plans can be decoded together."""

    refused: tuple[tuple[int, Fallback], ...] = ()  # by output number


class DecodeJob(NamedTuple):
    slices: Sequence[ShardSlice]  # in stored order
    blocks: list[list[Block]]  # for each slice
    outputs: tuple[int, ...]


class Decoder(ABC):
    name: str  # as the `decoder` option and `stats()` spell it

    @abstractmethod
    def plan(self, slices: Sequence[ShardSlice], context: LoadContext) -> list[DecodePlan]:
        """Say for each slice which outputs this decoder refuses."""

    @abstractmethod
    def decode(self, job: DecodeJob, plan: DecodePlan, context: LoadContext) -> None:
        """Write the job's outputs into its blocks.

        The last decoder of a chain runs first, and divides each slice into blocks. The others find those blocks in
        the job, and add their outputs to them.
        """

    def decode_head(self, head: ShardSlice, context: LoadContext) -> dict[int, BlockPart]:
        """Decode any outputs of a shard's first few rows that this does faster than pyarrow, which does the rest."""
        return {}


def staged_calls(cudf_calls: int) -> int:
    """Count the calls whose stored bytes may be on the GPU. One more than decode is read, unless memory is short."""
    return cudf_calls + 1 if cudf_calls > 1 else cudf_calls


class DecodeResources:
    """What all the decoders of one pipeline share, across the sources of a Mix."""

    def __init__(self, device: Device, *, cores: int, open_shards: int, cudf_calls: int = 0) -> None:
        """`open_shards` may be read in several slices at a time. Memory allows `cudf_calls` at a time."""
        self.device, self.cores, self.open_shards, self.cudf_calls = device, cores, open_shards, cudf_calls
        self.footers = FooterCache()
        self.core_turns, self.cudf_turns = Semaphore(cores), Semaphore(cudf_calls)
        self.staging_turns = Semaphore(staged_calls(cudf_calls))

    def threads_for(self, file: File) -> int:
        return self.cores + FETCH_THREADS if file.store.remote else self.cores

    def map_slices(self, function: Callable[[T], R], items: Sequence[T], file: File, context: LoadContext) -> list[R]:
        """Do the host's work on each slice of a load. `file` is one of those that it reads.

        Loads are usually small and run side by side, so each takes one thread. Those that are sized for cuDF are too
        few to keep the cores busy, so their slices run side by side instead.
        """
        if not self.cudf_calls or len(items) < 2:
            return list(map(function, items))
        with ThreadPool("gpuload-load", self.threads_for(file), self.device.attach, context.stop) as pool:
            futures = [pool.submit(functools.partial(function, item)) for item in items]
        return [future.result() for future in futures]
