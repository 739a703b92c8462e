"""Run the workloads through gpuload and the peers that are installed. Exits 1 if gpuload fails or misses its target."""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
import warnings
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import workloads
from benchmarks.peers import show
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.process import ROOT, Process
from benchmarks.peers.race import Result, race


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    parser.add_argument("--data", type=Path, default=Path("data"), help="where the workloads (1.9 GB) are kept")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--patience", type=float, default=120, help="seconds for an epoch, before it has failed")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for peers.json, .md, .svg and .log")
    args = parser.parse_args()

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing here writes to one
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: workloads.THREADS])
    pythons = {}
    for name in args.contenders:
        python = ROOT / CONTENDERS[name].environment / "bin/python"
        if python.exists() or CONTENDERS[name].package in ("gpuload", "pyarrow"):
            pythons[name] = python if python.exists() else Path(sys.executable)
        else:
            print(f"{name} is left out. For it, run: make {CONTENDERS[name].environment}/ready")
    args.out.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    with open(args.out / "peers.log", "w") as log:
        for name in args.workloads:
            folder = workloads.write(name, args.data.resolve())
            with ExitStack() as stack:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder.parent)))
                processes = {
                    own: stack.enter_context(closing(Process(python, own, scratch, log, args.patience)))
                    for own, python in pythons.items()
                }
                found = race(name, folder, scratch, processes, args.repeats)
            print(show.table(found), *show.figures(found), "", sep="\n", flush=True)
            results += found
            (args.out / "peers.json").write_text(json.dumps(list(map(dataclasses.asdict, results)), indent=1))
    (args.out / "peers.md").write_text(show.table(results) + "\n")
    try:
        show.chart(results, args.out / "peers.svg")
    except ImportError:
        print("There is no chart, since matplotlib is not installed.")
    failed = any(own.failure for own in results if show.is_ours(own))
    return failed or any(figure.missed for figure in show.figures(results))


raise SystemExit(main())
