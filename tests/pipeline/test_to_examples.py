import pyarrow.parquet as pq

import gpuload as gl
from tests.support import refused, write


def test_a_batch_becomes_the_rows_that_were_stored(tmp_path):
    lists = [[1, 2], [], [3]]
    path = write(tmp_path, {"t": lists, "text": list("abc"), "blob": [b"x", None, b""], "s": [{"n": 1}] * 3})
    columns = {name: name for name in ("t", "text", "blob", "s", "id")}
    columns |= {side: gl.Padded("t", side=side) for side in ("left", "right")}
    (examples,) = gl.Loader(path, 3, columns=columns, collate=gl.to_examples)
    rows = pq.read_table(path).to_pylist()
    assert examples == [row | {"left": row["t"], "right": row["t"]} for row in rows]
    with refused(TypeError, "cannot divide 'j'"):
        list(gl.Loader(path, 3, columns={"j": gl.Jagged("t")}, collate=gl.to_examples))
