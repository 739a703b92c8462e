"""pack: from a decoder's columns to an output's part of a block, on the device that holds them."""

from collections.abc import Mapping

import numpy as np

from gpuload.columns.layout import Dense, Group, Lists, Numbers, Source, shown
from gpuload.columns.resolve import misfit, unfilled_null
from gpuload.decode.blocks import Block, Part, Piece, Values
from gpuload.device.base import Buffer, Device
from gpuload.errors import DataError
from gpuload_kernels import tables as t


class Packer:
    """Packs any number of parts. They may be used only after `check`, which is what waits for a GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._unchecked: list[tuple[Buffer, Numbers, Group, Piece]] = []

    def pack(self, block: Block, number: int, output: Numbers, columns: Mapping[Source, Values]) -> None:
        """Write the groups of `output` into the block's part `number`, which the first call makes."""
        if isinstance(output, Dense):
            for group in output.groups:
                self._dense(block, number, output, group, [columns[source] for source in group.sources])
            return
        assert isinstance(output, Lists)
        values = columns[output.sources[0]]
        assert values.offsets is not None
        if output.padding and output.padding.length and not output.padding.truncate:
            _check_longest(output, values, output.padding.length, block.piece)
        count, offsets = int(values.offsets[-1]), Buffer.of(values.offsets)
        if self._can_keep(output, values):
            block.parts[number] = Part(Buffer(values.address, count * output.itemsize, values.owner), None, offsets)
        else:
            block.parts[number] = part = Part(self._device.empty(count * output.itemsize), None, offsets)
            self._launch(output, output.groups[0], [values], [None], count, 1, part, block.piece)

    def check(self) -> None:
        unchecked, self._unchecked = self._unchecked, []
        for buffer, output, group, piece in unchecked:
            problems = self._device.download(buffer, np.int64)
            if problems.any():
                complaint = unfilled_null if problems.max() == t.UNFILLED_NULL else misfit
                raise complaint(group.sources[problems.argmax()].path, output.dtype, str(piece))

    def _dense(self, block: Block, number: int, output: Dense, group: Group, members: list[Values]) -> None:
        count = block.rows * output.width
        starts: list[Buffer | None] = [None] * len(members)
        if group.sources[0].form == "list":
            lists = zip(members, group.sources, group.widths, strict=True)
            starts = [self._starts(*column, block.piece) for column in lists]
        if not output.mask and not starts[0] and self._can_keep(output, members[0]):
            block.parts[number] = Part(Buffer(members[0].address, count * output.itemsize, members[0].owner))
            return
        if number not in block.parts:
            mask = self._device.empty(count) if output.mask else None
            block.parts[number] = Part(self._device.empty(count * output.itemsize), mask)
        self._launch(output, group, members, starts, block.rows, output.width, block.parts[number], block.piece)

    def _starts(self, values: Values, source: Source, width: int, piece: Piece) -> Buffer | None:
        """Check that the lists have `width` values each. If some are null, say where the others start."""
        assert values.offsets is not None
        lengths = np.diff(values.offsets)
        wrong = lengths != width
        if not wrong.any():
            return None
        if values.present is not None:
            wrong &= values.present
        if wrong.any():
            raise DataError(
                f"Column {shown(source.path)} has a list of {lengths[wrong.argmax()]} values in {piece}, where "
                f"its shape needs {width}. Use Ragged or Padded for lists of different lengths."
            )
        return self._device.upload(Buffer.of(np.where(lengths == width, values.offsets[:-1], -1)))

    def _launch(
        self,
        output: Numbers,
        group: Group,
        members: list[Values],
        starts: list[Buffer | None],
        rows: int,
        row_width: int,
        part: Part,
        piece: Piece,
    ) -> None:
        rows_of_table = [
            (values.address, values.validity, values.bit, start.address if start else 0, width, place)
            for values, start, width, place in zip(members, starts, group.widths, group.places, strict=True)
        ]
        table = np.array(rows_of_table, np.int64)
        device, count = self._device, len(members)
        columns, problems = (
            device.upload(Buffer.of(table)),
            device.upload(Buffer.of(np.zeros(count, np.int64))),
        )
        transposes = group.sources[0].form == "scalar" and row_width > 1
        kernel = device.kernels.pack_scalars if transposes else device.kernels.pack_vectors
        mask = part.mask.address if part.mask else 0
        kernel(columns.address, count, rows, part.values.address, mask, row_width, problems.address, group.cast)
        may_be_null = any(starts) or any(values.validity for values in members)
        if group.cast.mode not in (t.COPY, t.PLAIN, t.TO_BOOL) or (may_be_null and not group.cast.has_fill):
            self._unchecked.append((problems, output, group, piece))

    def _can_keep(self, output: Numbers, values: Values) -> bool:
        """Whether the decoder's own buffer will do.

        Not on the host: there a copy into reused memory is cheaper than the fresh pages the decoder would need.
        """
        as_it_is = len(output.sources) == 1 and output.sources[0].dtype == output.dtype and not values.validity
        return as_it_is and not self._device.on_host


def _check_longest(output: Lists, values: Values, length: int, piece: Piece) -> None:
    assert values.offsets is not None
    if (longest := np.diff(values.offsets).max()) > length:
        raise DataError(
            f"Column {shown(output.sources[0].path)} has a list of {longest} values in {piece}, but Padded was "
            f"given length={length}. Raise it, or pass truncate=True."
        )
