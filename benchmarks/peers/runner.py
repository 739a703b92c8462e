"""One contender's process: `python -m benchmarks.peers.runner NAME`. It answers each line of JSON with another."""

import collections
import functools
import importlib
import importlib.metadata
import json
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.contenders import CONTENDERS, Contender
from benchmarks.peers.job import Batch, Job, checksums
from benchmarks.workloads import WORKLOADS


def timed(job: Job, batches: Iterable[Batch], start: float) -> dict[str, Any]:
    ids, first = [], 0.0
    for batch in batches:
        first = first or time.perf_counter() - start
        ids.append(batch["id"].numpy().copy())
    seconds = time.perf_counter() - start
    _check_once(job, np.bincount(np.concatenate(ids, axis=None), minlength=job.rows))
    groups = np.mean([len(np.unique(own // WORKLOADS[job.name].rows_per_group)) for own in ids])
    return {"rate": job.rows / seconds, "first": first, "groups": float(groups)}


def summed(job: Job, batches: Iterable[Batch]) -> dict[str, int]:
    sums, seen = collections.Counter[str](), np.zeros(job.rows, np.uint8)
    for batch in batches:
        sums.update(checksums(batch))
        np.add.at(seen, batch["id"].numpy(), 1)
    _check_once(job, seen)
    return {key: total % 2**64 for key, total in sums.items()}


def _check_once(job: Job, seen: np.ndarray) -> None:
    if (seen != 1).any():
        raise ValueError(f"of {job.rows:,} rows, {(seen == 0).sum():,} are missing and {(seen > 1).sum():,} repeated")


@functools.cache
def _imported(contender: Contender) -> str:
    for module in contender.modules:
        importlib.import_module(module)
    return importlib.metadata.version(contender.package)


def answer(contender: Contender, action: str, name: str, files: list[str], scratch: str) -> Any:
    version, job, start = _imported(contender), Job(name, files, Path(scratch)), time.perf_counter()
    if action == "import":
        return version
    if action == "convert" and contender.convert:
        contender.convert(job)
        return time.perf_counter() - start
    return summed(job, contender.epoch(job)) if action == "check" else timed(job, contender.epoch(job), start)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some contenders print
    for line in sys.stdin:
        try:
            reply = {"result": answer(CONTENDERS[sys.argv[1]], *json.loads(line))}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {str(error).strip()[:200]}"}
        print(json.dumps(reply), file=replies)
