"""Dataset.map, alone and together with everything that reads a data set."""

import collections
import gc
import pickle
import threading
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import gpuload as gl
from gpuload.dataset.transform_trial import try_transforms
from gpuload.parquet.row_group import RowGroup
from gpuload.transform import progress
from tests.support import eventually, flat, ids, refused, write, write_at

TEXTS = ["a bc", "def", "", "g hi jkl mnop"] * 100
TOKENS = [[len(word) for word in text.split()] for text in TEXTS]
ADD = {"reads": ["text"], "passthrough": True}


@pytest.fixture
def data(tmp_path):
    return gl.Dataset(write(tmp_path / "data", {"text": TEXTS, "x": range(0, 800, 2), "unused": TEXTS}, 50))


@pytest.fixture
def decoded(monkeypatch):
    """The columns that pyarrow has decoded."""
    names, real = set(), RowGroup.decode
    monkeypatch.setattr(RowGroup, "decode", lambda self, these, *rest: names.update(these) or real(self, these, *rest))
    return names


def tokenise(table):
    return {"tokens": [[len(word) for word in text.split()] for text in table["text"].to_pylist()]}


def count_tokens(table):
    return {"count": pc.list_value_length(table["tokens"])}


def column(source, name, **options):
    return flat(batch[name].tolist() for batch in gl.Loader(source, 64, columns=[name], **options))


class Counting:
    """Wraps a function, and counts the rows that it is given."""

    def __init__(self, function):
        self.function, self.rows = function, 0

    def __call__(self, table):
        self.rows += len(table)
        return self.function(table)


def test_it_is_lazy_and_leaves_its_source_alone(data):
    mapped = data.map(function := Counting(tokenise))
    assert (len(mapped), repr(mapped), function.rows) == (400, repr(data).replace("4 columns", "mapped by Counting"), 0)
    assert (mapped.schema, function.rows) == (pa.schema({"tokens": pa.list_(pa.int64())}), 50)
    assert data.schema.names == ["text", "x", "unused", "id"]


def test_maps_chain_and_the_loader_s_transform_comes_last(data):
    mapped = data.map(tokenise, **ADD).map(count_tokens, reads=["tokens"], passthrough=True)
    mapped = mapped.map(lambda table: {"x": pc.add(table["x"], table["count"])}, passthrough=True)
    assert mapped.schema.names == ["text", "x", "unused", "id", "tokens", "count"]
    expected = [2 * row + len(tokens) for row, tokens in enumerate(TOKENS)]
    assert column(mapped, "x") == expected
    assert column(mapped, "x", transform=lambda table: {"x": pc.negate(table["x"])}) == [-x for x in expected]
    assert ids(gl.Loader(mapped, 32, shuffle=True)) == ids(gl.Loader(data, 32, shuffle=True))


def test_only_what_is_used_is_decoded_and_run(data, decoded):
    function = Counting(tokenise)
    mapped = data.map(function, **ADD)
    batch = next(iter(gl.Loader(mapped, 400, columns=["tokens", "x"], decoder="arrow")))
    assert (batch["tokens"].values.tolist(), batch["x"].tolist()) == (flat(TOKENS), list(range(0, 800, 2)))
    assert decoded == {"text", "x"}
    loader, function.rows = gl.Loader(mapped, 400, columns=["x"]), 0
    assert (len(list(loader)), function.rows, loader.stats().decoders) == (1, 0, {"x": ["pages"]})


def test_times_that_pass_through_keep_their_digits(tmp_path):
    times = pa.array([1001, 2002], pa.timestamp("ns"))
    data = gl.Dataset(write(tmp_path, {"t": times, "u": pa.array([1, 2], pa.timestamp("ms"))}))
    mapped = data.map(lambda table: {"n": table["u"].cast(pa.int64())}, reads=["u"], passthrough=True)
    columns = {"t": gl.Column("t", unit="ns"), "u": gl.Column("u", unit="ns"), "n": "n"}
    (batch,) = gl.Loader(mapped, 2, columns=columns)
    assert [batch[name].tolist() for name in "tun"] == [[1001, 2002], [10**6, 2 * 10**6], [1000, 2000]]


def test_a_dict_may_hold_lists_arrays_and_tensors(data):
    def function(table):
        x = table["id"].to_numpy()
        cube = np.arange(6, dtype=np.uint8).reshape(2, 3) + x[:, None, None].astype(np.uint8)
        columns = {"nan": [float("nan")] * len(x), "matrix": np.stack([x, -x]).T, "cube": cube, "arrow": table["x"]}
        tensors = {"tensor": torch.tensor(x, dtype=torch.bfloat16), "ragged": [torch.arange(n % 3) for n in x]}
        return collections.UserDict(columns | tensors | {"words": np.array(["w"] * len(x))})

    batch = next(iter(gl.Loader(data.map(function), 3, fill=0)))
    assert batch["nan"].isnan().all()
    assert batch["matrix"].tolist() == [[0, 0], [1, -1], [2, -2]]
    assert batch["cube"][2].tolist() == [[2, 3, 4], [5, 6, 7]]
    assert (batch["arrow"].tolist(), batch["tensor"].tolist()) == ([0, 2, 4], [0, 1, 2])
    assert (batch["ragged"].values.tolist(), batch["words"]) == ([0, 0, 1], ["w"] * 3)


