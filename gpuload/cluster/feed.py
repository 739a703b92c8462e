"""Feeding from Dask, on the rank's side: loads run on the cluster's workers, and their blocks come back."""

import hashlib
import itertools
import os
import socket
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from threading import Event, Lock
from typing import Any

import cachetools
import distributed

from gpuload.cluster import feeder
from gpuload.cluster.connection import MAX_TASKS_IN_FLIGHT, Cluster, TaskResult
from gpuload.decode.context import LoadContext
from gpuload.decode.load import LoadedSlice, LoadRecipe, SampleSlice
from gpuload.transform.pickling import pickle_for_workers

_TASKS_BETWEEN_TRIMS = 1000
_STALL_SECONDS = 25  # just under the time for which Dask tries to connect, before it goes by way of the scheduler
_STALL_WARNING = (
    "Fetching from a Dask worker stalled. If this process cannot reach the workers' own addresses, as through a tunnel "
    "or a published port, make the client with direct_to_workers=False."
)


class FeedLoad:
    """A load that waits for a Dask worker to do the work. Dask does it again if that worker dies."""

    threads = MAX_TASKS_IN_FLIGHT  # the budget usually allows fewer

    def __init__(self, cluster: Cluster, recipes: Sequence[LoadRecipe], decoder: str) -> None:
        self._cluster = cluster
        self._recipe = pickle_for_workers((recipes, decoder))
        self._requester = feeder.Requester(
            uuid.uuid4().hex, hashlib.sha256(self._recipe).digest(), socket.gethostname()
        )
        self._task_group = f"gpuload-load-{self._requester.loader}"
        # Each time that a group runs out of tasks, the scheduler opens a span that it never frees. So one task stays.
        with distributed.span("gpuload") as self._span:
            self._anchor = cluster.client.submit(int, key=(self._task_group, "anchor"))
        self._task_numbers = itertools.count()
        self._has_answer = False
        self._worker_at = cachetools.FIFOCache[object, str](2 * self.threads)  # by where its last load stopped
        self._lock = Lock()

    def __call__(self, slices: Sequence[SampleSlice], context: LoadContext) -> list[LoadedSlice]:
        start = time.perf_counter()
        # The next slice of a large row group goes to the worker that has read this far. Others would start at the top.
        with self._lock:
            worker = self._worker_at.pop(slices[0].position(slices[0].start), None)
        # A recipe may hold a whole tokenizer, so after the first tasks it goes only to workers that ask for it.
        answer = self._run_task(slices, worker, context.stop, with_recipe=not self._has_answer)
        if answer.value is None:
            answer = self._run_task(slices, answer.worker, context.stop, with_recipe=True)
        self._has_answer = True
        with self._lock:
            self._worker_at[slices[-1].position(slices[-1].stop)] = answer.worker

        result: feeder.LoadResult = answer.value
        context.report.add(result.report)
        context.report.seconds["transfer"] += max(0, time.perf_counter() - start - sum(result.report.seconds.values()))
        if answer.fetch_seconds > _STALL_SECONDS:
            context.report.warnings.append(_STALL_WARNING)
        # The worker's copy of each slice has its own file objects, so the results get ours back.
        return [
            loaded._replace(samples=samples, blocks=list(map(context.upload, loaded.blocks)))
            for samples, loaded in zip(slices, result.slices, strict=True)
        ]

    def close(self) -> None:
        """Have the workers drop the recipe, and the footers and readers that go with it."""

        def forget(name: str, loader: str) -> None:  # this is sent by value, so that no worker must import gpuload
            if module := sys.modules.get(name):
                module.forget(loader)

        self._anchor.release()
        self._cluster.run_on_workers(forget, feeder.__name__, self._requester.loader)

    def _trim_span(self) -> None:
        """Clear the span's entry for each task, which would come to a gigabyte in a day of training."""

        def trim(span: str, dask_scheduler: Any) -> None:  # this is sent by value, since the scheduler may lack gpuload
            with suppress(AttributeError, KeyError, TypeError):
                dask_scheduler.extensions["spans"].spans[span].metadata["collections"].clear()

        self._cluster.start(lambda client: client.run_on_scheduler(trim, self._span))

    def _run_task(
        self, slices: Sequence[SampleSlice], worker: str | None, stop: Event, with_recipe: bool
    ) -> TaskResult:
        shard, number = slices[0].rows[0], next(self._task_numbers)
        if number % _TASKS_BETWEEN_TRIMS == 0:
            self._trim_span()
        key = (self._task_group, os.path.basename(shard.file.path), shard.group, number)
        placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
        recipe = self._recipe if with_recipe else None
        task = self._cluster.submit(key, feeder.load, self._requester, recipe, list(slices), **placement)
        return self._cluster.result(task, shard, stop)
