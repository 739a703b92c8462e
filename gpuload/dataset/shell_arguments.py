"""Spelling a data set as the arguments of a command, for messages that tell users what to run."""

import math
from collections.abc import Iterator

from gpuload.dataset.dataset import Dataset
from gpuload.dataset.filters import Filter
from gpuload.dataset.terms import COMPARISONS


def source_arguments(dataset: Dataset) -> tuple[list[str], list[str]] | None:
    """Return the paths and the options that name the same rows, or None if a command cannot express them."""
    catalog, subset = dataset._catalog, dataset._subset
    filters = [row_filter for row_filter in (subset.initial_filter, *subset.later_filters) if row_filter]
    tests = [test for row_filter in filters for test in _tests(row_filter)]
    if dataset._has_store_options or dataset._transforms or subset.hash_ranges or None in tests:
        return None
    paths, version = [location.path for location in catalog.source], dataset.version
    if catalog.listing.iceberg_source:
        metadata_path, version = catalog.listing.iceberg_source
        paths = [metadata_path]
    pairs = [
        *(("--split", split) for split in catalog.file_choice.splits),
        *(("--exclude", glob) for glob in catalog.file_choice.exclude),
        *(("--filter", str(test)) for test in tests),
        *(("--partition-type", f"{key}={arrow_type}") for key, arrow_type in subset.key_types),
        *([] if version is None else [("--table-version", str(version))]),
    ]
    options = [word for pair in pairs for word in pair]
    values = [*paths, *(value for _, value in pairs)]
    return (paths, options) if all(text.isprintable() and not text.startswith("-") for text in values) else None


def _tests(row_filter: Filter) -> Iterator[str | None]:
    """Yield each term as `--filter` takes it, and None for what it cannot take."""
    if len(row_filter.term_lists) != 1:
        yield None
        return
    for name, operator, array in row_filter.term_lists[0]:
        values = array.to_pylist()
        is_plain = all(isinstance(one, int | str) or (isinstance(one, float) and math.isfinite(one)) for one in values)
        is_expressible = is_plain and isinstance(name, str) and name.isidentifier()
        yield f"{name} {operator} {values[0] if operator in COMPARISONS else values!r}" if is_expressible else None
