"""The page decoder gives what pyarrow gives, or leaves the work to pyarrow and says why."""

import datetime
import json
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from gpuload.decode.cudf import thrift_writing as wire
from gpuload.decode.pages import chunks, stored, support
from gpuload.storage import ranges
from tests.bucket import Bucket
from tests.decode import fuzz
from tests.decode.pages import SHAPES, TYPES, decoders_if_same_as_pyarrow, write_random_file
from tests.support import PUBLIC, needs_public, refused, run, write


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("arrow_type", TYPES, ids=str)
def test_random_files_give_pyarrow_s_values(tmp_path, monkeypatch, arrow_type, shape):
    for case in range(4):
        rng, path = (
            np.random.default_rng([TYPES.index(arrow_type), SHAPES.index(shape), case]),
            tmp_path / f"{case}.parquet",
        )
        rows = int(rng.choice([1, 9, 700, 3000]))
        spec = write_random_file(
            rng, path, arrow_type, shape, rows, row_group_size=int(rng.choice([rows, 1 + rows // 3]))
        )
        monkeypatch.setattr(stored, "_READ_BYTES", int(rng.choice([300, 1 << 20])))  # so that pages straddle reads
        monkeypatch.setattr(chunks, "_MOST_PAGES", int(rng.choice([1, 512])))
        where = {"source": path.name, "filesystem": Bucket(tmp_path)} if case == 3 else {"source": path}
        filters = pc.bit_wise_and(pc.field("id"), int(rng.choice([1, 5, 64]))) == 0 if case % 2 else None
        assert decoders_if_same_as_pyarrow(gl.Dataset(**where, filters=filters), {"x": spec}) == {"x": ["pages"]}


@pytest.mark.parametrize("width", [63, 64])
def test_pages_that_are_written_past_the_cache(tmp_path, width):
    values = np.random.default_rng(width).random(9001 * width, np.float32)
    values = pa.array(values, mask=np.arange(len(values)) % 100_003 == 7)
    write(tmp_path, {"x": pa.FixedSizeListArray.from_arrays(values, width)}, use_dictionary=False)
    assert decoders_if_same_as_pyarrow(gl.Dataset(tmp_path), {"x": "x"}) == {"x": ["pages"]}


@pytest.mark.parametrize("rows", [50, 20_000])
def test_wide_stacks_casts_ids_and_strings_share_blocks(tmp_path, rows):
    rng = np.random.default_rng(rows)
    numbers = {f"f{i}": pa.array(rng.integers(9, size=rows) / 2, mask=rng.random(rows) < i % 3 / 9) for i in range(70)}
    words = pa.array(rng.choice(["a", "bb", "é"], rows))
    path = write(tmp_path, numbers | {"word": words, "list": [[1, 2], [], [3]] * (rows // 3) + [[4]] * (rows % 3)})
    columns = {
        "stack": gl.Stack(["f*", "id"], dtype="bfloat16", mask=True),
        "same": "f0",
        "again": "f0",
        "ids": gl.Stack([gl.Hashed("id", 99), gl.Hashed("word", 99), gl.Category("word", ["é", "bb", "a"])]),
        "padded": gl.Padded("list", dtype="int16", side="left"),
        "jagged": gl.Jagged(["list", "id"]),
        "word": "word",
    }
    decoders = decoders_if_same_as_pyarrow(path, columns, shuffle=True)
    assert decoders == {key: ["pages"] for key in columns} | {"word": ["arrow: pyarrow makes Python values"]}


@pytest.mark.parametrize(
    ("values", "options", "spec", "why"),
    [
        (
            [1, 2],
            {"use_dictionary": False, "column_encoding": {"x": "DELTA_BINARY_PACKED"}},
            "x",
            "has a delta encoding",
        ),
        ([Decimal("1.5")], {"store_decimal_as_integer": True}, "x", "is decimal128(2, 1) stored as INT32"),
        (np.ones(2, "float16"), {}, "x", "is halffloat stored as FIXED_LEN_BYTE_ARRAY"),
        ([datetime.datetime(2020, 1, 1)], {"flavor": "spark"}, "x", "is timestamp[us] stored as INT96"),
        ([[[[1], [2]]]], {}, gl.Column("x", shape=(1, 2, 1)), "has lists three deep or is a permuted tensor"),
    ],
)
def test_other_columns_go_to_pyarrow_one_by_one(tmp_path, values, options, spec, why):
    decoders = decoders_if_same_as_pyarrow(write(tmp_path, {"x": values}, **options), {"x": spec, "id": "id"})
    assert decoders == {"x": [f"arrow: 'x' {why}"], "id": ["pages"]}


def test_pyarrow_streams_what_would_need_much_memory(tmp_path, monkeypatch):
    path = write(tmp_path, {"x": [[1] * 9] * 50, "name": ["a"] * 50})
    (why,) = decoders_if_same_as_pyarrow(path, ["x"], shuffle_window=20)["x"]
    assert why == "arrow: the row group is larger than a window, and pyarrow streams it"
    monkeypatch.setattr(support, "_MOST_SCRATCH_BYTES", 1000)
    assert decoders_if_same_as_pyarrow(path, ["x"]) == {"x": ["pages"]}  # it needs no scratch space
    for source, columns in [
        (path, {"x": gl.Ragged("x", dtype="int8")}),
        (path, {"x": gl.Column("x", shape=(9,), mask=True)}),
        (path, ["x", "name"]),
        (gl.Dataset(path, filters=[("id", "<", 9)]), ["x"]),
    ]:
        (why,) = decoders_if_same_as_pyarrow(source, columns)["x"]
        assert why == "arrow: 'x' is too large to decode a whole row group at a time"
    monkeypatch.setattr(support, "_MOST_FETCHED_BYTES", 10)
    (why,) = decoders_if_same_as_pyarrow(gl.Dataset(path.name, filesystem=Bucket(tmp_path)), ["id"])["id"]
    assert why == "arrow: the row group is too large to fetch at once, and pyarrow streams it"


@pytest.mark.parametrize("spec", [gl.Stack("f*", dtype="float32"), None])
def test_the_columns_that_are_decoded_together_fit_the_scratch_space(tmp_path, monkeypatch, spec):
    path, widths, real = (
        write(tmp_path, {f"f{i}": np.arange(1000.0) for i in range(70)}),
        [],
        chunks.ChunkDecoder.decode,
    )
    monkeypatch.setattr(support, "_MOST_SCRATCH_BYTES", 8 * 8000)
    monkeypatch.setattr(chunks.ChunkDecoder, "decode", lambda *args: widths.append(len(args[1])) or real(*args))
    decoders_if_same_as_pyarrow(gl.Dataset(path, filters=[("f0", "<", 9)]), spec and {"f": spec})
    assert (max(widths), sum(widths)) == ((16, 70) if spec else (8, 71))


def test_files_that_differ_only_in_their_metadata_share_the_work_on_their_schema(tmp_path, monkeypatch):
    for number in range(12):
        pq.write_table(pa.table({"x": ["a"]}, metadata={"part": str(number)}), tmp_path / f"{number}.parquet")
    judged, real = [], support._judge_leaf
    monkeypatch.setattr(support, "_judge_leaf", lambda *args: judged.append(args) or real(*args))
    assert decoders_if_same_as_pyarrow(tmp_path, {"x": gl.Category("x", ["a"])}, workers=1) == {"x": ["pages"]}
    assert len(judged) == 1


def with_chunk_sizes(path, plain, stored_size):
    """Change the first chunk's two sizes in the footer."""
    chunk, contents = pq.read_metadata(path).row_group(0).column(0), path.read_bytes()
    start = len(contents) - 8 - int.from_bytes(contents[-8:-4], "little")
    old, new = (
        b"".join(wire.field(1, wire.I64) + wire.integer(size) for size in sizes)
        for sizes in [(chunk.total_uncompressed_size, chunk.total_compressed_size), (plain, stored_size)]
    )
    assert old in contents[start:]
    footer = contents[start:-8].replace(old, new, 1)
    path.write_bytes(contents[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


@pytest.mark.parametrize("overlap", [0, 3000])
def test_wrong_chunk_sizes_that_pyarrow_accepts(tmp_path, monkeypatch, overlap):
    """parquetjs gives the compressed size as the uncompressed one."""
    monkeypatch.setattr(ranges, "_LARGEST_REQUEST", 1)
    path = write(tmp_path, {"x": np.arange(5000)}, use_dictionary=False)
    size = pq.read_metadata(path).row_group(0).column(0).total_compressed_size
    with_chunk_sizes(path, size, size + overlap)
    for source in path, gl.Dataset(path.name, filesystem=Bucket(tmp_path)):
        assert decoders_if_same_as_pyarrow(source, None) == {"x": ["pages"], "id": ["pages"]}


def test_a_vocabulary_needs_only_the_strings_that_are_delivered(tmp_path):
    path = write(tmp_path, {"x": pa.DictionaryArray.from_arrays([0, 1, 0, None], ["a", "b", "unused"])})
    columns = {"x": gl.Column(gl.Category("x", ["a"]), fill=9)}
    assert decoders_if_same_as_pyarrow(gl.Dataset(path, filters=[("id", "!=", 1)]), columns) == {"x": ["pages"]}
    with refused(ValueError, "Column 'x' has the value 'b' in row group 0 .* for such values"):
        list(gl.Loader(path, 4, columns=columns))


@pytest.mark.parametrize("checksums", [False, True])
def test_a_damaged_page_is_an_error_that_names_the_file_and_the_column(tmp_path, checksums):
    path = write(tmp_path, {"x": [0, 1, 2] * 50}, compression="none", write_page_checksum=checksums)
    chunk, contents = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    # With a checksum, any index is found out. Without one, only an index outside the dictionary is.
    contents[chunk.dictionary_page_offset + chunk.total_compressed_size - 5] = 0 if checksums else 0xFF
    path.write_bytes(contents)
    with refused(ValueError, "row group 0 of .*data.parquet.*damaged.* The problem is in column 'x'.$"):
        list(gl.Loader(path, 10))


@needs_public
def test_the_public_files_give_pyarrow_s_values():
    read = 0
    for path in sorted(PUBLIC.rglob("*.parquet")):
        try:
            list(gl.Loader(path, 999, fill=0, decoder="arrow"))
        except gl.Error:
            continue
        read += ["pages"] in decoders_if_same_as_pyarrow(path, None, fill=0).values()
    assert read > 50


@pytest.mark.parametrize("case", [68_579, 101_528, 121_631, 208_593, 630_107])
def test_damage_that_only_a_strict_reader_notices(tmp_path, case):
    """A field of the wrong type, a list that became required, a wrong page type or index width, and a lost field."""
    victim = fuzz.Victim(case // 100, tmp_path, fuzz.GuardedMemory(), SHAPES[:5])  # which these were drawn from
    assert fuzz.run_case(case, victim).endswith("refused")


def test_damage_that_would_turn_a_page_s_only_bool_into_a_null(tmp_path):
    assert fuzz.run_case(916_806, fuzz.Victim(9168, tmp_path, fuzz.GuardedMemory())) == "refused"


def test_a_slice_of_the_fuzzer():
    outcomes = json.loads(run([sys.executable, "-m", "tests.decode.fuzz", "4000"]).stdout)
    assert min(outcomes[name] for name in ("refused", "as pyarrow", "footer refused")) > 100
