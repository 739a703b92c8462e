"""`gpuload inspect`: shows what a loader will make of a data set."""

import argparse
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuload.checks import format_bytes
from gpuload.cli import source, terminal
from gpuload.cli.mixing import sorted_columns
from gpuload.columns.casts import FLOATS
from gpuload.columns.layout import Layout
from gpuload.columns.outputs import DenseOutput, ListOutput, ObjectOutput, Output
from gpuload.columns.resolve import resolve
from gpuload.dataset.dataset import Dataset
from gpuload.dataset.index import ShardIndex
from gpuload.errors import quoted_list
from gpuload.loader.auto_window import UnmixedLabel
from gpuload.loader.loader import Loader
from gpuload.loader.options import window_of
from gpuload.pipeline.budget import WINDOWS_HELD
from gpuload.plan.order import EpochOrder

_ENOUGH_SHARDS = 32  # A window needs this many shards to mix sorted data.
_SMALL_SHARD_BYTES, _MANY_SHARDS = 128 << 10, 1000  # Small row groups get a warning only if there are many.
_MANY_OUTPUTS = 100
_SHOWN_COLUMNS = 40


def run(args: argparse.Namespace) -> None:
    data = source.open_dataset(args, args.index)
    index, names = data._index, source.column_names(data, args.columns)
    layout = resolve(names, index.info, 0)
    counts = index.counts[index.counts > 0] if len(data) else np.zeros(1, int)
    window_of("--shuffle-window", args.shuffle_window)  # so that a mistake is reported under this name
    window_report, label = _shuffle(data, names, args.shuffle_window)
    window = window_report["rows"]
    report: dict[str, Any] = {
        "rows": len(data),
        "files": len(index.files),
        "stored_bytes": sum(file.size for file in index.files),
        "table_version": data.version,
        "row_groups": {
            "count": index.size.shards,
            "least_rows": int(counts.min()),
            "median_rows": int(np.median(counts)),
            "most_rows": int(counts.max()),
            "most_decoded_bytes": int(counts.max()) * index.decoded_bytes // max(1, len(data)),
        },
        "window": window_report,
        "memory_bytes": int(min(len(data), WINDOWS_HELD * window) * layout.block_bytes),
        "least_memory_bytes": int(window * layout.block_bytes),
        "columns": [_column(output, index) for output in layout.outputs],
    }
    report["warnings"] = list(_warnings(report, index, layout, names, label))
    terminal.show_report(report, args.json, lambda: _show_text(report, all_columns=bool(args.columns)))


def _shuffle(data: Dataset, names: list[str], option: int | str) -> tuple[dict[str, Any], UnmixedLabel | None]:
    """Ask a shuffling loader of one rank for its window, and for any label that would make it refuse to start."""
    if not len(data):
        return {"shuffle_window": 0, "rows": 0, "count": 0, "row_groups": 0.0, "grown_for": []}, None
    factory = Loader(data, 1, columns=names, fill=0, shuffle=True, shuffle_window=option, rank=0, world_size=1)._factory
    orders = factory.fresh_orders(world_size=1)
    # A window holds whole row groups, and all are about as large. So they may hold much less than they could.
    span_offsets = EpochOrder(data._index.counts, orders.first, epoch=0).lane(0).span_offsets
    count = len(span_offsets) - 1
    window = {
        "shuffle_window": orders.first.window,
        "rows": min(len(data), orders.first.window),
        "count": count,
        "row_groups": round(data._index.size.shards / count, 1),
        "grown_for": factory.auto_window.grown_for if option == "auto" else [],
    }
    return window, factory.unmixed_label(orders)


def _column(output: Output, index: ShardIndex) -> dict[str, Any]:
    path, kind = output.key, index.view.types[output.key[0]]
    for name in path[1:]:
        kind = getattr(kind, "storage_type", kind).field(name).type
    if isinstance(output, DenseOutput):
        becomes = f"{output.dtype} [{', '.join(['B', *map(str, output.shape)])}]"
    elif isinstance(output, ListOutput):
        becomes = f"RaggedBatch of {output.dtype}, {index.info.values[path]:.3g} a row"
    else:
        assert isinstance(output, ObjectOutput)
        becomes = {"text": "list of str", "bytes": "sequence of bytes", "other": "list of Python values"}[
            output.value_type
        ]
    needs_fill = isinstance(output, DenseOutput) and output.dtype not in FLOATS and path in index.info.nulls
    return {
        "name": ".".join(path),
        "type": "Spark ML vector" if path in index.info.vectors else str(kind),
        "becomes": becomes,
        "bytes_per_row": round(index.info.bytes[path], 1),
        "needs_fill": needs_fill,
    }


