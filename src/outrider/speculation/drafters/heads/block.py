"""Drafts with a block head, such as DFlash: one pass gives every sequence all its draft tokens."""

from collections import abc

from outrider.backends.step import Segment
from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.block import DraftBlock
from outrider.models.heads.readout import Readout
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.heads.base import HeadDrafter
from outrider.speculation.drafters.interface import DraftQuery, Proposal
from outrider.worker.head_worker import HeadWorker

# Heads bear a shorter block than they were trained on, but little is known of very short ones.
_SHORTEST_BLOCK = 8


class BlockDrafter(HeadDrafter):
    """A block starts at the last committed token, whatever other drafters have added since."""

    def __init__(self, name: str, worker: HeadWorker, readout: Readout, block: DraftBlock) -> None:
        super().__init__(name, worker, readout)
        self.typical_tokens = self.max_depth = block.drafts_in(block.size)
        self._block = block
        self._answered_at: dict[int, int] = {}

    def estimated_rows(self, query: DraftQuery) -> int:
        """Count one block, or none if it has run in this step: it would give the same tokens."""
        is_new = self._answered_at.get(query.sequence.id) != query.sequence.page_table.length
        return 1 if is_new and self._rows_for(query) else 0

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        proposals, pending = [Proposal() for _ in queries], []
        for query, proposal in zip(queries, proposals, strict=True):
            if rows := self._rows_for(query):  # Earlier queries may have taken the last pages.
                page_table, anchor = query.sequence.page_table, query.sequence.tokens[-1]
                self._answered_at[query.sequence.id] = page_table.length
                pending.append(
                    (query, proposal, self._segment(page_table, anchor, rows, query.depth))
                )
        self._draft(pending)
        return proposals

    def release(self, sequence: Sequence) -> None:
        self._answered_at.pop(sequence.id, None)

    def rehearse(self, page_table: PageTable, tokens: abc.Sequence[int], /) -> None:
        rows = min(self._block.size, self.worker.room(page_table))
        segments = [self._segment(page_table, token, rows, 0) for token in tokens]
        list(self.worker.forward(segments, self.readout))

    def _rows_for(self, query: DraftQuery) -> int:
        """Return the rows of the block to run, or 0 if it would not reach past the drafts."""
        block, depth = self._block, query.depth
        wanted = max(depth + query.limit + (not block.anchor_drafts), _SHORTEST_BLOCK)
        rows = min(wanted, block.size, self.worker.room(query.sequence.page_table))
        return rows if block.drafts_in(rows) > depth else 0

    def _segment(self, page_table: PageTable, anchor: int, rows: int, skipped: int) -> Segment:
        page_table.reserve(page_table.length + rows)
        tokens = [anchor, *[self._block.mask_token] * (rows - 1)]
        return page_table.draft_segment(
            tokens, page_table.length, self._block.drafts_in(rows) - skipped
        )
