"""Finds the longest end of a growing sequence that has occurred in it before."""


class SuffixIndex:
    """A suffix automaton: constant amortised time for each token, and no rescans.

    A state stands for the substrings that end at the same set of places. Its link leads to the
    state of their longest suffix that also ends somewhere else.
    """

    def __init__(self) -> None:
        self.size = 0
        self._next: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._longest = [0]
        self._first_end = [0]
        self._whole = 0

    def longest_repeat(self) -> tuple[int, int]:
        """Its length, and the index of the token that followed its first occurrence."""
        state = max(self._link[self._whole], 0)
        return self._longest[state], self._first_end[state]

    def append(self, token: int) -> None:
        self.size += 1
        state, self._whole = self._whole, self._add_state({}, 0, self.size, self.size)
        while state >= 0 and token not in self._next[state]:
            self._next[state][token] = self._whole
            state = self._link[state]
        if state >= 0:
            self._link[self._whole] = self._state_after(state, token)

    def _state_after(self, state: int, token: int) -> int:
        """The state whose longest substring is exactly `state`'s plus `token`, split if need be."""
        target, length = self._next[state][token], self._longest[state] + 1
        if self._longest[target] == length:
            return target
        shorter = self._add_state(
            self._next[target].copy(), self._link[target], length, self._first_end[target]
        )
        self._link[target] = shorter
        while state >= 0 and self._next[state][token] == target:
            self._next[state][token] = shorter
            state = self._link[state]
        return shorter

    def _add_state(self, following: dict[int, int], link: int, longest: int, end: int) -> int:
        self._next.append(following)
        self._link.append(link)
        self._longest.append(longest)
        self._first_end.append(end)
        return len(self._next) - 1
