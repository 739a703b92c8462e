"""Packing several columns, and packing documents whole."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import gpuload as gl
from tests.bucket import Bucket
from tests.samples import pools
from tests.samples.checks import NUMBER, QUIET, check_order, check_resumes, real, table_of, write_randomly
from tests.support import flat, refused, write

pytestmark = pytest.mark.filterwarnings(QUIET)
NAMES = ("number", "tokens", "labels", "weights", "positions", "segments")
MARKS = {"positions": "positions", "segments": "segments", "cu_seqlens": "cu"}


def read(batch):
    starts, longest = batch["cu"]
    assert starts.dtype == torch.int32
    assert starts.tolist() == [*(batch["positions"].flatten() == 0).nonzero().flatten(), batch["tokens"].numel()]
    assert longest == batch["positions"].max() + 1
    return real(batch, zip(*(batch[name].tolist() for name in NAMES), strict=True))


def random_case(folder, rng):
    """A Packed, each shard's count, and the sequences."""
    tokens, length, pool_tokens = itertools.count(10), rng.randint(3, 14), rng.choice([1, 20, 50, 10**6])
    truncate, longest = rng.choice([(False, length - 2), ("left", 20), ("right", 20), ("drop", 20)])
    lists = [list(itertools.islice(tokens, rng.randint(0, longest))) for _ in range(rng.randint(1, 60))] + [[9]] * 50
    rows = [
        {"tokens": own or None, "labels": [-token for token in own], "weights": [token / 2 for token in own]}
        | {"keep": rng.random() < 0.8}
        for own in rng.sample(lists, len(lists))
    ]
    types = {"tokens": pa.list_(pa.int32()), "labels": pa.large_list(pa.int64()), "weights": pa.list_(pa.float32())}
    group_rows = write_randomly(folder, table_of(rows, **types, keep=pa.bool_()), rng, rng.choice([2, 9, 200]))
    filters = rng.choice([None, [("keep", "=", True)]])
    shard_rows = pools.kept_per_shard(group_rows, (row["keep"] or not filters for row in rows))
    rows = [row for row in rows if row["keep"] or not filters]

    bos, eos = rng.choice([None, (1, -100, 0.0)]), rng.choice([None, (2, 2, 1.0)])
    room, documents = length - bool(bos) - bool(eos), []
    for row in rows:
        own = list(zip(row["tokens"] or [], row["labels"], row["weights"], strict=True))
        kept = own[max(0, len(own) - room) :] if truncate == "left" else own[:room]
        documents.append([] if truncate == "drop" and kept != own else [one for one in (bos, *kept, eos) if one])
    sizes, lengths = list(map(len, documents)), [len(row["labels"]) for row in rows]

    counts, samples = [], []
    for shard in pools.pools_of(shard_rows, sizes, pool_tokens):
        bins = flat(pools.samples_of(pool, [lengths], lambda own: pools.best_fit(own, sizes, length)) for pool in shard)
        counts.append(len(bins))
        for members in bins:
            cells = [(*cell, i, n) for n, row in enumerate(members) for i, cell in enumerate(documents[row])]
            cells += [(7, -100, 0.0, i, -1) for i in range(length - len(cells))]
            samples.append((len(samples), *map(list, zip(*cells, strict=True))))

    options = {name: values and dict(zip(types, values, strict=True)) for name, values in (("bos", bos), ("eos", eos))}
    options |= {"whole": True, "pad": {"tokens": 7}, "truncate": truncate, "pool_tokens": pool_tokens}
    source = gl.Packed(gl.Dataset(folder, filters=filters), list(types), length, **options, **MARKS)
    total = sum(lengths) + len(rows) * (length - room)
    assert (len(source), source.tokens, source.dropped) == (len(samples), total, total - sum(sizes))
    assert source.padding == pytest.approx(1 - sum(sizes) / (length * len(samples)))
    return source, counts, samples


