"""The key of a filter in an index file. docs/formats.md describes it, and stored indexes depend on every detail.

Two filters that can select different rows never share a key. So values count by their types and their bits, and not by
`str` or Python objects, which abbreviate lists and lose digits. The key also avoids what differs between releases of
pyarrow, or between equal arrays: pickles, the bytes of IPC messages, padding, offsets, and whatever lies under a null.
"""

import ctypes
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuload.arrays import arrow_struct_addresses
from gpuload.columns import arrow_types
from gpuload.dataset.terms import Term
from gpuload.digests import json_digest


def key_of_terms(term_lists: Sequence[Sequence[Term]]) -> str:
    def describe(term: Term) -> list[object]:
        path = [term.name] if isinstance(term.name, str) else term.name
        return [path, "==" if term.operator == "=" else term.operator, _describe_array(term.values)]

    return json_digest(["terms", [list(map(describe, terms)) for terms in term_lists]])


def key_of_expression(expression: pc.Expression) -> str:
    """Digest the expression's tree: its functions, their options, and its columns and literals."""
    with suppress(pa.ArrowException, LookupError, TypeError, ValueError):
        nodes = [
            [tag, content if isinstance(content, str) else _describe_array(content)]
            for tag, content in expression_nodes(expression)
        ]
        if nodes and str(pickle.loads(pickle.dumps(expression))) == str(expression):
            return json_digest(["expression", nodes])
    # This pyarrow serialises in another way, or loses something: it writes struct_field's ["a.b"] as it writes
    # ["a", "b"]. The text tells those apart. Another release may give another key, which only costs a count.
    return json_digest(["pickle", pickle.dumps(expression, 4).hex(), str(expression)])


def expression_nodes(expression: pc.Expression) -> list[tuple[str, str | pa.Array]]:
    """List an expression's nodes in prefix order, each as a tag with a name, or with an array of a literal or options.

    Python cannot walk an Expression. But its pickle holds an Arrow IPC file, whose metadata lists the nodes, and whose
    columns hold the literals and the options. Only that content is used here.
    """
    batch = pa.ipc.open_file(expression.__reduce__()[1][0]).get_batch(0)
    pairs = _metadata_pairs(batch.select([]))
    return [(tag, batch[int(text)] if tag in ("literal", "options") else text) for tag, text in pairs]


def _metadata_pairs(batch: pa.RecordBatch) -> Iterator[tuple[str, str]]:
    """Read a schema's metadata through Arrow's C data interface. `Schema.metadata` would drop the repeated keys."""
    capsules = batch.__arrow_c_array__()
    schema_address, _ = arrow_struct_addresses(*capsules)
    if not (address := (ctypes.c_void_p * 3).from_address(schema_address)[2]):  # after the format and the name
        return
    texts, position = [], address + 4  # an int32 counts the pairs, and another comes before each text
    for _ in range(2 * ctypes.c_int32.from_address(address).value):
        length = ctypes.c_int32.from_address(position).value
        texts.append(ctypes.string_at(position + 4, length).decode(errors="surrogateescape"))
        position += 4 + length
    yield from zip(texts[::2], texts[1::2], strict=True)


def _describe_array(array: pa.Array) -> list[object]:
    """Describe an array exactly, as JSON: its type, its length, the positions of its nulls, and its other values."""
    if isinstance(array, pa.ExtensionArray):
        return [str(array.type), _describe_array(array.storage)]
    if isinstance(array, pa.DictionaryArray):
        return ["dictionary", _describe_array(array.dictionary_decode())]
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    return [str(array.type), len(array), np.flatnonzero(~is_valid).tolist(), _describe_values(array, is_valid)]


def _describe_values(array: pa.Array, is_valid: np.ndarray) -> object:
    if not is_valid.any():
        return None
    if pa.types.is_struct(array.type):
        return [[field.name, _describe_array(child)] for field, child in zip(array.type, array.flatten(), strict=True)]
    if arrow_types.is_list(array.type) or pa.types.is_map(array.type):
        return [_describe_array(row.values) for row in array if row.is_valid]
    if pa.types.is_boolean(array.type):
        data = array.drop_null().to_numpy(zero_copy_only=False).tobytes()
    elif arrow_types.is_text(array.type) or arrow_types.is_bytes(array.type):
        strings = array.cast(pa.large_binary()).drop_null().to_pylist()
        data = b"".join(len(string).to_bytes(8, "little") + string for string in strings)
    else:  # `byte_width` raises for the types that are left out here, such as unions
        width = array.type.byte_width
        rows = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width).reshape(-1, width)
        data = rows[is_valid].tobytes()
    return hashlib.sha256(data).hexdigest()
