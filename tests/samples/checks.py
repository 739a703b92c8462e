"""What every kind of sample must satisfy, given its samples in plain Python."""

import itertools

import pyarrow as pa
import pyarrow.parquet as pq

import gpuload as gl
from tests.plan import reference
from tests.support import flat, ranks

QUIET = "ignore:(A row group|A pool|The world size|The last|With shuffle)"


def write_randomly(folder, table, rng, most_rows):
    """Files and row groups of any size, empty ones among them. Returns the rows of each row group."""
    folder.mkdir(parents=True, exist_ok=True)
    start, sizes, numbers = 0, [], itertools.count()
    while start < len(table):
        number = next(numbers)
        with pq.ParquetWriter(folder / f"{number}.parquet", table.schema, write_statistics=rng.random() < 0.7) as file:
            for _ in range(rng.randint(0, 3)):
                part = table[start : start + rng.randint(0, most_rows)]
                file.write_table(part)
                start, sizes = start + len(part), [*sizes, len(part)]
    return sizes


def table_of(rows, **types):
    return pa.Table.from_pylist(rows, pa.schema(types))


def any_order(rng):
    shuffle = rng.choice([False, True, True, "local"])
    return {
        "shuffle": shuffle,
        "seed": rng.randrange(99),
        "lanes": rng.randint(1, 4),
        "shuffle_window": rng.randint(1, 30),
    }


def check_order(source, counts, samples, read, rng, **options):
    """Two epochs on several ranks are those of the reference. `read` makes a batch into a list of samples."""
    order, size, world = any_order(rng), rng.randint(2, 7), rng.randint(1, min(3, len(samples)))
    lanes, loaders = order["lanes"], ranks(source, size, world, **order, **options)
    for epoch in range(2):
        numbers = reference.epoch_order(counts, order["shuffle"], order["seed"], epoch, lanes, order["shuffle_window"])
        for loader, batches in zip(loaders, reference.batches(numbers, lanes, size, world), strict=True):
            assert len(loader) == len(batches)
            assert list(map(read, loader)) == [[samples[number] for number in batch] for batch in batches]


def check_resumes(source, read, rng, **options):
    """From every step, at another world size and batch size, the rest of the epoch comes, and then the next."""
    options |= {"pad_last": True}
    first = ranks(source, max(2, len(source) // 8), 2, **any_order(rng), **options)
    steps, states = [], []
    for step in zip(*first, strict=True):
        steps.append(flat(map(read, step)))
        states.append(first[0].state_dict())
        assert first[1].state_dict() == states[-1]
    following = flat(read(batch) for loader in first for batch in loader)
    for done, state in enumerate(states[:-1], 1):
        loaders = ranks(source, rng.randint(1, 9), rng.choice([1, 3]), **options)
        for loader in loaders:
            loader.load_state_dict(state)
        for expected in flat(steps[done:]), following:
            assert sorted(read_all(loaders, read)) == sorted(expected)


def read_all(loaders, read):
    return flat(read(batch) for loader in loaders for batch in loader)


def real(batch, samples):
    """Without the repeats that pad_last adds."""
    return [sample for sample, number in zip(samples, batch["number"].tolist(), strict=True) if number >= 0]


NUMBER = {"number": gl.Index()}
