"""Stores with 20 ms added to each request: footers, epochs and bytes.

An S3 server by its URL and through s3fs alone, where client and server take their share of the two cores; and local
files behind the same delay, which shows what latency alone costs.
"""

import contextlib
import http.client
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import s3fs
from fsspec.implementations.local import LocalFileSystem

import gpuload as gl
from benchmarks import jobs
from benchmarks.report import Figure
from benchmarks.throughput import count_rows, epochs, ratio

_DELAY = 0.02
_SMALL_FILES, _SMALL_COLUMNS, _SMALL_ROWS = 2000, 50, 1000

Opener = Callable[[str], gl.Dataset]


class _Delayed(LocalFileSystem):
    def info(self, path: Any, **options: Any) -> Any:
        time.sleep(_DELAY * isinstance(path, str))  # a listing asks about each of its entries too
        return super().info(path, **options)

    def ls(self, path: str, detail: bool = False, **options: Any) -> Any:
        time.sleep(_DELAY)
        return super().ls(path, detail, **options)

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        time.sleep(_DELAY)
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    local, repeats = gl.Dataset(folder), min(repeats, 7)
    small = _small_files(folder.with_name("small")) if name == "clicks" else None
    with _store(folder.parent.parent) as (clients, sent):
        for client, dataset in clients.items():
            data = dataset(f"{folder.parent.name}/{name}")
            with jobs.loader(name, data) as loader:
                jobs.verify(name, local, loader.columns, loader)
            runs = [(epochs(name, data, 2), epochs(name, local, 2)) for _ in range(repeats)]
            first, later = ([(ours[i], theirs[i]) for ours, theirs in runs] for i in range(2))
            yield ratio(f"{name}, {client}: a new loader's epoch over local", first, at_least=0.7)
            yield ratio(f"{name}, {client}: its next epoch over local", later)
            if small:
                yield _footers(client, dataset, f"{folder.parent.name}/small", min(repeats, 5))
        dataset = clients["s3:// URL"]
        if len(local.schema) > 3:
            yield _bytes(f"{name}, every other column", local, dataset(f"{folder.parent.name}/{name}"), 2, sent)
        if small:
            yield _bytes("small files, 2 of 50 columns", small, dataset(f"{folder.parent.name}/small"), 25, sent)


def _footers(client: str, dataset: Opener, path: str, repeats: int) -> Figure:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        if len(dataset(path)) != _SMALL_FILES * _SMALL_ROWS:
            raise SystemExit("The small files' rows were miscounted")
        seconds.append(time.perf_counter() - start)
    detail = f"listing included; from {min(seconds):.2f} to {max(seconds):.2f} s"
    return Figure(f"{_SMALL_FILES:,} footers, {client}", statistics.median(seconds), "s", detail, at_most=5)


def _bytes(label: str, local: gl.Dataset, data: gl.Dataset, step: int, sent: Callable[[], int]) -> Figure:
    """With one window for all the data, so that nothing is read ahead for the next epoch."""
    names, wanted = local.schema.names[::step], 0
    for footer in map(pq.read_metadata, local.files):
        groups = map(footer.row_group, range(footer.num_row_groups))
        wanted += sum(own.column(i).total_compressed_size for own in groups for i in range(0, own.num_columns, step))
    before, start = sent(), time.perf_counter()
    with gl.Loader(data, 4096, columns=names, shuffle=True, shuffle_window=len(data), device="cpu") as loader:
        if count_rows(loader) != len(local):
            raise SystemExit(f"{label}: rows are missing")
    detail = f"of {wanted / 1e6:,.0f} MB, in {time.perf_counter() - start:.1f} s"
    return Figure(f"{label}: bytes fetched over wanted", (sent() - before) / wanted, "", detail, at_most=1.2)


def _small_files(folder: Path) -> gl.Dataset:
    folder.mkdir(exist_ok=True)
    values = np.random.default_rng(0).integers(0, 100, (_SMALL_COLUMNS - 1, _SMALL_ROWS), np.int32)
    for number in range(_SMALL_FILES):
        if not (path := folder / f"part-{number:05}.parquet").exists():
            ids = np.arange(_SMALL_ROWS) + number * _SMALL_ROWS
            pq.write_table(pa.table({"id": ids, **{f"c_{i}": own for i, own in enumerate(values)}}), folder / ".draft")
            (folder / ".draft").rename(path)
    return gl.Dataset(folder)


@contextlib.contextmanager
def _store(root: Path) -> Iterator[tuple[dict[str, Opener], Callable[[], int]]]:
    """The folders in `root` as buckets: a way to open one by each client, and a count of the bytes sent."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    command = [sys.executable, "-m", "benchmarks.s3_server", str(root), str(_DELAY)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        host = f"127.0.0.1:{server.stdout.readline().strip()}"

        def sent() -> int:
            with contextlib.closing(http.client.HTTPConnection(host)) as connection:
                connection.request("GET", "/")
                return int(connection.getresponse().read())

        url, region = f"http://{host}", "us-east-1"
        options = {"endpoint_url": url, "key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": region}}
        plain = s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 128})
        clients: dict[str, Opener] = {
            "delay alone": lambda path: gl.Dataset(root / path, filesystem=_Delayed()),
            "s3:// URL": lambda path: gl.Dataset(f"s3://{path}", storage_options=options),
            "s3fs alone": lambda path: gl.Dataset(path, filesystem=plain),
        }
        yield clients, sent
