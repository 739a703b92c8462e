"""cuDF reads a table's files under the names that they were written with."""

import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.selftest import loaders
from tests.interop.iceberg import append, create, data_files, delete_positions, open_catalog

pytestmark = pytest.mark.usefixtures("machine")


def test_renamed_columns_and_deleted_rows_go_through_cudf(tmp_path):
    catalog, point = open_catalog(tmp_path), pa.struct({"x": pa.int32(), "y": pa.int32()})
    table = create(catalog, pa.schema({"a": pa.int64(), "b": pa.int64(), "p": point, "l": pa.list_(pa.int32())}))
    points = [{"x": i, "y": -i} for i in range(9)]
    append(table, {"a": range(9), "b": range(10, 19), "p": points, "l": [[i] for i in range(9)]})
    delete_positions(table, dict.fromkeys(data_files(table), (1,)))
    for old, new in ("a", "c"), ("b", "a"), ("p.x", "z"), ("p.y", "x"), ("p", "point"), ("l", "tokens"):
        with table.update_schema() as update:
            update.rename_column(old, new)
    append(table, {"c": [9], "a": [19], "point": [{"z": 9, "x": -9}], "tokens": [[9]]})
    catalog.close()

    columns = {"a": "a", "c": "c", "x": ("point", "x"), "tokens": gl.Padded("tokens", length=1)}
    stats = loaders.compare_with_cpu(0, gl.Dataset(table), 4, columns=columns, lanes=1, shuffle_window="auto")
    assert stats.decoders == {name: ["cudf"] for name in columns}
    (batch,) = gl.Loader(table, 9, columns=columns)
    assert sorted(zip(*(batch[name].tolist() for name in "cax"), strict=True)) == [
        (i, 10 + i, -i) for i in range(10) if i != 1
    ]


def test_swapped_fields_of_a_list_go_through_cudf(tmp_path):
    catalog, point = open_catalog(tmp_path), pa.struct({"x": pa.int32(), "y": pa.int32()})
    table = create(catalog, pa.schema({"path": pa.list_(point), "marks": pa.map_(pa.int64(), pa.int32())}))
    points = [{"x": i, "y": -i} for i in range(6)]
    append(table, {"path": [points[:i] for i in range(6)], "marks": [[(i, 7)] for i in range(6)]})
    for old, new in ("path.x", "z"), ("path.y", "x"), ("path.z", "y"), ("path", "v1.path"), ("marks", "weights"):
        with table.update_schema() as update:
            update.rename_column(old, new)
    catalog.close()

    paths = {"x": ("v1.path", "x"), "y": ("v1.path", "y"), "keys": ("weights", "key")}
    columns = {name: gl.Ragged(path) for name, path in paths.items()}
    stats = loaders.compare_with_cpu(0, gl.Dataset(table), 3, columns=columns, lanes=1, shuffle_window="auto")
    assert stats.decoders == {name: ["cudf"] for name in columns}
    (batch,) = gl.Loader(table, 6, columns=columns)
    assert batch["x"].values.tolist() == [-j for i in range(6) for j in range(i)]
