"""Measure gpuload on the reference workloads. Exits 1 if a target is missed."""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import sys
from pathlib import Path

import torch

from benchmarks import (
    accuracy,
    examples,
    filters,
    groups,
    handover,
    memory,
    plans,
    preparing,
    samples,
    sampling,
    startup,
    throughput,
    workloads,
)
from benchmarks.gpu import epochs, stages

CPU_SUITES = {
    "throughput": throughput.measure,
    "cached": throughput.measure_cached,
    "filters": filters.measure,
    "waits": handover.measure_waits,
    "tensors": handover.measure_tensors,
    "folder": throughput.measure_folder,
    "stores": lambda *args: importlib.import_module("benchmarks.stores").measure(*args),  # these need s3fs
    "samples": samples.measure,
    "sampling": sampling.measure,
    "examples": examples.measure,
    "groups": groups.measure,
    "images": lambda *args: importlib.import_module("benchmarks.images").measure(*args),  # and this Pillow
    "memory": memory.measure,
    "startup": startup.measure,
    "accuracy": accuracy.measure,
    "plans": plans.measure,
    "dask": lambda *args: importlib.import_module("benchmarks.feeding").measure(*args),  # the GPU's need no Dask
}
# These take long, and the last three need the packages of the group `peers`, so they run only when they are named.
LONG_SUITES = {
    "prepare": preparing.measure_shuffle,
    "prepare-growth": preparing.measure_growth,
    "prepare-accuracy": preparing.measure_accuracy,
    "prepare-peers": preparing.measure_peers,
    "prepare-text": preparing.measure_tokenising,
    "examples-peers": examples.measure_peers,
}
GPU_SUITES = {"gpu-stages": stages.measure, "gpu-epochs": epochs.measure}
SUITES = CPU_SUITES | LONG_SUITES | GPU_SUITES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(CPU_SUITES))
    parser.add_argument("--workloads", nargs="+", choices=workloads.ALL_WORKLOADS, default=workloads.ALL_WORKLOADS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="where the workloads (2.3 GB) are kept")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()

    if args.json and not os.access(args.json.parent, os.W_OK):
        parser.error(f"cannot write to the folder {str(args.json.parent)!r}; in a container, try --user $(id -u)")
    if on_gpu := GPU_SUITES.keys() & args.suites:
        if on_gpu != set(args.suites):
            parser.error("the CPU's suites are held to two cores, so run the GPU's apart")
        if not torch.cuda.is_available():
            parser.error("these suites need a GPU, and torch sees none")
        print(f"{torch.cuda.get_device_name()}, with {len(os.sched_getaffinity(0))} cores")
    else:  # gpuload also plans and delivers beside its workers; on spare cores that would be an unfair advantage
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: workloads.THREADS])
    versions = {name: str(sys.modules[name].__version__) for name in ("gpuload", "pyarrow", "numba", "numpy", "torch")}
    print(f"Python {platform.python_version()},", ", ".join(map(" ".join, versions.items())))
    jobs = [
        (suite, name, workloads.write(name, args.data.resolve()))
        for suite in args.suites
        for name in args.workloads
        if suite == "throughput" or name in workloads.WORKLOADS
    ]
    figures = []
    for suite, name, folder in jobs:
        for figure in SUITES[suite](name, folder, args.repeats):
            print(figure, flush=True)
            figures.append(figure)
            if args.json:  # as it goes, so that a run that is cut short leaves what it had
                results = {"versions": versions, "figures": list(map(dataclasses.asdict, figures))}
                args.json.write_text(json.dumps(results, indent=1))
    return any(figure.missed for figure in figures)


raise SystemExit(main())
