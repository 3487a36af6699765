"""The three tables through which the host describes a launch to a kernel.

Lengths, masks, strides and scales are all data here, so that none of them causes a compile.
"""

# Operands: the tensors that a job may have.
Q, OUT, LSE = 0, 1, 2  # indexed by a sequence's Q_INDEX
K, V, PAGES = 3, 4, 5  # by its K_INDEX. With PAGES, a page table, K and V are those of a page at unit 0.
PARTIAL, STATS = 6, 7  # by its PART: a split's unnormalised output; its maximum and sum
PROBS, BIAS, SLOPES, SINK_LOGITS = 8, 9, 10, 11  # by its INDEX, as are the next two
MASK_TILES, MASK_BITS = 12, 13  # `mask_values`, as `mask_tiles.py` digests it
OPERANDS = 14

# A job is a row of int64. It starts with each operand's address, which counts from the launch's base
# for that operand; then come each operand's strides in bytes, for sequence, head and row.
STRIDES = OPERANDS
PRESENT = 4 * OPERANDS  # a bit for each operand
HEAD_DIM = PRESENT + 1  # rounded up to ALIGN elements, like the next
V_HEAD_DIM = PRESENT + 2
BIAS_KIND = PRESENT + 3
BIAS_STEP = PRESENT + 4  # 1, or 0 where an elementwise bias is the same for every tile of keys
MASK_STEP = PRESENT + 5  # likewise for `mask_values`
REACH = PRESENT + 6  # the distance from which a relative bias is constant
SCALE = PRESENT + 7  # float32 bits, like the next
SOFTCAP = PRESENT + 8
JOB_FIELDS = PRESENT + 9

NO_BIAS, ALIBI, RELATIVE, DENSE_FLOAT32, DENSE_FLOAT16, DENSE_BFLOAT16 = range(6)

# A sequence, or one split of its keys, is a row of int32. It starts with the fields of `KeyRanges`.
SQ, SK, SHIFT, LOW, HIGH, CHUNK, PREFIX, SINKS = range(8)
INDEX = 8  # in its request
Q_INDEX, K_INDEX = 9, 10  # the same; or its first token where sequences are packed; or its first page
HEADS = 11
GROUP = 12  # query heads for each key head
PACK = 13  # query heads whose rows interleave in one tile: 1 or GROUP
SPLIT, SPLITS = 14, 15
PART = 16  # a split's place among all of its job's
SEQUENCE_FIELDS = 17
SEQUENCE_BYTES = 4 * SEQUENCE_FIELDS

# A tile of work is a row of int32. Where heads are packed, ROW counts interleaved rows.
JOB, SEQUENCE, HEAD, ROW = range(4)
WORK_FIELDS = 4
WORK_BYTES = 4 * WORK_FIELDS

ALIGN = 8  # elements: rows of q, k, v and out are whole 16-byte vectors
NO_KEY = 1 << 30  # past the end of every sequence
RELATIVE_MARGIN = 512  # entries past REACH, so that a tile near the diagonal needs no clamp
