"""The sizes that the native operators and their callers agree on."""

GROUP = 32  # columns of a weight that share a scale; every weight's width is a multiple of it
BAND = 12  # weight rows that a product takes together
MAX_PANEL = 96  # and the most rows of its other operand
TILE = 16  # weight rows that are interleaved, in a GGUF type; every CPU's number of lanes divides it
MAX_STRETCH = 512  # columns of a band that it widens at a time
SCRATCH_BYTES = BAND * (64 * MAX_PANEL + 4 * MAX_STRETCH)  # a vector for each sum, and the widened weights
STRIP_PANEL = 32  # the most rows that go down a strip of a transposed weight together
BLOCK_SIZE = 16  # positions in a block of the KV cache; every CPU's number of lanes divides it
KEY_TILE = 32  # positions that attention widens together
LINE = 64  # bytes of a cache line
WIDTH = 32  # int64s that describe one call of a native operator
