"""The memory that Python and the native matcher share, and the kernels' views of it.

A text is one array of int32: a header, a margin of `GAP`s, the tokens, spare room, and a hash
table from the n-grams before each position to that position. A position is an index into that
array. A place is a position with the number of its source above it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from outrider.jit.emitter import I32, I64
from outrider.jit.flow import Variable, loop, true_lanes, when
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, as_value, lane_bits, lane_numbers, leading_zeros, select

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

POSITION_MASK = (1 << POSITION_BITS) - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)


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


@dataclass(frozen=True)
class TextView:
    words: Pointer

    @classmethod
    def at(cls, address: Value) -> "TextView":
        return cls(Pointer.at(address, I32))

    def __getitem__(self, position: Value | int) -> Value:
        return self.words[position].to(I64)

    def __setitem__(self, position: Value | int, value: Value) -> None:
        self.words[position] = value.to(I32)

    def context_hashes(self, position: Value) -> dict[int, Value]:
        """Hash the n-gram of each size that ends just before the position."""
        running, hashes = as_value(1), {}
        for length in range(1, max(NGRAM_SIZES) + 1):
            running = (running + self[position - length]) * _GOLDEN_RATIO
            if length in NGRAM_SIZES:
                hashes[length] = running
        return hashes

    def index_positions(self, after: Value, last: Value) -> None:
        for position in loop(last + 1, start=after + 1):
            for context in self.context_hashes(position).values():
                bucket = self.bucket(context)
                older = bucket.load(BUCKET_SLOTS).pick([0, *range(BUCKET_SLOTS - 1)])
                entry = _tag(context) | position.to(I32)
                bucket.store(select(lane_numbers(BUCKET_SLOTS).equals(0), entry, older))

    def positions_under(self, context: Value) -> Iterator[Value]:
        """Yield the positions under a hash, newest first. A few may be another n-gram's."""
        bucket = self.bucket(context)
        tags = bucket.load(BUCKET_SLOTS) & ~POSITION_MASK
        for slot in true_lanes(tags.equals(_tag(context))):
            yield bucket[slot].to(I64) & POSITION_MASK

    def bucket(self, context: Value) -> Pointer:
        number = (context.shift_in_zeros(32) * self[TextHeader.BUCKETS]) >> 32
        return self.words + (self[TextHeader.TABLE] + number * BUCKET_SLOTS)


def _tag(context: Value) -> Value:
    """Make a tag that tells apart the n-grams in a bucket. It is never 0, an empty slot."""
    return (context.to(I32) & ~POSITION_MASK) | (1 << POSITION_BITS)


def match_length(left: Pointer, right: Pointer) -> Value:
    """Count the tokens that agree just before two addresses, up to `LONGEST_MATCH`."""
    half = LONGEST_MATCH // 2

    def agreeing(back: int) -> Value:
        same = (left + -back).load(half).equals((right + -back).load(half))
        return leading_zeros((lane_bits(same) << (64 - half)) ^ -1)

    length = Variable(agreeing(half))
    with when(length.value.equals(half)):
        length.value += agreeing(LONGEST_MATCH)
    return length.value


@dataclass(frozen=True)
class LookupSources:
    """The addresses of a query's sources, by number."""

    addresses: Pointer

    def __getitem__(self, number: Value | int) -> TextView:
        return TextView.at(self.addresses[number])

    def pointer(self, place: Value) -> Pointer:
        return self[place >> POSITION_BITS].words + (place & POSITION_MASK)

    def tokens_after(self, place: Value) -> Value:
        return self[place >> POSITION_BITS][TextHeader.END] - (place & POSITION_MASK)
