"""Runs a draft head in its target's KV cache, past the tokens that the target has computed."""

from collections.abc import Iterator, Sequence

from outrider.backends.model_runner import ForwardPass
from outrider.backends.step import QueuingPass, Segment, SegmentOutput, StepInput
from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.readout import Readout
from outrider.models.ops import DRAFT_PASS_ROWS
from outrider.worker.pass_chain import PassChain


class HeadWorker:
    """A head never moves a page table's length, so the target overwrites all that it leaves."""

    def __init__(self, head: ForwardPass, positions: int) -> None:
        self._head, self._positions = head, positions
        self._queuing = head if isinstance(head, QueuingPass) else None
        self.queues = self._queuing is not None

    def new_chain(self, readout: Readout) -> PassChain:
        assert self._queuing
        return PassChain(self._queuing, readout)

    def room(self, table: PageTable) -> int:
        """Count the tokens that could follow the sequence now."""
        return min(table.room, table.longest, self._positions) - table.length

    def forward(self, segments: Sequence[Segment], readout: Readout) -> Iterator[SegmentOutput]:
        """Yield each segment's output, which is valid until the next is asked for."""
        batches, rows_left = list[list[Segment]](), 0
        for segment in segments:
            if len(segment.tokens) > rows_left:
                batches.append([])
                rows_left = DRAFT_PASS_ROWS
            batches[-1].append(segment)
            rows_left -= len(segment.tokens)
        for batch in batches:
            yield from self._head.execute_model(StepInput(batch, readout)).segments
