"""The default window grows for clustered rows, and a loader refuses a label that it cannot mix."""

import datetime
import gzip
import json
import pickle
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import gpuload as gl
from gpuload.cli.main import main
from gpuload.dataset import clustering
from gpuload.plan.class_mix import ClassRanges
from gpuload.plan.order import EpochOrder, Order
from tests.bucket import Bucket
from tests.support import ROOT, flat, ids, refused

ROWS = 20_000
ROW = np.arange(ROWS)
SORTED = ROW * 100 // ROWS  # 100 classes of two row groups each
RANDOM = np.random.default_rng(0).random(ROWS)
USUAL, LARGEST = 800, 4999  # windows in rows: eight row groups, and 2 GB


def write_large(path, columns, row_bytes=400_000, group_rows=100, metadata=None, **options):
    """Nulls take no room in a file, but by its footer these rows decode to 8 GB."""
    table = pa.table(columns, metadata=metadata)
    table = table if "id" in columns else table.append_column("id", pa.array(range(len(table))))
    image = pa.nulls(group_rows, pa.binary(row_bytes))
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, table.schema.append(pa.field("image", image.type)), **options) as writer:
        for start in range(0, len(table), group_rows):
            part = table.slice(start, group_rows)
            writer.write_table(part.append_column("image", image[: len(part)]))
    return path


@pytest.fixture(scope="module")
def by_label(tmp_path_factory):
    return write_large(tmp_path_factory.mktemp("sorted") / "my data.parquet", {"label": SORTED, "x": RANDOM})


def shuffling(source, columns=("id", "label"), **options):
    return gl.Loader(source, 50, columns=columns, **{"shuffle": True} | options)


def window(loader):
    return loader.state_dict()["window"]


def starts(loader):
    return bool(next(iter(loader)))


def refusal(loader):
    with refused(ValueError, "stored in order of the label") as caught:
        next(iter(loader))
    assert loader.stats().shards == 0
    return str(caught.value)


def test_it_grows_until_it_holds_sorted_data_and_then_mixes_every_class(tmp_path):
    path = write_large(tmp_path / "a.parquet", {"label": SORTED}, row_bytes=50_000)
    loader = shuffling(path)
    assert window(loader) >= ROWS > 3 * window(shuffling(path, shuffle=False))
    assert min(len(set(batch["label"].tolist())) for batch in loader) > 25


def test_a_sorted_label_is_refused_with_both_ways_out(by_label):
    message = refusal(shuffling(by_label))
    assert "the label 'label'" in message
    assert shlex.split(message.splitlines()[1]) == ["gpuload", "prepare", str(by_label), "shuffled", "--shuffle"]
    assert f"pass shuffle_window={LARGEST};" in message
    assert sorted(flat(ids(shuffling(by_label, shuffle_window=LARGEST)))) == list(range(ROWS))
    assert starts(shuffling(by_label, shuffle=False))
    refusal(shuffling(by_label, shuffle="local"))