def test_matrices_of_varying_width_become_lists_once_their_type_is_named(data):
    def function(table):
        return {"ones": np.ones((len(table), 1 + (table["id"][0].as_py() >= 350)), int)}

    with refused(ValueError, r"schema=\{'ones': pyarrow.list_"):
        list(gl.Loader(data.map(function), 400))
    assert gl.Packed(data.map(function, schema={"ones": pa.list_(pa.int8())}), "ones", 1).tokens == 450


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        ({}, {}, "a dict with no columns"),
        ({"a": "x" * 50}, {}, "array or a list for each column.* str in column 'a'"),
        ({"a": 1}, {}, "array or a list for each column.* int in column 'a'"),
        ({"a": [1] * 50, "b": [1]}, {}, "50 rows in column 'a', but 1 in 'b'"),
        ({"a": [1]}, {}, "gave 1 rows for 50 .* gpuload.prepare"),
        ({"a": [1, "b"] * 25}, {}, "column 'a' .* do not convert"),
        ({"a": [1.5] * 50}, {"schema": {"a": "int8"}}, "column 'a' .* do not convert"),
        ({"a": [1] * 50}, {"read": ["x"]}, "no option 'read'. Did you mean 'reads'"),
        ({"a": [1] * 50}, {"reads": "x"}, "reads must be a list"),
        ({"a": [1] * 50}, {"reads": ["txt"]}, "Did you mean 'text'"),
        ({"a": [1] * 50}, {"passthrough": ["x"]}, "passthrough must be"),
    ],
)
def test_mistakes_are_named(data, result, options, message):
    with refused(ValueError, message):
        gl.Loader(data.map(lambda table: result, **options), 1)


def test_a_host_transform_cannot_follow_one_on_the_gpu(data):
    on_gpu = data.map(lambda frame: frame, format="cudf", schema={"x": "int64"})
    with refused(ValueError, "cannot follow one with format='cudf'"):
        gl.Loader(on_gpu, 1, transform=lambda table: table)


def test_a_filter_on_a_column_that_passes_through_runs_no_function(data):
    mapped = data.map(function := Counting(tokenise), **ADD)
    assert (len(low := mapped.filter([("x", "<", 300)])), function.rows) == (150, 50)
    assert gl.Loader(low, 1).state_dict() == gl.Loader(data.filter([("x", "<", 300)]), 1).state_dict()
    assert [column(part, "id") for part in mapped.split("id", [0.7, 0.3])] == [
        column(part, "id") for part in data.split("id", [0.7, 0.3])
    ]


