"""A function from table to table, between decoding and packing."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import gpuload as gl
from tests.support import flat, ids, refused, write


@pytest.fixture
def path(tmp_path):
    return write(tmp_path, {"text": ["a bc", "def", None, "g h i"] * 100, "x": range(400)}, 50)


def tokenise(table):
    words = pc.split_pattern(table["text"], " ").combine_chunks()
    lengths = pa.array([own and list(map(len, own)) for own in words.to_pylist()], pa.list_(pa.int32()))
    return pa.table({"id": table["id"], "lengths": lengths, "x": pc.multiply(table["x"], 0.5), "words": words})


@pytest.mark.filterwarnings("ignore:A row group")
@pytest.mark.parametrize("window", [120, 20])
def test_it_adds_changes_and_removes_columns_and_leaves_the_order_alone(path, window):
    options = {"shuffle": True, "shuffle_window": window}
    loader = gl.Loader(path, 32, transform=tokenise, **options)
    assert list(loader.columns) == ["id", "lengths", "x", "words"]
    batches = list(loader)
    assert ids(batches) == ids(gl.Loader(path, 32, **options))
    for batch in batches:
        rows = batch["id"].tolist()
        assert batch["x"].tolist() == [row / 2 for row in rows]
        assert batch["lengths"].values.tolist() == flat([[1, 2], [3], [], [1, 1, 1]][row % 4] for row in rows)
        assert batch["words"] == [[["a", "bc"], ["def"], None, ["g", "h", "i"]][row % 4] for row in rows]


def test_specs_name_the_columns_that_it_returns(path):
    batch = next(iter(gl.Loader(path, 2, transform=tokenise, columns={"padded": gl.Padded("lengths")})))
    assert batch["padded"].values.tolist() == [[1, 2], [3, 0]]
    with refused(KeyError, "no column 'text'"):
        gl.Loader(path, 2, transform=tokenise, columns=["text"])


def later(change):
    """Changes the tables from row 300 on."""
    return lambda table: change(table) if table["id"][0].as_py() >= 300 else table


def test_a_column_of_nothing_but_nulls_needs_no_type(path):
    transform = later(lambda table: table.set_column(1, "x", pa.nulls(len(table))))
    assert flat(b["x"].tolist() for b in gl.Loader(path, 50, transform=transform, fill=-1)) == [
        *range(300),
        *[-1] * 100,
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table[1:], "gave 49 rows for 50 of row group 6 of .*data.parquet.* keep every row"),
        (
            lambda table: table.to_pylist(),
            "must return a pyarrow.Table or a dict of columns; it gave list for row group 6",
        ),
        (lambda table: table.drop_columns("x"), "for row group 6 .* it differs in 'x'"),
        (lambda table: table.append_column("x", table["x"]), "several columns of one name"),
        (lambda table: table.set_column(1, "x", pc.multiply(table["x"], 1.0)), "'x' as 'int64' .* but as 'double'"),
    ],
)
def test_a_result_that_does_not_fit_is_an_error_that_names_the_row_group(path, change, message):
    with refused(ValueError, message):
        list(gl.Loader(path, 50, transform=later(change)))


def test_its_own_exception_arrives_as_it_is_and_is_not_blamed_on_the_file(path):
    with pytest.raises(pa.ArrowInvalid, match=r"(?s)Failed to parse.*Raised by transform, on row group 6 of"):
        list(gl.Loader(path, 50, transform=later(lambda table: table["text"].cast(pa.int8()))))


def test_a_schema_types_what_the_first_rows_cannot_and_converts_without_loss(path):
    def function(table):
        rows = table["id"].to_pylist()
        return pa.table({"id": rows, "odd": [[row] * (row > 390) for row in rows], "x": [row**20.0 for row in rows]})

    transform = gl.Transform(function, schema={"odd": pa.list_(pa.int16()), "id": "float32"})
    (batch,) = gl.Loader(path, 400, transform=transform)
    assert (batch["odd"].values.tolist(), str(batch["id"].dtype)) == (list(range(391, 400)), "torch.float32")
    for schema, message in [
        ({"id": pa.int8()}, "values in column 'id' for row group 2 .* to be 'int8'"),
        ({"x": pa.float32()}, "values in column 'x' for row group 1 .* too large"),
        ({"y": pa.int8()}, "schema has 'y', which it did not give"),
    ]:
        with refused(ValueError, message):
            list(gl.Loader(path, 50, transform=gl.Transform(function, schema={"odd": pa.list_(pa.int16())} | schema)))


def test_bad_options_are_refused(path):
    with refused(TypeError, "transform must be a function"):
        gl.Loader(path, 1, transform="tokenise")
    with refused(ValueError, "cannot go with decoder='cudf'"):
        gl.Loader(path, 1, transform=tokenise, decoder="cudf")
    frame = {"format": "cudf", "schema": {"x": "int64"}}
    for said, options, message in [
        ({"format": "panda"}, {}, "Did you mean 'pandas'"),
        ({"schema": ["x"]}, {}, "schema must be a pyarrow.Schema"),
        ({"schema": {"x": "integer"}}, {}, "schema must be a pyarrow.Schema"),
        ({"format": "cudf"}, {}, "needs schema="),
        (frame, {"device": "cpu"}, "device cannot be 'cpu'"),
    ]:
        with refused(ValueError, message):
            gl.Loader(path, 1, transform=gl.Transform(tokenise, **said), **options)
    with refused(RuntimeError, "there is no GPU where rows are decoded"):
        list(gl.Loader(path, 1, transform=gl.Transform(tokenise, **frame)))
