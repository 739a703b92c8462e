"""The fields of the row-major int64 tables that kernels read, and the other values that callers pass.

Each comment starts with the kernel that reads the table. The last name of a table is its number of fields.
"""

from typing import Any, NamedTuple

# pack: one row for each input column. VALUES is the address of its values. VALIDITY is the address of an Arrow bitmap,
# or 0, and BIT is the first value's index in it. STARTS is 0, or the address of an array with the index of each row's
# first value (-1 for a null row). WIDTH is the number of values in a row, and PLACE is their index in the output row.
# FILL is 0, or the address of the value that this column's nulls become in place of the cast's.
VALUES, VALIDITY, BIT, STARTS, WIDTH, PLACE, FILL, COLUMN_FIELDS = range(8)

# pack: one row for each task. A task reads COUNT columns from number COLUMN on, and ROWS rows from row FIRST on.
# It writes rows of ROW_WIDTH values to OUT, and their validity to MASK unless that is 0. The kernel sets PROBLEM.
COLUMN, COUNT, FIRST, ROWS, OUT, MASK, ROW_WIDTH, PROBLEM, TASK_FIELDS = range(9)

# index: one row for each run, which is consecutive samples of one window that fill consecutive slots. A slot is a
# sample's position in the chunk. An extra row at the end has the number of slots.
RUN_SLOT, RUN_START, RUN_WINDOW, RUN_FIELDS = range(4)

# index: one row for each window. The first five fields come from `order.bijection`. The windows lie end to end.
SIZE, LOW_BITS, HIGHS, KEY, KEY_STEP, WINDOW_START, WINDOW_FIELDS = range(7)

# index: one row for each segment, which is the part of one block that lies in a window. An extra row marks the end.
# The guide is an array that gives the segment at every multiple of 2**shift.
SEGMENT_START, SEGMENT_ROW, SEGMENT_FIELDS = range(3)

# gather_rows: one row for each output buffer.
TARGET, ROW_BYTES, OUTPUT_FIELDS = range(3)

# gather_spans: one row for each output. SPANS is the address of its table of spans. PADDING has the pad value's bits.
SPANS, SPANS_TARGET, ITEM_BYTES, PADDING, PAD_LEFT, LIST_FIELDS = range(6)

# gather_spans: one row for each slot. SPAN_SOURCE is an address, and the others count elements. An extra row marks
# the end.
SPAN_SOURCE, SPAN_LENGTH, SPAN_START, SPAN_FIELDS = range(4)

# plan_tokens: one row for each block of DOCUMENTS lists. OFFSETS is on the host. BOS and EOS are addresses, or 0.
# plan_examples also reads PADS, the address of a whole sequence of padding, and whether truncation KEEPS_END.
OFFSETS, DOCUMENTS, BOS, TOKENS, EOS, PADS, KEEPS_END, BLOCK_FIELDS = range(8)

# mark: one row for each document's part of a sequence, with its number there. An extra row marks the end.
MARK_START, MARK_NUMBER, MARK_FIELDS = range(3)

# interleave: one row for each fork, which sends SHARE of its turns LEFT. A branch is a fork's number, or ~source.
SHARE, LEFT, RIGHT, FORK_FIELDS = range(4)

# plan_spans: the widths that are not a length.
RAGGED, LONGEST = -1, 0

# A pick is what index writes for a slot: `segment << ROW_BITS | row`, where the row is counted in the segment's block.
ROW_BITS = 36
ROW_MASK = (1 << ROW_BITS) - 1

# How pack converts. COPY keeps the bits, and PLAIN is a cast that cannot fail; the 16-bit floats are written as uint16.
COPY, PLAIN, TO_INTEGER, TO_BOOL, TO_FLOAT, TO_FLOAT16, TO_BFLOAT16 = range(7)

# pack sets a task's PROBLEM to `problem << PROBLEM_BITS | column`, where the column is counted within the task.
NO_PROBLEM, UNFILLED_NULL, DOES_NOT_FIT = range(3)
PROBLEM_BITS = 32

# unscale: one row for each column of LENGTH decimals, which are little-endian integers of 4, 8 or 16 bytes.
DECIMALS, FLOATS, LENGTH, DECIMAL_BYTES, SCALE, UNSCALE_FIELDS = range(6)

# encode: one row for each column of KEY_COUNT keys. Their int64 ids go to IDS. KEY_VALIDITY and KEY_BIT are as in pack.
# Integers lie at KEYS and have KEY_SIZE bytes, negative if they are unsigned. Strings have offsets of KEY_SIZE bytes at
# KEY_EDGES, into TEXT_BYTES at KEYS.
KEYS, KEY_VALIDITY, KEY_BIT, KEY_EDGES, KEY_SIZE, TEXT_BYTES, KEY_COUNT, IDS = range(8)
# If SLOTS is 0, an id is the hash under SEED, modulo BUCKETS unless that is 0. Otherwise SLOTS is a vocabulary's hash
# table, and probing starts in one of its first BUCKETS slots. A key that is not there gets the id UNKNOWN. If that is
# -1, the kernel also sets REFUSED to one such key's index plus one.
SEED, BUCKETS, SLOTS, WORD_EDGES, WORDS, WORD_IDS, UNKNOWN, REFUSED, ENCODE_FIELDS = range(8, 17)

# encode: one row for each slot of a vocabulary's hash table. SLOT_WORD is -1 for an empty slot, the id of an integer,
# or the number of a string among the WORDS.
SLOT_HASH, SLOT_WORD, SLOT_FIELDS = range(3)

# cross: one row for each task, which combines INPUTS columns of hashes, from number FIRST_INPUT on, into CROSS_COUNT
# int64 ids at CROSS_IDS. Unless CROSS_VALIDITY is 0, it also writes a bitmap there: an id is null if any hash is.
FIRST_INPUT, INPUTS, CROSS_COUNT, CROSS_SEED, CROSS_BUCKETS, CROSS_IDS, CROSS_VALIDITY, CROSS_FIELDS = range(8)

# cross: one row for each column of hashes. HASH_VALIDITY and HASH_BIT are as in pack. HASH_INDICES is 0, or the address
# of an array that says which hash goes into each id.
HASHES, HASH_VALIDITY, HASH_BIT, HASH_INDICES, HASH_FIELDS = range(5)


class Cast(NamedTuple):
    """One conversion. The types of `low` and `fill` are those that pack reads and writes."""

    mode: int
    low: Any
    high: Any
    fill: Any
    has_fill: bool
