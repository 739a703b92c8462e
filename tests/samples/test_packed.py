"""Token streams cut into sequences."""

import itertools
import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import gpuload as gl
from tests.bucket import Bucket
from tests.samples.checks import NUMBER, QUIET, check_order, check_resumes, real, table_of, write_randomly
from tests.support import flat, refused, write, write_at

pytestmark = pytest.mark.filterwarnings(QUIET)
COLUMNS = NUMBER | {"tokens": "tokens"}


def read(batch):
    columns = (batch[name].tolist() for name in ("number", "tokens", "positions", "segments"))
    return real(batch, zip(*columns, strict=True))


def random_case(folder, rng):
    """A Packed, each shard's count, the sequences, and the tokens left over."""
    tokens, length = itertools.count(10), rng.randint(1, 12)
    lengths = [rng.choice([0, 1, 2, 3, 5, 8, 40]) for _ in range(rng.randint(1, 30))] + [length * 3]
    rows = [{"tokens": list(itertools.islice(tokens, n)), "keep": rng.random() < 0.8} for n in lengths]
    rows = [row if row["tokens"] or rng.random() < 0.5 else row | {"tokens": None} for row in rows]
    rows[-1]["keep"], filters = True, rng.choice([None, [("keep", "=", True)]])
    kind = rng.choice([pa.list_(pa.int32()), pa.large_list(pa.uint16())])
    sizes = write_randomly(folder, table_of(rows, tokens=kind, keep=pa.bool_()), rng, rng.choice([2, 9, 30]))
    bos, eos, overlap = rng.choice([None, 1]), rng.choice([None, 0, -2]), rng.choice([0, 1 % length, length - 1])

    stream, shards = [], flat([shard] * size for shard, size in enumerate(sizes))
    for document, (row, shard) in enumerate(zip(rows, shards, strict=True)):
        if row["keep"] or not filters:
            stream += [(token, document, shard) for token in (bos, *(row["tokens"] or []), eos) if token is not None]
    counts, samples = [0] * len(sizes), []
    for start in range(0, len(stream) - length + 1, length - overlap):
        own = stream[start : start + length]
        parts = [len(list(part)) for _, part in itertools.groupby(own, lambda token: token[1])]
        marks = flat(map(range, parts)), flat([number] * size for number, size in enumerate(parts))
        samples.append((len(samples), [token for token, *_ in own], *marks))
        counts[own[0][2]] += 1
    options = {"bos": bos, "eos": eos, "overlap": overlap, "dtype": rng.choice(["int16", "int64"])}
    data = gl.Dataset(folder, filters=filters)
    source = gl.Packed(data, "tokens", length, positions="positions", segments="segments", **options)
    assert (len(source), source.tokens, source.dropped) == (len(samples), len(stream), len(stream) - start - length)
    return source, counts, samples


@pytest.mark.parametrize("seed", range(60))
def test_sequences_and_their_order_are_the_references(tmp_path, seed, small_blocks):
    rng = random.Random(seed)
    check_order(*random_case(tmp_path, rng), read, rng, columns=COLUMNS, cache=rng.choice([None, "host"]))


@pytest.mark.parametrize("seed", range(6))
def test_it_resumes_from_every_step_at_another_world_size(tmp_path, seed, small_blocks):
    rng = random.Random(seed)
    check_resumes(random_case(tmp_path, rng)[0], read, rng, columns=COLUMNS)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path, {"tokens": [[1, 2, 3], [4], [5, 6, 7, 8, 9, 10], [11, 12]], "text": list("abcd")}, 1)


def test_shifted_labels_miss_no_token_and_the_tail_is_reported(path):
    source = gl.Packed(path, "tokens", 5, eos=0, overlap=1)
    (batch,) = loader = gl.Loader(source, 8)
    assert (list(batch), batch["tokens"].dtype) == (["tokens"], torch.int64)
    assert batch["tokens"][:, 1:].flatten().tolist() == [2, 3, 0, 4, 0, 5, 6, 7, 8, 9, 10, 0]
    assert repr(source) == "<Packed: 3 sequences of 5 from 16 tokens; the last 3 are dropped>"
    assert loader.stats().dropped == 3
    assert "3 tokens or rows of the data are in no sample" in str(loader.stats())


@pytest.mark.parametrize(("stored", "eos", "fill"), [("int32", 2**31, 0), ("int32", 0, -(2**40)), ("uint32", 0, 0)])
def test_tokens_that_need_64_bits_keep_them(tmp_path, stored, eos, fill):
    top = 2 ** (31 + (stored == "uint32")) - 1
    path = write(tmp_path, {"tokens": pa.array([[top, None]], pa.list_(pa.type_for_alias(stored)))})
    (batch,) = gl.Loader(gl.Packed(path, "tokens", 3, eos=eos), 1, fill=fill)
    assert batch["tokens"].tolist() == [[top, fill, eos]]


def test_columns_renames_outputs_and_drops_none(path):
    loader = gl.Loader(gl.Packed(path, "tokens", 4, positions="p"), 8, columns={"input_ids": "tokens"})
    assert loader.columns == {"input_ids": ["tokens"], "p": []}
    with refused(KeyError, "can only rename those; got 'text'"):
        gl.Loader(gl.Packed(path, "tokens", 4), 8, columns=["tokens", "text"])


