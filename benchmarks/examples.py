"""Whole examples on the tokens workload: whole packing and Buckets, beside plain rows and other libraries."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

import gpuload as gl
from benchmarks import jobs, throughput
from benchmarks.report import Figure
from benchmarks.workloads import THREADS, WORKLOADS

# Each gives about as many tokens a batch as the 64 rows of the tokens job have.
LENGTH, SEQUENCES, MAX_TOKENS = 2048, 8, 16_384
_OPTIONS: dict[str, Any] = {"shuffle": True, "workers": THREADS, "device": "cpu"}

Batches = Iterable[dict[str, Any]]


def measure(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    if name != "tokens":
        return
    data = gl.Dataset(folder)
    packed, buckets = _packed(data), _buckets(data)
    yield Figure("tokens: padding of whole packing", 100 * packed.padding, "%", at_most=2)
    yield Figure("tokens: padding of Buckets", 100 * buckets.padding, "%", at_most=5)

    def window(source: Any) -> int:
        """As many samples as hold the rows of the plain job's window."""
        return len(source) * jobs.WINDOW_GROUPS * WORKLOADS[name].rows_per_group // len(data)

    def bucket_loader(source: gl.Buckets) -> gl.Loader:
        return jobs.loader(name, source, batch_size=None, shuffle_window=window(source))

    with bucket_loader(buckets) as loader:
        jobs.verify(name, data, loader.columns, loader)
    _check_examples("whole packing", _digests(data), _model_inputs(packed))

    def rate(make_loader: Callable[[], gl.Loader]) -> float:
        start = time.perf_counter()
        with make_loader() as loader:
            return throughput.rate(lambda: sum(1 for _ in loader), len(loader), start) * len(data) / len(loader)

    loaders = {
        "Buckets": (lambda: bucket_loader(buckets), 0.8),
        "the same, with its counting": (lambda: bucket_loader(_buckets(data)), None),
        "whole packing": (lambda: gl.Loader(packed, SEQUENCES, shuffle_window=window(packed), **_OPTIONS), None),
    }
    runs = [
        (throughput.epochs(name, data, 1)[0], {label: rate(make) for label, (make, _) in loaders.items()})
        for _ in range(repeats)
    ]
    for label, (_, target) in loaders.items():
        yield throughput.ratio(f"tokens: {label} over plain rows", [(own[label], rows) for rows, own in runs], target)


def measure_peers(name: str, folder: Path, repeats: int) -> Iterator[Figure]:
    """Every side goes from the Parquet files to the arguments of a model. The first epoch includes all preparation."""
    if name != "tokens":
        return
    os.environ["HF_DATASETS_OFFLINE"] = os.environ["HF_HUB_OFFLINE"] = "1"
    data = gl.Dataset(files := gl.Dataset(folder).files[:2])  # the peers are slow
    expected = _digests(data)
    races = {
        "whole packing": ("TRL's", lambda _: _model_inputs(_packed(gl.Dataset(files))), _packed_by_trl),
        "Buckets": (
            "a length-grouped sampler",
            lambda _: _model_inputs(_buckets(gl.Dataset(files))),
            _grouped_by_length,
        ),
    }
    for label, (peer, ours, theirs) in races.items():
        sides = [ours, lambda scratch, theirs=theirs: theirs(files, scratch)]
        for side, prepare in zip((label, peer), sides, strict=True):  # this also imports and compiles
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                padding = _check_examples(side, expected, prepare(scratch))
            yield Figure(f"tokens: padding of {side}", 100 * padding, "%")
        runs = [[_two_epochs(prepare, folder, len(data)) for prepare in sides] for _ in range(repeats)]
        for epoch, which in enumerate(["first", "next"]):
            pairs = [(own[epoch], other[epoch]) for own, other in runs]
            yield throughput.ratio(f"tokens: {label} over {peer}, {which} epoch", pairs, 5)


def _packed(data: gl.Dataset) -> gl.Packed:
    return gl.Packed(data, "input_ids", LENGTH, whole=True)


def _buckets(data: gl.Dataset) -> gl.Buckets:
    return gl.Buckets(data, "input_ids", MAX_TOKENS)


def _model_inputs(source: gl.Packed | gl.Buckets) -> Batches:
    batch_size = SEQUENCES if isinstance(source, gl.Packed) else None
    return gl.Loader(source, batch_size, columns=["input_ids"], collate=gl.transformers_inputs, **_OPTIONS)


def _packed_by_trl(files: list[str], scratch: str) -> Batches:
    """As TRL's SFTTrainer does it with packing=True."""
    import trl

    packed = trl.pack_dataset(_converted(files, scratch), LENGTH, "bfd", {"num_proc": THREADS})
    return _data_loader(packed, batch_size=SEQUENCES, shuffle=True)


def _grouped_by_length(files: list[str], scratch: str) -> Batches:
    """As Hugging Face's Trainer does it when it groups by length. The lengths come from Arrow, which is faster."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    rows, batch_size = _converted(files, scratch), WORKLOADS["tokens"].batch_size
    lengths = [length for chunk in rows.data["input_ids"].chunks for length in chunk.value_lengths().to_pylist()]
    return _data_loader(rows, batch_size=batch_size, sampler=LengthGroupedSampler(batch_size, lengths=lengths))


def _converted(files: list[str], scratch: str) -> Any:
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset.from_parquet(files, cache_dir=scratch, columns=["input_ids"], num_proc=THREADS)


def _data_loader(rows: Any, **options: Any) -> Batches:
    """NumPy's format is three to five times as fast as the trainers' default. Worker processes only slow it down."""
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    collator = DataCollatorForLanguageModeling(pad_token_id=0)
    return torch.utils.data.DataLoader(rows.with_format("numpy"), collate_fn=collator, **options)


def _two_epochs(prepare: Callable[[str], Batches], folder: Path, rows: int) -> list[float]:
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        times = [time.perf_counter()]
        batches = prepare(scratch)
        for _ in range(2):
            for _ in batches:
                pass
            times.append(time.perf_counter())
    return list(rows / np.diff(times))


def _digests(data: gl.Dataset) -> np.ndarray:
    lists = pq.read_table(data.files, columns=["input_ids"])[0].combine_chunks()
    return np.sort(_digest(lists.flatten().to_numpy(), lists.offsets.to_numpy()[:-1]))


def _digest(tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """A number for each example, which depends on all its tokens and on their order."""
    positions = np.arange(len(tokens)) - np.repeat(starts, np.diff(starts, append=len(tokens)))
    return np.add.reduceat((tokens + 1) * (2 * positions + 1) ** 3, starts)


def _check_examples(name: str, expected: np.ndarray, batches: Batches) -> float:
    """Fail unless an epoch holds every example once and whole. Return its share of padding."""
    digests, tokens, slots = [], 0, 0
    for batch in batches:
        ids, is_label = batch["input_ids"].numpy(), batch["labels"].numpy() != -100
        if "attention_mask" in batch:
            is_real, is_first = (
                batch["attention_mask"].numpy() > 0,
                np.broadcast_to(np.arange(ids.shape[1]) == 0, ids.shape),
            )
        else:  # every example has at least two tokens, so its first is the one before a label
            is_first = batch["position_ids"].numpy() == 0
            is_real = is_label | (is_first & np.roll(is_label, -1, axis=1))
        digests.append(_digest(ids[is_real], np.flatnonzero(is_first[is_real])))
        tokens, slots = tokens + is_real.sum(), slots + ids.size
    if not np.array_equal(np.sort(np.concatenate(digests)), expected):
        raise SystemExit(f"tokens: {name} has lost, repeated or changed some examples")
    return 1 - tokens / slots
