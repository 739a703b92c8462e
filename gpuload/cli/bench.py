"""`gpuload bench`: measures a loader's speed on the user's own data."""

import argparse
import dataclasses
import functools
import math
import time
from collections import defaultdict
from typing import Any

import torch

from gpuload.checks import format_bytes
from gpuload.cli import source, terminal
from gpuload.columns.outputs import DenseOutput
from gpuload.columns.resolve import resolve
from gpuload.columns.specs import Stack
from gpuload.dataset.dataset import Dataset
from gpuload.errors import OptionError
from gpuload.loader.loader import Loader
from gpuload.pipeline.stats import ADVICE
from gpuload.samples.kind import SampleSource
from gpuload.samples.mix import Mix
from gpuload.samples.packed import Packed
from gpuload.samples.windows import Windows


def add_arguments(command: argparse.ArgumentParser) -> None:
    """Define the options that say what a sample is."""
    command.add_argument(
        "--transform", metavar="MODULE:NAME", help="map this function or Transform, as in my_file:tokenise"
    )
    command.add_argument("--packed", metavar="COLUMN", help="pack this column's tokens into sequences of --length")
    command.add_argument("--windows", action="store_true", help="take sliding windows of --length rows")
    command.add_argument("--length", type=int, metavar="N", help="of a sequence or a sliding window")
    command.add_argument("--stride", type=int, metavar="N", help="rows between sliding windows (default: 1)")
    command.add_argument("--by", nargs="+", metavar="NAME", help="the columns that tell series apart")
    command.add_argument("--time", metavar="NAME", help="the column by which each series is sorted")
    command.add_argument(
        "--mix", nargs="+", type=float, metavar="WEIGHT", help="mix the paths as sources, with a weight for each"
    )


def run(args: argparse.Namespace) -> None:
    if not args.seconds > 0:
        raise OptionError(f"--seconds must be above 0; got {args.seconds}.")
    _check_sample_options(args)
    datasets = _open_datasets(args)
    start = time.perf_counter()
    data = _samples(args, datasets)
    counting_seconds = time.perf_counter() - start
    make_loader = functools.partial(
        Loader,
        data,
        args.batch_size,
        columns=None if args.packed else _columns(args, datasets[0]),
        fill=0,
        shuffle=not args.no_shuffle,
        shuffle_window=args.shuffle_window,
        steps=math.inf,
        rank=0,
        world_size=1,
        device=args.device,
        decoder=args.decoder,
        workers=args.workers,
        cache=args.cache,
    )
    # A loader refuses to train on a badly mixed label, but its speed is worth knowing all the same.
    window = make_loader().state_dict()["window"]
    make_loader = functools.partial(make_loader, shuffle_window=window)
    start = time.perf_counter()
    with make_loader() as loader:  # This first loader compiles the kernels, so that the second does not measure that.
        next(iter(loader))
    first_batch_seconds = time.perf_counter() - start

    unit = "sequences" if args.packed else "windows" if args.windows else "rows"
    with make_loader() as loader, terminal.progress_bar(None, len(data), "epoch", f" {unit}") as progress:
        start, rows = time.perf_counter(), 0
        for _ in loader:
            batch_rows = min(args.batch_size, len(data) - rows)
            progress.update(batch_rows)
            # We stop after one epoch at most, since data that fits in memory is decoded only once.
            if (rows := rows + batch_rows) == len(data) or time.perf_counter() - start > args.seconds:
                break
        if (stats := loader.stats()).device != "cpu":
            torch.cuda.synchronize(stats.device)
        seconds = time.perf_counter() - start

    layout = loader._factory.sources.layout
    report: dict[str, Any] = {
        "unit": unit,  # what the next keys call rows
        "rows": rows,
        "seconds": seconds,
        "rows_per_second": rows / seconds,
        "bytes_per_second": rows * (layout.block_bytes if unit == "rows" else layout.batch_bytes) / seconds,
        "counting_seconds": counting_seconds,
        "first_batch_seconds": first_batch_seconds,
        "slowest_stage": stats.bottleneck,
        "stats": dataclasses.asdict(stats),
    }
    extent = "a whole epoch" if rows == len(data) else f"{rows / len(data):.1%} of an epoch"
    facts = [
        ("speed", f"{rows / seconds:,.0f} {unit}/s, {format_bytes(report['bytes_per_second'])}/s on {stats.device}"),
        ("measured", f"{rows:,} {unit} in {seconds:.2f} s: {extent}, in batches of {args.batch_size:,}"),
        ("counting", None if unit == "rows" else f"{counting_seconds:.2f} s, to find the {unit}"),
        ("first batch", f"{first_batch_seconds:.2f} s, with any compiling"),
        ("busy", ", ".join(f"{stage} {spent:.2f} s" for stage, spent in stats.busy.items())),
        ("slowest stage", f"{stats.bottleneck}. {ADVICE[stats.bottleneck]}" if stats.bottleneck else None),
    ]
    terminal.show_report(report, args.json, lambda: terminal.show_facts(facts))


