import pytest

from benchmarks.petastorm import programs
from tests.support import write_shards


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    """60 rows, in 3 files of 4 row groups."""
    return f"file://{write_shards(tmp_path_factory.mktemp('rows'), *[[5] * 4] * 3)}"


@pytest.fixture(scope="session")
def spark():
    session = programs.spark()
    yield session
    session.stop()


@pytest.fixture(scope="session")
def written(spark, tmp_path_factory):
    """By Spark, with every codec and two indexes."""
    programs.write_with_spark(url := f"file://{tmp_path_factory.mktemp('written')}/data")
    return url


def pytest_collection_modifyitems(items):
    # pyspark leaves its sockets to the garbage collector, and it and TensorFlow give warnings of their own.
    quiet = [
        "ignore:This is plain Parquet",
        "ignore::ResourceWarning",
        "ignore::pytest.PytestUnraisableExceptionWarning",
    ]
    quiet += ["ignore:::pyspark", "ignore:::tensorflow", "ignore:::keras"]
    for item in items:
        if "petastorm" in item.path.parts[-2:]:
            item.add_marker(pytest.mark.filterwarnings(*quiet), append=False)
