import datetime

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import xxhash

import gpuload as gl
from tests.support import refused, write_at
from tests.values import delivered


@pytest.fixture
def days(tmp_path):
    for day in 1, 2, 10, "__HIVE_DEFAULT_PARTITION__":
        write_at(tmp_path / f"day={day}/part-0.parquet", {"x": [0, 1, 2], "tag": ["a", "b", "c"]})
    return tmp_path


def test_a_key_is_a_typed_column(days):
    assert gl.Dataset(days).schema == pa.schema({"x": pa.int64(), "tag": pa.string(), "day": pa.int64()})
    (batch,) = gl.Loader(days, 99, columns={"day": gl.Column("day", fill=-1)})
    assert batch["day"].tolist() == [1, 1, 1, 2, 2, 2, 10, 10, 10, -1, -1, -1]
    with refused(ValueError, "Column 'day' has nulls in .*__HIVE_DEFAULT_PARTITION__"):
        gl.Loader(days, 1)


@pytest.mark.parametrize(
    "filters",
    [
        [("day", ">=", 2), ("x", ">", 0)],
        [[("day", "==", 2), ("tag", "in", ["b", "c"])], [("day", "in", {10}), ("x", "!=", 0)]],
        (pc.field("day") >= 2) & (pc.field("x") > 0),
        pc.field("day").isin([2, 10]) & pc.field("tag").isin(["b", "c"]),
        (pc.field("day") * 2 > 3) & ~pc.starts_with(pc.field("tag"), "a"),
    ],
)
def test_a_partition_that_a_filter_rules_out_is_never_opened(days, filters):
    (days / "day=1/part-0.parquet").write_bytes(b"not Parquet")
    data = gl.Dataset(days, filters=filters)
    assert delivered(data, columns=["day", "x"]) == {"day": [2, 2, 10, 10], "x": [1, 2, 1, 2]}
    assert len(gl.Loader(data, 1)) == 4  # and the null day needs no fill


def test_a_filter_of_the_wrong_type_raises(days):
    for filters in [("day", ">=", "2")], pc.field("day") == "2", [("day", "in", ["2"])], [("tag", "==", 1)]:
        with refused(TypeError, "filters cannot be applied: .*' is (int64|string)"):
            gl.Dataset(days, filters=filters)


@pytest.mark.parametrize(
    ("spellings", "kind", "values"),
    [
        (["-3", "01", "NULL"], pa.int64(), [-3, 1, None]),
        (["01", "1"], pa.string(), ["01", "1"]),
        (["1", "9" * 30], pa.string(), ["1", "9" * 30]),
        (["0.5", "2"], pa.float64(), [0.5, 2]),
        (["01234", "20000"], pa.string(), ["01234", "20000"]),
        (["1.10"], pa.string(), ["1.10"]),
        (["1.0E-4", "1e-05", "0.001"], pa.float64(), [0.0001, 0.00001, 0.001]),
        (["1e5", "12e3"], pa.string(), ["1e5", "12e3"]),
        (["0.5", str(2**53 + 1)], pa.string(), ["0.5", str(2**53 + 1)]),
        (["0.12345678901234567890123"], pa.string(), ["0.12345678901234567890123"]),
        (["1.1", "1.10"], pa.string(), ["1.1", "1.10"]),
        (["False", "true"], pa.bool_(), [False, True]),
        (["2024-02-29"], pa.date32(), [datetime.date(2024, 2, 29)]),
        (["2023-02-29"], pa.string(), ["2023-02-29"]),
        (["2024-01-02 03%3A04%3A05"], pa.timestamp("us"), [datetime.datetime(2024, 1, 2, 3, 4, 5)]),
        (["", "NULL", "a%2Fb=%C3%A9", "nan"], pa.string(), ["", "NULL", "a/b=é", "nan"]),
    ],
)
def test_a_key_s_type_keeps_all_its_values_apart(tmp_path, spellings, kind, values):
    for number, spelling in enumerate(spellings):
        write_at(tmp_path / f"n={number}/k={spelling}/a.parquet", {"x": [0]})
    seen = []
    gl.Loader(tmp_path, 1, transform=lambda table: seen.append(table.schema) or table, fill=0)
    assert seen[0].field("k").type == kind
    for number, value in enumerate(values):
        assert delivered(gl.Dataset(tmp_path, filters=[("k", "==", value)]))["n"] == [number]


@pytest.fixture
def codes(tmp_path):
    for number, code in enumerate(["01234", "20000", "00007"]):
        write_at(tmp_path / f"data/zip={code}/a.parquet", {"x": [number]})
    return tmp_path / "data"


