"""The memory that Python and the native matcher share.

A text is one array of int32: a header, a margin of `GAP`s, the tokens, spare room, and a hash
table. A position is an index into that array. A place is a position with the number of its source
above it.
"""

from enum import IntEnum

# Not a token. It surrounds texts and separates replies, and a draft ends where it meets one.
GAP = -1
LONGEST_MATCH = 32
# The lengths of the n-grams under which each position is indexed.
NGRAM_SIZES = (1, 2, 4, 8)
# A bucket keeps only its newest positions, which bounds the work however the text repeats.
BUCKET_SLOTS = 8
# How far beyond an edit the copy is sought.
EDIT_WINDOW = 48
POSITION_BITS = 24

HEADER_WORDS = 16
FIRST_POSITION = HEADER_WORDS + LONGEST_MATCH


class TextHeader(IntEnum):
    END = 0
    TABLE = 1
    BUCKETS = 2
    # Each of these two is followed by the rest of a `CopyCursor`'s fields.
    LATEST_COPY = 3
    TRUSTED_COPY = 6


class LookupSource(IntEnum):
    """The texts that a draft may be copied from. The first wins ties."""

    MAIN = 0
    QUOTED = 1
    REPLIES = 2


class LookupQuery(IntEnum):
    """A query's int64 words. The new tokens come after them, and then the step's draft tokens.

    Its answer is int32 words: a count, room for `LIMIT` tokens, and room for their evidence.
    """

    TEXT = 0
    MAIN_SOURCE = 1
    QUOTED_SOURCE = 2
    REPLIES_SOURCE = 3
    LIMIT = 4
    NEW_TOKENS = 5
    DRAFTED = 6


class Evidence(IntEnum):
    """Where each fact about a drafted token starts in one integer. Each has `EVIDENCE_BITS`."""

    MATCHED = 0
    VOTES = 6
    VOTERS = 12
    SOURCE = 18
    RESUMED = 24


EVIDENCE_BITS = 6
MAX_VOTERS = len(LookupSource) * BUCKET_SLOTS + 1
