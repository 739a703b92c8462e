"""Buckets: whole batches of rows with similar lengths, each within a budget of tokens."""

from gpuload import checks
from gpuload.columns import arrow_types
from gpuload.columns.fields import Fields
from gpuload.columns.paths import ColumnPath, format_column
from gpuload.columns.specs import Name
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.errors import OptionError, OptionTypeError
from gpuload.samples.buckets_kind import BucketsKind
from gpuload.samples.kind import SampleIndex, SampleSource
from gpuload.samples.pooled import check_pool_tokens, padding_share
from gpuload.storage.listing import Paths

_MOST_TOKENS = 1 << 40


class Buckets(SampleSource):
    """Batches of rows with similar lengths, whose padded size is within `max_tokens`. Give it to a Loader.

    A sample is a whole batch, so the loader takes `batch_size=None`. Any columns come along, and lists arrive padded.
    Making one reads the lengths of the lists. The data set's `index` keeps the counts.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` takes.
        column: of lists. With a list of columns, a row's length is that of its longest, and each is within the budget.
        max_tokens: the limit on a batch's rows times its width.
        multiple_of: round the widths up to a multiple of this.
        max_length: cut the column's lists to this length, and with them any others that are as long, such as labels.
            Without it, a row that exceeds `max_tokens` is an error.
        max_rows: a limit on the rows of a batch.
        pool_tokens: rows are sorted by length within pools of at least this many tokens.
    """

    def __init__(
        self,
        dataset: Dataset | Paths,
        column: Name | list[Name],
        max_tokens: int,
        *,
        multiple_of: int = 1,
        max_length: int | None = None,
        max_rows: int | None = None,
        pool_tokens: int | None = None,
    ) -> None:
        max_tokens = checks.check_int("max_tokens", max_tokens, 1, _MOST_TOKENS)
        multiple_of = checks.check_int("multiple_of", multiple_of, 1, max_tokens)
        if max_length is not None:
            max_length = checks.check_int("max_length", max_length, 1, max_tokens // multiple_of * multiple_of)
        max_rows = None if max_rows is None else checks.check_int("max_rows", max_rows, 1, _MOST_TOKENS)
        dataset = as_dataset(dataset, "Buckets")
        paths = _list_columns(Fields(dataset.schema), column)
        kind = BucketsKind(paths, max_tokens, check_pool_tokens(pool_tokens), multiple_of, max_length, max_rows)
        self._samples = SampleIndex.of(dataset, kind)

    @property
    def padding(self) -> float:
        """The share of the batches' positions that are padding, in the columns that were named."""
        return padding_share(self._samples.counts)

    @property
    def dropped(self) -> int:
        """The number of tokens that `max_length` cuts off those columns."""
        return self._samples.counts.dropped

    def __repr__(self) -> str:
        return (
            f"<Buckets: {len(self):,} batches from {len(self._samples.dataset):,} rows; {self.padding:.2%} is padding, "
            f"and {self.dropped:,} tokens are dropped>"
        )


def _list_columns(fields: Fields, column: object) -> tuple[ColumnPath, ...]:
    found = dict(map(fields.find, column if isinstance(column, list) else [column]))
    if not found:
        raise OptionError("Buckets needs a column to take the lengths from; got an empty list.")
    for path, arrow_type in found.items():
        if not arrow_types.is_list(arrow_type):
            is_text = arrow_types.is_text(arrow_type)
            hint = " Tokenise it once with gpuload.prepare, or on the fly with Dataset.map." if is_text else ""
            raise OptionTypeError(
                f"Buckets goes by the lengths of lists, but column {format_column(path)} is {str(arrow_type)!r}.{hint}"
            )
    return tuple(found)
