"""Drafts the tokens that a request's grammar leaves no choice about."""

from collections.abc import Sequence

from outrider.speculation.drafters.interface import Ask, Draft, Proposer, Signals, Subject


class ForcedDrafter(Proposer):
    name = "forced_by_grammar"
    prior: Signals = (6.0,)
    reach = 8
    free = True

    def work(self, ask: Ask) -> int:
        return 1 if ask.subject.sampler.constraint else 0

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        return [_forced(ask) for ask in asks]

    def release(self, subject: Subject) -> None:
        """The request's sampler keeps its place in the grammar."""


def _forced(ask: Ask) -> Draft:
    constraint = ask.subject.sampler.constraint
    tokens = constraint.forced_after(ask.guesses)[: ask.limit] if constraint else []
    return Draft(tokens, [(1.0,)] * len(tokens))