def test_the_window_does_not_depend_on_the_columns_but_only_a_delivered_label_is_refused(by_label):
    without = shuffling(by_label, ["x"])
    assert starts(without)
    assert window(without) == window(shuffling(by_label)) == LARGEST
    assert window(shuffling(gl.Dataset(by_label).map(lambda table: table, reads=["x"]), ["x"])) == LARGEST
    refusal(shuffling(by_label, {"both": gl.Stack(["x", "label"], dtype="float32")}))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (SORTED, {}),
        (SORTED[::-1], {}),
        (ROW % 5000 // 100, {}),  # as if each of four files were sorted
        (np.random.default_rng(0).permutation(100)[SORTED], {}),
        (ROW // 20, {}),  # five classes in each row group
        (SORTED.astype(np.uint32) + 2**31 - 50, {}),
        (SORTED * 10**9, {}),
        (SORTED.astype(float), {"use_dictionary": False}),
        ([f"n{value:08}" for value in ROW // 50], {}),
        (pa.array(SORTED.astype(str)).dictionary_encode(), {}),
        (pa.array(SORTED, mask=RANDOM < 0.1), {}),
        (pa.array(SORTED, mask=ROW % 5000 < 1000), {}),  # some row groups have no range
        (pa.array(SORTED.astype(str), mask=ROW < 3000), {}),
    ],
    ids=lambda value: "",
)
def test_labels_of_any_type_and_order_are_noticed(tmp_path, values, options):
    refusal(shuffling(write_large(tmp_path / "a.parquet", {"label": values}, **options), fill=0))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_a_sorted_binary_label_is_refused_only_if_few_row_groups_fit(tmp_path, dtype):
    columns = {"y": (ROW >= 0.749 * ROWS).astype(dtype)}
    refusal(shuffling(write_large(tmp_path / "a.parquet", columns, row_bytes=2_000_000), ["y"]))
    loader = shuffling(write_large(tmp_path / "b.parquet", columns, row_bytes=150_000, group_rows=40), ["y"])
    assert (starts(loader), window(loader)) == (True, 13_332)


@pytest.mark.parametrize(
    "columns",
    [
        {"label": (RANDOM * 1000).astype(int)},
        {"label": RANDOM < 0.5},
        {"label": RANDOM < 0.005},
        {"label": np.append(RANDOM < 0.02, True)},  # the last row group has only one row
        {"label": (RANDOM < 0.0002) | ((ROW % 1000 == 0) & (ROW > 15_000))},
        {"label": np.random.default_rng(0).zipf(2, ROWS)},
        {"label": np.zeros(ROWS, int)},
        {"label": pa.nulls(ROWS, pa.int8())},
        {"label": ROW},
        {"y": ROW / 7},
        {"y": 2015 + ROW // 2000, "m": ROW % 2000 // 200},
        {"y": (ROW / 50 + 9 * RANDOM).astype(int)},
        {"target": [f"sentence {row:06}" for row in ROW]},
        {"user_id": SORTED, "itemID": SORTED, "episode_index": SORTED, "customer": ROW // 10, "number": ROW},
        {"day": SORTED, "eventTime": SORTED, "created": pa.array(SORTED, pa.timestamp("s"))},
        {"seen": 20240100 + ROW // 1000, "when": [str(datetime.date(2024, 1, 1 + row // 1000)) for row in ROW]},
    ],
    ids=lambda columns: "+".join(columns),
)
def test_mixed_or_rare_labels_ids_and_times_keep_the_usual_window(tmp_path, columns):
    path = write_large(tmp_path / "a.parquet", columns)
    loader = shuffling(path, list(columns), fill=0)
    assert (starts(loader), window(loader)) == (True, window(shuffling(path, ["id"], shuffle=False)))


@pytest.mark.parametrize(("labels", "group_rows"), [(ROW[:600] // 60, 1), (RANDOM[:600] < 0.5, 2)])
def test_row_groups_so_small_that_their_order_mixes_them_are_accepted(tmp_path, labels, group_rows):
    assert starts(shuffling(write_large(tmp_path / "a.parquet", {"label": labels}, 50_000_000, group_rows)))


@pytest.mark.parametrize("name", ["breed", "class_id"])
def test_another_column_makes_it_grow_and_is_a_label_only_if_something_says_so(tmp_path, name):
    path = write_large(tmp_path / "a.parquet", {name: SORTED})
    assert (starts(loader := shuffling(path, [name])), window(loader)) == (True, LARGEST)
    assert repr(name) in refusal(shuffling(path, {"labels": name}))
    metadata = {"huggingface": json.dumps({"info": {"features": {name: {"_type": "ClassLabel"}, "other": []}}})}
    refusal(shuffling(write_large(tmp_path / "b.parquet", {name: SORTED}, metadata=metadata), [name]))


def test_a_target_may_have_thousands_of_classes_if_they_fill_row_groups(tmp_path):
    refusal(shuffling(write_large(tmp_path / "a.parquet", {"target": ROW // 16}, group_rows=16), ["target"]))


def test_a_label_is_followed_through_transforms(by_label, tmp_path):
    data = gl.Dataset(by_label)
    for function, options, name in [
        (lambda table: {"z": table["x"]}, {"reads": ["x"], "passthrough": True}, "label"),
        (lambda table: {"label": pc.add(table["label"], 1)}, {"reads": ["label"]}, "label"),
        (lambda table: {"target": pc.add(table["label"], 1)}, {"reads": ["label"]}, "target"),
        (lambda table: table.rename_columns(["kind"]), {"reads": ["label"]}, "kind"),
    ]:
        assert "gl.prepare(dataset, " in refusal(shuffling(data.map(function, **options), [name]))
    assert "gpuload prepare " in refusal(shuffling(data, transform=gl.Transform(lambda t: t, reads=["id", "label"])))
    assert starts(shuffling(data.map(lambda table: {"label": pc.greater(table["x"], 0.5)}, reads=["x"]), ["label"]))


@pytest.fixture(scope="module")
def partitioned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("partitioned")
    for part in range(50):
        path = folder / f"label=c{part}/day={part}/train-0.parquet"
        write_large(path, {"id": range(400 * part, 400 * part + 400)})
    return folder


def test_partition_values_count(partitioned, tmp_path):
    refusal(shuffling(partitioned))
    one_label = tmp_path / "days"
    for day in partitioned.glob("*/day=*"):
        shutil.copytree(day, one_label / day.name)
    assert window(shuffling(one_label, ["id"])) == USUAL


def test_of_very_many_files_only_some_footers_are_read(tmp_path, monkeypatch):
    for part in range(50):
        write_large(tmp_path / f"{part}.parquet", {"label": [part // 10] * 400})
    data = gl.Dataset(tmp_path)
    every = clustering.find_clustered_columns(data._index, data._catalog.runner)["label"]
    monkeypatch.setattr(clustering, "_MOST_FILES", 20)
    some = clustering.find_clustered_columns(data._index, data._catalog.runner)["label"]
    assert len(some.rows) < len(every.rows) / 2
    assert some.distance(windows=5) == pytest.approx(every.distance(windows=5), rel=0.1)


def test_the_command_names_the_same_rows_or_else_python_does(partitioned, capsys):
    filters = [("day", "<", 45), ("label", "not in", ["c1", "it's"])]
    data = gl.Dataset(partitioned, split="train", exclude="day=7", filters=filters, partition_types={"day": "int16"})
    data = data.filter(("id", "!=", 3))
    _, _, path, _, _, *options = shlex.split(refusal(shuffling(data)).splitlines()[1])
    assert main(["inspect", path, *options, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == len(data) == 43 * 400 - 1
    for other in data.filter(pc.field("id") > 0), data.split("id", [0.9, 0.1])[0]:
        assert 'gl.prepare(dataset, "shuffled", shuffle=True)' in refusal(shuffling(other))
    assert "gl.prepare" in refusal(shuffling(gl.Dataset(partitioned.name, filesystem=Bucket(partitioned.parent))))


def test_only_the_selected_rows_count(by_label):
    assert starts(shuffling(gl.Dataset(by_label, filters=[("label", "<", 24)])))


@pytest.mark.filterwarnings("ignore:The world size")
def test_all_ranks_agree_and_their_windows_count_together(by_label):
    assert len({refusal(shuffling(by_label, rank=rank, world_size=2)) for rank in range(2)}) == 1
    loaders = [shuffling(by_label, rank=rank, world_size=5) for rank in range(5)]
    assert sorted(flat(flat(ids(loader)) for loader in loaders)) == list(range(ROWS))
    refusal(shuffling(by_label, rank=0, world_size=5, lanes=5))  # which divide one window among them


def test_a_saved_state_keeps_its_window_and_its_batches(by_label):
    before = shuffling(by_label, shuffle_window=USUAL)  # as earlier releases chose it
    batches = iter(before)
    next(batches), next(batches)
    after = shuffling(by_label)
    after.load_state_dict(before.state_dict())
    assert [ids(after), ids(after, 9), window(after)] == [ids(batches), ids(before, 9), USUAL]


def test_a_state_that_was_saved_before_the_refusal_is_no_way_around_it(by_label):
    restarted = shuffling(by_label)
    restarted.load_state_dict(shuffling(by_label).state_dict())
    refusal(restarted)
    restarted.load_state_dict(shuffling(by_label, shuffle_window=USUAL).state_dict())
    assert starts(restarted)


def test_a_pickled_loader_decides_alike(by_label):
    assert refusal(loader := shuffling(by_label)) == refusal(pickle.loads(pickle.dumps(loader)))


def test_a_mix_is_judged_by_each_source_s_share(by_label, tmp_path):
    mixed = write_large(tmp_path / "a.parquet", {"label": (RANDOM * 100).astype(int)})
    assert "of source 'b'" in refusal(shuffling(gl.Mix({"a": (mixed, 1), "b": (by_label, 1)})))
    assert starts(shuffling(gl.Mix({"a": (mixed, 199), "b": (by_label, 1)})))
    assert window(shuffling(gl.Mix({"a": (mixed, 1), "b": (by_label, 0)}))) == USUAL


def test_a_sorted_source_that_joins_a_running_mix_gets_a_warning(by_label, tmp_path):
    mixed = write_large(tmp_path / "a.parquet", {"label": (RANDOM * 100).astype(int)})
    before, after = (shuffling(gl.Mix({"a": (mixed, 1), "b": (by_label, weight)})) for weight in (0, 1))
    before.seek(3)
    after.load_state_dict(before.state_dict())
    with pytest.warns(gl.LoaderWarning, match="of source 'b' are stored in order of the label"):
        assert starts(after)


def test_sliding_windows_get_a_warning_since_their_rows_cannot_be_shuffled(by_label):
    with pytest.warns(gl.LoaderWarning, match="order of the label 'label'.* Write the series in random order"):
        assert starts(shuffling(gl.Windows(by_label, 2)))


def test_an_index_file_keeps_what_the_footers_showed(by_label, tmp_path):
    def open_data():
        bucket = Bucket(by_label.parent)
        return gl.Dataset(by_label.name, filesystem=bucket, index=tmp_path / "index"), bucket

    open_data()
    with gzip.open(tmp_path / "index") as file:  # now make it as release 0.1.0 did
        document = json.load(file)
    for record in document["choices"].values():
        del record["contents"], record["bulk"]
    (tmp_path / "index").write_bytes(gzip.compress(json.dumps(document).encode()))
    message = refusal(shuffling(open_data()[0]))
    data, bucket = open_data()
    assert (refusal(shuffling(data)), bucket.reads) == (message, [])


def test_a_stored_survey_of_format_1_gives_the_same_window(tmp_path):
    bucket, index = Bucket(ROOT / "tests/frozen"), shutil.copy(ROOT / "tests/frozen/index-clusters-v1", tmp_path)
    loader = shuffling(gl.Dataset("sorted", filesystem=bucket, index=index))
    assert ("about 42% of" in refusal(loader), window(loader), bucket.reads) == (True, 99, [])


def test_inspect_reports_what_a_loader_does(by_label, capsys):
    assert main(["inspect", str(by_label), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["window"] == {
        "shuffle_window": window(shuffling(by_label)),
        "rows": LARGEST,
        "count": 5,
        "row_groups": 40,
        "grown_for": ["label"],
    }
    (warning,) = report["warnings"]
    assert (warning["kind"], warning["columns"]) == ("unmixed label", ["label"])
    assert warning["message"].endswith(refusal(shuffling(by_label)))
    main(["inspect", str(by_label)])
    assert warning["message"].splitlines()[1] in capsys.readouterr().out
    assert main(["bench", str(by_label), "--columns", "label"]) == 0


@pytest.mark.parametrize(("classes", "windows"), [(2, 5), (2, 40), (10, 10), (100, 2), (100, 8), (400, 4)])
def test_the_estimate_is_near_the_distance_of_real_windows(classes, windows):
    labels, counts = np.arange(400) * classes // 400, np.full(400, 10**6)
    distances = []
    for epoch in range(30):
        order = EpochOrder(counts, Order(True, 0, 1, 400 // windows * 10**6), epoch)
        shards = [span.shard for span in order.window(0, 0).spans]
        distances.append(abs(np.bincount(labels[shards], minlength=classes) / len(shards) - 1 / classes).sum() / 2)
    estimate = ClassRanges(labels, labels, counts, counts.sum()).distance(windows)
    assert estimate == pytest.approx(np.mean(distances), rel=0.25)


def test_a_partition_key_y_above_months_is_a_year_and_no_label(tmp_path):
    for year in range(20, 25):
        write_large(tmp_path / f"y={year}/m=01/a.parquet", {"x": RANDOM[:4000]})
    loader = shuffling(tmp_path, ["id", "y"])
    assert window(loader) == USUAL
    assert starts(loader)


def test_a_grown_window_that_does_not_fit_says_why_and_names_one_that_does(tmp_path):
    path = write_large(tmp_path / "a.parquet", {"country": SORTED, "x": RANDOM}, row_bytes=50_000)
    usual, options = window(shuffling(path, ["id"], shuffle=False)), {"columns": ["id"], "memory_limit": 150_000}
    with refused(MemoryError, f"clustered by 'country'.* shuffle_window={usual} "):
        starts(shuffling(path, **options))
    assert starts(shuffling(path, shuffle_window=usual, **options))
    with refused(MemoryError, r"raise memory_limit\.$"):
        starts(shuffling(path, shuffle_window=ROWS - 1, **options))
