"""Drafts the tokens that a request's grammar leaves no choice about."""

from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal


class ForcedDrafter(BatchDrafter):
    name = "forced_by_grammar"
    kind = "grammar"
    prior = (6.0,)
    typical_tokens = 8
    free = True

    def estimated_rows(self, query: DraftQuery) -> int:
        return 1 if query.sequence.sampler.constraint else 0

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        proposals = []
        for query in queries:
            constraint = query.sequence.sampler.constraint
            tokens = constraint.forced_after(query.drafted)[: query.limit] if constraint else []
            proposals.append(Proposal(tokens, [(1.0,)] * len(tokens)))
        return proposals

    def release(self, sequence: Sequence) -> None:
        """Do nothing, since the sequence's own sampler keeps its place in the grammar."""