@pytest.mark.parametrize("seed", range(40))
def test_whole_sequences_and_their_order_are_the_references(tmp_path, seed, small_blocks):
    rng = random.Random(seed)
    case = random_case(tmp_path / "data", rng)
    check_order(*case, read, rng, columns=NUMBER, cache=rng.choice([None, "host", tmp_path / "cache"]))


@pytest.mark.parametrize("seed", range(4))
def test_it_resumes_from_every_step_at_another_world_size(tmp_path, seed):
    rng = random.Random(seed)
    check_resumes(random_case(tmp_path, rng)[0], read, rng, columns=NUMBER)


@pytest.fixture
def path(tmp_path):
    tokens = [[1, 2, 3], [4], [5, 6, 7, 8], [9, 10]]
    columns = {
        "input_ids": tokens,
        "labels": [[-100, *own[1:]] for own in tokens],
        "loss_mask": [[token % 2 == 0 for token in own] for own in tokens],
        "text": list("abcd"),
    }
    return write(tmp_path, columns, 2)


def test_columns_stay_aligned_where_documents_are_cut(path):
    eos = {"input_ids": 0, "labels": 0, "loss_mask": True}
    (batch,) = gl.Loader(gl.Packed(path, list(eos), 7, eos=eos, dtype={"labels": "int16"}, cu_seqlens="cu"), 9)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 0, 4, 0, 5], [6, 7, 8, 0, 9, 10, 0]]
    assert batch["labels"].tolist() == [[-100, 2, 3, 0, -100, 0, -100], [6, 7, 8, 0, -100, 10, 0]]
    assert batch["loss_mask"].equal(batch["input_ids"] % 2 == 0)
    assert [batch[name].dtype for name in eos] == [torch.int64, torch.int16, torch.bool]
    assert (batch["cu"].cu_seqlens.tolist(), batch["cu"].max_seqlen) == ([0, 4, 6, 7, 11, 14], 4)


def test_a_number_as_padding_is_not_learnt(path):
    source = gl.Packed(path, ["input_ids", "labels", "loss_mask"], 12, whole=True, pad=50_256)
    (batch,) = gl.Loader(source, 1)
    assert [values[0, -3:].tolist() for values in batch.values()] == [[10, 50256, 50256], [10, -100, -100], [1, 0, 0]]
    assert repr(source) == "<Packed: 1 sequences of 12 from 10 tokens; 16.67% is padding, and 0 tokens are dropped>"


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("labels", [[[1], [1, 1], [1], [1, 1, 1]], [[1], [1, 1], [1], [1, 1]]])
def test_unequal_lists_are_an_error_that_names_the_row(tmp_path, labels, whole):
    """The first labels have the tokens' total, so their footer does not give them away."""
    path = write(tmp_path, {"tokens": [[1], [2, 3], [4, 5], [6, 7]], "labels": labels}, 2)
    with refused(ValueError, r"Row 2 of the data set, in row group 1 of .* 2 values in column 'tokens' but 1 in 'lab"):
        list(gl.Loader(gl.Packed(path, ["tokens", "labels"], 2, whole=whole), 9))


def test_small_row_groups_pack_as_well_as_large_ones(tmp_path):
    lengths = np.random.default_rng(0).lognormal(3, 0.8, 3000).clip(1, 256).astype(int)
    table = {"tokens": [[1] * length for length in lengths]}
    small, large = (gl.Packed(write(tmp_path / str(n), table, n), "tokens", 256, whole=True) for n in (10, 3000))
    assert small.padding == large.padding < 0.005


def test_a_row_group_larger_than_the_window_is_read_once_and_in_parts(tmp_path, opened, small_blocks):
    path = write(tmp_path, {"tokens": [[row] * 50 for row in range(600)]})
    source = gl.Packed(path, "tokens", 100, whole=True, pool_tokens=700)
    opened.clear()
    loader = gl.Loader(source, 10, shuffle=True, shuffle_window=40, cache=tmp_path / "cache")
    assert {token for batch in loader for token in batch["tokens"][:, ::50].flatten().tolist()} == set(range(600))
    assert len(opened) <= 2  # the second is for the next epoch
    assert loader.stats().cache_bytes < 1.4 * 600 * 50 * 8  # only a pool at each edge of a slice is held twice


