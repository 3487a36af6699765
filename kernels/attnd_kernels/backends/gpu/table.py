"""The three tables through which the host describes a launch to a kernel: jobs, sequences and work tiles.

Lengths, masks, strides and scales are all data here, so that none of them causes a compile. Most constants
below are the index of a field in a table's row.
"""

from typing import NamedTuple


class Addresses(NamedTuple):
    """Where the tables are on the device: the first argument of a kernel."""

    jobs: int
    sequences: int
    entries: int  # of the work tiles; or, for a merge kernel, of the rows to merge


# Operands: the tensors that a job may have. They are grouped by the field of the sequence table that indexes
# their first axis.
Q, OUT, LSE = 0, 1, 2  # by Q_INDEX
K, V, PAGES = 3, 4, 5  # by K_INDEX. With PAGES, a page table, K and V are those of the page at unit 0
PARTIAL, STATS = 6, 7  # by PART: a split's unnormalised output; its row maximum and row sum
PROBS, BIAS, SLOPES, SINK_LOGITS = 8, 9, 10, 11  # by INDEX, as are all the rest
MASK_TILES, MASK_BITS = 12, 13  # the tile lists of `mask_tiles.py`; `mask_values` as its bitmasks
KEY_RANGES, BLOCK_MASK, POSITIONS = 14, 15, 16
OPERANDS = 17

# A job is a row of int64. It starts with each operand's address, which counts from the launch's base
# for that operand; then come each operand's strides in bytes, for sequence, head and row.
STRIDES = OPERANDS
SEQUENCE_AXIS, HEAD_AXIS, ROW_AXIS = range(3)
AXES = 3
PRESENT = STRIDES + AXES * OPERANDS  # a bit for each operand that the job has
HEAD_DIM = PRESENT + 1  # rounded up to ALIGN elements, like the next
V_HEAD_DIM = PRESENT + 2
BIAS_KIND = PRESENT + 3
BIAS_STEP = PRESENT + 4  # 1, or 0 where an elementwise bias is the same for every tile of keys
MASK_STEP = PRESENT + 5  # likewise for `mask_values`
REACH = PRESENT + 6  # the distance from which a relative bias is constant
BY_KEY_HEAD = PRESENT + 7  # a bit for each operand whose head axis has an entry for each key head
RANGE_COUNT = PRESENT + 8  # of each row's `key_ranges`
BLOCK_ROWS, BLOCK_KEYS = PRESENT + 9, PRESENT + 10  # the size of a block of `block_mask`
EARLIER_POSITIONS = PRESENT + 11  # how many entries of `token_positions` come before the first row's
# With `token_positions`, a sequence's LOW and HIGH show all its keys, and the mask's own are here.
POSITION_LOW, POSITION_HIGH = PRESENT + 12, PRESENT + 13
SCALE = PRESENT + 14  # float32 bits, like the next
SOFTCAP = PRESENT + 15
JOB_FIELDS = PRESENT + 16

NO_BIAS, ALIBI, RELATIVE, DENSE_FLOAT32, DENSE_FLOAT16, DENSE_BFLOAT16 = range(6)

# A sequence, or one split of its keys, is a row of int32. It starts with the fields of `KeyRanges`.
SQ, SK, SHIFT, LOW, HIGH, CHUNK, PREFIX, SINKS = range(8)
INDEX = 8  # the sequence's index in its request
Q_INDEX, K_INDEX = 9, 10  # INDEX; or its first token under "thd"; or, for K_INDEX, its first entry in PAGES
HEADS = 11
GROUP = 12  # query heads for each key head
PACK = 13  # query heads whose rows interleave in one tile: GROUP with packed GQA, or else 1
SPLIT, SPLITS = 14, 15  # this split's index, and how many the sequence has: 0 and 1 without split-KV
PART = 16  # this split's index among all the splits of its job
SEQUENCE_FIELDS = 17
SEQUENCE_BYTES = 4 * SEQUENCE_FIELDS

# A work tile is a row of int32. With packed GQA, ROW counts interleaved rows.
JOB, SEQUENCE, HEAD, ROW = range(4)
WORK_FIELDS = 4
WORK_BYTES = 4 * WORK_FIELDS

# The flags of a tile that a mask tensor hides in part: `mask_values`, `key_ranges` or `block_mask`.
PARTIAL_VALUES, PARTIAL_RANGES, PARTIAL_BLOCKS = 1, 2, 4
PARTIAL_SPARSE = PARTIAL_RANGES | PARTIAL_BLOCKS
FLAG_BITS = 3

ALIGN = 8  # elements: rows of q, k, v and out are whole 16-byte vectors
NO_KEY = 1 << 30  # past the end of every sequence
RELATIVE_MARGIN = 512  # entries past REACH, so that a tile near the diagonal needs no clamp
