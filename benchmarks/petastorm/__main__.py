"""Compare rows, types, shapes and speed with Petastorm 0.13.1. Exits 1 at a difference or a miss that is not meant."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks import throughput, workloads
from benchmarks.petastorm import programs
from benchmarks.report import Figure

ROOT = Path(__file__).parents[2]
# Each program that is meant to differ, and the words by which docs/petastorm.md says so.
MEANT = {
    "several passes": "Each `for` loop",
    "reset in mid-epoch": "`reset()` in mid-epoch",
    "a partition key in a batch": "A partition key in a batch",
    "a built-in predicate on batches": "Built-in predicates",
    "strings in a loader": "Strings, dates",
    "unequal lists": "Lists of unequal lengths",
    "other types": "fixed-size lists, structs",
    "TensorFlow on the times of rows": "The dates and times of rows",
    "null strings": "A null string",
    "large integers beside nulls": "Integers beyond 2**53",
}
SECONDS = 15  # of an epoch, at most


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.petastorm", description=__doc__)
    parser.add_argument("python", help="of an environment that has Petastorm")
    parser.add_argument("--only", choices=("results", "speed"))
    parser.add_argument("--data", type=Path, default=Path("data"), help="where the workloads are kept")
    parser.add_argument("--workloads", nargs="+", choices=("clicks", "wide"), default=["clicks", "wide"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    pythons = {"gpuload.petastorm": sys.executable, "petastorm": args.python}
    failed = args.only != "speed" and not _results_agree(pythons)
    for figure in _speeds(pythons, args.workloads, args.data.resolve(), args.repeats) if args.only != "results" else ():
        print(figure, flush=True)
        failed |= figure.missed
    return failed


def _call(python: str, *arguments: object) -> str:
    command = [python, "-m", "benchmarks.petastorm.programs", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def _results_agree(pythons: dict[str, str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        programs.write_plain(Path(folder))
        for action in "write", "run":
            for package, python in pythons.items():
                _call(python, package, action, folder)
        ours, theirs = (json.loads(Path(folder, f"{package}.json").read_text()) for package in pythons)
    page, wrong = (ROOT / "docs/petastorm.md").read_text(), 0
    for name in ours:
        same, meant = _agree(ours[name], theirs[name]), MEANT.get(name)
        if same == bool(meant) or (meant and meant not in page):
            wrong += 1
            print(f"{name}: {'is meant to differ, and as the docs say' if meant else 'DIFFERS'}")
            print(*(f"  {json.dumps(own)[:400]}" for own in _difference(ours[name], theirs[name])), sep="\n")
        elif _raises(ours[name]):
            print(f"{name}: {'both raise' if same else 'raises'} {ours[name]['raises'][-1]}")
    print(f"Of {len(ours)} programs, {len(MEANT)} are meant to differ, and {wrong} are not as they are meant to be.")
    return not wrong


def _raises(result: Any) -> bool:
    return isinstance(result, dict) and "raises" in result


def _agree(ours: Any, theirs: Any) -> bool:
    return set(theirs["raises"]) <= set(ours["raises"]) if _raises(ours) and _raises(theirs) else bool(ours == theirs)


def _difference(ours: Any, theirs: Any) -> tuple[Any, Any]:
    """The first, as deep as it lies."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys() and ours != theirs:
        key = next(key for key in ours if ours[key] != theirs[key])
        first, second = _difference(ours[key], theirs[key])
        return {key: first}, {key: second}
    if (
        isinstance(ours, list)
        and isinstance(theirs, list)
        and len(ours) == len(theirs)
        and not isinstance(ours[0], bool)
    ):
        return next(
            (_difference(*pair) for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]), (ours, theirs)
        )
    return ours, theirs


def _head(folder: Path, rows: int) -> Path:
    """The first rows, in 25 row groups.

    Petastorm's make_reader needs minutes for the first row of full-sized ones, and with ten it once gave no row at all.
    """
    (head := folder.with_name(f"{folder.name}-head")).mkdir(exist_ok=True)
    table = pq.ParquetFile(min(folder.glob("*.parquet"))).read_row_group(0)[:rows]
    pq.write_table(table, head / "part-0.parquet", row_group_size=rows // 25)
    return head


def _speeds(pythons: dict[str, str], names: list[str], data: Path, repeats: int) -> Iterator[Figure]:
    """Only the import differs. Each run is a new process, and the two packages take turns."""
    for name in names:
        whole, workload = workloads.write(name, data), workloads.WORKLOADS[name]
        columns = len(pq.read_schema(next(whole.glob("*.parquet"))))
        jobs = {
            "BatchedDataLoader": (whole, "batches", 0, 5),
            "BatchedDataLoader with a shuffling queue": (whole, "batches", workload.rows_per_group, 5),
            "make_reader": (_head(whole, workload.rows_per_group // 10), "rows", 0, 1),
        }
        for label, (folder, loader, capacity, target) in jobs.items():
            rows = sum(pq.read_metadata(path).num_rows for path in folder.glob("*.parquet"))
            runs = []
            for _ in range(repeats):
                arguments = "time", folder, loader, workload.batch_size, capacity, SECONDS
                pair = [
                    json.loads(_call(python, package, *arguments).splitlines()[-1])
                    for package, python in pythons.items()
                ]
                for run in pair:
                    if (run["distinct"], run["columns"]) != (rows if run["whole"] else run["rows"], columns):
                        raise SystemExit(f"{name}: {label} lost rows or columns: {run}")
                runs.append((pair[0]["rate"], pair[1]["rate"]))
            yield throughput.ratio(f"{name}: {label}", runs, target)


raise SystemExit(main())
