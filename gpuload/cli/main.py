"""Defines the command line's arguments, and runs the chosen subcommand."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from gpuload.cli import bench, doctor, inspect, precompile, prepare, source, stored
from gpuload.cli.terminal import escape
from gpuload.errors import Error
from gpuload.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuload", description="Parquet to PyTorch tensors, on the GPU or the CPU.")
    parser.add_argument("--version", action="version", version=f"gpuload {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_command in _add_inspect, _add_bench, _add_prepare, _add_index, _add_cache, _add_compile, _add_doctor:
        add_command(commands)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"Warning: {escape(message)}", file=sys.stderr)  # type: ignore[misc,assignment]
            return int(args.run(args) or 0)  # Only `doctor` returns a status.
    except Error as error:
        print(f"gpuload: {escape(error)}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader has gone, as with `| head`. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # This is the shell's status for SIGPIPE, as 130 is for SIGINT.
    except KeyboardInterrupt:
        return 130


def _add_loader_arguments(command: argparse.ArgumentParser) -> None:
    source.add_arguments(command)
    command.add_argument("--index", metavar="FILE", help="use this index file, and write it if it is not there")
    command.add_argument("--columns", nargs="+", metavar="NAME", help="names or globs (default: all)")
    command.add_argument(
        "--shuffle-window",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="auto",
        metavar="SIZE",
        help="rows, or bytes as in 512MB",
    )


def _add_inspect(commands: Any) -> None:
    command = commands.add_parser(
        "inspect",
        help="show what a loader will make of a data set",
        description="Show the rows and row groups, what each column becomes in a batch, and the window and memory "
        "that a loader will use. Warn of nulls that need a fill, and of data that the window will mix badly.",
        epilog="example: gpuload inspect s3://bucket/clicks/ --filter 'day < 23' --columns label 'dense_*'",
    )
    _add_loader_arguments(command)
    command.set_defaults(run=inspect.run)


def _add_bench(commands: Any) -> None:
    command = commands.add_parser(
        "bench",
        help="measure rows a second on a data set, and name the slowest stage",
        description="Run a shuffled epoch with no training step, filling nulls with 0, and report its speed and the "
        "stage that was behind.",
        epilog="example: gpuload bench clicks/ --batch-size 8192 --stack",
    )
    _add_loader_arguments(command)
    bench.add_arguments(command)
    command.add_argument("--batch-size", type=int, default=1024, metavar="N", help="default: %(default)s")
    command.add_argument("--seconds", type=float, default=20, help="stop early after these (default: %(default)s)")
    command.add_argument("--stack", action="store_true", help="deliver the numbers of each type as one Stack")
    command.add_argument("--no-shuffle", action="store_true", help="read in stored order")
    command.add_argument("--workers", type=int, metavar="N", help="threads that decode (default: one a core)")
    command.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    command.add_argument("--decoder", default="auto", choices=("auto", "cudf", "arrow"), help="default: auto")
    command.add_argument("--cache", metavar="FOLDER", help="read and fill this cache")
    command.set_defaults(run=bench.run)


def _add_prepare(commands: Any) -> None:
    command = commands.add_parser(
        "prepare",
        help="rewrite a data set, shuffled, sorted or transformed",
        description="Rewrite a data set of any size as Parquet that loads well. After an interruption, the same "
        "command goes on from the work that had finished.",
        epilog="example: gpuload prepare events/ by_user/ --sort-by user time",
    )
    source.add_arguments(command)
    command.add_argument("target", metavar="TARGET", help="a folder or a URL that is new or empty")
    order = command.add_mutually_exclusive_group()
    order.add_argument("--shuffle", action="store_true", help="put all the rows in a random order")
    order.add_argument("--sort-by", nargs="+", action="extend", metavar="NAME", help="sort by these columns")
    command.add_argument("--seed", type=int, default=0, metavar="N", help="of the shuffle (default: %(default)s)")
    command.add_argument(
        "--transform", metavar="MODULE:NAME", help="a function or a Transform; it may drop or add rows"
    )
    where = command.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="threads or processes (default: one a core)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    command.add_argument("--index", metavar="FILE", help="the source's index file; it is written if it is not there")
    command.add_argument("--quiet", action="store_true", help="show no progress")
    command.set_defaults(run=prepare.run)


def _add_index(commands: Any) -> None:
    command = commands.add_parser(
        "index",
        help="write the file list and counts to an index file",
        description="List the files, read their footers and count the rows that pass the filters, once, so that "
        "Dataset(..., index=FILE) need not. An index that is there keeps its file list, and gains these counts.",
        epilog="example: gpuload index s3://bucket/clicks/ --output clicks.index",
    )
    source.add_arguments(command)
    command.add_argument("-o", "--output", metavar="FILE", help="a path or a URL (default: PATH/_gpuload.index)")
    command.set_defaults(run=stored.run_index)


def _add_cache(commands: Any) -> None:
    command = commands.add_parser(
        "cache",
        help="show or clear a cache folder",
        description="Show what a folder that was given as cache= holds. Clearing deletes only gpuload's own files, "
        "and is safe while loaders run.",
    )
    command.add_argument("folder", metavar="FOLDER", help="the one that a Loader got as cache=")
    command.add_argument("--clear", action="store_true", help="delete its entries")
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    command.set_defaults(run=stored.run_cache)


def _add_compile(commands: Any) -> None:
    command = commands.add_parser(
        "compile",
        help="compile the CPU's kernels now, as when you build an image",
        description="Compile the CPU's kernels for the usual types, and leave them in numba's cache, so that a first "
        "loader starts at once. NUMBA_CACHE_DIR says where that is, and NUMBA_CPU_NAME which processors it serves.",
    )
    command.set_defaults(run=precompile.run)


def _add_doctor(commands: Any) -> None:
    command = commands.add_parser(
        "doctor",
        help="show what is installed and which path a loader takes, and test the GPU",
        description="Show versions, devices and the path that a loader takes. On a GPU, also compare every kernel, "
        "type and decoder with the CPU's results bit for bit, and test the hand-over between streams. Exits 1 if a "
        "check fails. Put the output in bug reports.",
    )
    command.add_argument("--require-gpu", action="store_true", help="exit 1 if there is no GPU")
    command.add_argument("--device", default="auto", help="the GPU to test, such as cuda:1 (default: the first)")
    command.add_argument("--only", default="", metavar="TEXT", help="run only the checks whose names contain this")
    command.set_defaults(run=doctor.run)
