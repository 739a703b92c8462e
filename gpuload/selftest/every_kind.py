"""A table with every kind of column, and specs that use every option. All devices and executors must agree on it."""

from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuload.columns.specs import Category, Column, Crossed, Hashed, Index, Jagged, Padded, Ragged, Seed, Stack

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TIMES = {
    "when": pa.timestamp("ms"),
    "instant": pa.timestamp("ns", "UTC"),
    "day": pa.date32(),
    "clock": pa.time64("us"),
    "coarse_clock": pa.time32("ms"),
    "lasted": pa.duration("s"),
}
_DECIMALS = {"rate": (7, 4), "price": (10, 2), "total": (38, 18), "huge": (50, 2)}

COLUMNS: dict[str, Any] = {
    "id": "id",
    "index": Index(),
    "seed": Seed(),
    "flag": Column("flag", mask=True),
    "count": Column("count", fill=-1),
    "half": "half",
    "dense": Stack(["x_*", "vector", "count"], dtype="float32", fill=0),
    "narrow": Stack("x_*", dtype="bfloat16", mask=True),
    "vector": "vector",
    "matrix": Column("four", shape=(2, 2), fill=9),
    "ragged": Ragged("tokens", fill=-1),
    "padded": Padded("tokens", dtype="int64", value=-100, fill=0),
    "cut": Padded("tokens", length=3, side="left", truncate="left", fill=0),
    "capped": Padded("tokens", max_length=5, multiple_of=4, width_group="pair", fill=0),
    "paired": Padded(("outer", "prices"), multiple_of=4, width_group="pair", side="left", value=-1),
    "short_seed": Seed(bits=32),
    "deep": Column(("outer", "inner", "required"), mask=True),
    "deep_list": Ragged(("outer", "prices")),
    "category": Category("text", ["é😀", ""], unknown=2),
    "hashes": Stack([Hashed("*int*[0-9]", 1000, seed=7), Hashed("blob", 2**40), Hashed(("point", "tag"), 9)], fill=-1),
    "words": Padded(Category("words", {"w" * 40 * n: n % 3 for n in range(4)}), fill=5, dtype="int32"),
    "crossed": Stack([Crossed(["text", "int8", "id"], 10**6, seed=3), Crossed(["id", "uint64"], 7)], fill=-1),
    "crossed_list": Padded(Crossed(["count", "words"], 99), fill=99),
    "imputed": Stack("x_*", dtype="float32", fill={"x_1": 1.5, "x_2*": -2, "x_9": 9}),
    "items": Padded(("events", "item"), fill=-1),
    "scores": Ragged(("scores", "value")),
    "steps": Padded("steps", value=-1, max_length=2, truncate="left"),
    "recent": Jagged(
        [Hashed(("scores", "key"), 50), "id"], weights=[("scores", "value"), "x_0"], max_length=1, truncate="left"
    ),
    "sparse": Jagged({"tokens": "tokens", "count": "count", "words": Hashed("words", 50)}, fill=0),
    "weighted": Jagged(["id", Category("int8", range(-9, 9), unknown=99)], weights=["x_0", "int8"]),
    **{name: Column(name, fill=1) for name in _INTEGERS},
    **{name: Column(name, fill=1, unit=getattr(arrow_type, "unit", None)) for name, arrow_type in _TIMES.items()},
    "rescaled": Stack(["when", "instant"], fill=1),
    **{name: Column(name, dtype="float64") for name in _DECIMALS},
    **{name: name for name in ("text", "blob", "point", "nested")},
}
# With `decoder="auto"`, pyarrow decodes all or part of these outputs.
ON_HOST = {"half", "coarse_clock", "rescaled", "huge", "text", "blob", "point", "nested"}


def table(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)

    def column(value_of_row: Callable[[int], Any], arrow_type: pa.DataType, null_fraction: float = 0.2) -> pa.Array:
        return pa.array(
            [None if null else value_of_row(i) for i, null in enumerate(rng.random(rows) < null_fraction)], arrow_type
        )

    def integers(name: str) -> pa.Array:
        limits = np.iinfo(name)
        return pa.array(rng.integers(limits.min, limits.max, rows, name, endpoint=True), mask=rng.random(rows) < 0.2)

    def decimals(digits: int, scale: int) -> pa.Array:
        arrow_type = (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale)
        # The signs alternate, and the values have every number of digits that the type allows.
        return column(
            lambda i: Decimal(f"{'-' if i % 2 else ''}{(i + 2) ** 61 % 10 ** (1 + i % digits)}e-{scale}"), arrow_type
        )

    def outer(i: int) -> dict[str, Any]:
        return {"inner": {"required": i} if i % 4 else None, "prices": [Decimal(i % 100) / 4, None][: i % 3]}

    inner = pa.struct([pa.field("required", pa.int32(), nullable=False)])
    event = pa.struct({"kind": pa.string(), "item": pa.int64()})
    return pa.table(
        {
            "id": np.arange(rows),
            "flag": column(lambda i: i % 3 == 0, pa.bool_()),
            "count": column(lambda i: 2**53 + i, pa.int64()),
            "half": rng.random(rows).astype(np.float16),
            **{f"x_{c}": pa.array(rng.normal(size=rows), mask=rng.random(rows) < 0.2 * (c % 2)) for c in range(34)},
            "vector": column(lambda i: [i, None, -i], pa.list_(pa.float32(), 3), null_fraction=0),
            "four": column(lambda i: [i % 1000, 1, None, 3], pa.list_(pa.int16())),
            "tokens": column(lambda i: [None if j == 4 else i + j for j in range(i % 7)], pa.list_(pa.int32())),
            "text": column(lambda i: "é😀" * (i % 3), pa.string()),
            "blob": column(lambda i: bytes([255, i % 256, 0]), pa.binary()),
            "point": column(lambda i: {"x": i / 2, "tag": str(i)}, pa.struct({"x": pa.float32(), "tag": pa.string()})),
            "outer": column(outer, pa.struct({"inner": inner, "prices": pa.list_(pa.decimal128(6, 2))})),
            "nested": column(lambda i: [[i % 100], []], pa.list_(pa.list_(pa.int8()))),
            "words": column(lambda i: [None if j == 2 else "w" * 40 * j for j in range(i % 5)], pa.list_(pa.string())),
            **{name: integers(name) for name in _INTEGERS},
            **{name: column(lambda i: i % 2000 * 1000, arrow_type) for name, arrow_type in _TIMES.items()},
            **{name: decimals(*digits_and_scale) for name, digits_and_scale in _DECIMALS.items()},
            "events": column(lambda i: [{"item": i, "kind": "a"}, None, {"kind": "b"}][: i % 4], pa.list_(event)),
            "scores": column(lambda i: [("a", i / 2), ("b", None)][: i % 3], pa.map_(pa.string(), pa.float32())),
            "steps": column(lambda i: [[i, j] for j in range(i % 4)], pa.list_(pa.list_(pa.int32(), 2))),
        }
    )


def write(folder: Path, rows: int = 60, **options: Any) -> Path:
    """Write the table as two files with row groups of different sizes. `options` go to `pq.write_table`."""
    full_table = table(rows)
    folder.mkdir(exist_ok=True)
    pq.write_table(full_table[: rows // 3], folder / "a.parquet", row_group_size=max(7, rows // 9), **options)
    pq.write_table(full_table[rows // 3 :], folder / "b.parquet", row_group_size=max(9, rows // 7), **options)
    return folder