def _warning(kind: str, message: str, columns: Sequence[str] = ()) -> dict[str, Any]:
    return {"kind": kind, "message": message, "columns": list(columns)}


def _warnings(
    report: dict[str, Any], index: ShardIndex, layout: Layout, names: list[str], label: UnmixedLabel | None
) -> Iterator[dict[str, Any]]:
    groups, window, rows = report["row_groups"], report["window"], report["rows"]
    if not rows:
        yield _warning("empty", "There are no rows, so a loader will refuse to start.")
        return
    if unfilled := [column["name"] for column in report["columns"] if column["needs_fill"]]:
        yield _warning(
            "nulls",
            f"There are nulls in {quoted_list(unfilled)}, and their types have no value for them. Give the Loader a "
            "fill=, or use Column(name, fill=...) or Column(name, mask=True).",
            unfilled,
        )
    if groups["most_rows"] > window["rows"]:
        yield _warning(
            "large row groups",
            f"A row group of {groups['most_rows']:,} rows exceeds the window, so it is shuffled one slice at a time. "
            f"Pass shuffle_window={groups['most_rows']}, or write smaller row groups.",
        )
    if label:
        yield _warning(
            "unmixed label", f"A loader with shuffle=True will refuse to start. {label.message}", [label.column]
        )
    mixes_few_shards = not label and window["count"] > 1 and window["row_groups"] < _ENOUGH_SHARDS
    if mixes_few_shards and (sorted_by := [name for name in sorted_columns(index) if name in names]):
        windows = max(1, groups["count"] // _ENOUGH_SHARDS)
        better_window = min(rows, -(-rows // windows) + groups["most_rows"])
        memory = format_bytes(min(rows, WINDOWS_HELD * better_window) * layout.block_bytes)
        yield _warning(
            "sorted",
            f"The data is sorted by {quoted_list(sorted_by)}, and a batch draws on only {window['row_groups']:g} row "
            f"groups. If that matters, pass shuffle_window={better_window}, which takes {memory}; or shuffle the "
            "rows once, with gpuload prepare --shuffle.",
            sorted_by,
        )
    if groups["count"] > _MANY_SHARDS and index.decoded_bytes < _SMALL_SHARD_BYTES * groups["count"]:
        size = format_bytes(index.decoded_bytes / groups["count"])
        yield _warning("small row groups", f"Row groups average {size}, so reading is slow. Write them near 30MB.")
    if len(layout.outputs) > _MANY_OUTPUTS:
        yield _warning(
            "many columns",
            f"Each of the {len(layout.outputs)} columns costs time in every batch. Join them with Stack, which is "
            "several times as fast.",
        )


def _show_text(report: dict[str, Any], all_columns: bool) -> None:
    groups, window, columns = report["row_groups"], report["window"], report["columns"]
    version = "" if report["table_version"] is None else f", table version {report['table_version']}"
    sizes = f"{groups['least_rows']:,} to {groups['most_rows']:,} rows (median {groups['median_rows']:,})"
    mixes = "all the data"
    if window["count"] > 1:
        mixes = f"an epoch has {window['count']:,} windows, which average {window['row_groups']:g} row groups"
    if window["grown_for"]:
        mixes += f"; it has grown, since the rows are clustered by {quoted_list(window['grown_for'])}"
    memory, least = format_bytes(report["memory_bytes"]), format_bytes(report["least_memory_bytes"])
    terminal.show_facts(
        [
            ("rows", f"{report['rows']:,}"),
            ("files", f"{report['files']:,}, {format_bytes(report['stored_bytes'])}{version}"),
            (
                "row groups",
                f"{groups['count']:,}, of {sizes}; up to {format_bytes(groups['most_decoded_bytes'])} decoded",
            ),
            ("window", f"{terminal.format_count(window['rows'], 'row')}: {mixes}"),
            ("memory", f"{memory} of blocks on each rank; memory_limit can lower that to {least}"),
        ]
    )
    print()
    shown = columns if all_columns else columns[:_SHOWN_COLUMNS]
    rows = ([column["name"], column["type"], column["becomes"], f"{column['bytes_per_row']:g}"] for column in shown)
    terminal.show_table([["column", "type", "in a batch", "bytes a row"], *rows])
    if len(shown) < len(columns):
        print(f"... and {len(columns) - len(shown):,} more; --columns '*' shows them all.")
    for warning in report["warnings"]:
        # Further lines, such as a command to copy, are not wrapped.
        text, *lines = warning["message"].split("\n")
        print("\n" + textwrap.fill(f"Warning: {terminal.escape(text)}", 110, subsequent_indent="  "))
        for line in lines:
            print(f"  {terminal.escape(line)}")
