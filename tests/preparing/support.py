"""Ways to look at what prepare wrote, and to kill it."""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.preparing.sizes import SizeLimits
from tests.support import HUNG, ROOT, python

TINY = SizeLimits(task=8000, least_task=2000, row_group=2000, least_block=300, most_merged_runs=4)
USE_TINY_LIMITS = """
from gpuload.preparing import prepare
from tests.preparing.support import TINY
prepare.LIMITS = TINY
"""


def row_groups(data):
    for path in data.files:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield from map(file.read_row_group, range(file.num_row_groups))


def table_of(data):
    """As pyarrow reads it."""
    return pa.concat_tables(row_groups(data))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def receipts(folder):
    """When each finished task wrote its receipt."""
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob("_gpuload_work/*.json")}


def start(script, *args, **options):
    """`script` is code, or the path of a file."""
    command = [sys.executable, script, *map(str, args)] if isinstance(script, Path) else python(script, *args)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.Popen(command, env=environment, text=True, **options)


# It ends the process with SIGKILL once prepare has the results of so many tasks.
KILL_AFTER_TASKS = """
import itertools, os, signal, sys
from gpuload.cluster import executors

KILL_AT, done, real = int(sys.argv.pop(1)), itertools.count(1), executors._run_locally

def run_and_kill(get, tasks, on_result):
    def after_task(name, receipt):
        if next(done) == KILL_AT:
            os.kill(os.getpid(), signal.SIGKILL)
        on_result(name, receipt)

    real(get, tasks, after_task)

executors._run_locally = run_and_kill
"""


def run_until_killed(tasks, script, *args):
    assert start(KILL_AFTER_TASKS + script, tasks, *args).wait(HUNG) == -9
