"""Guesses that text which has begun to repeat will go on repeating."""

from collections import defaultdict
from collections.abc import Sequence

from outrider.speculation.drafters.interface import Ask, Draft
from outrider.speculation.suffix_index import SuffixIndex

_HIGHEST_CHANCE = 0.99


class LookupDrafter:
    name = "lookup"

    def __init__(self) -> None:
        self._indexes: defaultdict[int, SuffixIndex] = defaultdict(SuffixIndex)

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        return [self._continue_repeat(ask) for ask in asks]

    def release(self, request_id: int) -> None:
        self._indexes.pop(request_id, None)

    def _continue_repeat(self, ask: Ask) -> Draft:
        index, draft = self._indexes[ask.request_id], Draft()
        for token in ask.tokens[index.size :]:
            index.append(token)
        matched, source = index.longest_repeat()
        if matched:
            following = ask.tokens[source : source + ask.limit]
            for offset in range(ask.limit):
                # A copy that reaches the end of the text is a loop, and starts over.
                draft.append(following[offset % len(following)], _chance(matched + offset))
        return draft


def _chance(matched: int) -> float:
    """The longer a copy has run, the likelier it is to go on: 0.2 after one token, 0.8 after 8."""
    return min((matched - 0.5) / (matched + 1.5), _HIGHEST_CHANCE)
