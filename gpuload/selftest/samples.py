"""Checks that compare a GPU's batches with the CPU's for each kind of sample, `collate` and `transform`."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from gpuload.columns.specs import Index, Padded, Ragged, Seed, Stack
from gpuload.dataset.dataset import Dataset
from gpuload.loader.loader import Loader
from gpuload.samples.buckets import Buckets
from gpuload.samples.groups import Groups
from gpuload.samples.kind import SampleSource
from gpuload.samples.mix import Mix
from gpuload.samples.packed import Packed
from gpuload.samples.sampled import Sampled
from gpuload.samples.windows import Windows
from gpuload.selftest import every_kind
from gpuload.selftest.loaders import compare_with_cpu, to_comparable
from gpuload.selftest.verdict import expect
from gpuload.transform.spec import Transform

KINDS = (
    *("packed", "whole", "buckets", "windows", "short windows", "groups", "sampled"),
    *("mix", "packed mix", "buckets mix"),
)
_PACKED_OUTPUTS: dict[str, Any] = {"positions": "positions", "segments": "segments", "cu_seqlens": "cu_seqlens"}
_SERIES_COLUMNS = every_kind.COLUMNS | {
    "latest": Padded(Stack("x_1*", fill=0), max_length=4, truncate="left", side="left", value=-1),
    "all_ids": Ragged("id"),
}


def make_source(sample_kind: str, data: Dataset, batch_size: int) -> tuple[SampleSource | Mix, dict[str, Any]]:
    """Return a source of one of `KINDS` over the table of `every_kind`, and the loader options that go with it."""
    filtered = data.filter([("x_0", ">", -1.0)])
    of_rows = {"batch_size": batch_size, "columns": every_kind.COLUMNS}
    of_series = {"batch_size": batch_size, "columns": _SERIES_COLUMNS}
    of_tokens = {"batch_size": batch_size, "columns": {"number": Index(), "seed": Seed()}, "fill": 7}

    def packed(dataset: Dataset, **options: Any) -> Packed:
        return Packed(dataset, "tokens", 9, **_PACKED_OUTPUTS, **options)

    def buckets(dataset: Dataset) -> Buckets:
        return Buckets(dataset, "tokens", 4 * batch_size + 8, pool_tokens=len(dataset))

    # Buckets decide the width of their column, so they take only the specs of it that leave that open.
    free_widths = {key: spec for key, spec in every_kind.COLUMNS.items() if key not in ("cut", "capped", "paired")}
    of_buckets = {"batch_size": None, "columns": free_widths}
    match sample_kind:
        case "packed":
            return packed(filtered, bos=-1, eos=-2, overlap=1), of_tokens
        case "whole":
            return packed(filtered, whole=True, eos=-2, pad=-3, pool_tokens=len(data)), of_tokens
        case "buckets":
            return buckets(filtered), of_buckets
        case "windows":
            return Windows(filtered, 3, 2, time="id", static=["vector", "text", "words"]), of_rows
        case "short windows":
            return Windows(filtered, 5, 3, min_length=2), of_series
        case "groups":
            keyed = filtered.map(_growing_keys, reads=["id"], passthrough=True)
            return Groups(keyed, "key", time="id", last=12, static=["text", "words"]), of_series
        case "sampled":
            weighted = filtered.map(_rates, reads=["id"], passthrough=True)
            return Sampled(weighted, "rate"), of_rows
        case "mix":
            return Mix({"a": (data, 3), "b": (filtered, 1)}, source_column="source"), of_rows
        case "packed mix":
            first = packed(filtered, bos=-1, eos=-2, overlap=1, dtype="int32")
            return Mix({"a": (first, 1), "b": (packed(data, dtype="int32"), 2)}), of_tokens
        case _:
            return Mix({"a": (buckets(data), 3), "b": (buckets(filtered), 1)}, source_column="source"), of_buckets


def _rates(table: pa.Table) -> dict[str, Any]:
    return {"rate": table["id"].to_numpy() % 4 * 0.6}


def _growing_keys(table: pa.Table) -> dict[str, Any]:
    """Make groups of 1, 3, 5 and more rows."""
    return {"key": np.sqrt(table["id"].to_numpy()).astype(np.int64)}


def check_samples(gpu: int, folder: Path, rows: int, sample_kind: str) -> None:
    source, options = make_source(sample_kind, Dataset(every_kind.write(folder, rows)), rows // 9 + 1)
    compare_with_cpu(gpu, source, epochs=2, shuffle_window=rows // 2, cache="device", **options)


def check_collate(gpu: int, folder: Path, rows: int) -> None:
    """Check a `collate` that returns a view of the batch, a tensor made on the GPU and one made on the host."""

    def collate(batch: dict[str, Any]) -> dict[str, Any]:
        lengths = torch.tensor([len(text or "") for text in batch["text"]], device="cpu")
        return {"view": batch["id"][1:], "made": (batch["id"].clone(), lengths)}

    data = every_kind.write(folder, rows)
    compare_with_cpu(gpu, data, rows // 9 + 1, columns=["id", "text"], collate=collate)
    batch = next(iter(Loader(data, 2, columns=["id", "text"], collate=collate, device=gpu)))
    expect(batch["made"][1].is_cuda, "a tensor that collate made on the host was left there")


def check_cudf_transform(gpu: int, folder: Path, rows: int) -> None:
    """Check a transform of a cudf.DataFrame, with cuDF as the decoder and with pyarrow."""

    def double_on_gpu(frame: Any) -> Any:
        expect(isinstance(frame, importlib.import_module("cudf").DataFrame), "the transform was given no frame")
        frame["twice"] = frame["id"] + frame["id"]
        return frame

    def double_on_host(table: pa.Table) -> pa.Table:
        return table.append_column("twice", [2 * table["id"].to_numpy()])

    data, reads = Dataset(every_kind.write(folder, rows)), ["id", "count", "tokens"]
    schema = {name: data.schema.field(name).type for name in reads} | {"twice": pa.int64()}
    options: dict[str, Any] = {"batch_size": rows // 5 + 1, "shuffle": True, "fill": 0}
    expected = list(
        map(to_comparable, Loader(data, transform=Transform(double_on_host, reads=reads), device="cpu", **options))
    )
    for decoder in "cudf", "arrow":
        options |= {
            "decoder": decoder,
            "transform": Transform(double_on_gpu, reads=reads, schema=schema, format="cudf"),
        }
        expect(
            list(map(to_comparable, Loader(data, device=gpu, **options))) == expected,
            f"with {decoder}, the batches differ",
        )
