"""Finds second choices for draft tokens, and lets them compete with those for rows.

A second choice is a drafter's runner-up, or a token that another drafter has overruled. It becomes
a leaf beside the chain of draft tokens. If the target draws it, the step gains one token more.
"""

from collections.abc import Iterator, Mapping

from outrider.sequence.request import DraftToken, Leaf
from outrider.speculation.step import ScheduledSequence
from outrider.speculation.tracked_drafter import TrackedDrafter

RUNNERS_UP = 2
# No row is so cheap that a leaf which is less likely to survive than this would pay for it.
_MIN_SURVIVAL = 0.02


class Tree:
    """A sequence's draft tokens and leaves, ranked by their `survivals`.

    No leaf ranks before its sibling in the chain, so the first few of the ranking are a tree too.
    """

    def __init__(self, chain: list[float], leaves: list[Leaf], most: int) -> None:
        nodes: list[tuple[float, Leaf | None]] = [(survival, None) for survival in chain]
        nodes += [(min(leaf.survival, chain[leaf.depth]), leaf) for leaf in leaves]
        self._ranking = sorted(nodes, key=lambda node: -node[0])[:most]
        self.survivals = [survival for survival, _ in self._ranking]

    def share_rows(self, each: ScheduledSequence) -> None:
        """Split the rows that the sequence got as `verified` between its chain and leaves."""
        each.leaves = [leaf for _, leaf in self._ranking[: each.verified] if leaf]
        each.verified -= len(each.leaves)


def leaves_of(
    each: ScheduledSequence, chain: list[float], drafters: Mapping[str, TrackedDrafter]
) -> Iterator[Leaf]:
    """Yield the second choices for the draft tokens whose survivals are in `chain`."""
    tokens, before = [draft.token for draft in each.drafts], [1.0, *chain]
    # For each depth, the chance that none of the tokens `named` so far is right.
    doubt, named = [1 - draft.chance for draft in each.drafts], set(enumerate(tokens))
    for proposal in reversed(each.proposals):  # A later one was scored in the light of the earlier.
        if proposal.follows != tokens[: (first := len(proposal.follows))]:
            continue
        for depth, own in zip(range(first, len(chain)), proposal.tokens, strict=False):
            for token, share in drafters[proposal.drafter].choices(each, proposal, depth - first):
                if (depth, token) in named:
                    continue
                named.add((depth, token))
                doubt[depth] -= (chance := share * doubt[depth])
                survival = before[depth] * chance
                # Nothing follows an end token, so its row would be wasted.
                if survival >= _MIN_SURVIVAL and token not in each.sequence.sampler.end_tokens:
                    yield Leaf(depth, DraftToken(token, chance, proposal.drafter), survival)
            if own != tokens[depth]:
                break
