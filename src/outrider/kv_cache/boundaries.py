"""The positions at which a hit in the prefix cache may end.

A cache hit tells a client that someone has sent the same text, by its counters and by its speed.
If reuse could end at any token, a client could read another's text by guessing token after token.
Between two boundaries it must guess everything at once.
"""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence

# A long message is cut into blocks, so that a shared document is still reused. A block ends with
# a line if it can, since a cut inside a short secret would let its halves be guessed apart.
SHORTEST_BLOCK, LONGEST_BLOCK = 128, 256


class Boundaries:
    """The boundaries of one growing sequence. By default, every position is one.

    Args:
        tokens: The sequence's tokens, which their owner goes on extending.
        private_length: The tokens before this are hidden from guessing. After it, every position
            is a boundary.
        message_ends: The tokens after which a message is whole.
        line_ends: The tokens that hold a line break.
    """

    def __init__(
        self,
        tokens: Sequence[int] = (),
        prompt_length: int = 0,
        private_length: int = 0,
        message_ends: Collection[int] = (),
        line_ends: Collection[int] = (),
    ) -> None:
        self._tokens, self._prompt_length = tokens, prompt_length
        self._private_length = private_length
        self._message_ends, self._line_ends = message_ends, line_ends
        self._positions = [0]
        self._scanned = 0

    def end_reply(self) -> None:
        """Mark the reply as whole. Its last token is never computed, so it ends just before."""
        self._private_length = min(self._private_length, len(self._tokens) - 1)

    def between(self, start: int, stop: int) -> list[int]:
        """Return the boundaries after `start`, up to and including `stop`."""
        positions, last_private = self._scan(), min(stop, self._private_length - 1)
        found = positions[bisect_right(positions, start) : bisect_right(positions, last_private)]
        return [*found, *range(max(start + 1, self._private_length), stop + 1)]

    def first_from(self, position: int) -> int | None:
        """Return the first boundary at or after `position`, or None if there is none yet."""
        positions = self._scan()
        index = bisect_left(positions, position)
        first = min(
            positions[index] if index < len(positions) else sys.maxsize,
            max(position, self._private_length),
        )
        return first if first <= max(len(self._tokens), position) else None

    def _scan(self) -> list[int]:
        positions, stop = self._positions, min(len(self._tokens), self._private_length)
        for position, token in enumerate(self._tokens[self._scanned : stop], self._scanned + 1):
            block = SHORTEST_BLOCK if token in self._line_ends else LONGEST_BLOCK
            is_whole = token in self._message_ends or position == self._prompt_length
            if is_whole or position - positions[-1] >= block:
                positions.append(position)
        self._scanned = max(self._scanned, stop)
        return positions


EVERY_POSITION = Boundaries()