@pytest.mark.parametrize("kind", ["string", pa.string()])
def test_a_key_that_is_given_as_a_string_keeps_its_zeros(codes, kind):
    data = gl.Dataset(codes, partition_types={"zip": kind})
    assert delivered(data) == {"x": [2, 0, 1], "zip": ["00007", "01234", "20000"]}
    assert delivered(data.filter([("zip", "==", "00007")]))["x"] == [2]
    (codes / "zip=20000/a.parquet").write_bytes(b"not Parquet")
    assert delivered(gl.Dataset(codes, filters=[("zip", "<", "1")], partition_types={"zip": kind}))["x"] == [2, 0]


@pytest.mark.parametrize(
    ("spelling", "kind", "value"),
    [
        ("7", pa.uint8(), 7),
        ("7", pa.float64(), 7.0),
        ("1", pa.bool_(), True),
        ("2024-01-02", pa.timestamp("s"), datetime.datetime(2024, 1, 2)),
        ("2024-01-02T03Z", pa.timestamp("ms", "UTC"), datetime.datetime(2024, 1, 2, 3, tzinfo=datetime.UTC)),
    ],
)
def test_a_key_has_the_type_that_is_given(tmp_path, spelling, kind, value):
    for number, own in enumerate([spelling, "NULL"]):
        write_at(tmp_path / f"k={own}/a.parquet", {"x": [number]})
    data = gl.Dataset(tmp_path, filters=[("k", "==", value)], partition_types={"k": kind})
    assert data.schema.field("k").type == kind
    assert delivered(data)["x"] == [0]


def test_padded_months_days_and_hours_are_numbers(tmp_path):
    write_at(tmp_path / "month=01/day_of_year=032/hour=00/agent=007/a.parquet", {"x": [0]})
    assert delivered(tmp_path) == {"x": [0], "month": [1], "day_of_year": [32], "hour": [0], "agent": ["007"]}


@pytest.mark.parametrize(
    "spellings",
    [
        [*map(str, range(-3, 12)), "NULL"],
        [f"{month:02}" for month in range(1, 13)],
        [f"2024-01-{day:02}" for day in range(1, 13)],
        ["true", "false"],
    ],
    ids=lambda spellings: spellings[0],
)
def test_a_new_folder_moves_no_row_between_splits(tmp_path, spellings):
    def parts(**options):
        found = gl.Dataset(tmp_path, **options).split("user", [0.25] * 4, seed=2)
        return [set(delivered(part, columns=["x"])["x"]) - {-1} if len(part) else set() for part in found]

    for number, spelling in enumerate(spellings):
        write_at(tmp_path / f"user={spelling}/a.parquet", {"x": [number]})
    inferred, as_text = parts(), parts(partition_types={"user": "string"})
    assert inferred != as_text
    write_at(tmp_path / "user=guest/a.parquet", {"x": [-1]})
    assert (parts(), parts(partition_types={"user": "string"})) == (inferred, as_text)
    with refused(ValueError, "'int8' for 'user', but that cannot read the value .* in .*user="):
        parts(partition_types={"user": "int8"})


@pytest.mark.parametrize("transform", [None, lambda table: table], ids=["plain", "transformed"])
def test_a_new_folder_changes_no_hashed_id(tmp_path, transform):
    def hashed(**options):
        columns = {"id": gl.Column(gl.Hashed("user", 2**62), fill=-1)}
        return delivered(gl.Dataset(tmp_path, **options), columns=columns, transform=transform)["id"]

    for user in 7, 8, "NULL":
        write_at(tmp_path / f"user={user}/a.parquet", {"x": [0]})
    before = hashed()
    write_at(tmp_path / "user=guest/a.parquet", {"x": [0]})
    assert hashed() == [*before, xxhash.xxh64_intdigest(b"guest") % 2**62]
    assert hashed(partition_types={"user": "string"})[0] == xxhash.xxh64_intdigest(b"7") % 2**62
    assert gl.Dataset(tmp_path).schema == pa.schema({"x": pa.int64(), "user": pa.string()})


@pytest.mark.parametrize("stored", [None, "guest", "9"])
def test_nor_does_a_neighbour_that_stores_the_key_or_a_transform_that_renames_it(tmp_path, stored):
    def first_id():
        renamed = lambda table: table.select(["user"]).rename_columns(["u"])  # noqa: E731
        return delivered(tmp_path, columns={"id": gl.Hashed("u", 2**62)}, transform=renamed)["id"][0]

    write_at(tmp_path / "user=7/a.parquet", {"x": [0]})
    before = first_id()
    write_at(tmp_path / f"user={stored or 'guest'}/a.parquet", {"x": [0]} | ({"user": [stored]} if stored else {}))
    assert first_id() == before


