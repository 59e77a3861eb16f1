"""What the drafters for all kinds of head share. None of them ever needs to catch up."""

from abc import abstractmethod
from collections.abc import Sequence

from outrider.backends.step import Segment, SegmentOutput
from outrider.kv_cache.page_table import PageTable
from outrider.models.heads.readout import Readout
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.worker.head_worker import HeadWorker

_DEPTH_UNIT = 4


class HeadDrafter(BatchDrafter):
    # Weights for 1, the log-odds of the head's own probability, the temperature, and the depth.
    prior = (0.75, 1.0, 0.3, 0.0)
    kind = "head"
    free = False

    def __init__(self, name: str, worker: HeadWorker, readout: Readout) -> None:
        self.name, self.worker, self.readout = name, worker, readout

    @abstractmethod
    def rehearse(self, page_table: PageTable, tokens: Sequence[int], /) -> None:
        """Run one pass for timing, which drafts from each token as if it followed the sequence.

        As whenever a head is asked, the target must have computed some of that sequence.
        """

    def _draft(self, pending: Sequence[tuple[DraftQuery, Proposal, Segment]]) -> None:
        """Run the segments, and add a token to each proposal for each output, up to its limit."""
        segments = [self._with_sampling(query, segment) for query, _, segment in pending]
        outputs = self.worker.forward(segments, self.readout)
        for (query, proposal, segment), output in zip(pending, outputs, strict=True):
            for row in range(min(segment.outputs, query.limit)):
                self._add_sample(query, proposal, output, row)

    @staticmethod
    def _add_sample(query: DraftQuery, proposal: Proposal, output: SegmentOutput, row: int) -> None:
        proposal.add_sample(query, output, row, (query.depth + len(proposal.tokens)) / _DEPTH_UNIT)

    def _with_sampling(self, query: DraftQuery, segment: Segment) -> Segment:
        if not (rows := min(segment.outputs, query.limit)):
            return segment
        # A selector scores a row's tokens by the token before, so its rows are sampled in turn.
        following = [] if self.readout.selector else [None] * (rows - 1)
        segment.sampling = [query.plan_rows(query.drafted, following)]
        return segment
