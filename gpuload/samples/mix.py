"""Mix: several sources, each with its share of the samples."""

import math
import numbers
from collections.abc import Mapping
from fractions import Fraction

from gpuload import checks
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.errors import DataError, OptionError, OptionTypeError
from gpuload.plan.mixing import Mixture
from gpuload.samples.kind import SampleSource
from gpuload.samples.rows import samples_of
from gpuload.storage.listing import Paths

_MOST_SAMPLES = 1 << 50


class Mix:
    """Sources that take turns sample by sample, so that their weights hold in every few batches. Give it to a Loader.

    Each source is shuffled on its own, and starts its next epoch when it runs out. A loader of this Mix can take the
    state of one with other weights or sources. Each source then goes on where the one of its name was.

    Args:
        sources: a dict from name to `(source, weight)`. The sources are of one kind, such as all `Packed`, or all data
            sets and `Sampled`. They give the same columns.
            A weight is a share of the samples; they need not add up to 1.
        samples: in an epoch of the mixture. By default, the sum of the sizes of the sources that have weight.
        source_column: the name of an output that gives each sample's source, as its place in `names`.
    """

    def __init__(
        self,
        sources: Mapping[str, tuple[Dataset | SampleSource | Paths, float]],
        *,
        samples: int | None = None,
        source_column: str | None = None,
    ) -> None:
        wanted = "Mix takes a dict from name to (source, weight), such as {'web': (web, 0.9), 'code': (code, 0.1)}"
        if not isinstance(sources, Mapping) or not sources:
            raise OptionTypeError(f"{wanted}; got {sources!r}.")
        for name, pair in sources.items():
            if not (isinstance(name, str) and isinstance(pair, tuple | list) and len(pair) == 2):
                raise OptionTypeError(f"{wanted}; got {name!r}: {pair!r}.")
        if not isinstance(source_column, str | None):
            raise OptionTypeError(f"source_column names an output, such as 'source'; got {source_column!r}.")
        samples = None if samples is None else checks.check_int("samples", samples, 1, _MOST_SAMPLES)
        weights = [_check_weight(name, weight) for name, (_, weight) in sources.items()]
        if not any(weights):
            raise OptionError("Every weight of the Mix is 0. Give at least one source a share.")

        self._sources = {name: _check_source(name, source) for name, (source, _) in sources.items()}
        self._source_column = source_column
        indexes = list(map(samples_of, self._sources.values()))
        first_name, first_shape = self.names[0], indexes[0].kind.shape_name()
        for (name, source), index in zip(self._sources.items(), indexes, strict=True):
            if index.kind.shape_name() != first_shape:
                raise OptionTypeError(
                    f"The sources of a Mix must be of one kind, but {first_name!r} gives {first_shape} and {name!r} "
                    f"gives {index.kind.shape_name()}."
                )
            if not len(source):
                raise DataError(f"Source {name!r} of the Mix has no samples: {source!r}. Leave it out.")
        self._mixture = Mixture(
            names=tuple(sources),
            weights=tuple(weight / sum(weights) for weight in weights),
            counts=tuple(index.shard_counts for index in indexes),
            samples=samples
            or sum(index.size.samples for index, weight in zip(indexes, weights, strict=True) if weight),
        )

    @property
    def names(self) -> list[str]:
        """The names of the sources, in the order given."""
        return list(self._sources)

    def __len__(self) -> int:
        return self._mixture.samples

    def __repr__(self) -> str:
        shares = (
            f"{name!r} {float(100 * weight):.3g}% ({float(weight * len(self) / len(source)):.3g} of its epochs)"
            for (name, source), weight in zip(self._sources.items(), self._mixture.weights, strict=True)
        )
        return f"<Mix: {len(self):,} samples; {', '.join(shares)}>"


def _check_weight(name: str, weight: object) -> Fraction:
    """Take the weight as it was written, so that 0.05 and 0.95 are the same mixture as 5 and 95."""
    wanted = f"The weight of {name!r} must be a finite number, 0 or more; got {weight!r}."
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise OptionTypeError(wanted)
    if not (weight >= 0 and weight < math.inf):  # type: ignore[operator]
        raise OptionError(wanted)
    return Fraction(str(weight))


def _check_source(name: str, source: Dataset | SampleSource | Paths) -> Dataset | SampleSource:
    if isinstance(source, Mix):
        raise OptionTypeError(f"Source {name!r} is itself a Mix. List its sources in this one, with their weights.")
    return source if isinstance(source, SampleSource) else as_dataset(source, "Mix")
