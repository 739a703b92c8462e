import itertools
import math

import numba
import numpy as np
import pytest

import gpuload as gl
from gpuload.plan.order import EpochOrder, Order
from gpuload_kernels.order import bijection, feistel
from tests.plan import reference
from tests.support import flat, ids, write_shards


@numba.njit
def _walk(count, size, low_bits, highs, keys):
    out = np.empty((len(keys), count), np.int64)
    for k in range(len(keys)):
        for i in range(count):
            x = feistel(i, low_bits, highs, keys[k, 0], keys[k, 1])
            while x >= size:
                x = feistel(x, low_bits, highs, keys[k, 0], keys[k, 1])
            out[k, i] = x
    return out


def permutations(size, trials, count=None):
    keys = np.random.default_rng(size).integers(0, 2**32, (trials, 2))
    return _walk(count or size, *bijection(size, 0)[:3], keys)


def assert_uniform(outcomes, kinds):
    """Chi-squared, within five standard deviations."""
    seen = np.unique(outcomes, return_counts=True)[1]
    assert len(seen) == kinds
    expected = len(outcomes) / kinds
    assert ((seen - expected) ** 2 / expected).sum() < kinds - 1 + 5 * math.sqrt(2 * (kinds - 1))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_every_permutation_of_a_tiny_window_is_equally_likely(size):
    assert_uniform(permutations(size, 30_000) @ size ** np.arange(size), math.factorial(size))


@pytest.mark.parametrize("size", [7, 15, 16, 17, 100, 255, 256, 257, 511, 513, 1023, 1025, 4097])
def test_awkward_windows_place_samples_and_neighbours_uniformly(size):
    found = permutations(size, 100_000, count=min(size, 17))
    assert_uniform(found[:, 0], size)
    for other in (1, -1):  # a neighbour in the low half, and for most sizes one in the high half
        assert_uniform((found[:, other] - found[:, 0]) % size, size - 1)


def test_a_large_window_shows_no_trace_of_stored_order():
    found = permutations(1_000_003, 1)[0]
    assert np.array_equal(np.sort(found), np.arange(1_000_003))
    eighth = found * 8 // len(found)
    for lag in (1, 2, 1024):
        assert_uniform(eighth[lag:] * 8 + eighth[:-lag], 64)


def test_shards_are_permuted_uniformly():
    order = Order(True, 0, 1, 100)
    firsts = [EpochOrder(np.ones(4, np.int64), order, epoch).lane(0).spans[:, 0] for epoch in range(3000)]
    assert_uniform(np.array(firsts) @ 4 ** np.arange(4), 24)


@pytest.mark.parametrize("size", [2**k + d for k in (4, 8, 11) for d in (-1, 0, 1)])
def test_windows_around_powers_of_two_are_true_permutations(tmp_path, size):
    loader = gl.Loader(write_shards(tmp_path, [size]), 100, shuffle=True, shuffle_window=size)
    assert sorted(order := flat(ids(loader))) == list(range(size)) != order


def test_products_do_not_overflow_in_a_huge_window():
    size, key = 2**60 - 3, 2**64 - 1
    fields = bijection(size, key)
    assert _walk(50, *fields[:3], np.array([fields[3:]]))[0].tolist() == [
        reference.permute(i, size, key) for i in range(50)
    ]


def test_seed_and_epoch_do_not_stand_in_for_each_other(data):
    orders = []
    for seed, epoch in itertools.product(range(3), repeat=2):
        loader = gl.Loader(data, 103, shuffle=True, seed=seed)
        loader.set_epoch(epoch)
        orders.append(tuple(flat(ids(loader))))
    assert len(set(orders)) == 9


@pytest.mark.parametrize(("window", "least"), [("auto", 75), (2048, 8)])
def test_batches_of_label_sorted_data_mix_many_row_groups_throughout(tmp_path, window, least):
    loader = gl.Loader(write_shards(tmp_path, [256] * 100), 256, shuffle=True, shuffle_window=window)
    groups = [len({row // 256 for row in batch}) for batch in ids(loader)]
    assert min(groups) >= least - (window != "auto")  # 100 row groups make 13 windows of 7 or 8


def test_local_shuffling_keeps_each_rank_s_rows(data):
    loader = gl.Loader(data, 4, shuffle="local", shuffle_window=20, rank=1, world_size=3)
    first, second = flat(ids(loader)), flat(ids(loader))
    assert first != second
    assert sorted(first) == sorted(second)
