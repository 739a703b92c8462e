"""The fields of the two int64 tables that the page kernels share. Addresses are in host memory."""

# One row for each column chunk. A *slot* is a place for a value: a row of a flat column, or an element of a list.
(
    # What the footer says.
    MAX_LEVEL,  # the definition level of a value that is not null
    SLOT_LEVEL,  # the least definition level that makes a slot in a list; 0 for a flat column
    INNER_SIZE,  # for lists of lists, the length that every inner list must have; otherwise 0
    INNER_LEVEL,  # for lists of lists, the least definition level at which the outer list is not empty
    VALUE_BYTES,  # 1 for bools, and otherwise 4 or 8
    IS_TEXT,
    CODEC,
    ROWS,
    LEVELS,  # how many the chunk has, which is at least its number of slots
    MOST_PAGE_BYTES,  # after decompression
    NEXT_PAGE,  # its position in the file
    CHUNK_END,
    # The arrays to fill.
    VALUES,  # a value for each slot; a null is 0
    VALID,  # a byte for each slot, which counts only if HAS_NULLS
    OFFSETS,  # for lists: each row's first slot, followed by the end
    PRESENT,  # for lists: a byte for each row, which is 0 for a null list
    # How far decoding has come. These start at 0.
    LEVELS_FOUND,
    LEVELS_READ,
    ROWS_READ,
    SLOTS_READ,
    HAS_NULLS,
    HAS_DICTIONARY,
    DICTIONARY,
    DICTIONARY_COUNT,
    COLUMN_FIELDS,
) = range(25)

# One row for each page.
(
    COLUMN,
    CRC,  # of the stored bytes, or -1
    STORED,  # the address of all the bytes after its header
    STORED_SIZE,
    PAGE_CODEC,
    DATA,  # this and SIZE cover the bytes that may be compressed, and after `read_levels` the plain values
    SIZE,
    PLAIN_SIZE,  # after decompression, or -1 if it needs none
    IS_DICTIONARY,
    REPETITION_BYTES,  # a page of version 2 has its levels at STORED; in version 1 these two are -1
    DEFINITION_BYTES,
    ENCODING,
    COUNT,  # of levels; `read_levels` makes it that of the values which are not null
    FIRST_SLOT,
    SLOTS,
    PAGE_FIELDS,
) = range(16)

# Parquet's numbers for codecs and encodings.
UNCOMPRESSED, SNAPPY, GZIP, BROTLI, ZSTD, LZ4_RAW = 0, 1, 2, 4, 6, 7
PLAIN, PLAIN_DICTIONARY, RLE, BIT_PACKED, RLE_DICTIONARY, BYTE_STREAM_SPLIT = 0, 2, 3, 4, 8, 9
