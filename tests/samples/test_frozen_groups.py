"""States, index files and caches of Groups and of short windows keep their meaning. Never regenerate these samples."""

import json
import shutil

import pytest

import gpuload as gl
from tests.bucket import Bucket
from tests.support import ROOT

FROZEN = ROOT / "tests/frozen"
pytestmark = pytest.mark.filterwarnings("ignore::gpuload.LoaderWarning")


def make_source(name, data):
    data = data.filter([("id", "!=", 4)])
    if name == "windows":
        return gl.Windows(data, 12, 2, by="group", min_length=2, skip_filtered=True)
    return gl.Groups(data, "group", time="id", last=3 if name == "last" else None)


def two_passes(source, state, **options):
    loader = gl.Loader(source, 2, columns={"number": gl.Index(), "id": gl.Padded("id", value=-1)}, **options)
    loader.load_state_dict(state)
    passes = [[[batch["number"].tolist(), batch["id"].values.tolist()] for batch in loader] for _ in range(2)]
    return passes, loader.stats().shards


@pytest.mark.parametrize("name", ["groups", "last", "windows"])
def test_a_stored_state_index_and_cache_give_the_same_batches(name, tmp_path):
    sample = json.loads((FROZEN / "groups-v1.json").read_text())[name]
    assert two_passes(make_source(name, gl.Dataset(FROZEN / "series")), sample["state"])[0] == sample["passes"]
    bucket, index = Bucket(FROZEN), shutil.copy(FROZEN / "index-groups-v1", tmp_path)
    source = make_source(name, gl.Dataset("series", filesystem=bucket, index=index))
    assert (bucket.reads, bucket.listings) == ([], [])
    cache = shutil.copytree(FROZEN / "cache-groups-v1", tmp_path / "cache")
    assert two_passes(source, sample["state"], cache=cache) == (sample["passes"], 0)
