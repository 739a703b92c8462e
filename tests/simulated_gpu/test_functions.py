"""The user's functions on a GPU: transforms of cuDF frames, and what collate returns."""

import collections
import dataclasses
import importlib
import inspect
import re
import types

import pyarrow as pa
import pytest
import torch

import gpuload as gl
from tests.support import flat, ids, refused, write


def double(frame):
    frame["twice"] = frame["id"] + frame["id"]
    return frame


def framed(function=double, reads=("id",), **types):
    return gl.Transform(function, reads=reads, schema={"id": pa.int64(), "twice": pa.int64()} | types, format="cudf")


def twice(loader):
    return flat(batch["twice"].tolist() for batch in loader)


def test_to_batch_moves_every_tensor_to_the_gpu(machine):
    columns = {"x": gl.Padded("x", side="left"), "sparse": gl.Jagged("x"), "name": "name"}
    batch = gl.to_batch({"x": [[1], [2, 3]], "name": ["a", "b"]}, columns, device="cuda:1")
    assert [tensor.is_cuda for tensor in (*batch["x"], batch["sparse"].values, batch["sparse"].offsets)] == [True] * 4
    assert (batch["x"].values.tolist(), batch["sparse"].keys, batch["name"]) == ([[0, 1], [2, 3]], ["x"], ["a", "b"])


def test_a_frame_spans_many_row_groups_and_stays_on_the_gpu(machine, data):
    sizes = []
    loader = gl.Loader(data, 10, transform=framed(lambda frame: sizes.append(len(frame)) or double(frame)))
    assert twice(loader) == list(range(0, 206, 2))
    assert (sizes[0], loader.stats().decoders) == (103, {"id": ["cudf"], "twice": ["cudf"]})


def test_maps_of_frames_chain_through_the_host_and_pass_columns_through(machine, data):
    loader = gl.Loader(gl.Dataset(data).map(framed(), passthrough=True).map(framed()), 10)
    assert twice(loader) == list(range(0, 206, 2))
    assert "from several transforms" in loader.stats().decoders["twice"][0]


def test_in_a_mix_cudf_decodes_the_sources_that_have_no_transform_on_the_host(machine, data):
    negated = gl.Dataset(data).map(lambda table: {"id": -table["id"].to_numpy()})
    loader = gl.Loader(gl.Mix({"a": (negated, 1), "b": (data, 1)}), 10)
    assert flat(ids(loader)) == flat([-row, row] for row in range(103))
    assert [decoder.partition(":")[0] for decoder in loader.stats().decoders["id"]] == ["arrow", "cudf"]


def test_other_types_make_the_round_trip_through_arrow(machine, tmp_path):
    path = write(tmp_path, {"when": pa.array([5, 6], pa.timestamp("ms"))})
    loader = gl.Loader(path, 2, transform=framed(reads=["id", "when"], when=pa.timestamp("ms")))
    assert [batch["when"].tolist() for batch in loader] == [[5000, 6000]]
    assert "a transform of 'when', which is timestamp[ms]" in loader.stats().decoders["twice"][0]
    assert not machine.reads


def test_another_type_than_the_schemas_is_converted_on_the_host_with_a_warning(machine, data):
    with pytest.warns(gl.LoaderWarning, match="it gave INT64 in 'twice', not INT16"):
        assert twice(gl.Loader(data, 10, transform=framed(twice=pa.int16()))) == list(range(0, 206, 2))


@pytest.mark.parametrize("decoder", ["auto", "cudf"])
def test_errors_name_the_row_group(machine, data, decoder):
    with pytest.raises(KeyError, match=r"Raised by transform, on row group 0 of"):
        list(gl.Loader(data, 10, transform=framed(lambda frame: frame["nothing"]), decoder=decoder))
    with refused(ValueError, "must give the columns of its schema, but for row group 0 .* 'twice'"):
        list(gl.Loader(data, 10, transform=framed(lambda frame: frame), decoder=decoder))


def test_without_the_package_it_says_what_to_install(machine, data, uninstall):
    uninstall("cudf")
    with refused(RuntimeError, "the whole cudf package"):
        list(gl.Loader(data, 10, transform=framed()))


def test_the_real_frame_takes_the_calls_that_the_stand_in_does(request):
    if not request.config.getoption("--with-cudf"):
        pytest.skip("`make test-cudf` has the cudf package")
    frame = importlib.import_module("cudf").DataFrame
    for name, arguments in ("from_pylibcudf", ["table", "metadata"]), ("from_arrow", ["table"]):
        assert list(inspect.signature(getattr(frame, name)).parameters) == arguments
    assert "preserve_index" in inspect.signature(frame.to_arrow).parameters
    assert all(re.search('"columns"', inspect.getsource(own)) for own in (frame.from_pylibcudf, frame.to_pylibcudf))


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Opaque:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.filterwarnings("ignore:Batches are made on the CPU")
@pytest.mark.parametrize("without", ["nothing", "cupy"])
def test_host_tensors_are_moved_inside_any_container(machine, data, uninstall, without):
    def collate(batch):
        one, Pair = torch.ones(2, 3).T, collections.namedtuple("Pair", "a b")
        deep = types.MappingProxyType({"y": collections.deque([types.SimpleNamespace(z=one)])})
        return collections.OrderedDict(x=[Pair(one, "text"), (Frozen(one), deep)])

    uninstall(without)
    result = next(iter(gl.Loader(data, 10, collate=collate, device=1)))
    (pair, (frozen, deep)) = result["x"]
    assert (type(result), pair.b, machine.contexts) == (collections.OrderedDict, "text", {1})
    moved = pair.a, frozen.value, deep["y"][0].z
    assert [(own.is_cuda, own.tolist()) for own in moved] == [(True, [[1, 1]] * 3)] * 3


@pytest.mark.parametrize("wrap", [lambda ids: ids, lambda ids: ids.clone()], ids=["the batch's", "a new one"])
def test_a_result_is_waited_for_and_not_reused_while_a_slow_stream_reads_it(machine, data, wrap):
    copies, stream = [], torch.cuda.Stream(0)
    with torch.cuda.stream(stream):
        for result in gl.Loader(data, 1, collate=lambda batch: Opaque(wrap(batch["id"])), decoder="arrow"):
            torch.cuda._sleep(1)
            copies.append({"id": result.value.clone()})
    stream.synchronize()
    assert ids(copies) == [[row] for row in range(103)]
