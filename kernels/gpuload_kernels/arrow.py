"""Reading the structs of Arrow's C data interface: https://arrow.apache.org/docs/format/CDataInterface.html"""

from typing import Any

import numba
import numpy as np

from gpuload_kernels.jit import cached
from gpuload_kernels.memory import pointer

_FORMAT, _FIELDS, _DICTIONARY = 0, 5, 6  # the words of an ArrowSchema
_NULLS, _OFFSET, _COUNT, _BUFFERS, _CHILDREN = 1, 2, 4, 5, 6  # and of an ArrowArray
_SIZES = np.zeros(256, np.int64)  # by the letter that is a number type's whole format
_SIZES[list(b"cCsSiIlLfg")] = 1, 1, 2, 2, 4, 4, 8, 8, 4, 8


def _number_columns(schema: int, batch: int) -> Any:
    """For each column of a record batch, its VALUES, VALIDITY and BIT; or zeros, unless it is of plain numbers."""
    whole = pointer(batch, np.int64)
    fields, columns = pointer(pointer(schema, np.int64)[_FIELDS], np.int64), pointer(whole[_CHILDREN], np.int64)
    found = np.zeros((whole[_COUNT], 3), np.int64)
    for c in range(len(found)):
        field, column = pointer(fields[c], np.int64), pointer(columns[c], np.int64)
        size = _SIZES[pointer(field[_FORMAT], np.uint8)[0]]
        if size and not field[_DICTIONARY]:
            buffers = pointer(column[_BUFFERS], np.int64)
            found[c, 0] = buffers[1] + column[_OFFSET] * size
            found[c, 1], found[c, 2] = buffers[0] if column[_NULLS] else 0, column[_OFFSET]
    return found


number_columns = cached(numba.njit, _number_columns)  # too short to be worth giving up the GIL
