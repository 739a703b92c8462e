"""Transforms of pandas frames."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from gpuload.selftest import every_kind
from gpuload.selftest.loaders import to_comparable
from tests.support import flat, refused, write


def pandas(function, **options):
    return gl.Transform(function, format="pandas", **options)


def test_a_frame_that_comes_back_unchanged_changes_no_column(tmp_path):
    path, options = every_kind.write(tmp_path), {"columns": every_kind.COLUMNS, "shuffle": True}
    framed = gl.Loader(path, 7, transform=pandas(lambda frame: frame), **options)
    assert list(map(to_comparable, framed)) == list(map(to_comparable, gl.Loader(path, 7, **options)))


def test_integers_never_go_through_floats_and_frames_may_be_written_to(tmp_path):
    def change(frame):
        frame.loc[frame["id"] == 0, "id"] = -1
        return frame.assign(big=frame["big"] + 2)

    path = write(tmp_path, {"big": [2**53 + 1, 5, None, 2**53 + 3], "lists": [[1], [2], [2**53 + 1, None], None]}, 2)
    (batch,) = gl.Loader(path, 4, transform=pandas(change), fill=0)
    assert (batch["big"].tolist(), batch["id"].tolist()) == ([2**53 + 3, 7, 0, 2**53 + 5], [-1, 1, 2, 3])
    assert batch["lists"].values.tolist() == [1, 2, 2**53 + 1, 0]


def test_it_tokenises_and_a_schema_gives_the_types(tmp_path):
    def tokenise(frame):
        lengths = frame["text"].map(lambda text: [len(word) for word in text.split()])
        return pd.DataFrame({"lengths": lengths, "pair": [np.array([n, 1.0]) for n in lengths.map(len)]})

    schema = {"lengths": pa.list_(pa.int16()), "pair": pa.list_(pa.float32(), 2)}
    path = write(tmp_path, {"text": ["", "", "a bc", "def"]}, 2)
    (batch,) = gl.Loader(path, 4, transform=pandas(tokenise, reads=["text"], schema=schema))
    assert to_comparable(batch["lengths"].values)[0] == "torch.int16"
    assert [own.tolist() for own in batch["lengths"]] == [[1, 2, 3], [0, 0, 0, 2, 3]]
    assert batch["pair"].tolist() == [[0, 1], [0, 1], [2, 1], [1, 1]]


def test_a_stored_index_stays_a_column_and_types_hold_from_call_to_call(tmp_path):
    values = {"price": [Decimal("1.50")] * 2 + [Decimal("1234.25")] * 300, "day": [datetime.date(2026, 1, 1)] * 302}
    frame = pd.DataFrame(values, index=pd.Index(range(302, 0, -1), name="row", dtype="int32"))
    with pq.ParquetWriter(tmp_path / "a", (table := pa.Table.from_pandas(frame)).schema) as file:
        file.write_table(table[:2])
        file.write_table(table[2:])
    transform = pandas(lambda frame: frame.assign(name=frame["row"].astype(str).astype("category")))
    batches = list(gl.Loader(tmp_path, 100, transform=transform))
    assert flat(batch["name"] for batch in batches) == [str(row) for row in range(302, 0, -1)]
    assert batches[-1]["price"].tolist() == [1234.25] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frame: frame[frame["id"] > 0], "To drop rows, use Dataset.filter"),
        (lambda frame: frame.sort_values("x"), "in another order"),
        (lambda frame: frame.groupby(frame["x"] > 2).apply(lambda own: own), "in another order"),
        (lambda frame: frame.iloc[[0, 0, 2]], "in another order"),
        (lambda frame: frame["x"], "must return a pandas.DataFrame or a dict of columns; it gave Series"),
        (lambda frame: pd.DataFrame(frame.to_numpy()), "name its columns by strings"),
        (lambda frame: frame.assign(y=[1, "a", 2]), "values in column 'y' for row group 0 .* do not convert"),
    ],
)
def test_a_result_that_does_not_fit_is_an_error(tmp_path, function, message):
    with refused(ValueError, message):
        gl.Loader(write(tmp_path, {"x": [3, 1, 2]}), 3, transform=pandas(function))


@pytest.mark.parametrize("changed", [{"w": 50.5}, {"w": 50, "scaled": True}])
def test_a_stored_type_is_kept_only_while_values_fit_it_exactly(tmp_path, changed):
    path = write(tmp_path, {"box": [{"w": 10}, {"w": 101}]}, 1)
    transform = pandas(lambda frame: frame.assign(box=frame["box"].map(lambda own: changed if own["w"] > 99 else own)))
    with refused(ValueError, "column 'box' for row group 1 .* as it is stored. Give the Transform a schema="):
        list(gl.Loader(path, 2, transform=transform))


def test_changed_vectors_keep_their_shape_and_categories_of_intervals_arrive(tmp_path):
    path = write(tmp_path, {"v": pa.array([[1, 2]], pa.list_(pa.float32(), 2))})
    transform = pandas(lambda frame: frame.assign(v=frame["v"].map(lambda v: v / 4), cut=pd.cut(frame["id"], [-1, 5])))
    (batch,) = gl.Loader(path, 1, transform=transform)
    assert (batch["v"].tolist(), batch["cut"]["right"].tolist()) == ([[0.25, 0.5]], [5])


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ({"a": 1.7}, pa.struct({"a": pa.int64()})),
        ({"a": 1e300}, pa.struct({"a": pa.float32()})),
        ({"a": 1.0}, pa.struct({"b": pa.float32()})),
        ([("a", 1.7)], pa.map_(pa.string(), pa.int64())),
        ("abc", pa.list_(pa.string())),
    ],
    ids=str,
)
def test_a_nested_value_that_does_not_fit_its_schema_is_an_error(tmp_path, value, kind):
    transform = pandas(lambda frame: frame.assign(y=pd.Series([value], dtype=object)), schema={"y": kind})
    with refused(ValueError, "values in column 'y' .* do not convert"):
        gl.Loader(write(tmp_path, {"x": [1]}), 1, transform=transform)


def test_a_value_that_pandas_cannot_hold_names_its_column(tmp_path):
    with refused(ValueError, "Column 'clock' has a value in row group 0 .* that pandas cannot hold"):
        path = write(tmp_path, {"clock": pa.array([1001], pa.time64("ns"))})
        gl.Loader(path, 1, transform=pandas(lambda own: own, unit="ns"))


def test_a_left_merge_is_accepted_and_a_sorted_one_is_not(tmp_path):
    items = np.random.default_rng(0).integers(0, 100, 5000)
    path, side = write(tmp_path, {"item": items}), pd.DataFrame({"item": range(1, 100), "stock": range(99)})

    def stock(sort):
        merge = gl.Transform(lambda frame: frame.merge(side, on="item", how="left", sort=sort), format="pandas")
        return next(iter(gl.Loader(path, 5000, transform=merge, fill=-1)))["stock"].tolist()

    assert stock(sort=False) == (items - 1).tolist()
    with refused(ValueError, "in another order"):
        stock(sort=True)
