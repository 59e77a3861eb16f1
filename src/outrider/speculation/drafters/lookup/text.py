"""A text with its n-gram index, laid out for the native matcher."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outrider.speculation.drafters.lookup.kernels.drafting import TRUSTED_RUN
from outrider.speculation.drafters.lookup.kernels.layout import (
    BUCKET_SLOTS,
    EDIT_WINDOW,
    FIRST_POSITION,
    GAP,
    HEADER_WORDS,
    TextHeader,
)
from outrider.speculation.drafters.lookup.kernels.library import load_library
from outrider.system.arrays import round_up

Tokens = Sequence[int] | NDArray[np.int32]

# A word for the token, and one bucket.
BYTES_PER_SLOT = 4 * (1 + BUCKET_SLOTS)
GROWTH = 1.25
SPARE_SLOTS = 256
_LINE_WORDS = 16


class IndexedText:
    """Tokens and their n-gram hash table in one native array, as `kernels/layout.py` describes.

    Attributes:
        address: Where the array lies. It changes when the text grows.
        length: The number of tokens. Whoever has the matcher append tokens adds them here.
        capacity: How many tokens fit, draft tokens included.
    """

    __slots__ = ("_searchable", "_words", "address", "capacity", "length")

    def __init__(self, tokens: Tokens = (), *, searchable: bool = True) -> None:
        self._searchable = searchable
        self._allocate(len(tokens))
        self.extend(tokens)

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._words[FIRST_POSITION : FIRST_POSITION + self.length]

    @property
    def size_in_bytes(self) -> int:
        return self._words.nbytes

    def extend(self, tokens: Tokens) -> None:
        self.reserve(self.length + len(tokens))
        old_end = FIRST_POSITION + self.length
        self._words[old_end : old_end + len(tokens)] = tokens
        self.length += len(tokens)
        self._words[TextHeader.END] = FIRST_POSITION + self.length
        load_library().call("index_text", address=self.address, after=old_end)

    def reserve(self, capacity: int) -> None:
        """Make room by indexing the text anew, which comes to a constant time for each token."""
        if capacity > self.capacity:
            tokens, copies = self.tokens, self._words[TextHeader.LATEST_COPY : HEADER_WORDS]
            self._allocate(int(capacity * GROWTH))
            self._words[TextHeader.LATEST_COPY : HEADER_WORDS] = copies
            self.extend(tokens)

    def expect_copy_of_main_source(self) -> None:
        """Make the matcher assume that this text copies its main source from the first token."""
        cursor = (FIRST_POSITION, FIRST_POSITION, TRUSTED_RUN)
        self._words[TextHeader.TRUSTED_COPY : TextHeader.TRUSTED_COPY + len(cursor)] = cursor

    def _allocate(self, capacity: int) -> None:
        self.length, self.capacity = 0, capacity + SPARE_SLOTS
        table = round_up(FIRST_POSITION + self.capacity + EDIT_WINDOW, _LINE_WORDS)
        buckets = self.capacity if self._searchable else 1
        # Aligned, so that no bucket straddles two cache lines.
        words = np.zeros(table + buckets * BUCKET_SLOTS + _LINE_WORDS, np.int32)
        self._words = words[-words.ctypes.data // words.itemsize % _LINE_WORDS :]
        self._words[HEADER_WORDS:table] = GAP
        self._words[TextHeader.TABLE], self._words[TextHeader.BUCKETS] = table, buckets
        self.address: int = self._words.ctypes.data
