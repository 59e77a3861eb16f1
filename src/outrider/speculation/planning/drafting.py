"""Puts each sequence's draft together from the proposals of all drafters.

Free drafters go first. A costly one is then asked from the first draft token that is in doubt, or
else about what follows the last. Free drafters carry on from its proposal, and so on in turn.
"""

import sys
from collections.abc import Callable

from outrider.sequence.request import DraftToken
from outrider.speculation.drafters.interface import DraftQuery, Proposal, common_length
from outrider.speculation.estimates.survival import survivals_of
from outrider.speculation.step import ScheduledSequence
from outrider.speculation.tracked_drafter import TrackedDrafter

# Past a token that is less likely to survive than this, a proposal is not worth scoring.
_MIN_SURVIVAL = 0.03
# A draft token that is this likely needs no second opinion.
_TRUSTED_CHANCE = 0.9
# A costly drafter checks the tokens of others for as long as they are this likely to survive.
_WORTH_CHECKING = 0.3

Queries = dict[ScheduledSequence, DraftQuery]


class Drafting:
    """The drafting of one step. When `forced`, even the least likely tokens are kept."""

    def __init__(
        self, drafters: list[TrackedDrafter], batch: list[ScheduledSequence], forced: bool
    ) -> None:
        self.consulted: set[TrackedDrafter] = set()
        self._free = [drafter for drafter in drafters if drafter.free]
        self._costly = [drafter for drafter in drafters if not drafter.free]
        self._costly.sort(key=lambda drafter: drafter.costs.of_rows(1))
        self._batch = [each for each in batch if each.limit]
        self._min_survival = 0.0 if forced else _MIN_SURVIVAL
        self._covered_depth: dict[tuple[TrackedDrafter, ScheduledSequence], int] = {}

    def ask_free_drafters(self) -> None:
        self._extend_for_free(self._batch)

    def ask_costly_drafters(self, choose: Callable[[TrackedDrafter, Queries], Queries]) -> None:
        """Go on for as long as `choose` picks any of the possible queries for a costly drafter."""
        growing = True
        while growing:
            growing = False
            for drafter in self._costly:
                if (queries := self.queries_for(drafter)) and (chosen := choose(drafter, queries)):
                    self.consult(drafter, chosen)
                    growing = True

    def queries_for(self, drafter: TrackedDrafter, probe: bool = False) -> Queries:
        """Make a query for each sequence, at the first doubtful token that the drafter has left."""
        depths = {}
        for each in self._batch:
            depth = self._covered_depth.get((drafter, each), 0)
            while depth < len(each.drafts) and each.drafts[depth].chance >= _TRUSTED_CHANCE:
                depth += 1
            if depth <= len(each.drafts):
                depths[each] = depth
        return _queries_at(drafter, depths, probe)

    def consult(self, drafter: TrackedDrafter, queries: Queries) -> None:
        """Ask a costly drafter, and let the free ones carry on from its proposals."""
        self.consulted.add(drafter)
        self._extend_for_free(self._ask(drafter, queries))

    def _extend_for_free(self, batch: list[ScheduledSequence]) -> None:
        while batch:
            depths = {each: len(each.drafts) for each in batch}
            for drafter in self._free:
                if queries := _queries_at(drafter, depths):
                    self._ask(drafter, queries)
            # Under a grammar, forced stretches and copied ones take turns.
            batch = [
                s for s in batch if s.sequence.sampler.constraint and len(s.drafts) > depths[s]
            ]

    def _ask(self, drafter: TrackedDrafter, queries: Queries) -> list[ScheduledSequence]:
        """Ask a drafter, and return the sequences whose drafts now end in its proposal."""
        extended, proposals = [], drafter.propose(list(queries.values()))
        for (each, query), proposal in zip(queries.items(), proposals, strict=True):
            if proposal.tokens and (constraint := each.sequence.sampler.constraint):
                possible = constraint.count_possible([*query.drafted, *proposal.tokens])
                del proposal.tokens[max(possible - query.depth, 0) :]
            if query.passes > 1:  # A chain cannot stop at an end token.
                _cut_after_an_end(proposal.tokens, each.sequence.sampler.end_tokens)
            proposal = drafter.score(each, query, proposal, self._min_survival)
            each.proposals.append(proposal)
            # A drafter that has nothing to say is not asked again in this step.
            self._covered_depth[drafter, each] = query.depth + (len(proposal.tokens) or each.limit)
            if _merge(each, proposal):
                extended.append(each)
            elif query.passes > 1:  # What a chain drafted after an overruled token covers nothing.
                kept = (draft.token for draft in each.drafts[query.depth :])
                if (agreed := common_length(proposal.tokens, kept)) < len(proposal.tokens):
                    self._covered_depth[drafter, each] = query.depth + agreed + 1
        return extended


def with_passes(queries: Queries, passes: int) -> Queries:
    """Have a drafter that chains run this many passes, as far as each query's limit allows."""
    for query in queries.values():
        query.passes = min(passes, query.limit - len(query.expected))
    return queries


def in_full(drafter: TrackedDrafter, queries: Queries) -> Queries:
    """Choose every query, and if the drafter chains, all the passes that each has room for."""
    chains = drafter.batch_drafter.chains(queries.values())
    return with_passes(queries, sys.maxsize) if chains else queries


def _cut_after_an_end(tokens: list[int], ends: frozenset[int]) -> None:
    del tokens[next((at + 1 for at, token in enumerate(tokens) if token in ends), len(tokens)) :]


def _queries_at(
    drafter: TrackedDrafter, depths: dict[ScheduledSequence, int], probe: bool = False
) -> Queries:
    """Make a query at each sequence's depth, except where the drafter cannot answer it."""
    batch_drafter, queries = drafter.batch_drafter, {}
    for each, depth in () if drafter.suspended else depths.items():
        drafted = [draft.token for draft in each.drafts[:depth]]
        limit = min(each.limit, batch_drafter.max_depth) - depth
        if limit > 0 and not (drafted and drafted[-1] in each.sequence.sampler.end_tokens):
            expected = (
                _worth_checking(each, depth)
                if batch_drafter.verifies_expected and not probe
                else []
            )
            query = DraftQuery(each.sequence, drafted, limit, expected, probe, each.runners_up)
            query.estimated_rows = drafter.estimated_rows(query)
            if query.estimated_rows:
                queries[each] = query
    return queries


def _worth_checking(each: ScheduledSequence, depth: int) -> list[int]:
    rest = each.drafts[depth : each.limit - 1]
    survivals = survivals_of([draft.chance for draft in rest])
    return [draft.token for draft in rest[: sum(s >= _WORTH_CHECKING for s in survivals)]]


def _merge(each: ScheduledSequence, proposal: Proposal) -> bool:
    """Work a scored proposal into a sequence's drafts, and say whether they now end in it."""
    drafts = each.drafts
    depth, pairs = len(proposal.follows), zip(proposal.tokens, proposal.chances, strict=True)
    proposed = [DraftToken(token, chance, proposal.drafter) for token, chance in pairs]
    for place, new in enumerate(proposed, start=depth):
        if place < len(drafts):
            old = drafts[place]
            if old.token == new.token:  # The new chance already reflects the agreement.
                drafts[place] = old._replace(chance=new.chance)
                continue
            # The new chance already reflects the disagreement. The old one must still be lowered.
            old = old._replace(chance=old.chance * (1 - new.chance))
            if old.chance > new.chance:
                drafts[place], each.overruled[place] = old, new
                return False
            each.overruled = {at: x for at, x in each.overruled.items() if at < place} | {
                place: old
            }
        drafts[place:] = proposed[place - depth :]
        return True
    return False