def test_an_index_and_a_cache_keep_a_key_s_types_apart(codes, tmp_path):
    for kind, values in [("int64", [7, 1234, 20000]), (None, ["00007", "01234", "20000"])] * 2:
        data = gl.Dataset(codes, partition_types=kind and {"zip": kind}, index=tmp_path / "index")
        assert delivered(data, cache=tmp_path / "cache")["zip"] == values


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("string", TypeError, "must be a dict"),
        ({"zip": str}, TypeError, "for 'zip'. Give 'string'"),
        ({"zip": "text"}, TypeError, "gives 'text' for 'zip'. Give 'string'"),
        ({"zip": "float16"}, TypeError, "gives 'float16' for 'zip'. Give 'string'"),
        ({"zips": "string"}, KeyError, "Did you mean 'zip'"),
        ({"x": "string"}, KeyError, "'x', which is not a partition key. The source has 'zip'"),
        ({"zip": "int8"}, ValueError, "cannot read the value '01234'"),
    ],
)
def test_wrong_partition_types_are_refused(codes, given, error, message):
    with refused(error, message):
        gl.Dataset(codes, partition_types=given)


def test_a_given_type_must_be_the_one_that_files_store(tmp_path):
    write_at(tmp_path / "n=1/zip=01/a.parquet", {"n": [1], "zip": pa.array(["01"], pa.large_string())})
    assert delivered(gl.Dataset(tmp_path, partition_types={"zip": "string"}))["zip"] == ["01"]
    with refused(ValueError, "the files store that column too, as 'int64'"):
        gl.Dataset(tmp_path, partition_types={"n": "string"})


def test_a_date_key_can_be_compared_with_text(tmp_path):
    for day in "2024-01-09", "2024-01-10":
        write_at(tmp_path / f"date={day}/a.parquet", {"x": [0]})
    assert delivered(gl.Dataset(tmp_path, filters=[("date", ">", "2024-01-09")]))["date"] == [19732]


def test_keys_count_however_the_files_are_named(tmp_path):
    path = write_at(tmp_path / "lr=0.1/data/y=2020/m=1/a.parquet", {"x": [0]})
    for source in path, path.parent, path.parents[2], path.parents[2] / "*/*/*.parquet", [path]:
        assert delivered(source) == {"x": [0], "y": [2020], "m": [1]}


def test_a_key_that_files_store_too_has_their_values(tmp_path):
    write_at(tmp_path / "day=1/a.parquet", {"day": [1.25, 1.75]})
    write_at(tmp_path / "day=2/a.parquet", {"day": [2.5]})
    assert delivered(gl.Dataset(tmp_path, filters=[("day", ">", 1.5)])) == {"day": ["1.75", "2.5"]}


@pytest.mark.parametrize("filters", [[("day", "==", 1)], pc.field("day") < 2, [("day", "==", 7)]])
def test_both_ways_to_filter_agree_where_a_file_contradicts_its_folder(tmp_path, filters):
    write_at(tmp_path / "day=1/a.parquet", {"day": [1, 1], "x": [0, 1]})
    write_at(tmp_path / "day=2/a.parquet", {"day": [2, 1, 7], "x": [2, 3, 4]})
    first, later = gl.Dataset(tmp_path, filters=filters), gl.Dataset(tmp_path).filter(filters)
    assert delivered(first) == delivered(later)
    assert delivered(first)["x"] in ([0, 1, 3], [4])


def test_a_stored_key_that_agrees_with_its_folder_prunes_too(tmp_path):
    write_at(tmp_path / "day=1/a.parquet", {"day": pa.array([1, 1], "int8")})
    write_at(tmp_path / "day=2/a.parquet", {"day": [2]}).write_bytes(b"not Parquet")
    assert delivered(gl.Dataset(tmp_path, filters=[("day", "<", 2)])) == {"day": [1, 1]}


def test_a_filter_that_rules_out_every_partition_gives_an_empty_data_set(days):
    data = gl.Dataset(days, filters=[("day", ">", 99)])
    assert (len(data), data.files, data.schema.names) == (0, [], ["x", "tag", "day"])
    assert (len(data.filter([("x", ">", 0)])), data.vocabulary("tag")) == (0, [])
    with refused(ValueError, "no rows that the filters"):
        gl.Loader(data, 1)


def test_a_state_does_not_fit_another_partition_whose_files_look_the_same(tmp_path):
    for day in 1, 2:
        write_at(tmp_path / f"day={day}/a.parquet", {"x": [day] * 4})
    state = gl.Loader(gl.Dataset(tmp_path, filters=[("day", "==", 1)]), 2).state_dict()
    gl.Loader(tmp_path / "day=1", 2).load_state_dict(state)
    with refused(ValueError, "state"):
        gl.Loader(gl.Dataset(tmp_path, filters=[("day", "==", 2)]), 2).load_state_dict(state)
