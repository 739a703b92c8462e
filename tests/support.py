"""Small data sets, and ways to look at batches."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl

ROOT = Path(__file__).parents[1]
PUBLIC = ROOT.parent / "shared/data"
# Seconds after which a process counts as hung; a little less than pytest's limit for a test. It is no measure of speed:
# with no bytecode yet, on a busy machine, a process can take minutes to import Lightning.
HUNG = 540
needs_public = pytest.mark.skipif(not PUBLIC.exists(), reason="the public test files are not beside the checkout")
needs_new_pyarrow = pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 22, reason="this pyarrow cannot do it")


def write_shards(folder, *files):
    """A file for each list of row-group sizes. `id` is a row's number in stored order."""
    folder.mkdir(parents=True, exist_ok=True)
    schema, first = pa.schema({"id": pa.int64()}), 0
    for number, sizes in enumerate(files):
        with pq.ParquetWriter(folder / f"part-{number}.parquet", schema) as writer:
            for size in sizes:
                writer.write_table(pa.table({"id": range(first, first + size)}, schema))
                first += size
    return folder


def write(folder, columns, row_group_size=None, **options):
    table = pa.table(columns)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "data.parquet"
    pq.write_table(table.append_column("id", pa.array(range(len(table)), pa.int64())), path, row_group_size, **options)
    return path


def ids(batches, count=None):
    return [batch["id"].tolist() for batch in itertools.islice(batches, count)]


def flat(lists):
    return [item for items in lists for item in items]


def ranks(source, batch_size, world_size, **options):
    return [gl.Loader(source, batch_size, rank=r, world_size=world_size, **options) for r in range(world_size)]


def global_batches(loaders, count=None):
    """Each step's rows over all ranks. Ranks with unequal steps are an error."""
    return [sorted(flat(step)) for step in zip(*(ids(loader, count) for loader in loaders), strict=True)]


def local_cluster(workers, **options):
    """Dask's own, with nannies, on loopback."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
        **options,
    )


@contextlib.contextmanager
def refused(builtin, match):
    with pytest.raises(gl.Error, match=match) as caught:
        yield caught
    assert isinstance(caught.value, builtin)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)


def alive(pids):
    """A zombie is dead: a container may have no init to collect it."""
    found = []
    for pid in pids:
        try:
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            continue
    return found


def python(script, *args):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]


def run(command, cwd=ROOT, **env):
    done = subprocess.run(command, capture_output=True, text=True, timeout=HUNG, cwd=cwd, env=os.environ | env)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done


# torchrun's store would listen on every interface. It shares one that is already there, and this one is on loopback.
_TORCHRUN = """
    import socket, sys, torch.distributed, torch.distributed.run
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    torch.distributed.run.main([*meeting, *sys.argv[1:]])
"""


def torchrun(processes, *command, **env):
    return run(python(_TORCHRUN, f"--nproc-per-node={processes}", *command), GLOO_SOCKET_IFNAME="lo", **env)


def write_at(path, columns, row_group_size=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size, **options)
    return path


def recipe(page, title):
    """The first block of code under a heading of the manual."""
    text = (ROOT / "docs" / page).read_text()
    return re.search(rf"# {re.escape(title)}\n.*?```py\n(.*?)```", text, re.DOTALL)[1]
