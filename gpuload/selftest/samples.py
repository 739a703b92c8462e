"""Checks that compare a GPU's batches with the CPU's for Packed, Windows, Mix, `collate` and `transform`."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from gpuload.columns.specs import Index, Padded, Ragged, Seed, Stack
from gpuload.dataset.dataset import Dataset
from gpuload.loader.loader import Loader
from gpuload.samples.groups import Groups
from gpuload.samples.mix import Mix
from gpuload.samples.packed import Packed
from gpuload.samples.windows import Windows
from gpuload.selftest import every_kind
from gpuload.selftest.loaders import compare_with_cpu, to_comparable
from gpuload.selftest.verdict import expect
from gpuload.transform.spec import Transform

KINDS = ("packed", "windows", "short windows", "groups", "mix", "packed mix")
_SERIES_COLUMNS = every_kind.COLUMNS | {
    "latest": Padded(Stack("x_1*", fill=0), max_length=4, truncate="left", side="left", value=-1),
    "all_ids": Ragged("id"),
}


def make_source(sample_kind: str, data: Dataset) -> tuple[Packed | Windows | Groups | Mix, dict[str, Any]]:
    """Return a source of one of `KINDS` over the table of `every_kind`, and the loader options that go with it."""
    filtered = data.filter([("x_0", ">", -1.0)])
    if sample_kind == "windows":
        windows = Windows(filtered, 3, 2, time="id", static=["vector", "text", "words"])
        return windows, {"columns": every_kind.COLUMNS}
    if sample_kind == "short windows":
        return Windows(filtered, 5, 3, min_length=2), {"columns": _SERIES_COLUMNS}
    if sample_kind == "groups":
        keyed = filtered.map(_growing_keys, reads=["id"], passthrough=True)
        return Groups(keyed, "key", time="id", last=12, static=["text", "words"]), {"columns": _SERIES_COLUMNS}
    if sample_kind == "mix":
        return Mix({"a": (data, 3), "b": (filtered, 1)}, source_column="source"), {"columns": every_kind.COLUMNS}
    outputs: Any = {
        "positions": "positions",
        "segments": "segments",
        "dtype": "int64" if sample_kind == "packed" else "int32",
    }
    packed = Packed(filtered, "tokens", 9, bos=-1, eos=-2, overlap=1, **outputs)
    source = (
        packed if sample_kind == "packed" else Mix({"a": (packed, 1), "b": (Packed(data, "tokens", 9, **outputs), 2)})
    )
    return source, {"columns": {"number": Index(), "seed": Seed()}, "fill": 7}


def _growing_keys(table: pa.Table) -> dict[str, Any]:
    """Make groups of 1, 3, 5 and more rows."""
    return {"key": np.sqrt(table["id"].to_numpy()).astype(np.int64)}


def check_samples(gpu: int, folder: Path, rows: int, sample_kind: str) -> None:
    source, options = make_source(sample_kind, Dataset(every_kind.write(folder, rows)))
    compare_with_cpu(gpu, source, rows // 9 + 1, epochs=2, shuffle_window=rows // 2, cache="device", **options)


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
