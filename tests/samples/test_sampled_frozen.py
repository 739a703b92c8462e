"""What the saved states, index files and caches of a Sampled depend on."""

import json
import shutil

import pytest

import gpuload as gl
from tests.bucket import Bucket
from tests.plan.test_frozen import FROZEN, two_passes

pytestmark = pytest.mark.filterwarnings("ignore::gpuload.LoaderWarning")


def sampled(data, sample):
    return gl.Sampled(data, dict(sample["rate"]) if sample["by"] else sample["rate"], by=sample["by"])


@pytest.mark.parametrize("sample", json.loads((FROZEN / "sampled-v1.json").read_text()), ids=lambda s: s["name"])
def test_it_has_the_same_batches_and_seeds_from_a_version_1_state_index_and_cache(sample, tmp_path):
    assert two_passes(sampled(FROZEN / "series", sample), sample["state"])[0] == sample["passes"]
    bucket, index = Bucket(FROZEN), shutil.copy(FROZEN / "index-sampled-v1", tmp_path)
    source = sampled(gl.Dataset("series", filesystem=bucket, index=index), sample)
    assert (bucket.reads, bucket.listings) == ([], [])
    cache = shutil.copytree(FROZEN / "cache-sampled-v1", tmp_path / "cache")
    assert two_passes(source, sample["state"], cache=cache) == (sample["passes"], 0)
