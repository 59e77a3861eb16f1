"""Guesses with a head that needs a pass for each token, which it runs for all requests together."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider.backends.step import Segment
from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.readout import Readout
from outrider.speculation.drafters.heads.base import HeadDrafter
from outrider.speculation.drafters.interface import Ask, Draft, Subject
from outrider.worker.head_worker import HeadWorker

# To carry on from other drafters' guesses takes a pass for each, and it does worse with each.
_MOST_PASSES = 4


class _Chain(NamedTuple):
    """The head has been through these tokens, from the end of what the target had computed."""

    start: int
    tokens: list[int]


class ChainDrafter(HeadDrafter):
    reach = 1

    def __init__(self, name: str, worker: HeadWorker, readout: Readout) -> None:
        super().__init__(name, worker, readout)
        self._chains: dict[int, _Chain] = {}

    def work(self, ask: Ask) -> int:
        passes = 1 + len(ask.guesses) - len(self._still_right(ask))
        fits = len(ask.guesses) < self.worker.room(ask.subject.state)
        return passes if fits and passes <= _MOST_PASSES else 0

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        drafts = [Draft() for _ in asks]
        waiting = [job for job in zip(asks, drafts, strict=True) if self._prepare(job[0])]
        while waiting:
            outputs = self.worker.forward([self._next_row(ask) for ask, _ in waiting])
            for (ask, draft), rows in zip(waiting, outputs, strict=True):
                if len(rows):
                    self._guess(ask, draft, rows[0])
            waiting = [(ask, draft) for ask, draft in waiting if not draft.tokens]
        return drafts

    def release(self, subject: Subject) -> None:
        self._chains.pop(subject.id, None)

    def rehearse(self, state: PageTable, tokens: Sequence[int]) -> None:
        state.reserve(state.length + 1)
        list(self.worker.forward([state.segment_ahead([each], state.length, 1) for each in tokens]))

    def _still_right(self, ask: Ask) -> list[int]:
        """What need not run again. The target's next pass writes over all of it."""
        chain, kept = self._chains.get(ask.subject.id), list[int]()
        if chain and chain.start == ask.subject.state.length:
            for ran, wanted in zip(chain.tokens, _tokens_of(ask)[:-1], strict=False):
                if ran != wanted:
                    break
                kept.append(ran)
        return kept

    def _prepare(self, ask: Ask) -> bool:
        """Whether there are pages for it."""
        state = ask.subject.state
        self._chains[ask.subject.id] = _Chain(state.length, self._still_right(ask))
        return state.reserve(state.length + 1 + len(ask.guesses))

    def _next_row(self, ask: Ask) -> Segment:
        (start, ran), wanted = self._chains[ask.subject.id], _tokens_of(ask)
        ran.append(wanted[len(ran)])
        is_the_last = len(ran) == len(wanted)
        return ask.subject.state.segment_ahead(ran[-1:], start + len(ran) - 1, int(is_the_last))


def _tokens_of(ask: Ask) -> list[int]:
    return [ask.subject.tokens[-1], *ask.guesses]
