"""to_batch on pandas and Polars frames, whose types differ most from those that a model was trained on."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.selftest.loaders import to_comparable
from tests.serving.test_to_batch import TRAINING, TYPED, UNTYPED, check_single_rows, data, trained
from tests.support import refused, write_at

__all__ = ["data"]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize(
    "frame_of",
    [
        lambda table: table.to_pandas(),
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
        lambda table: table.to_pandas(strings_to_categorical=True),
        lambda table: pd.DataFrame(table.to_pylist()),
        lambda table: pd.DataFrame(table.to_pylist()).convert_dtypes(),
    ],
    ids=["numpy", "arrow", "categorical", "inferred", "nullable"],
)
def test_a_frame_gives_the_loaders_batch(data, frame_of, batch_size):
    frames = [frame_of(TRAINING[start : start + batch_size]) for start in range(0, 4, batch_size)]
    assert [to_comparable(gl.to_batch(frame, TYPED)) for frame in frames] == trained(data, TYPED, batch_size)
    served = [to_comparable(gl.to_batch(frame, TYPED | UNTYPED, schema=data.schema)) for frame in frames]
    assert served == trained(data, TYPED | UNTYPED, batch_size)


def test_columns_that_reindexing_has_filled_with_nan_are_null(data):
    frame = pd.DataFrame(index=[7]).reindex(columns=TRAINING.column_names)
    assert to_comparable(gl.to_batch(frame, TYPED)) == trained(data, TYPED)[1]


def test_floats_that_may_have_been_integers_need_a_type():
    with refused(ValueError, "pandas may have turned integers into floats"):
        gl.to_batch(pd.DataFrame({"n": [1, None]}), {"n": gl.Column("n", fill=0)})
    with refused(ValueError, "may have lost digits"):
        gl.to_batch(pd.DataFrame({"n": [2**53 + 1, None]}), {"n": gl.Column("n", dtype="int64", fill=0)})
    assert gl.to_batch(pd.DataFrame({"n": [1.5, np.nan]}), ["n"], fill=0)["n"].tolist() == [1.5, 0]


def test_times_in_python_rows_keep_their_nanoseconds():
    frame = pd.DataFrame({"at": pd.to_datetime([10**18 + 1], unit="ns"), "took": pd.to_timedelta([1001], unit="ns")})
    rows = [row | {"all": [row["at"]]} for row in frame.to_dict("records")]
    columns = {name: gl.Column(name, unit="ns") for name in frame} | {"all": gl.Ragged("all", unit="ns")}
    for table in rows, pd.DataFrame(rows, dtype=object):
        batch = gl.to_batch(table, columns)
        assert [batch["at"].item(), batch["all"].values.item(), batch["took"].item()] == [10**18 + 1] * 2 + [1001]


def test_a_missing_date_in_python_rows_is_not_taken_for_the_year_1():
    days = pd.Series(pd.to_datetime(["1970-01-03", None])).dt.date
    assert gl.to_batch({"day": days}, ["day"], fill=-1)["day"].tolist() == [2, -1]
    with refused(ValueError, "NaTType"):
        gl.to_batch({"day": days.tolist()}, ["day"], fill=-1)


def test_a_single_row_of_polars_gives_the_loaders_batch(data):
    check_single_rows(data, lambda row: pl.DataFrame([row]))


@pytest.mark.parametrize("with_schema", [False, True])
def test_categories_of_polars_and_tensors_give_the_loaders_batch(tmp_path, with_schema):
    words = ["b", None, "a"]
    frame = pl.DataFrame(
        {"category": words, "enum": words, "lists": [["a"], [], ["b", "a"]]},
        {"category": pl.Categorical, "enum": pl.Enum(["a", "b"]), "lists": pl.List(pl.Categorical)},
    )
    frame.write_parquet(tmp_path / "frame.parquet")
    specs = {"text": "category", "id": gl.Category("enum", ["a"], unknown=1), "ids": gl.Hashed("lists", 99)}
    tensors = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2))})
    for table, path, columns in (
        (frame, tmp_path / "frame.parquet", specs),
        (tensors, write_at(tmp_path / "tensors.parquet", tensors), ["x"]),
    ):
        served = gl.to_batch(table, columns, schema=gl.Dataset(path).schema if with_schema else None)
        assert [to_comparable(served)] == trained(path, columns, 3)
