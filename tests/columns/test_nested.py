"""Fields inside lists and maps, and lists whose items are lists."""

import re

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from tests.support import flat, refused, write, write_at

DECODERS = pytest.mark.parametrize("decoder", ["auto", "arrow"])
EVENT = pa.struct({"kind": pa.string(), "item": pa.int32(), "place": pa.struct({"x": pa.float32()})})
HISTORIES = [
    None
    if i % 7 == 6
    else [None if j == 3 else {"kind": "ab"[j % 2], "item": i + j, "place": {"x": j}} for j in range(i % 6)]
    for i in range(50)
]


def rows_of(source, spec, **options):
    """Each row's list, in stored order, from shuffled batches."""
    rows = {}
    for batch in gl.Loader(source, 8, columns={"x": spec, "id": "id"}, shuffle=True, shuffle_window=25, **options):
        lists = batch["x"]
        if isinstance(lists, gl.PaddedBatch):
            assert (lists.values[~lists.mask] == spec.value).all()
            lists = [values[mask].tolist() for values, mask in zip(lists.values, lists.mask, strict=True)]
        elif isinstance(lists, gl.RaggedBatch | gl.JaggedBatch):
            lists = [part.tolist() for part in lists.values.split(lists.offsets.diff().tolist())]
        rows.update(zip(batch["id"].tolist(), lists, strict=True))
    return [rows[row] for row in sorted(rows)]


def field(read, fill=-1):
    return [[read(event) if event else fill for event in history or []] for history in HISTORIES]


@DECODERS
@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list])
def test_a_field_of_a_list_of_structs_is_a_list_column(tmp_path, list_type, decoder):
    histories = pa.array(HISTORIES, list_type(EVENT))
    path = write(tmp_path, {"history": histories, "user": pa.StructArray.from_arrays([histories], ["seen"])}, 12)
    items = field(lambda event: event["item"])
    for spec, expected in [
        (gl.Padded(("history", "item"), value=-7), items),
        (("history", "item"), items),
        (gl.Jagged(("history", "item")), items),
        (gl.Ragged(("user", "seen", "place", "x")), field(lambda event: event["place"]["x"])),
        (gl.Category(("history", "kind"), ["b", "a"]), field(lambda event: "ba".index(event["kind"]))),
    ]:
        assert rows_of(path, spec, fill=-1, decoder=decoder) == expected
    assert [row or [] for row in rows_of(path, ("history", "kind"))] == field(lambda event: event["kind"], None)


def test_a_field_survives_filters_transforms_and_files_that_lack_it(tmp_path):
    write_at(tmp_path / "a.parquet", {"id": range(50), "history": pa.array(HISTORIES, pa.list_(EVENT))}, 12)
    write_at(tmp_path / "b.parquet", {"id": [50], "history": [[{"kind": "a"}]]})
    data, spec = gl.Dataset(tmp_path, filters=[("id", ">", 4)]), gl.Ragged(("history", "item"), fill=-1)
    expected = [*field(lambda event: event["item"])[5:], [-1]]
    assert rows_of(data, spec) == rows_of(data.map(lambda table: table), spec) == expected


@DECODERS
def test_the_keys_and_values_of_a_map_are_list_columns(tmp_path, decoder):
    maps = [None if i == 3 else [(i + j, None if j == 2 else j / 2) for j in range(i % 4)] for i in range(40)]
    path = write(tmp_path, {"scores": pa.array(maps, pa.map_(pa.int64(), pa.float32()))}, 9)
    keys = [[key for key, _ in pairs or []] for pairs in maps]
    values = [[-1 if value is None else value for _, value in pairs or []] for pairs in maps]
    assert rows_of(path, gl.Padded(("scores", "key")), decoder=decoder) == keys
    assert rows_of(path, gl.Ragged(("scores", "value"), fill=-1), decoder=decoder) == values