def _check_sample_options(args: argparse.Namespace) -> None:
    if args.packed and args.windows:
        raise OptionError("--packed and --windows are two kinds of sample. Pass only one.")
    if bool(args.packed or args.windows) != (args.length is not None):
        raise OptionError("--packed and --windows need a --length, and nothing else takes one.")
    if not args.windows and (args.stride is not None or args.by or args.time):
        raise OptionError("--stride, --by and --time describe sliding windows. Pass --windows too.")
    if args.packed and (args.columns or args.stack):
        raise OptionError("--packed delivers only its own column. Leave out --columns and --stack.")
    if args.mix and not len(args.mix) == len(args.path) == len(set(args.path)):
        raise OptionError(f"--mix takes a weight for each of several distinct paths; got {args.mix} for {args.path}.")
    if args.mix and args.index:
        raise OptionError("--index belongs to one data set, so it cannot go with --mix.")


def _open_datasets(args: argparse.Namespace) -> list[Dataset]:
    """Open the one data set, or each source of a mixture."""
    transform = args.transform and source.load_function("--transform", args.transform)
    path_lists = [[path] for path in args.path] if args.mix else [args.path]
    datasets = [source.open_dataset(args, args.index, paths) for paths in path_lists]
    return [dataset.map(transform) for dataset in datasets] if transform else datasets


def _samples(args: argparse.Namespace, datasets: list[Dataset]) -> Dataset | SampleSource | Mix:
    def samples_in(dataset: Dataset) -> Dataset | SampleSource:
        if args.packed:
            return Packed(dataset, args.packed, args.length)
        if args.windows:
            return Windows(dataset, args.length, 1 if args.stride is None else args.stride, by=args.by, time=args.time)
        return dataset

    if not args.mix:
        return samples_in(datasets[0])
    pairs = zip(map(samples_in, datasets), args.mix, strict=True)
    return Mix(dict(zip(args.path, pairs, strict=True)))


def _columns(args: argparse.Namespace, data: Dataset) -> list[str] | dict[str, Any]:
    names = source.column_names(data, args.columns)
    return _stack_by_dtype(data, names) if args.stack else names


def _stack_by_dtype(data: Dataset, names: list[str]) -> dict[str, Any]:
    """Return a `columns` argument with one Stack for the dense columns of each dtype, and the others by name."""
    by_dtype, others = defaultdict(list), set()
    for output in resolve(names, data._table.info, 0).outputs:
        if isinstance(output, DenseOutput) and len(output.key) == 1:
            by_dtype[output.dtype].append(output.key[0])
        else:
            others.add(output.key[0])
    stacks = {f"all {dtype}": Stack(columns) for dtype, columns in by_dtype.items()}
    return stacks | {name: name for name in names if name in others}
