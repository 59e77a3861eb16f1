"""A request's tokens as a user's drafter sees them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import overload


class TokenView(Sequence[int]):
    """A read-only view of the present contents of a list that only grows. It copies nothing."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._length = len(tokens)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        places = range(self._length)[index]
        if isinstance(places, int):
            return self._tokens[places]
        if places.step > 0:
            return self._tokens[places.start : places.stop : places.step]
        return [self._tokens[place] for place in places]

    def __iter__(self) -> Iterator[int]:
        return islice(self._tokens, self._length)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __repr__(self) -> str:
        return repr(self[:])