@DECODERS
@pytest.mark.parametrize("inner", [pa.list_(pa.int32(), 3), pa.list_(pa.int32())], ids=["fixed", "any length"])
def test_lists_of_lists_are_padded_to_three_dimensions(tmp_path, inner, decoder):
    steps = [None if i == 7 else np.arange(i, i + i % 5 * 3).reshape(-1, 3).tolist() for i in range(60)]
    path, shape = (
        write(tmp_path, {"x": pa.array(steps, pa.list_(inner))}, 11),
        None if pa.types.is_fixed_size_list(inner) else 3,
    )
    steps[7] = []
    for spec, expected in [
        (gl.Padded("x", shape=shape, value=-7), steps),
        (gl.Padded("x", shape=shape, length=4, side="left", dtype="float16", value=0.5), steps),
        (gl.Padded("x", shape=shape, max_length=2, truncate="left", multiple_of=4), [row[-2:] for row in steps]),
        (gl.Ragged("x", shape=(3, 1)), [np.reshape(row, (-1, 3, 1)).tolist() for row in steps]),
    ]:
        assert rows_of(path, spec, decoder=decoder) == expected


def test_the_page_decoder_reads_them_and_leaves_null_inner_lists_to_pyarrow_without_a_warning(tmp_path):
    columns = {"x": gl.Padded("x", shape=2, fill=9, value=-1)}
    for inner, expected, decoder in ([3, None], [3, 9], "pages"), (None, [9, 9], "arrow"):
        loader = gl.Loader(write(tmp_path / decoder, {"x": [[[1, 2], inner], []]}), 2, columns=columns)
        assert [batch["x"].values.tolist() for batch in loader] == [[[[1, 2], expected], [[-1, -1], [-1, -1]]]]
        assert loader.stats().decoders["x"][0].startswith(decoder)


@pytest.mark.parametrize(
    ("spec", "builtin", "message"),
    [
        (("history", "itme"), KeyError, "'history' has no field 'itme'. Did you mean 'item'?"),
        ("history.item", KeyError, "named by a tuple: ('history', 'item')"),
        (("scores", "keys"), KeyError, "Did you mean 'key'?"),
        (("uneven", "x"), KeyError, "It is not a struct, a list of structs or a map"),
        (gl.Padded("uneven"), TypeError, "as in Padded('uneven', shape=4)"),
        (gl.Padded("uneven", shape=2), ValueError, "has an inner list of 1 values in row group 0"),
        (gl.Padded("pairs", shape=3), ValueError, "needs 3 values"),
        (gl.Padded("pairs", length=1), ValueError, "has a list of 2 values"),
        (gl.Padded(("history", "item"), shape=2), ValueError, "has none"),
        (gl.Jagged("pairs"), TypeError, "has lists inside its lists"),
    ],
)
def test_what_has_no_such_form_is_refused(tmp_path, spec, builtin, message):
    columns = {
        "history": [[{"item": 1}]],
        "scores": pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())),
        "uneven": [[[1], [2, 3, 4]]],  # as many values as two pairs have
        "pairs": pa.array([[[1, 2], [3, 4]]], pa.list_(pa.list_(pa.int8(), 2))),
    }
    with refused(builtin, re.escape(message)):
        list(gl.Loader(write(tmp_path, columns), 1, columns={"x": spec}))


def test_buckets_and_packing_count_the_items_of_such_lists(tmp_path):
    steps = [[[i, j] for j in range(i % 6)] for i in range(50)]
    columns = {
        "history": pa.array(HISTORIES, pa.list_(EVENT)),
        "steps": pa.array(steps, pa.list_(pa.list_(pa.int8(), 2))),
    }
    path, items = write(tmp_path, columns, 12), field(lambda event: event["item"])
    for name, expected in (("history", "item"), items), ("steps", steps):
        rows = {}
        for batch in gl.Loader(gl.Buckets(path, name, 12), None, columns={"x": gl.Padded(name), "id": "id"}, fill=-1):
            padded = batch["x"]
            assert padded.mask.numel() <= 12
            rows |= {row: padded.values[i, padded.mask[i]].tolist() for i, row in enumerate(batch["id"].tolist())}
        assert rows == dict(enumerate(expected))
    (batch,) = gl.Loader(gl.Packed(path, ("history", "item"), 100), 1, fill=-1)
    assert [tokens.tolist() for tokens in batch.values()] == [[flat(items)[:100]]]
