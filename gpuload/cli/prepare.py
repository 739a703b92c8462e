"""`gpuload prepare`: rewrite a data set, shuffled, sorted or transformed."""

import argparse
from contextlib import ExitStack

from gpuload.checks import format_bytes
from gpuload.cli import source, terminal
from gpuload.preparing.prepare import prepare


def run(args: argparse.Namespace) -> None:
    transform = args.transform and source.load_function("--transform", args.transform)
    with ExitStack() as stack:
        client = None
        if args.scheduler:
            from gpuload.cluster.executors import connect

            client = stack.enter_context(connect(args.scheduler))
        data = source.open_dataset(args, args.index)
        prepared = prepare(
            data,
            args.target,
            transform=transform,
            shuffle=args.shuffle,
            seed=args.seed,
            sort_by=args.sort_by,
            workers=args.workers,
            client=client,
            storage_options=source.storage_options(args),
            progress=False if args.quiet else None,
        )
    index = prepared._index
    report = {
        "path": prepared.files[0].rpartition("/")[0],
        "source_rows": len(data),
        "rows": len(prepared),
        "files": len(index.files),
        "row_groups": index.size.shards,
        "bytes": sum(file.size for file in index.files),
    }
    facts = [
        ("prepared", report["path"]),
        ("rows", f"{len(prepared):,}" + ("" if len(prepared) == len(data) else f", from {len(data):,}")),
        ("files", f"{len(index.files):,}, {format_bytes(sum(file.size for file in index.files))}"),
        ("row groups", f"{index.size.shards:,}"),
    ]
    terminal.show_report(report, args.json, lambda: terminal.show_facts(facts))