def test_a_filter_sees_the_results_and_a_function_only_the_rows_that_are_left(data):
    def invert(table):
        return {"x": [1000 // x for x in table["x"].to_pylist()], "id": table["id"]}

    chosen = data.filter([("x", ">", 0)]).map(invert).filter([("x", ">=", 4)]).filter(pc.field("id") != 7)
    chosen = chosen.map(lambda table: {"odd": pc.bit_wise_and(table["x"], 1)}, passthrough=True).filter(("odd", "=", 1))
    expected = [row for row in range(1, 400) if 500 // row >= 4 and row != 7 and 500 // row % 2]
    assert len(chosen) == len(expected)
    assert column(chosen, "id") == expected == sorted(column(chosen, "id", shuffle=True, shuffle_window=60))
    with refused(KeyError, "no column 'text'"):
        chosen.filter([("text", "=", "def")])
    assert (len(nothing := chosen.filter([("x", "<", 0)])), nothing.schema) == (0, chosen.schema)


def test_a_split_by_a_result_is_the_split_of_those_values_and_can_be_split_again(data):
    renamed = data.map(lambda table: {"key": table["x"], "id": table["id"]})
    for ours, stored in zip(renamed.split("key", [0.7, 0.3]), data.split("x", [0.7, 0.3]), strict=True):
        assert column(ours, "id") == column(stored, "id")
        assert column(ours.split("key", [0.5, 0.5])[1], "id") == column(stored.split("x", [0.5, 0.5])[1], "id")
    half = data.split("x", [0.5, 0.5])[0]
    parts = half.map(lambda table: table).split("x", [0.5, 0.5])
    assert sorted(flat(column(part, "id") for part in parts)) == column(half, "id")
    assert min(map(len, parts)) > 0.35 * len(half)


def test_vocabulary_sees_the_results(data):
    assert data.map(tokenise).vocabulary("tokens") == [1, 2, 3, 4]
    assert data.map(lambda table: {"text": pc.utf8_upper(table["text"])}).vocabulary("text", max_size=2) == ["", "A BC"]


def test_its_own_error_is_not_blamed_on_the_file_while_counting(data):
    def function(table):
        return tokenise(table) if table["id"][0].as_py() < 300 else table["text"].cast(pa.int8())

    with pytest.raises(pa.ArrowInvalid, match=r"(?s)Failed to parse.*Raised by transform, on row group 6 of"):
        gl.Packed(data.map(function), "tokens", 8)


@pytest.mark.filterwarnings("ignore:A row group")
@pytest.mark.parametrize("window", ["auto", 5])
def test_packed_counts_and_delivers_the_results(data, tmp_path, window):
    stored = gl.Packed(write(tmp_path / "tokens", {"tokens": TOKENS}, 50), "tokens", 9, eos=0)
    packed = gl.Packed(data.map(tokenise, **ADD), "tokens", 9, eos=0)
    assert (len(packed), packed.tokens) == (len(stored), 1100)
    options = {"shuffle": True, "shuffle_window": window}
    assert column(packed, "tokens", **options) == column(stored, "tokens", **options)


def test_packed_refuses_results_that_are_not_those_it_counted(data):
    repeats = [1]
    packed = gl.Packed(data.map(lambda table: {"tokens": [[7] * repeats[0]] * len(table)}), "tokens", 5)
    repeats[0] = 2
    with refused(ValueError, "transform gives other results for row group 0 .* than when they were counted"):
        list(gl.Loader(packed, 4))


def test_windows_find_their_series_in_the_results(data, tmp_path):
    def to_series(table):
        return {"user": pc.divide(table["id"], 7), "t": table["x"], "id": table["id"]}

    stored = write(tmp_path / "series", {"user": np.arange(400) // 7, "t": range(0, 800, 2)}, 50)
    ours, expected = (gl.Windows(source, 4, by="user", time="t") for source in (data.map(to_series), stored))
    assert column(ours, "id") == column(expected, "id") != []
    assert column(ours, "id", transform=lambda table: table.select(["id"])) == column(expected, "id")
    with refused(ValueError, "column 't' goes back from 0 to -2"):
        gl.Windows(data.map(lambda table: {"t": pc.negate(table["x"])}), 4, time="t")


def test_each_source_of_a_mix_has_its_own(data, tmp_path):
    other = gl.Dataset(write_at(tmp_path / "other.parquet", {"value": [-1] * 400}))
    mix = gl.Mix({"a": (data, 1), "b": (other.map(lambda table: table.rename_columns(["x"])), 1)})
    assert sorted(column(mix, "x")) == [-1] * 400 + list(range(0, 800, 2))
    narrow = write_at(tmp_path / "tokens.parquet", {"tokens": pa.array([[9, 9]] * 9, pa.list_(pa.int16()))})
    sources = {"a": (gl.Packed(narrow, "tokens", 2), 1), "b": (gl.Packed(data.map(tokenise), "tokens", 2), 1)}
    assert column(gl.Mix(sources, samples=4), "tokens") == [[9, 9], [1, 2], [9, 9], [3, 1]]


def adding(name, amount):
    return lambda table: {name: pc.add(table["x"], amount)}


def test_a_folder_cache_tells_chains_apart(data, tmp_path):
    def mapped(*steps):
        result = data
        for name, amount in steps:
            result = result.map(adding(name, amount), reads=["x"], passthrough=True, version=1)
        return result

    cases = [([("x", 1), ("y", 10)], 11), ([("y", 10), ("x", 1)], 10), ([("x", 2), ("y", 10)], 12), ([("y", 3)], 3)]
    for shards in 8, 0:
        for steps, first in cases:
            loader = gl.Loader(mapped(*steps), 400, columns=["y", "x"], cache=tmp_path / "cache")
            assert (next(iter(loader))["y"][0], loader.stats().shards) == (first, shards)
    with refused(ValueError, r"map\(fn, version=1\)"):
        gl.Loader(data.map(tokenise), 1, cache=tmp_path / "cache")


def test_a_folder_cache_follows_a_function_that_only_divides_the_series(data, tmp_path):
    def inner(cut):  # these differ in where a series ends, and agree in every count
        def function(table):
            return {"user": np.searchsorted([10, cut, 40], table["id"].to_numpy(), "right")}

        return gl.Windows(data.map(function, reads=["id"], passthrough=True, version=1), 2, by="user")

    for cut in 20, 30:
        assert column(inner(cut), "id", cache=tmp_path / "cache") == column(inner(cut), "id")


def test_a_map_and_the_loader_s_transform_share_a_folder_cache(data, tmp_path):
    transform = gl.Transform(tokenise, version=1)
    list(gl.Loader(data, 400, transform=transform, cache=tmp_path / "cache"))
    loader = gl.Loader(data.map(transform), 400, cache=tmp_path / "cache")
    assert (next(iter(loader))["tokens"].values.tolist(), loader.stats().shards) == (flat(TOKENS), 0)


@pytest.mark.parametrize("cache", ["host", "folder"])
def test_a_cache_follows_the_function_of_any_source_of_a_mix(data, tmp_path, cache):
    amount = [1]
    mapped = data.map(lambda table: {"x": pc.add(table["x"], amount[0])}, version=1)
    cache = tmp_path / "cache" if cache == "folder" else cache
    loader = gl.Loader(gl.Mix({"a": (data, 1), "b": (mapped, 1)}), 800, columns=["x"], cache=cache)
    for amount[0] in 1, 1, 5:
        assert list(loader)[0]["x"][:2].tolist() == [0, amount[0]]  # noqa: RUF015


@pytest.mark.parametrize("version", [None, 1])
def test_an_index_file_keeps_counts_only_for_a_version_and_never_those_of_another_function(data, tmp_path, version):
    def counts(repeats):
        function = Counting(
            lambda table: {"tokens": [[1] * (1 + (row > 300) * repeats) for row in table["id"].to_numpy()]}
        )
        mapped = gl.Dataset(data.files, index=tmp_path / "index").map(function, version=version)
        long = mapped.filter(pc.list_value_length(pc.field("tokens")) > 2)
        return gl.Packed(mapped, "tokens", 1).tokens, len(long), function.rows > 400

    assert counts(1) == (499, 0, True)
    assert counts(2) == (598, 99, True)
    assert counts(1) == (499, 0, version is None)
    assert counts(2) == (598, 99, version is None)


def test_it_pickles_and_resumes(data):
    mapped = data.map(tokenise, **ADD).map(count_tokens, passthrough=True).filter([("count", ">", 0)])
    loader = gl.Loader(gl.Packed(mapped, "tokens", 7), 10, shuffle=True)
    batches = iter(loader)
    next(batches), next(batches)
    copied, restored = (
        pickle.loads(pickle.dumps(loader)),
        gl.Loader(gl.Packed(pickle.loads(pickle.dumps(mapped)), "tokens", 7), 10),
    )
    restored.load_state_dict(loader.state_dict())
    assert [batch["tokens"].tolist() for batch in restored] == [batch["tokens"].tolist() for batch in batches] != []
    assert [batch["tokens"].tolist() for batch in copied] == [batch["tokens"].tolist() for batch in loader]


def test_a_method_of_the_loader_s_owner_does_not_keep_it_alive(data):
    class Trainer:
        def function(self, table):
            return tokenise(table)

    trainer = Trainer()
    trainer.loader = gl.Loader(gl.Packed(data.map(trainer.function), "tokens", 7), 10)
    gone = weakref.ref(trainer)
    assert len(list(trainer.loader)) == 10
    del trainer
    eventually(lambda: gc.collect() is None or gone() is None)


def test_a_reader_can_run_a_function_that_drops_and_adds_rows(data):
    def words(table):
        rows = zip(table["id"].to_pylist(), table["text"].to_pylist(), strict=True)
        return {"word": [word for row, text in rows if 120 <= row < 300 for word in text.split()]}

    table = try_transforms([gl.Transform(words)], data._index, last_keeps_rows=False)
    assert table.info.schema == pa.schema({"word": pa.string()})
    batches = [batch for shard in table.rows.shards() for batch in table.reader().read(shard)]
    assert pa.Table.from_batches(batches)["word"].to_pylist() == " ".join(TEXTS[120:300]).split()


def test_a_slow_transform_shows_its_progress_and_stats_point_to_prepare(data, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 500)
    list(gl.Loader(data.map(tokenise), 400, shuffle=True))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    shown = []

    def slow(table):
        if table["id"][0].as_py() == 150 and threading.current_thread() is not threading.main_thread():
            eventually(lambda: shown.append(capsys.readouterr().err) or "150/400" in "".join(shown))
        return tokenise(table)

    loader = gl.Loader(data.map(slow), 400, shuffle=True, workers=1)
    assert len(list(loader)) == 1
    assert "transform, for the first batch (gpuload.prepare would run it only once)" in "".join(shown)
    assert "The slowest stage is transform. Run it once with gpuload.prepare" in str(loader.stats())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    gl.Packed(data.map(tokenise), "tokens", 4)
    assert "8/8" in capsys.readouterr().err.partition("transform, for the tokens")[2]
