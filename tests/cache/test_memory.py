"""Later epochs skip decoding, and nothing else changes."""

import os
import pickle

import numpy as np
import pytest

import gpuload as gl
from gpuload.device import pool
from gpuload.selftest import every_kind
from gpuload.selftest.loaders import to_comparable
from tests.support import flat, global_batches, ids, ranks, refused, write, write_shards

OPTIONS = {"shuffle": True, "shuffle_window": 40}
SHARD = 10 * 8  # bytes


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, [10] * 40)


@pytest.mark.filterwarnings("ignore:A row group")
@pytest.mark.parametrize("limit", [None, 9000])
@pytest.mark.parametrize("window", [12, 4])
def test_the_batches_are_those_without_a_cache(tmp_path, limit, window):
    options = {"columns": every_kind.COLUMNS, "shuffle": True, "shuffle_window": window}
    cached, fresh = (
        gl.Loader(every_kind.write(tmp_path) if own else tmp_path, 7, **options, **own)
        for own in ({"cache": "host", "cache_limit": limit}, {})
    )
    for _ in range(3):
        assert list(map(to_comparable, cached)) == list(map(to_comparable, fresh))
    assert cached.stats().cache_hits
    assert cached.stats().cache_bytes <= (limit or np.inf)


@pytest.mark.parametrize("cache", ["device", "host"])
def test_each_shard_is_decoded_once_whatever_restarts_the_pipeline(shards, loads, cache):
    loader = gl.Loader(shards, 10, cache=cache, **OPTIONS)
    first = ids(loader)
    ids(loader)
    loader.seek(13)
    ids(loader, 2)
    loader.set_epoch(0)
    assert ids(loader) == first
    assert len(loads) == loader.stats().shards == 40
    assert f"The cache holds 3.2kB, and gave {loader.stats().cache_hits} of" in str(loader.stats())


def test_changing_a_batch_does_not_change_the_cache(shards):
    loader = gl.Loader(shards, 10, cache="host")
    for batch in loader:
        batch["id"].zero_()
    assert flat(ids(loader)) == list(range(400))


def test_a_full_cache_keeps_what_it_has(shards, loads):
    """Evicting the least recently used would give no hit at all on this scan."""
    loader = gl.Loader(shards, 10, cache="host", cache_limit=15 * SHARD, shuffle_window=40, workers=1)
    for _ in range(4):
        ids(loader)
    assert [shard_slice.group for shard_slice in loads].count(7) == 1
    assert {shard_slice.group for shard_slice in loads[40:]} == set(range(15, 40))
    assert loader.stats().cache_bytes == 15 * SHARD


def test_a_limit_below_one_shard_only_costs_speed(shards):
    loader = gl.Loader(shards, 10, cache="host", cache_limit=SHARD - 1, **OPTIONS)
    assert [sorted(flat(ids(loader))) for _ in range(2)] == [list(range(400))] * 2
    assert loader.stats().cache_bytes == 0


def test_with_local_shuffling_each_rank_decodes_only_its_share(shards):
    loaders = ranks(shards, 5, 4, cache="host", shuffle="local", shuffle_window=20)
    epochs = [flat(global_batches(loaders)) for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(400))] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert [loader.stats().shards for loader in loaders] == [10] * 4


def test_several_ranks_are_told_of_local_shuffling(shards):
    with pytest.warns(gl.LoaderWarning, match="shards change rank every epoch.*shuffle='local'"):
        next(iter(gl.Loader(shards, 5, rank=0, world_size=4, cache="host", **OPTIONS)))


def test_what_an_earlier_rank_cached_makes_way(shards, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = gl.Loader(shards, 5, cache="host", cache_limit=20 * SHARD, shuffle="local", shuffle_window=20)
    for rank in "0", "1", "1", "1":
        monkeypatch.setenv("RANK", rank)
        ids(loader)
    assert (loader.stats().shards, loader.stats().cache_bytes) == (40, 20 * SHARD)


def test_a_rewritten_file_is_an_error_though_it_is_cached(shards):
    loader = gl.Loader(shards, 10, cache="host", **OPTIONS)
    ids(loader)
    os.utime(shards / "part-0.parquet", ns=(0, 0))
    with refused(OSError, "changed after it was listed"):
        ids(loader)


def test_a_pickled_or_closed_loader_holds_no_blocks(shards):
    loader = gl.Loader(shards, 10, cache="host", **OPTIONS)
    ids(loader)
    copy = pickle.loads(pickle.dumps(loader))
    assert (copy.stats().cache_bytes, ids(copy)) == (0, ids(loader))
    loader.close()
    assert loader.stats().cache_bytes == 0


def test_cached_blocks_do_not_stop_the_reuse_of_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuload.pipeline.budget._POOL_BYTES_FOR_CHUNKS", 1 << 20)
    path = write(tmp_path, {"x": np.arange(400_000)}, 10_000)
    loader, mapped, real = gl.Loader(path, 5000, cache="host", shuffle=True, shuffle_window=20_000), [], pool._map
    assert sum(1 for _ in loader) == 80
    monkeypatch.setattr(pool, "_map", lambda nbytes: mapped.append(nbytes) or real(nbytes))
    assert sum(1 for _ in loader) == 80
    assert len(mapped) < 20  # of 240 buffers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "devise"}, "'host' or a local folder; got 'devise'. Did you mean 'device'"),
        ({"cache": "gpu"}, "For a folder of that name, write './gpu'"),
        ({"cache": True}, "cache must be 'device', 'host' or a local folder"),
        ({"cache": "s3://bucket/cache"}, "got a URL"),
        ({"cache": __file__}, "is a file"),
        ({"cache_limit": "1GB"}, "Pass cache='device', 'host' or a folder too"),
        ({"cache": "host", "cache_limit": "lots"}, "cache_limit must be an int, or a size"),
    ],
)
def test_bad_options_are_refused(shards, options, message):
    with refused(ValueError, message):
        gl.Loader(shards, 10, **options)


def test_the_tables_of_where_samples_lie_count_too(tmp_path):
    path = write(tmp_path, {"flag": [True] * 5000})
    loader = gl.Loader(gl.Groups(path, "id"), 5000, columns=["flag"], cache="host")
    assert len(list(loader)) == 1
    assert loader.stats().cache_bytes >= 5000 * 3 * 8
