"""Guesses with a head that fills in a block: one pass gives all requests all their guesses."""

from collections.abc import Sequence

from outrider.backends.step import Segment
from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.block import DraftBlock
from outrider.models.heads.readout import Readout
from outrider.speculation.drafters.heads.base import HeadDrafter
from outrider.speculation.drafters.interface import Ask, Draft, Subject
from outrider.worker.head_worker import HeadWorker

# Heads bear a shorter block than they were trained on, but little is known of very short ones.
_SHORTEST_BLOCK = 8


class BlockDrafter(HeadDrafter):
    """A block starts at the last committed token, whatever other drafters have guessed since."""

    def __init__(self, name: str, worker: HeadWorker, readout: Readout, block: DraftBlock) -> None:
        super().__init__(name, worker, readout)
        self.reach = self.horizon = block.guesses_in(block.size)
        self._block = block
        self._answered_at: dict[int, int] = {}

    def work(self, ask: Ask) -> int:
        """In blocks. A second one in the same step would be the first again."""
        is_new = self._answered_at.get(ask.subject.id) != ask.subject.state.length
        return 1 if is_new and self._rows_for(ask) else 0

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        drafts, answered, segments = [Draft() for _ in asks], [], []
        for ask, draft in zip(asks, drafts, strict=True):
            if rows := self._rows_for(ask):  # those before it may have taken the last pages
                state, anchor = ask.subject.state, ask.subject.tokens[-1]
                self._answered_at[ask.subject.id] = state.length
                answered.append((ask, draft))
                segments.append(self._segment(state, anchor, rows, len(ask.guesses)))
        for (ask, draft), outputs in zip(answered, self.worker.forward(segments), strict=True):
            for row in outputs[: ask.limit]:
                self._guess(ask, draft, row)
        return drafts

    def release(self, subject: Subject) -> None:
        self._answered_at.pop(subject.id, None)

    def rehearse(self, state: PageTable, tokens: Sequence[int]) -> None:
        rows = min(self._block.size, self.worker.room(state))
        list(self.worker.forward([self._segment(state, token, rows, 0) for token in tokens]))

    def _rows_for(self, ask: Ask) -> int:
        """None at all if they would not reach past the guesses that there are."""
        block, depth = self._block, len(ask.guesses)
        wanted = max(depth + ask.limit + (not block.anchor_guesses), _SHORTEST_BLOCK)
        rows = min(wanted, block.size, self.worker.room(ask.subject.state))
        return rows if block.guesses_in(rows) > depth else 0

    def _segment(self, state: PageTable, anchor: int, rows: int, skipped: int) -> Segment:
        state.reserve(state.length + rows)
        tokens = [anchor, *[self._block.mask_token] * (rows - 1)]
        return state.segment_ahead(tokens, state.length, self._block.guesses_in(rows) - skipped)
