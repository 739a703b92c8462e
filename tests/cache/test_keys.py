"""A field that is added to any record behind a block counts in the cache's keys, with no further code."""

import collections
import dataclasses
import datetime

import pyarrow as pa
import pytest

import gpuload as gl
from gpuload.cache.keys import recipe_key
from tests.support import write


def with_new_field(record, value):
    """The record as it would be if its class had gained a field whose default is None."""
    if dataclasses.is_dataclass(record):
        new_field = ("new", object, dataclasses.field(default=None, kw_only=True))
        grown = dataclasses.make_dataclass("Grown", [new_field], bases=(type(record),), frozen=True)
        return grown(**{field.name: getattr(record, field.name) for field in dataclasses.fields(record)}, new=value)
    defaults = [*record._field_defaults.values(), None]
    fields = collections.namedtuple("Fields", [*record._fields, "new"], defaults=defaults)
    methods = {name: method for name, method in vars(type(record)).items() if name == "key"}
    return type("Grown", (fields,), methods)(*record, value)


def grown_at(record, path, value):
    """`record`, in which the record at `path` has a new field. A step is a field's name or a position."""
    if not path:
        return with_new_field(record, value)
    step, *rest = path
    if isinstance(step, int):
        return (*record[:step], grown_at(record[step], rest, value), *record[step + 1 :])
    change = {step: grown_at(getattr(record, step), rest, value)}
    return dataclasses.replace(record, **change) if dataclasses.is_dataclass(record) else record._replace(**change)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    times = pa.array([datetime.datetime(2020, 1, 1)] * 2, pa.timestamp("ms"))
    return gl.Dataset(write(tmp_path_factory.mktemp("keys"), {"time": times, "text": ["a", "b"], "list": [[1], [2]]}))


@pytest.mark.parametrize(
    "path",
    [
        ("transform", "steps", 0),
        *(("layout", "outputs", number) for number in range(6)),
        ("layout", "outputs", 0, "groups", 0),
        ("layout", "outputs", 0, "groups", 0, "cast"),
        ("layout", "outputs", 0, "groups", 0, "inputs", 0),
        ("layout", "outputs", 0, "groups", 0, "inputs", 0, "conversion"),
        ("layout", "outputs", 1, "groups", 0, "inputs", 0, "coder"),
        ("layout", "outputs", 2, "padding"),
        ("layout", "outputs", 4, "inputs", 0),
    ],
    ids=str,
)
def test_a_new_field_of_an_output_or_a_transform_counts_unless_it_has_its_default(data, path):
    specs = [gl.Column("time", unit="s"), gl.Hashed("text", 9), gl.Padded("list"), gl.Jagged("list"), "text", gl.Seed()]
    loader = gl.Loader(data, 1, columns=dict(zip("abcdef", specs, strict=True)), transform=lambda table: table)
    spec = loader._factory.sources.all[0].spec
    before, unused, one, two = (
        recipe_key(one, [], ["code"]) for one in (spec, *(grown_at(spec, path, value) for value in (None, 1, 2)))
    )
    assert before == unused
    assert len({before, one, two}) == 3


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda data: gl.Packed(data, "list", 1), ()),
        (lambda data: gl.Windows(data, 1), ()),
        (lambda data: gl.Windows(data, 1), ("series",)),
    ],
)
def test_a_new_option_of_a_kind_of_sample_counts_unless_it_has_its_default(data, make, path):
    kind = make(data)._samples.kind
    assert grown_at(kind, path, None).key() == kind.key()
    assert grown_at(kind, path, 1).cache_key() == [*kind.cache_key(), ["new", 1]]
