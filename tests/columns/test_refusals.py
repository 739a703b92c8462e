import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.selftest import every_kind
from tests.support import refused, write


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return gl.Dataset(every_kind.write(tmp_path_factory.mktemp("kinds")))


@pytest.mark.parametrize(
    ("spec", "builtin", "message"),
    [
        ("Tokns", KeyError, "no column 'Tokns'. Did you mean 'tokens'?"),
        ("zzz", KeyError, "The columns are 'id', 'flag'"),
        ("x_*", KeyError, "Only Stack and Jagged take a glob"),
        ("point.x", KeyError, "named by a tuple: ('point', 'x')"),
        (("point", "tags"), KeyError, "'point' has no field 'tags'. Did you mean 'tag'?"),
        (gl.Stack("y_*"), KeyError, "No column matches 'y_*'"),
        (gl.Stack("x_.*"), KeyError, "a glob, not a regular expression: try 'x_*'"),
        (["x_0", "x_1"], TypeError, "use Stack(['x_0', 'x_1'])"),
        (gl.Index, TypeError, "must be a name or a spec"),
        (gl.Stack([]), TypeError, "a glob or a list of names"),
        (gl.Stack({"x_0", "x_1"}), TypeError, "in order"),
        (gl.Stack(["x_0", "id"]), ValueError, "Give it a dtype="),
        (gl.Stack(["id", "tokens"]), ValueError, "'tokens' holds lists of any length"),
        (gl.Stack(["id", "text"]), TypeError, "Stack takes numbers, but column 'text' is 'string'"),
        (gl.Column("tokens"), ValueError, "Give Column a shape="),
        (gl.Column("vector", shape=(2, 2)), ValueError, "needs 4 values a row, but column 'vector' has 3"),
        (gl.Column("four", shape=-1), ValueError, "side of shape must be a whole number"),
        (gl.Column("id", dtype="flaot32"), ValueError, "Did you mean 'float32'"),
        (gl.Column("id", dtype=np.floating), ValueError, "is not a type that batches can have"),
        (gl.Column("count", fill=0.5), ValueError, "fill=0.5 does not fit 'out', which is int64"),
        (gl.Column("count", fill=float("nan")), ValueError, "fill=nan does not fit"),
        (gl.Column("x_1", dtype="float16", fill=1e9), ValueError, "does not fit"),
        (gl.Column("id", mask="yes"), ValueError, "mask must be True or False"),
        (gl.Ragged("id"), ValueError, "'id' holds scalars"),
        (gl.Padded("tokens", side="lft"), ValueError, "Did you mean 'left'?"),
        (gl.Padded("tokens", truncate=True), ValueError, "needs a length="),
        (gl.Padded("tokens", dtype="uint8", value=-100), ValueError, "value=-100 does not fit"),
        ("count", ValueError, "Column 'count' has nulls in"),
        ("flag", ValueError, "a fill= that fits bool"),
    ],
)
def test_a_bad_spec_is_refused_at_construction(table, spec, builtin, message):
    with refused(builtin, re.escape(message)):
        gl.Loader(table, 4, columns={"out": spec})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("id", "must be a list"),
        ([], "is empty"),
        (["id", "id"], "twice"),
        ([gl.Index()], "use a dict"),
        ({1: "id"}, "strings"),
    ],
)
def test_bad_columns_are_refused(table, columns, message):
    with refused(ValueError, message):
        gl.Loader(table, 4, columns=columns)


@pytest.mark.parametrize(
    ("values", "spec", "message"),
    [
        ([1, 2, None], "x", "has nulls in"),
        ([[1], [2], [3, None]], "x", "has nulls in"),
        ([[1], [2], None], gl.Column("x", shape=1), "has nulls in"),
        ([1, 2, 2**31], gl.Stack(["id", "x"], dtype="int32"), "has a value in"),
        ([1.0, 2.0, 1e300], gl.Column("x", dtype="float32"), "has a value in"),
        (pa.array(map(Decimal, ["1", "2", "2.5"])), gl.Column("x", dtype="int64"), "has a value in"),
        ([[1], [2], []], gl.Column("x", shape=1), "has a list of 0 values in"),
        ([[1], [2], [3, 4]], gl.Padded("x", length=1), "has a list of 2 values in"),
        (pa.array([b"a", b"b", b"\xff"]).view(pa.string()), "x", "has a value in"),
    ],
)
def test_a_value_that_cannot_be_delivered_names_its_column_and_row_group(tmp_path, values, spec, message):
    path = write(tmp_path, {"x": values}, 2, write_statistics=False)
    loader = gl.Loader(path, 2, columns={"out": spec})
    with refused(ValueError, re.escape(f"Column 'x' {message} row group 1 of '{path}'")):
        list(loader)


def test_running_out_of_memory_says_what_to_lower(table):
    with refused(MemoryError, "Lower .* Padded length"):
        list(gl.Loader(table, 4, columns={"out": gl.Padded("tokens", length=10**14, fill=0)}))


def test_names_are_quoted_in_messages(tmp_path):
    with refused(KeyError, re.escape(r"'a\n\x1b[2J{0}'")):
        gl.Loader(write(tmp_path, {"a\n\x1b[2J{0}": np.ones(1)}), 1, columns=["other"])
