"""The page decoder's way with the first few rows of a shard. pyarrow is its oracle."""

import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from gpuload.decode.base import DecodeResources
from gpuload.decode.choose import choose_decoders
from gpuload.decode.context import LoadContext
from gpuload.decode.pages import chunks
from gpuload.device.cpu import CpuDevice
from tests.decode.pages import TYPES, write_random_file
from tests.support import flat, refused, run, write


def load_head(data, columns, rows, decoder="auto"):
    """Return the bytes of each output, and the numbers of those that the first decoder gave."""
    spec, context = gl.Loader(data, 1, columns=columns)._factory.sources.all[0].spec, LoadContext(CpuDevice())
    chain = choose_decoders(spec, DecodeResources(context.device, cores=1, open_shards=1), decoder, None)
    head = next(data._index.shards())._replace(stop=rows)
    (block,) = chain.load_head(head, context)
    parts = {number: [bytes(one.view("u1")) for one in part if one] for number, part in block.parts.items()}
    return (block.rows, parts, block.objects), list(chain._decoders[0].decode_head(head, context))


@pytest.mark.parametrize("seed", range(60))
def test_a_head_has_pyarrows_values(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "data.parquet"
    options = {"use_byte_stream_split": False}
    if seed % 3:  # large pages, of which only the start is decompressed
        options |= {"compression": "snappy", "data_page_size": 1 << 20, "dictionary_pagesize_limit": 1 << 20}
    spec = write_random_file(rng, path, TYPES[seed % len(TYPES)], rng.choice(["flat", "field"]), 15_000, **options)
    data = gl.Dataset(path, filters=pc.bit_wise_and(pc.field("id"), 5) == 4 if seed % 4 == 0 else None)
    columns, rows = {"x": spec, "id": "id"}, int(rng.choice([1, 9, 300, 3000]))
    head, by_pages = load_head(data, columns, rows)
    assert head == load_head(data, columns, rows, "arrow")[0]
    assert 1 in by_pages


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False}, {"data_page_version": "2.0", "use_dictionary": False}]
)
def test_a_large_page_is_not_decompressed_whole(tmp_path, monkeypatch, options):
    data = gl.Dataset(write(tmp_path, {"x": np.arange(50_000) * 1000}, **options))
    monkeypatch.setattr(chunks, "DECOMPRESSORS", {1: lambda _, plain: pytest.fail(f"{len(plain)} bytes")})
    assert load_head(data, ["x"], 100) == ((100, {0: [(np.arange(100) * 1000).tobytes()]}, {}), [0])


def test_pyarrow_reads_lists_strings_and_what_a_sorted_dictionary_hides(tmp_path):
    words = pa.DictionaryArray.from_arrays(np.arange(9000, dtype="i4")[::-1], [f"word {i}" for i in range(9000)])
    data = gl.Dataset(write(tmp_path, {"list": [[1, 2]] * 9000, "word": words}))
    for columns, expected in (["list", "word", "id"], [2]), ({"word": gl.Hashed("word", 1 << 40), "id": "id"}, []):
        head, by_pages = load_head(data, columns, 5)
        assert (head[:2], by_pages) == (load_head(data, columns, 5, "arrow")[0][:2], expected)
        assert flat(array.to_pylist() for array in head[2].values()) in ([], words[:5].to_pylist())


def test_a_slice_of_the_fuzzer():
    outcomes = json.loads(run([sys.executable, "-m", "tests.decode.fuzz", "1500", "--heads"]).stdout)
    assert min(outcomes["refused"], outcomes["as pyarrow"]) > 100


def test_damage_is_noticed_in_a_row_group_that_only_lends_its_first_rows(tmp_path):
    path = write(tmp_path, {"x": np.arange(39_000) % 1000}, 20_000, use_dictionary=False)
    chunk, stored = pq.read_metadata(path).row_group(1).column(0), bytearray(path.read_bytes())
    end = chunk.data_page_offset + chunk.total_compressed_size
    stored[end - 9 : end] = bytes([255] * 9)
    path.write_bytes(stored)
    with refused(Exception, "row group 1"):
        list(gl.Loader(gl.Windows(path, 20_010, 20_010), 1, columns=["x"]))
