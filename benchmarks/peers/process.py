"""Starts a contender's runner, puts questions to it, and watches its memory."""

import json
import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

ROOT = Path(__file__).parents[2]
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "none",
    "AWS_SECRET_ACCESS_KEY": "none",
    "AWS_DEFAULT_REGION": "us-east-1",
}


class Failure(Exception):
    """Why a contender has no figures."""


class Process:
    def __init__(self, python: Path, contender: str, scratch: Path, log: IO[str], patience: float) -> None:
        homes = ("HF_HOME", "DATA_OPTIMIZER_CACHE_FOLDER", "DATA_OPTIMIZER_DATA_CACHE_FOLDER")
        self._patience, self.peak = patience, 0
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.peers.runner", contender],
            cwd=ROOT,
            env=os.environ | _OFFLINE | {name: str(scratch / name) for name in homes},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # so that its workers can be ended with it
        )

    def ask(self, *question: object, watch: bool = False) -> Any:
        """With `watch`, `peak` follows its memory. That takes time from it, so timed runs are not watched."""
        asked, answers, deadline = self._process.stdin, self._process.stdout, time.monotonic() + self._patience
        assert asked is not None
        assert answers is not None
        print(json.dumps(question), file=asked, flush=True)
        while not select.select([answers], [], [], 0.05 if watch else 1)[0]:
            if time.monotonic() > deadline:
                raise Failure(f"over the limit of {self._patience:g} s")
            self.peak = max(self.peak, self.memory() if watch else 0)
        reply = json.loads(answers.readline() or '{"error": "its process died"}')
        if "error" in reply:
            raise Failure(reply["error"])
        return reply["result"]

    def memory(self) -> int:
        """Bytes, with its workers'. Shared pages count once, and mapped files not at all."""
        total, top = 0, psutil.Process(self._process.pid)
        for process in [top, *top.children(recursive=True)]:
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                total += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
        return 1024 * total

    def close(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
