"""Chooses the replica for a prompt: the one with its prefix, unless that would pile up work."""

import itertools
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import TypeVar

from outrider.kv_cache.boundaries import EVERY_POSITION, Boundaries

BLOCK_TOKENS = 16
_BLOCKS_PER_FOLLOWER = 16
_MOST_BLOCKS = 1 << 15

_turns = itertools.count(1)


def blocks_of(
    tokens: Sequence[int], salt: str | None, boundaries: Boundaries = EVERY_POSITION
) -> list[int]:
    """Hash each whole block together with all before it. A collision only costs a cache miss.

    A hash also covers the text up to the next boundary, as the prefix cache's keys do. Otherwise
    the choice of a replica would tell a client what the cache does not.
    """
    blocks = [hash(salt)]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        if (boundary := boundaries.first_from(end)) is None:
            break
        blocks.append(hash((blocks[-1], *tokens[end - BLOCK_TOKENS : boundary])))
    return blocks[1:]


class Destination:
    """Tracks a replica for routing: its load, and the blocks that its prefix cache should hold."""

    def __init__(self, cache_tokens: int) -> None:
        self.load = self.last_turn = 0
        self._room = min(cache_tokens // BLOCK_TOKENS, _MOST_BLOCKS)
        # For each block, the prompts that came here and matched up to it and no further.
        self.followers = OrderedDict[int, int]()

    def match(self, blocks: Sequence[int]) -> int:
        return bisect_left(blocks, True, key=lambda block: block not in self.followers)

    def take(self, blocks: Sequence[int]) -> None:
        if matched := self.match(blocks):
            self.followers[blocks[matched - 1]] += 1
        self.last_turn = next(_turns)
        self.remember(blocks)

    def remember(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a text is forgotten from its end
            self.followers[block] = self.followers.pop(block, 0)
        while len(self.followers) > self._room:
            self.followers.popitem(last=False)


Chosen = TypeVar("Chosen", bound=Destination)


def choose(candidates: Sequence[Chosen], blocks: Sequence[int]) -> Chosen:
    """Choose the least loaded replica, among those that have the longest prefix if any do.

    Each turn of a conversation matches further than the last, while the users of one system
    prompt all part at the same block. So a block draws only a few followers to a replica, and
    the rest are spread. A longer prefix is worth more of them, and to the first a longer queue.
    """
    matches = [each.match(blocks) for each in candidates]
    longest, least = max(matches), min(each.load for each in candidates)
    worth = 2 + longest // _BLOCKS_PER_FOLLOWER
    holders = [
        each
        for each, matched in zip(candidates, matches, strict=True)
        if 0 < matched == longest
        and (followers := each.followers[blocks[longest - 1]]) < worth
        and each.load <= 2 * (least + (2 if followers else worth))
    ]
    return min(holders or candidates, key=lambda each: (each.load, each.last_turn))