def test_a_field_of_a_struct_and_null_tokens(tmp_path):
    path = write(tmp_path, {"doc": [{"ids": [1, None]}, None, {"ids": [3, 4]}]})
    source = gl.Packed(path, ("doc", "ids"), 2)
    assert next(iter(gl.Loader(source, 2, fill=9)))["doc.ids"].tolist() == [[1, 9], [3, 4]]
    with refused(ValueError, "has nulls in row group 0"):
        list(gl.Loader(source, 2))


def test_footers_give_the_count_unless_a_list_is_empty(tmp_path):
    name, bucket = write(tmp_path, {"tokens": [[1, 2], [3], [], [4], None, [5]]}, 2).name, Bucket(tmp_path)
    assert gl.Packed(gl.Dataset(name, filesystem=bucket), "tokens", 1).tokens == 5
    assert [group for group, _ in bucket.chunks_read(name)] == [1, 2]


def test_the_index_file_keeps_the_counts(path, tmp_path):
    def pack(**options):
        """Also say whether it read the file."""
        bucket = Bucket(path.parent)
        data = gl.Dataset(path.name, filesystem=bucket, index=tmp_path / "_index")
        return gl.Packed(data, "tokens", 4, **options), bool(bucket.reads)

    (first, first_read), (again, again_read) = pack(eos=0), pack(eos=0)
    assert (first_read, again_read) == (True, False)
    assert repr(again) == repr(first)
    assert next(iter(gl.Loader(again, 9)))["tokens"].equal(next(iter(gl.Loader(first, 9)))["tokens"])
    assert pack()[1]  # another form is counted anew


def test_a_row_group_larger_than_the_window_is_read_once(tmp_path, opened, small_blocks):
    path = write(tmp_path, {"tokens": [[row] * 7 for row in range(600)]})
    loader = gl.Loader(gl.Packed(path, "tokens", 10, overlap=5), 10, shuffle=True, shuffle_window=40)
    assert sum(len(batch["tokens"]) for batch in loader) == 839
    assert set(opened) == {0}
    assert len(opened) <= 2  # the second is for the next epoch


def test_the_slices_of_a_large_row_group_share_few_tokens(tmp_path):
    path = write(tmp_path, {"tokens": pa.array([[1] * 100] * 4000, pa.list_(pa.int32()))})
    loader = gl.Loader(gl.Packed(path, "tokens", 500), 10, shuffle_window=100, cache=tmp_path / "cache")
    assert len(list(loader)) == 80
    assert 1_600_000 < loader.stats().cache_bytes < 1_750_000


def test_a_folder_cache_notices_a_change_in_borrowed_rows(tmp_path):
    def epoch():
        loader = gl.Loader(gl.Packed(tmp_path / "data", "tokens", 4), 9, cache=tmp_path / "cache")
        return next(iter(loader))["tokens"].tolist(), loader.stats().cache_hits

    write_at(tmp_path / "data/a.parquet", {"tokens": [[1, 2, 3]]})
    write_at(tmp_path / "data/b.parquet", {"tokens": [[4]]})
    assert [epoch(), epoch()] == [([[1, 2, 3, 4]], 0), ([[1, 2, 3, 4]], 1)]
    write_at(tmp_path / "data/b.parquet", {"tokens": [[5]]})
    assert epoch() == ([[1, 2, 3, 5]], 0)


def test_a_transform_may_change_tokens_but_not_their_number(path):
    def doubled(table):
        lists = table["tokens"].combine_chunks()
        return pa.table({"tokens": pa.ListArray.from_arrays(lists.offsets, pc.multiply(lists.values, 2))})

    def swapped(table):  # which keeps the total
        return table.take(list(reversed(range(len(table)))))

    with refused(ValueError, "transform changes the number of tokens"):
        list(gl.Loader(gl.Packed(write_at(path.with_name("b"), {"t": [[1], [2, 3]]}), "t", 1), 1, transform=swapped))
    source = gl.Packed(path, "tokens", 6)
    assert next(iter(gl.Loader(source, 1, transform=doubled)))["tokens"].tolist() == [[2, 4, 6, 8, 10, 12]]
    with refused(ValueError, "transform changes the number of tokens in column 'tokens' of row group 0"):
        list(gl.Loader(source, 1, transform=lambda table: pa.table({"tokens": pc.list_slice(table["tokens"], 0, 1)})))


def test_a_state_says_how_its_samples_were_made(path):
    state = gl.Loader(gl.Packed(path, "tokens", 4), 1).state_dict()
    gl.Loader(gl.Packed(path, "tokens", 4, dtype="int32", positions="p"), 1).load_state_dict(state)
    for other in gl.Packed(path, "tokens", 4, overlap=1), path:
        with refused(ValueError, r"its samples were .Packed\('tokens', 4, bos=None, eos=None, overlap=0\)"):
            gl.Loader(other, 1).load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "text"}, "Tokenise it once with gpuload.prepare"),
        ({"column": "id"}, "takes lists of integers"),
        ({"column": "token"}, "Did you mean 'tokens'"),
        ({"length": 0}, "length must be"),
        ({"overlap": 4}, "must be less than length"),
        ({"dtype": "float32"}, "must be an integer type"),
        ({"dtype": "uint8", "eos": 256}, "eos must be at most 255"),
        ({"positions": True}, "names an output"),
        ({"positions": "p", "segments": "p"}, "name of another output"),
        ({"length": 13}, "too short for one sample.* 12 tokens"),
    ],
)
def test_bad_arguments_are_refused(path, arguments, message):
    with refused(ValueError, message):
        gl.Loader(gl.Packed(path, **{"column": "tokens", "length": 4} | arguments), 1)
