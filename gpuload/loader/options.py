"""Checking a loader's options."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gpuload import checks
from gpuload.device.choose import device_name
from gpuload.errors import OptionError, OptionTypeError, did_you_mean
from gpuload.loader import torch_workers
from gpuload.plan.order import MAX_LANES
from gpuload.plan.sizing import Bytes, OrderOptions
from gpuload.transform.spec import BoundTransform, Transform, check_transform

# What users of torch's DataLoader and Petastorm are likely to pass.
_HINTS_FOR_OTHER_OPTIONS = {
    "num_workers": "Use workers=, which counts threads.",
    "collate_fn": "Use collate=, which is given the whole batch as a dict of columns.",
    "pin_memory": "Batches arrive on device= already.",
    "num_epochs": "Loop over the loader once for each epoch, or pass steps=.",
    "sampler": "The loader shards and shuffles by itself: see shuffle=, rank= and world_size=.",
    **{
        name: f"Pass Dataset(source, {name}=...) as the source."
        for name in ("split", "exclude", "filters", "partition_types", "storage_options", "filesystem", "index")
    },
}
_MEMORY_CACHES = ("device", "host")
_LIKELY_CACHE_MISTAKES = (
    "",
    "gpu",
    "cuda",
    "cpu",
    "ram",
    "memory",
    "disk",
    "auto",
    "none",
    "true",
    "false",
    "null",
    "local-disk",
)


@dataclass(frozen=True)
class Options:
    batch_size: int | None  # None if each sample is a batch
    order: OrderOptions
    rank: int | None
    world_size: int | None
    drop_last: bool
    pad_last: bool
    steps: float | None
    device: str
    decoder: str
    workers: int | None
    memory_limit: int | None
    cache: str | None  # "device", "host" or an absolute path
    cache_limit: int | None
    transform: Transform | None
    collate: Callable[[Any], Any] | None
    is_fed: bool  # whether Dask workers decode
    shards_workers: bool  # whether it was made in a DataLoader's worker, with a rank that counts that worker

    @property
    def caches_in_folder(self) -> bool:
        return self.cache not in (None, *_MEMORY_CACHES)

    def check_batch_size(self, samples_are_batches: bool) -> None:
        if samples_are_batches and self.batch_size is not None:
            raise OptionError(
                f"Buckets are whole batches, whose sizes follow from max_tokens. Pass batch_size=None in place of "
                f"{self.batch_size}; to limit a batch's rows, give Buckets a max_rows=."
            )
        if not samples_are_batches and self.batch_size is None:
            raise OptionTypeError("The loader needs a batch_size, such as Loader(source, 64). Only Buckets have none.")

    @classmethod
    def check(cls, **arguments: Any) -> "Options":
        def optional(name: str, check: Any, *args: Any) -> Any:
            return None if arguments[name] is None else check(name, arguments[name], *args)

        options = cls(
            batch_size=optional("batch_size", checks.check_int, 1, 1 << 40),
            order=OrderOptions(
                shuffle=optional("shuffle", checks.check_choice, (True, False, "local")),
                seed=optional("seed", checks.check_int, None),
                lanes=optional("lanes", checks.check_int, 1, MAX_LANES),
                window=optional("shuffle_window", window_of),
            ),
            rank=(rank := optional("rank", checks.check_int)),
            world_size=(world_size := optional("world_size", checks.check_int, 1, MAX_LANES)),
            drop_last=checks.check_bool("drop_last", arguments["drop_last"]),
            pad_last=checks.check_bool("pad_last", arguments["pad_last"]),
            steps=optional("steps", _check_steps),
            device=device_name(arguments["device"]),
            decoder=checks.check_choice("decoder", arguments["decoder"], ("auto", "cudf", "arrow")),
            workers=optional("workers", checks.check_int, 1),
            memory_limit=optional("memory_limit", checks.check_byte_size),
            cache=optional("cache", _check_cache),
            cache_limit=optional("cache_limit", checks.check_byte_size),
            transform=None if arguments["transform"] is None else check_transform(arguments["transform"]),
            collate=optional("collate", _check_collate),
            is_fed=arguments["client"] is not None,
            shards_workers=torch_workers.is_a_workers_rank(rank, world_size),
        )
        if options.drop_last and options.pad_last:
            raise OptionError("drop_last and pad_last both say what to do with a short last step. Pass only one.")
        if options.cache_limit and not options.cache:
            raise OptionError(
                "cache_limit is the size of a cache, and there is none. Pass cache='device', 'host' or a folder too."
            )
        if options.world_size and (options.rank or 0) >= options.world_size:
            raise OptionError(f"rank={options.rank} must be below world_size={options.world_size}: ranks count from 0.")
        if options.decoder == "cudf" and options.device == "cpu" and not options.is_fed:
            raise OptionError("decoder='cudf' decodes on this rank's GPU, so it cannot go with device='cpu'. Pass one.")
        return options

    def check_can_run(self, transform: BoundTransform) -> None:
        if self.decoder == "cudf" and transform.format != "cudf":
            raise OptionError(
                "transform runs on the host, so it cannot go with decoder='cudf'. Pass one, or a Transform with "
                "format='cudf'."
            )
        if transform.format == "cudf" and self.device == "cpu" and not self.is_fed:
            raise OptionError("A Transform with format='cudf' runs on this rank's GPU, so device cannot be 'cpu'.")
        if not transform.is_versioned and self.caches_in_folder:
            raise OptionError(
                "A folder cache outlives this program, and cannot see every change to what transform uses, such as a "
                "model or a library. Pass transform=Transform(fn, version=1), or for a data set map(fn, version=1), "
                "and change the version along with those."
            )


def refuse_unknown(unknown: Iterable[str], known: Iterable[str]) -> None:
    for name in unknown:
        hint = f" {_HINTS_FOR_OTHER_OPTIONS[name]}" if name in _HINTS_FOR_OTHER_OPTIONS else did_you_mean(name, known)
        raise OptionTypeError(f"Loader has no option {name!r}.{hint or ' See help(gpuload.Loader).'}")


def _check_collate(name: str, value: object) -> object:
    if not callable(value):
        raise OptionTypeError(f"{name} must be a function of a batch; got {value!r}.")
    return value


def _check_cache(name: str, value: object) -> str:
    if isinstance(value, str) and value in _MEMORY_CACHES:
        return value
    wanted = f"{name} must be 'device', 'host' or a local folder"
    if not isinstance(value, str | os.PathLike):
        raise OptionTypeError(f"{wanted}; got {value!r}.")
    if "://" in (path := os.fsdecode(value)):
        raise OptionError(f"{wanted}; got a URL.")
    hint = "" if os.sep in path or not isinstance(value, str) else did_you_mean(path, _MEMORY_CACHES)
    if hint or (isinstance(value, str) and path.lower() in _LIKELY_CACHE_MISTAKES):
        raise OptionError(f"{wanted}; got {value!r}.{hint} For a folder of that name, write {'./' + path!r}.")
    if os.path.isfile(path := os.path.abspath(os.path.expanduser(path))):
        raise OptionError(f"{wanted}, but {path!r} is a file.")
    return path


def window_of(name: str, value: object) -> int | None:
    if isinstance(value, str):
        return None if value == "auto" else Bytes(checks.check_byte_size(name, value))
    return checks.check_int(name, value, 1)


def _check_steps(name: str, value: object) -> float:
    return math.inf if isinstance(value, float) and value == math.inf else checks.check_int(name, value, 1)
