"""One table with every kind of column, and specs that use every option. Devices and executors must agree on it."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpuload as gl

COLUMNS = {
    "id": "id",
    "index": gl.Index(),
    "flag": gl.Column("flag", mask=True),
    "count": gl.Column("count", fill=-1),
    "half": "half",
    "dense": gl.Stack(["x_*", "vector", "count"], dtype="float32", fill=0),
    "narrow": gl.Stack("x_*", dtype="bfloat16", mask=True),
    "vector": "vector",
    "matrix": gl.Column("four", shape=(2, 2), fill=9),
    "ragged": gl.Ragged("tokens", fill=-1),
    "padded": gl.Padded("tokens", dtype="int64", value=-100, fill=0),
    "cut": gl.Padded("tokens", length=3, side="left", truncate="left", fill=0),
    **{name: name for name in ("text", "blob", "when", "price", "point", "nested")},
}


def write(folder, rows=60):
    rng = np.random.default_rng(0)

    def column(make, kind, nulls=0.2):
        return pa.array([None if rng.random() < nulls else make(i) for i in range(rows)], kind)

    table = pa.table(
        {
            "id": np.arange(rows),
            "flag": column(lambda i: i % 3 == 0, pa.bool_()),
            "count": column(lambda i: 2**53 + i, pa.int64()),
            "half": rng.random(rows).astype(np.float16),
            **{f"x_{c}": column(lambda _: rng.normal(), pa.float64(), 0.2 * (c % 2)) for c in range(34)},
            "vector": column(lambda i: [i, None, -i], pa.list_(pa.float32(), 3), 0),
            "four": column(lambda i: [i % 1000, 1, None, 3], pa.list_(pa.int16())),
            "tokens": column(lambda i: [None if j == 4 else i + j for j in range(i % 7)], pa.list_(pa.int32())),
            "text": column(lambda i: "é😀" * (i % 3), pa.string()),
            "blob": column(lambda i: bytes([255, i % 256, 0]), pa.binary()),
            "when": column(lambda i: datetime.datetime(2026, 1, 1, i % 24), pa.timestamp("ms"), 0),
            "price": column(lambda i: decimal.Decimal(i) / 100, pa.decimal128(10, 2)),
            "point": column(lambda i: {"x": i / 2, "tag": str(i)}, pa.struct({"x": pa.float32(), "tag": pa.string()})),
            "nested": column(lambda i: [[i % 100], []], pa.list_(pa.list_(pa.int8()))),
        }
    )
    folder.mkdir(exist_ok=True)
    pq.write_table(table[: rows // 3], folder / "a.parquet", row_group_size=max(7, rows // 9))
    pq.write_table(table[rows // 3 :], folder / "b.parquet", row_group_size=max(9, rows // 7), compression="zstd")
    return folder
