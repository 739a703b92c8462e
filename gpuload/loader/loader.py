"""Loader: the public class. It checks what it is given, and leaves the rest to `factory` and `passes`."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import torch

from gpuload import checks
from gpuload.columns.resolve import Columns
from gpuload.dataset.dataset import Dataset
from gpuload.errors import UnsupportedError, quoted_list
from gpuload.loader import ranks
from gpuload.loader.factory import PipelineFactory
from gpuload.loader.options import Options, refuse_unknown
from gpuload.loader.passes import Passes
from gpuload.loader.sources import Sources
from gpuload.loader.states import dump_state, parse_state
from gpuload.pipeline.stats import Stats
from gpuload.samples.kind import SampleSource
from gpuload.samples.mix import Mix
from gpuload.storage.listing import PathLike, Paths
from gpuload.transform.spec import Transform

if TYPE_CHECKING:
    import distributed


class Loader:
    """Batches of Parquet rows as dicts of tensors. Each `for` loop over it takes the next epoch.

    Args:
        source: a `Dataset`, or anything that `Dataset` takes; or other samples, such as a `Packed` or a `Mix`.
        batch_size: samples in a batch on each rank; None for `Buckets`, which are whole batches.
        columns: a list of names, or a dict from output name to a name or a spec. By default, all.
        fill: what nulls become in tensors whose spec does not say. Among ids, only if it is no value's id.
        shuffle: True, False or "local", which keeps each shard in its lane in every epoch. By default False,
            or what a loaded state says.
        seed: by default 0, or what a loaded state says.
        shuffle_window: samples (an int) or decoded bytes ("512MB") mixed at a time in a lane. "auto" grows
            for rows that are clustered by a column, and refuses to start if it cannot mix the classes of a label.
        lanes: by default the world size. Set it to get the same global batches at any world size.
        rank: by default from torch.distributed, else RANK, else 0.
        world_size: by default from torch.distributed, else WORLD_SIZE, else 1.
        drop_last: drop a short last step.
        pad_last: fill a short last step with repeats, whose `Index()` is -1.
        steps: batches in a pass, taken from the endless run of epochs; `math.inf` never ends.
        device: "auto" is the current CUDA device if there is one, else the CPU.
        decoder: "arrow" uses only pyarrow, and "cudf" insists on cuDF.
        workers: threads that decode and gather. By default the rank's share of the cores.
        client: a `distributed.Client` whose workers read the footers and decode instead.
        memory_limit: bytes to hold when reading ahead; on a GPU, of its memory. By default, what is free.
        cache: keep decoded blocks in the memory of the "device" or the "host", or in a folder that jobs may share,
            so that later epochs skip decoding.
        cache_limit: the cache's size, beside `memory_limit`. By default, half of what is free.
        transform: a function or a `Transform` that runs as in `Dataset.map`, after any that the source has. `columns`
            then names the columns that it returns.
        collate: a function from a batch to anything, which is then delivered in its place, with its tensors on
            `device`. It runs ahead on `workers` threads. Give it `Seed()` for randomness that repeats.
    """

    batch_sampler = None  # Lightning's validation loop reads it

    def __init__(
        self,
        source: Dataset | SampleSource | Mix | Paths,
        batch_size: int | None = None,
        *,
        columns: Columns | None = None,
        fill: float | None = None,
        shuffle: bool | Literal["local"] | None = None,
        seed: int | None = None,
        shuffle_window: int | str = "auto",
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        steps: float | None = None,
        device: str | int | torch.device = "auto",
        decoder: Literal["auto", "cudf", "arrow"] = "auto",
        workers: int | None = None,
        client: "distributed.Client | None" = None,
        memory_limit: int | str | None = None,
        cache: PathLike | None = None,
        cache_limit: int | str | None = None,
        transform: Callable[[Any], Any] | Transform | None = None,
        collate: Callable[[dict[str, Any]], Any] | None = None,
        **unknown: NoReturn,
    ) -> None:
        refuse_unknown(unknown, inspect.signature(Loader).parameters)
        options = Options.check(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            shuffle_window=shuffle_window,
            lanes=lanes,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            pad_last=pad_last,
            steps=steps,
            device=device,
            decoder=decoder,
            workers=workers,
            client=client,
            memory_limit=memory_limit,
            cache=cache,
            cache_limit=cache_limit,
            transform=transform,
            collate=collate,
        )
        cluster = None
        if client is not None:
            from gpuload.cluster.connection import Cluster

            cluster = Cluster(client)
        if not isinstance(source, Dataset | SampleSource | Mix):
            source = Dataset(source, client=client)
        self._factory = PipelineFactory(Sources.of(source, columns, fill, options), options, cluster)
        self._factory.stepping(options.world_size or 1)  # refuse now what no launcher could put right
        self._passes = Passes(self._factory)

    @property
    def columns(self) -> dict[str, list[str | tuple[str, ...]]]:
        """For each key of a batch, the columns that it is made from, in order."""
        return self._factory.sources.layout.columns()

    @property
    def epoch(self) -> int:
        """The epoch that is being delivered; between passes, the next one. With `steps` it counts passes."""
        return self._passes.cursor.epoch(self._factory.stepping())

    @property
    def sampler(self) -> "_Sampler":
        """For trainers that call `loader.sampler.set_epoch`."""
        return _Sampler(self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass `epoch` from its start. After a restore, its own epoch keeps the position."""
        self._passes.check_open()
        self._passes.cursor.set_epoch(checks.check_int("epoch", epoch))

    def seek(self, step: int) -> None:
        """Go to `step` steps from the start of the run. This counts as a restore."""
        self._passes.seek(checks.check_int("step", step))

    def state_dict(self, *, rewind: int = 0) -> dict[str, Any]:
        """The position after the last batch delivered, less `rewind` steps. JSON-safe, and equal on all ranks."""
        return dump_state(self._factory, *self._passes.state(checks.check_int("rewind", rewind)))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position.

        World size, batch size, workers and device may all have changed, and so may the weights and sources of a Mix.
        Between two epochs, the data may have gained files.
        """
        self._passes.restore(parse_state(self._factory, state_dict))

    def stats(self) -> Stats:
        """How long training has waited for batches, and for which stage. Print it for a summary."""
        return self._passes.stats()

    def close(self) -> None:
        """Stop the threads and free the memory now, rather than when the loader is dropped."""
        self._passes.close()

    def __enter__(self) -> Self:
        self._passes.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        return self._passes.iterator()

    def __len__(self) -> int:
        """The batches in a whole pass."""
        options = self._factory.options
        if options.steps == math.inf:
            raise UnsupportedError("An endless loader has no len(). Pass steps=n to have passes of n batches.")
        stepping = self._factory.stepping()
        ranks.rank(options.rank, stepping.world_size)
        return int(options.steps or stepping.count())

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> NoReturn:
        raise UnsupportedError(
            "A gpuload.Loader cannot be indexed or wrapped in a DataLoader: it batches, shuffles, shards and "
            "prefetches by itself. Iterate it directly: `for batch in loader`."
        )

    def __repr__(self) -> str:
        sources, size = self._factory.sources, self._factory.options.batch_size
        unit = "samples" if sources.identity.sample_kind else "rows"
        batches = f"{unit} in batches of {size:,}" if size else "batches"
        return f"<Loader: {sources.epoch_samples:,} {batches}, with {quoted_list(self.columns)}>"


@dataclass(frozen=True)
class _Sampler:
    set_epoch: Callable[[int], None]
