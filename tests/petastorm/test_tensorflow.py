"""Readers in real TensorFlow."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import gpuload as gl
from benchmarks.petastorm.programs import sample_row
from gpuload.petastorm import make_batch_reader, make_reader
from gpuload.petastorm.ngram import NGram
from gpuload.petastorm.tf_utils import make_petastorm_dataset, tf_tensors
from tests.support import refused, write

both = pytest.mark.parametrize("make", [make_reader, make_batch_reader])


@both
def test_types_and_shapes(tmp_path, make):
    table = {
        "flag": [True],
        "small": pa.array([65535], pa.uint16()),
        "text": ["é"],
        "blob": [b"\xff\0"],
        "price": [Decimal("1234567890123456789012345678901.50")],
        "day": [datetime.date(1970, 1, 2)],
        "when": pa.array([3], pa.timestamp("ms")),
        "pair": pa.array([[1, 2]], pa.list_(pa.float32(), 2)),
        "point": [{"x": 1}],
    }
    with pytest.warns(gl.LoaderWarning, match="no type for 'point'"):
        dataset = make_petastorm_dataset(make(f"file://{write(tmp_path, table)}"))
    dataset = dataset.unbatch() if make is make_batch_reader else dataset
    (row,) = dataset
    assert {name: (own.dtype.name, np.asarray(own).tolist()) for name, own in row._asdict().items()} == {
        "flag": ("bool", True),
        "small": ("int32", 65535),
        "text": ("string", "é".encode()),
        "blob": ("string", b"\xff\0"),
        "price": ("string", b"1234567890123456789012345678901.5"),
        "day": ("int64", 86_400 * 10**9),
        "when": ("int64", 3 * 10**6),
        "pair": ("float32", [1, 2]),
        "id": ("int64", 0),
    }
    assert dataset.element_spec.pair.shape == [2]


@both
def test_a_null_is_an_error_that_names_its_field(tmp_path, make):
    with pytest.raises(tf.errors.OpError, match="Field 'x' has a null"):
        list(make_petastorm_dataset(make(f"file://{write(tmp_path, {'x': [1, None]})}")))


def test_each_pass_is_whole_and_one_after_the_block_raises(url):
    with make_batch_reader(url) as reader:
        dataset = make_petastorm_dataset(reader).unbatch()
        next(iter(dataset))
        assert sorted(int(row.id) for row in dataset.repeat(2)) == sorted(list(range(60)) * 2)
    with pytest.raises(tf.errors.OpError, match="the `with` block that it came from has ended"):
        next(iter(dataset))


def test_ngrams_of_decoded_fields(written):
    reader = make_reader(written, NGram({0: ["id"], 1: ["image"]}, 1, "id"), shuffle_row_groups=False)
    dataset = make_petastorm_dataset(reader)
    assert dataset.element_spec[1].image.shape.as_list() == [None, 5, 3]
    assert np.array_equal(next(iter(dataset))[1].image, sample_row(1)["image"])


@pytest.mark.parametrize("capacity", [0, 10])
def test_tensors_of_a_graph(url, capacity):
    v1, found = tf.compat.v1, []
    with tf.Graph().as_default(), v1.Session() as session, make_reader(url, shuffle_row_groups=False) as reader:
        row, coordinator = tf_tensors(reader, capacity, capacity // 2), v1.train.Coordinator()
        threads = v1.train.start_queue_runners(session, coordinator)
        found += [session.run(row).id for _ in range(60)]
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(row)
        coordinator.request_stop()
        coordinator.join(threads)
    assert (sorted(found), found == sorted(found), row.id.shape) == (list(range(60)), not capacity, [])
    with refused(ValueError, "would mix whole batches"):
        tf_tensors(make_batch_reader(url), 5)


def test_an_older_iterator_that_still_prefetches_takes_nothing_from_a_new_pass(url):
    dataset, older = make_petastorm_dataset(make_batch_reader(url)).prefetch(4), []
    for _ in range(20):
        older.append(iter(dataset))
        next(older[-1])
        assert sorted(row for batch in dataset for row in batch.id.numpy()) == list(range(60))
