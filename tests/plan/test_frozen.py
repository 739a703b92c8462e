"""What saved states depend on. If one of these fails, users' checkpoints would resume with other rows."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import gpuload as gl
from gpuload.plan.order import EpochOrder, Order
from gpuload.plan.sizing import Bytes, DatasetSize, OrderOptions
from tests.bucket import Bucket
from tests.support import ROOT, flat, ids, refused, write_shards

FROZEN = ROOT / "tests/frozen"
pytestmark = pytest.mark.filterwarnings("ignore::gpuload.LoaderWarning")


@pytest.mark.parametrize("sample", json.loads((FROZEN / "states-v1.json").read_text()), ids=lambda s: s["name"])
def test_a_version_1_state_means_the_same_batches(sample):
    loader = gl.Loader(FROZEN / "data", **sample["options"])
    loader.load_state_dict(sample["state"])
    written, frozen = loader.state_dict(), sample["state"]
    assert written | {"extra": None} == frozen | {"extra": None}
    assert json.loads(written["extra"]).items() >= json.loads(frozen["extra"]).items()  # "contents" came later
    assert [ids(loader), ids(loader)] == sample["passes"]


@pytest.mark.parametrize(
    ("options", "start", "digest"),
    [
        ({"shuffle": True}, [15326, 203, 4715, 9438, 30637], "4240401ed01fa800"),
        (
            {"shuffle": True, "seed": -5, "lanes": 3, "shuffle_window": 9_000},
            [8819, 6335, 5702, 5967, 6536],
            "6a899689e5684cd0",
        ),
        (
            {"shuffle": "local", "seed": 2**64, "lanes": 4, "shuffle_window": "24kB"},
            [29668, 31840, 29663, 29999, 29474],
            "d05d5d2707059ccd",
        ),
    ],
)
def test_golden_orders(tmp_path, options, start, digest):
    loader = gl.Loader(write_shards(tmp_path, [5000, 17, 4096], [1, 8191, 3000, 700] * 2), 1000, **options)
    loader.set_epoch(3)
    order = flat(ids(loader))
    assert (order[:5], hashlib.sha256(str(order).encode()).hexdigest()[:16]) == (start, digest)


def test_a_window_in_bytes_counts_every_column():
    for columns in (None, ["id"]):
        loader = gl.Loader(FROZEN / "data", 1, columns=columns, shuffle_window="1kB")
        assert loader.state_dict()["window"] == 19


@pytest.mark.parametrize(
    ("shard", "lanes", "window", "expected"),
    [
        (10_000, None, None, (4, 2_560_000)),  # at least 256 MB
        (1_000_000, None, None, (4, 8_000_000)),  # eight shards
        (10_000_000, None, None, (4, 20_000_000)),  # at most 2 GB
        (1_000_000, 2, None, (2, 4_000_000)),
        (1_000_000, 64, None, (64, 1_000_000)),  # down to the largest shard
        (50_000_000, 64, None, (64, 20_000_000)),
        (1_000_000, 64, 500, (64, 500)),
        (1_000_000, None, Bytes(10**6), (4, 10_000)),
        (1_000_000, None, 10**9, (1, 10**9)),  # the data fits one window
    ],
)
def test_default_lanes_and_windows(shard, lanes, window, expected):
    extent = DatasetSize(samples=10**9, shards=10**9 // shard, largest_shard=shard, decoded_bytes=100 * 10**9)
    order = OrderOptions(True, 0, lanes, window).fresh(extent, world_size=4).first
    assert (order.lanes, order.window) == expected


def test_windows_are_as_even_as_whole_shards_allow():
    lane = EpochOrder(np.full(100, 10), Order(False, 0, 1, 80), 0).lane(0)
    assert sorted(np.diff(lane.sample_offsets)) == [70] * 4 + [80] * 9


def sources(data):
    windows = gl.Windows(data, 3, 2, by="group", time="id", max_gap=1)
    packed = gl.Packed(data, "tokens", 5, bos=1, eos=0, overlap=1)
    mix = gl.Mix({"a": (data, 0.7), "b": (data.filter([("id", "<", 9)]), 0.25), "c": (data, 0.05)}, source_column="s")
    return {"windows": windows, "packed": packed, "mix": mix}


def two_passes(source, state=None, **options):
    columns = {"number": gl.Index(), "seed": gl.Seed(), "x": "tokens" if isinstance(source, gl.Packed) else "id"}
    loader = gl.Loader(source, 4, columns=columns, **options)
    loader.load_state_dict(state)
    passes = [[{key: own.tolist() for key, own in batch.items()} for batch in loader] for _ in range(2)]
    return passes, loader.stats().shards


@pytest.mark.parametrize("sample", json.loads((FROZEN / "samples-v1.json").read_text()), ids=lambda s: s["source"])
def test_other_samples_have_the_same_batches_and_seeds_from_a_version_1_state_index_and_cache(sample, tmp_path):
    assert two_passes(sources(gl.Dataset(FROZEN / "series"))[sample["source"]], sample["state"])[0] == sample["passes"]
    bucket, index = Bucket(FROZEN), shutil.copy(FROZEN / "index-cuts-v1", tmp_path)
    source = sources(gl.Dataset("series", filesystem=bucket, index=index))[sample["source"]]
    assert (bucket.reads, bucket.listings) == ([], [])
    cache = shutil.copytree(FROZEN / "cache-cuts-v1", tmp_path / "cache")
    assert two_passes(source, sample["state"], cache=cache) == (sample["passes"], 0)


def mix_loader(sample, state):
    data = gl.Dataset(FROZEN / "series")
    parts = {"a": data, "b": data.filter([("id", "<", 9)]), "c": data}
    sources = {name: (parts[name], weight) for name, weight in sample["weights"].items()}
    loader = gl.Loader(
        gl.Mix(sources, samples=sample["samples"], source_column="s"), columns=["id"], **sample["options"]
    )
    loader.load_state_dict(state)
    return loader


def mixed_pass(loader):
    return [[list(pair) for pair in zip(batch["s"].tolist(), batch["id"].tolist(), strict=True)] for batch in loader]


MIX_STATES = [json.loads((FROZEN / f"mix-states-v{version}.json").read_text()) for version in (1, 2)]


@pytest.mark.parametrize("sample", flat(MIX_STATES), ids=lambda s: s["name"])
def test_a_state_of_a_mix_means_the_same_batches_and_so_do_those_saved_after_it(sample):
    loader = mix_loader(sample, sample["state"])
    assert mixed_pass(loader) == sample["passes"][0]
    assert (later := loader.state_dict())["version"] == 2
    assert mixed_pass(loader) == mixed_pass(mix_loader(sample, later)) == sample["passes"][1]


def test_a_version_1_state_fits_a_changed_mix_once_its_own_mix_has_saved_it_again():
    sample = MIX_STATES[0][0] | {"options": {"batch_size": 4}}
    changed = sample | {"weights": {"a": 1}, "options": {"batch_size": 1, "steps": 12}}
    with refused(ValueError, "format version 1, which fits only the very Mix that saved it"):
        mix_loader(changed, sample["state"])
    unchanged = mix_loader(sample, sample["state"])
    loader = mix_loader(changed, unchanged.state_dict())
    rows = [row for source, row in flat(mixed_pass(loader) + mixed_pass(loader))][:12]
    expected = [row for source, row in flat(mixed_pass(unchanged) + mixed_pass(unchanged)) if source == 0][:12]
    assert sorted(rows) == sorted(expected)


def test_a_state_of_one_partition_means_the_same_batches():
    saved = json.loads((FROZEN / "partition-v1.json").read_text())
    loader = gl.Loader(FROZEN / "kinds", 2, columns=["id"])
    loader.load_state_dict(saved["state"])
    assert ids(loader) == saved["rest"]


def test_the_tags_of_a_state_still_find_its_file_among_new_ones():
    saved = json.loads((FROZEN / "tags-v1.json").read_text())
    loader = gl.Loader(FROZEN / "data", 4, columns=["id"])
    loader.load_state_dict(saved["state"])
    assert ids(loader) == saved["next_epoch"]
