"""Finds second choices for draft tokens, and lets them compete with those for rows.

A second choice is a drafter's runner-up, or a token that another drafter has overruled. It becomes
a leaf beside the chain of draft tokens. If the target draws it, the step gains one token more.
"""

from collections.abc import Iterable, Iterator, Mapping

from outrider.sequence.request import DraftToken, Leaf
from outrider.speculation.step import ScheduledSequence
from outrider.speculation.tracked_drafter import TrackedDrafter

RUNNERS_UP = 2
# Few leaves are likelier than this, so where a row costs more tokens, no runner-up is asked for.
LIKELY_LEAF = 0.3
# No row is so cheap that a leaf which is worth fewer tokens than this would pay for it.
_LEAST_WORTH = 0.02


class Tree:
    """A sequence's draft tokens and leaves, ranked by their `worth` in tokens.

    That is a survival, less a `handicap` for each leaf, which reads the KV cache by itself.
    No leaf ranks before its sibling in the chain, so the first few of the ranking are a tree too.
    """

    def __init__(
        self, chain: list[float], leaves: Iterable[Leaf], handicap: float, most: int
    ) -> None:
        nodes: list[tuple[float, Leaf | None]] = [(survival, None) for survival in chain]
        for leaf in leaves:
            if (worth := min(leaf.survival, chain[leaf.depth]) - handicap) >= _LEAST_WORTH:
                nodes.append((worth, leaf))
        self._ranking = sorted(nodes, key=lambda node: -node[0])[:most]
        self.worth = [worth for worth, _ in self._ranking]

    def share_rows(self, each: ScheduledSequence) -> None:
        """Split the rows that the sequence got as `verified` between its chain and leaves."""
        each.leaves = [leaf for _, leaf in self._ranking[: each.verified] if leaf]
        each.verified -= len(each.leaves)


def leaves_of(
    each: ScheduledSequence, chain: list[float], drafters: Mapping[str, TrackedDrafter]
) -> Iterator[Leaf]:
    """Yield the second choices for the draft tokens whose survivals are in `chain`."""
    for depth, before in enumerate([1.0, *chain[:-1]]):
        for draft in _second_choices(each, depth, drafters):
            # Nothing follows an end token, so its row would be wasted.
            if draft.token not in each.sequence.sampler.end_tokens:
                yield Leaf(depth, draft, before * draft.chance)


def _second_choices(
    each: ScheduledSequence, depth: int, drafters: Mapping[str, TrackedDrafter]
) -> list[DraftToken]:
    named = [each.drafts[depth]]
    if (overruled := each.overruled.get(depth)) and overruled.token != named[0].token:
        named.append(overruled)
    for proposal in each.proposals:
        if 0 <= (place := depth - len(proposal.follows)) < len(proposal.runners_up):
            earlier = [*proposal.follows, *proposal.tokens[:place]]
            if earlier != [draft.token for draft in each.drafts[:depth]]:
                continue
            for token, share in drafters[proposal.drafter].runners_up(each, proposal, place):
                if all(token != draft.token for draft in named):
                    doubt = max(1 - sum(draft.chance for draft in named), 0)
                    named.append(DraftToken(token, share * doubt, proposal.drafter))
    return named[1:]