def test_the_index_keeps_the_counts_and_a_state_lets_columns_be_added(path, tmp_path):
    def pack(columns):
        bucket = Bucket(path.parent)
        source = gl.Packed(gl.Dataset(path.name, filesystem=bucket, index=tmp_path / "_index"), columns, 4, whole=True)
        return gl.Loader(source, 1, shuffle=True), bool(bucket.reads)

    (first, first_read), (again, again_read) = pack("input_ids"), pack(["input_ids", "labels"])
    assert (first_read, again_read) == (True, False)
    batches = iter(first)
    next(batches)
    again.load_state_dict(first.state_dict())
    assert [batch["input_ids"].tolist() for batch in again] == [batch["input_ids"].tolist() for batch in batches]
    with refused(ValueError, r"its samples were .Packed\('input_ids', 4, whole=True"):
        gl.Loader(gl.Packed(path, "input_ids", 5, whole=True), 1).load_state_dict(first.state_dict())


def test_a_map_that_changes_its_lengths_is_caught(path):
    calls = itertools.count()

    def cut(table):
        return {"input_ids": pc.list_slice(table["input_ids"], 0, 1 if is_loading else 2)}

    is_loading = next(calls)
    source = gl.Packed(gl.Dataset(path).map(cut), "input_ids", 4, whole=True)
    is_loading = next(calls)
    with refused(ValueError, "gives other results for row group 0 .* than when they were counted"):
        list(gl.Loader(source, 1))


@pytest.mark.parametrize("whole", [False, True])
def test_sources_that_pack_their_columns_in_other_orders_are_not_mixed_up(path, whole):
    names = ["input_ids", "labels"]
    sources = {own[0]: (gl.Packed(path, own, 4, whole=whole), 1) for own in (names, names[::-1])}
    with refused(ValueError, r"same columns in the same order, but one has \['input_ids', 'labels'\] and another"):
        gl.Loader(gl.Mix(sources), 2, columns=names)


def test_each_source_of_a_mix_has_its_own_padding(path):
    sources = {str(pad): (gl.Packed(path, "input_ids", 11, whole=True, pad=pad), 1) for pad in (-1, -(2**40))}
    (batch,) = gl.Loader(gl.Mix(sources, source_column="source"), 2)
    assert batch["input_ids"][batch["source"].argsort(), -1].tolist() == [-1, -(2**40)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"length": 3}, "Row 2 of the data set, in row group 1 .* has 4 tokens in column 'input_ids', .*truncate="),
        ({"eos": 0}, "has 5 tokens in column 'input_ids' with bos and eos"),
        ({"length": 2, "bos": 1, "eos": 0, "truncate": True}, "no room for a token"),
        ({"overlap": 1}, "Drop overlap="),
        ({"whole": False, "truncate": True}, "Pass whole=True too"),
        ({"truncate": "lft"}, "Did you mean 'left'"),
        ({"column": []}, "names each of some columns once"),
        ({"column": ["input_ids", "text"]}, "use Buckets"),
        ({"column": ["input_ids", "labels"], "eos": 2}, r"eos=\{'input_ids': 2, 'labels': \.\.\.\}"),
        ({"column": ["input_ids", "labels"], "dtype": "uint16"}, "For column 'labels', pad must be"),
        ({"column": ["input_ids", "loss_mask"], "pad": {"loss_mask": 2}}, "does not fit column 'loss_mask'"),
        ({"pad": {"labels": 0}}, "which this Packed does not take"),
    ],
)
def test_bad_arguments_are_refused_at_once(path, arguments, message):
    with refused(ValueError, message):
        gl.Packed(path, **{"column": "input_ids", "length": 4, "whole": True} | arguments)
