"""The fields of the row-major int64 tables that kernels read, and the other values that callers pass."""

from typing import Any, NamedTuple

# pack: one row an input column. VALIDITY is an Arrow bitmap or 0, and BIT is the first value's place in it.
# STARTS is 0, or the address of each row's first value number (-1 for a null row). WIDTH is the values a row,
# and PLACE is where they go in the output row.
VALUES, VALIDITY, BIT, STARTS, WIDTH, PLACE, COLUMN_FIELDS = range(7)

# pack: one row a task, which writes ROWS rows, from row FIRST on, of the COUNT columns from number COLUMN on.
# OUT has rows of ROW_WIDTH values, and so has MASK unless it is 0. The kernel sets PROBLEM, as `cells.problem` has it.
COLUMN, COUNT, FIRST, ROWS, OUT, MASK, ROW_WIDTH, PROBLEM, TASK_FIELDS = range(9)

# index: a run is consecutive samples of one window that fill consecutive slots. A last row closes the table.
RUN_SLOT, RUN_START, RUN_WINDOW, RUN_FIELDS = range(4)

# index: one row a window. The first five fields are those of `order.bijection`; the windows lie end to end.
SIZE, LOW_BITS, HIGHS, KEY, KEY_STEP, WINDOW_START, WINDOW_FIELDS = range(7)

# index: a segment is the part of one block that lies in a window. A last row closes the table.
# The guide gives the segment at every multiple of 2**shift.
SEGMENT_START, SEGMENT_ROW, SEGMENT_FIELDS = range(3)

# gather_rows: one row an output buffer.
TARGET, ROW_BYTES, OUTPUT_FIELDS = range(3)

# gather_spans: one row an output. SPANS is the address of its table of spans, and PADDING has its padding's bits.
SPANS, SPANS_TARGET, ITEM_BYTES, PADDING, PAD_LEFT, LIST_FIELDS = range(6)

# gather_spans: one row a slot, counted in elements but for the address. A last row closes the table.
SPAN_SOURCE, SPAN_LENGTH, SPAN_START, SPAN_FIELDS = range(4)

# plan_tokens: one row a block of DOCUMENTS lists. OFFSETS is on the host. BOS and EOS are addresses, or 0 for none.
OFFSETS, DOCUMENTS, BOS, TOKENS, EOS, BLOCK_FIELDS = range(6)

# mark: one row for each document's part of a sequence, and its number there. A last row closes the table.
MARK_START, MARK_NUMBER, MARK_FIELDS = range(3)

# interleave: one row a fork, which sends SHARE of its turns LEFT. A branch is a fork's number, or ~ a source's.
SHARE, LEFT, RIGHT, FORK_FIELDS = range(4)

# plan_spans: the widths that are not a length.
RAGGED, LONGEST = -1, 0

# A pick is what index gives for a slot: the segment above these bits, the row of its block in them.
ROW_BITS = 36
ROW_MASK = (1 << ROW_BITS) - 1

# How pack converts. COPY keeps the bits, and PLAIN is a cast that cannot fail; the 16-bit floats are written as uint16.
COPY, PLAIN, TO_INTEGER, TO_BOOL, TO_FLOAT, TO_FLOAT16, TO_BFLOAT16 = range(7)

# What pack reports for each task: one of these above PROBLEM_BITS, and in them the column's number in the task.
FINE, UNFILLED_NULL, MISFIT = range(3)
PROBLEM_BITS = 32

# unscale: one row a column of LENGTH decimals, which are little-endian integers of 4, 8 or 16 bytes.
DECIMALS, FLOATS, LENGTH, DECIMAL_BYTES, SCALE, UNSCALE_FIELDS = range(6)

# encode: one row a column of KEY_COUNT keys, whose int64 ids go to IDS. KEY_VALIDITY and KEY_BIT are as for pack.
# Integers lie at KEYS and have KEY_SIZE bytes, negative if they are unsigned. Strings have offsets of KEY_SIZE bytes at
# KEY_EDGES, into TEXT_BYTES at KEYS.
KEYS, KEY_VALIDITY, KEY_BIT, KEY_EDGES, KEY_SIZE, TEXT_BYTES, KEY_COUNT, IDS = range(8)
# With no SLOTS, an id is the hash under SEED, modulo BUCKETS unless that is 0. Otherwise the hash leads to one of the
# first BUCKETS slots of a vocabulary. For a key that is not there it is UNKNOWN; if that is -1, the kernel sets REFUSED
# to some such key's number plus one.
SEED, BUCKETS, SLOTS, WORD_EDGES, WORDS, WORD_IDS, UNKNOWN, REFUSED, ENCODE_FIELDS = range(8, 17)

# encode: one row a slot. SLOT_WORD is -1 if it is empty, an integer's id, or a string's number among the words.
SLOT_HASH, SLOT_WORD, SLOT_FIELDS = range(3)


class Cast(NamedTuple):
    """One conversion. The types of `low` and `fill` are those that pack reads and writes."""

    mode: int
    low: Any
    high: Any
    fill: Any
    has_fill: bool
