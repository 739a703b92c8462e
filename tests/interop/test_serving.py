"""to_batch on pandas frames, whose types differ most from those that a model was trained on."""

import numpy as np
import pandas as pd
import pytest

import gpuload as gl
from gpuload.selftest.loaders import to_comparable
from tests.serving.test_to_batch import TRAINING, TYPED, UNTYPED, data, trained
from tests.support import refused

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
