"""What was stored for whole packing and for Buckets keeps its meaning."""

import hashlib
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import gpuload as gl
from tests.bucket import Bucket
from tests.support import ROOT, ids, write

FROZEN = ROOT / "tests/frozen"


def sources(data):
    return {
        "whole": gl.Packed(data, "tokens", 7, whole=True, eos=0, pad=-1, truncate="left", pool_tokens=20),
        "buckets": gl.Buckets(data, "tokens", 12, multiple_of=2, max_length=4, pool_tokens=20),
    }


def make_loader(source, **options):
    if isinstance(source, gl.Packed):
        return gl.Loader(source, 2, columns={"number": gl.Index(), "seed": gl.Seed()}, **options)
    return gl.Loader(source, columns={"number": gl.Index(), "seed": gl.Seed(), "tokens": "tokens"}, **options)


def two_passes(source, state, **options):
    loader = make_loader(source, **options)
    loader.load_state_dict(state)
    passes = [[gl.to_examples(batch) for batch in loader] for _ in range(2)]
    return passes, loader.stats().shards


@pytest.mark.parametrize("name", ["whole", "buckets"])
def test_a_state_an_index_and_a_cache_give_the_same_batches(name, tmp_path):
    sample = json.loads((FROZEN / "pools-v1.json").read_text())[name]
    assert two_passes(sources(gl.Dataset(FROZEN / "series"))[name], sample["state"])[0] == sample["passes"]
    bucket, index = Bucket(FROZEN), shutil.copy(FROZEN / "index-pools-v1", tmp_path)
    source = sources(gl.Dataset("series", filesystem=bucket, index=index))[name]
    assert (bucket.reads, bucket.listings) == ([], [])
    cache = shutil.copytree(FROZEN / "cache-pools-v1", tmp_path / "cache")
    assert two_passes(source, sample["state"], cache=cache) == (sample["passes"], 0)


@pytest.mark.parametrize(("max_tokens", "digest"), [(1024, "c8f301a1ecb0fe97"), (12_000, "6cf423c578592145")])
def test_the_default_pools(tmp_path, max_tokens, digest):
    offsets = np.append(0, (np.arange(12_000) * 7919 % 601).cumsum()).astype(np.int32)
    path = write(tmp_path, {"tokens": pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))}, 1000)
    batches = ids(gl.Loader(gl.Buckets(path, "tokens", max_tokens)))
    assert hashlib.sha256(str(batches).encode()).hexdigest()[:16] == digest
