"""Packed: lists of tokens, joined into sequences of one length. This is the public class, which checks the options."""

from collections.abc import Mapping
from typing import Any, Literal

from gpuload import checks
from gpuload.columns.specs import Name, Number
from gpuload.dataset.dataset import Dataset, as_dataset
from gpuload.errors import OptionError
from gpuload.samples.kind import SampleIndex, SampleSource
from gpuload.samples.packed_columns import check_columns
from gpuload.samples.packed_format import SequenceFormat
from gpuload.samples.packed_stream import StreamKind
from gpuload.samples.packed_whole import WholeKind
from gpuload.samples.pooled import check_pool_tokens, padding_share
from gpuload.storage.listing import Paths


class Packed(SampleSource):
    """Token lists, joined into `[B, length]` sequences. Give it to a Loader.

    By default the lists are joined in stored order, and cut wherever a sequence ends. Making one counts the tokens,
    from the footers where they tell. The data set's `index` keeps the counts. Tokens that come from `Dataset.map` are
    counted by running its function over all the rows.

    Args:
        dataset: a `Dataset`, or anything that `Dataset` takes.
        column: of lists of integers. Each row is a document, and a null is an empty one. In a list of columns, the
            others hold a number for each token of the first, such as its label, and stay aligned with it.
        whole: never cut a document. Documents are packed by best fit, and the rest of each sequence is padding.
        pad: with `whole`, the padding, or a dict of that by column. Unless a dict names them, "labels" are padded
            with -100, and a column whose name ends in "mask" or "masks" with 0.
        truncate: with `whole`, what to do with a document that exceeds a sequence. True or "right" cuts off its end,
            "left" its start, and "drop" leaves it out. By default it is an error.
        pool_tokens: with `whole`, documents are fitted together within pools of at least this many tokens.
        bos: a token to put before each document. With several columns, a dict that has a value for each.
        eos: the same, to put after each document.
        overlap: the tokens that a sequence shares with the next. With 1, `tokens[:, :-1]` and `tokens[:, 1:]` are
            inputs and labels that miss no token.
        dtype: of the integer columns, or a dict by column. Other columns keep their type.
        positions: the name of an output that counts from 0 at the start of each document, and of each sequence.
        segments: the name of an output that numbers the documents of each sequence, from 0. Padding gets -1.
        cu_seqlens: the name of a `CumulativeLengths` output, for FlashAttention.
    """

    def __init__(
        self,
        dataset: Dataset | Paths,
        column: Name | list[Name],
        length: int,
        *,
        whole: bool = False,
        pad: Number | Mapping[Name, Number] = 0,
        truncate: bool | Literal["left", "right", "drop"] = False,
        pool_tokens: int | None = None,
        bos: int | Mapping[Name, Number] | None = None,
        eos: int | Mapping[Name, Number] | None = None,
        overlap: int = 0,
        dtype: Any = "int64",
        positions: str | None = None,
        segments: str | None = None,
        cu_seqlens: str | None = None,
    ) -> None:
        length, overlap = checks.check_int("length", length, 1, 1 << 32), checks.check_int("overlap", overlap)
        if overlap >= length:
            raise OptionError(f"overlap={overlap} must be less than length={length}, or no sequence would move on.")
        truncate = checks.check_choice("truncate", truncate, (False, True, "left", "right", "drop"))
        pool_tokens, whole = check_pool_tokens(pool_tokens), checks.check_bool("whole", whole)
        if whole and overlap:
            raise OptionError("With whole=True no document is cut, so sequences have nothing to share. Drop overlap=.")
        for option, value in {"pad": pad, "truncate": truncate, "pool_tokens": pool_tokens}.items():
            if value and not whole:
                raise OptionError(f"{option}= applies only to documents that are packed whole. Pass whole=True too.")

        dataset = as_dataset(dataset, "Packed")
        columns = check_columns(dataset.schema, column, dtype=dtype, bos=bos, eos=eos, pad=pad if whole else None)
        self._format = SequenceFormat.of(length, columns, keeps_end=truncate == "left").with_outputs(
            positions=positions, segments=segments, cu_seqlens=cu_seqlens
        )
        self._kind: StreamKind | WholeKind
        if not whole:
            self._kind = StreamKind(length, length - overlap, self._format)
        elif length <= self._format.added_tokens:
            raise OptionError(f"length={length} leaves no room for a token beside bos and eos. Raise it.")
        else:
            overlong: Any = "drop" if truncate == "drop" else "cut" if truncate else "refuse"
            self._kind = WholeKind(self._format.paths, length, pool_tokens, self._format, overlong)
        self._samples = SampleIndex.of(dataset, self._kind)

    @property
    def tokens(self) -> int:
        """The number of tokens in all the documents, with BOS and EOS."""
        counts = self._samples.counts
        if isinstance(self._kind, WholeKind):
            return int(counts.details["tokens"][0]) + counts.dropped
        return int(counts.units.sum())

    @property
    def dropped(self) -> int:
        """The tokens that are in no sequence: the end of the stream, or with `whole` those that `truncate` removes."""
        return self._samples.counts.dropped

    @property
    def padding(self) -> float:
        """The share of the sequences' positions that are padding."""
        return padding_share(self._samples.counts) if isinstance(self._kind, WholeKind) else 0.0

    def __repr__(self) -> str:
        if isinstance(self._kind, WholeKind):
            rest = f"{self.padding:.2%} is padding, and {self.dropped:,} tokens are dropped"
        else:
            rest = f"the last {self.dropped:,} are dropped"
        return f"<Packed: {len(self):,} sequences of {self._format.length:,} from {self.tokens:,} tokens; {rest}>"
