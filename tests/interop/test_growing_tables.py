"""Resuming on a Delta table that has changed since the state was saved."""

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

import gpuload as gl
from tests.support import flat, ids, refused


def restored(source, state):
    loader = gl.Loader(source, 4)
    loader.load_state_dict(state)
    return loader


def test_the_named_version_finishes_the_epoch_and_the_next_has_the_appended_rows(tmp_path):
    for first in 0, 10:
        write_deltalake(tmp_path, pa.table({"id": range(first, first + 10)}), mode="append")
    loader = gl.Loader(tmp_path, 4, shuffle=True)
    head, state = ids(running := iter(loader), 2), loader.state_dict()
    del running
    for first in 20, 30:
        write_deltalake(tmp_path, pa.table({"id": range(first, first + 10)}), mode="append")

    with refused(ValueError, r"To finish that epoch, give the Dataset version=1\. "):
        restored(tmp_path, state)
    loader = restored(gl.Dataset(tmp_path, version=1), state)
    assert sorted(flat(head + ids(loader))) == list(range(20))
    grown = restored(tmp_path, at_the_end := loader.state_dict())
    assert (grown.epoch, sorted(flat(ids(grown)))) == (1, list(range(40)))

    DeltaTable(tmp_path).delete("id = 3")
    with refused(ValueError, "1 of its files are gone or give other rows.* Give the Dataset version=1, or start"):
        restored(tmp_path, at_the_end)
    with refused(ValueError, "The version is the same, so the table, its columns or the filters differ"):
        restored(gl.Dataset(tmp_path, version=1, filters=[("id", "!=", 3)]), at_the_end)
