"""Choosing the default window for clustered rows, and refusing a shuffle that would leave a label's classes apart."""

import functools
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from gpuload.columns import naming
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.shell_arguments import source_arguments
from gpuload.loader.sources import ResolvedSource, Sources
from gpuload.plan.class_mix import ClassRanges
from gpuload.plan.order import EpochOrder, Order
from gpuload.plan.sizing import largest_auto_window, usual_auto_window
from gpuload.transform.chain import TransformChain

# These are distances as `ClassRanges` gives them. benchmarks/accuracy.py shows what each costs a model.
WELL_MIXED = 0.01  # the window grows until it gets this close
BADLY_MIXED = 0.02  # beyond this, a sorted binary label can leave a model's probabilities far off


class UnmixedLabel(NamedTuple):
    column: str  # as it is stored
    message: str


class AutoWindow:
    """Footers are read when the first answer is needed, and only if the usual window cannot hold all the data."""

    def __init__(self, sources: Sources, runner: FileRunner) -> None:
        self._sources, self._runner = sources, runner
        self._surveys: dict[int, dict[str, ClassRanges]] = {}  # by the number of a used source
        self._verdicts: dict[tuple[int, int], UnmixedLabel | None] = {}  # by lanes and window

    @functools.cached_property
    def samples(self) -> int:
        """The default window of a shuffle, before it is divided among lanes. It does not depend on the columns."""
        window, largest = usual_auto_window(self._sources.size), largest_auto_window(self._sources.size)
        while window < largest:
            if sum(max(by_column.values(), default=0) for by_column in self._distances(1, window)) <= WELL_MIXED:
                break
            window = min(2 * window, largest)
        return window

    @property
    def grown_for(self) -> list[str]:
        """The columns for which the window is larger than usual."""
        if self.samples == (usual := usual_auto_window(self._sources.size)):
            return []
        return [name for by_column in self._distances(1, usual) for name in by_column if by_column[name] > WELL_MIXED]

    def unmixed_label(self, order: Order) -> UnmixedLabel | None:
        """Find a delivered label whose classes this order would mix badly, in the batches of all ranks together."""
        if (sizes := (order.lanes, order.window)) not in self._verdicts:
            self._verdicts[sizes] = self._find_unmixed_label(*sizes)
        return self._verdicts[sizes]

    def _find_unmixed_label(self, lanes: int, window: int) -> UnmixedLabel | None:
        used, worst_by_source = self._sources.used, []
        for number, by_column in enumerate(self._distances(lanes, window)):
            if (index := used[number].index).kind.keeps_rows_apart(index.counts):  # as if each shard were a window
                columns = self._clustered_columns(number).items()
                by_column = {name: ranges.distance(max(2, index.rows.size.shards)) for name, ranges in columns}
            labels = by_column.keys() & _delivered_labels(used[number]) if by_column else ()
            worst_by_source.append(max(((by_column[name], number, name) for name in labels), default=(0.0, number, "")))
        if (distance := sum(distance for distance, _, _ in worst_by_source)) <= BADLY_MIXED:
            return None
        _, number, column = max(worst_by_source)
        return UnmixedLabel(column, self._explain(used[number], column, distance, window))

    def _distances(self, lanes: int, window: int) -> Iterator[dict[str, float]]:
        """For each used source, give the distance for each clustered column, times the source's share of a batch."""
        sources = self._sources
        weights = [float(weight) for weight in sources.mixture.weights if weight] if sources.mixture else [1.0]
        orders = sources.orders(Order(shuffle=True, seed=0, lanes=lanes, window=window))  # so no seed is luckier
        for number, (source, order, weight) in enumerate(zip(sources.used, orders, weights, strict=True)):
            if source.index.size.samples <= order.window or not (columns := self._clustered_columns(number)):
                yield {}
                continue
            windows = len(EpochOrder(source.index.shard_counts, order, epoch=0).lane(0).span_offsets) - 1
            yield {name: weight * ranges.distance(windows) for name, ranges in columns.items()}

    def _clustered_columns(self, number: int) -> dict[str, ClassRanges]:
        if number not in self._surveys:
            dataset = self._sources.used[number].index.dataset
            self._surveys[number] = dataset._catalog.clustered_columns(dataset._subset, dataset._index, self._runner)
        return self._surveys[number]

    def _explain(self, source: ResolvedSource, column: str, distance: float, window: int) -> str:
        sources, rows = self._sources, "The rows"
        if sources.mixture:
            rows += f" of source {sources.mixture.names[sources.all.index(source)]!r}"
        problem = f"{rows} are stored in order of the label {column!r}, and the default shuffle cannot mix its classes."
        if sources.kind.samples_are_batches:
            problem += " A bucket takes its rows from one pool of neighbours, so it would have few of the classes."
            accept = f"Or raise pool_tokens to hold all the rows. To accept such batches, pass shuffle_window={window}."
        else:
            problem += (
                f" With a window of {window:,} samples, about {distance:.0%} of each batch would be of other classes "
                "than after a full shuffle, which harms training."
            )
            accept = f"To accept this window, pass shuffle_window={window}; "
            accept += "a larger one mixes better, and takes more memory."
        if not sources.kind.may_shuffle_rows:
            return f"{problem} Write the series in random order. {accept}"
        if arguments := source_arguments(source.index.dataset):
            paths, options = arguments
            fix = shlex.join(["gpuload", "prepare", *paths, "shuffled", "--shuffle", *options])
        else:
            fix = 'dataset = gl.prepare(dataset, "shuffled", shuffle=True)'
        return f"{problem} Shuffle the rows once into a new folder, and load that:\n    {fix}\n{accept}"


def _delivered_labels(source: ResolvedSource) -> set[str]:
    """Name the stored columns that batches deliver as labels, or that they deliver and that are labels."""
    classes, labels = naming.class_columns(source.index.rows.info.schema), set[str]()
    for output in source.spec.layout.outputs:
        for name in (column.path[0] for column in output.inputs):
            is_label = naming.is_label_name(output.key[0]) or naming.is_label_name(name)
            stored = _stored_origins(name, source.spec.transform, classes if is_label else None)
            labels.update(one for one in stored if is_label or one in classes or naming.is_label_name(one))
    return labels


def _stored_origins(name: str, transform: TransformChain, classes: set[str] | None) -> set[str]:
    """Follow a column back through the transforms, as far as names and unchanged arrays show where it comes from.

    If `classes` is given, the column is a label, and a function that makes it anew is taken to use those that it reads.
    """
    names = {name}
    for step in reversed(transform.steps):
        earlier, renames = set[str](), dict(step.renames)
        for later in names:
            if later in renames:
                earlier.add(renames[later])
            elif later not in step.results or later in step.reads:
                earlier.add(later)
            elif classes is not None:
                earlier.update(read for read in step.reads if read in classes or naming.is_label_name(read))
        names = earlier
    return names
