"""Runs a head in its target's pages, in the room past the tokens that the target has computed."""

from collections.abc import Iterator, Sequence

from outrider.backends.model_runner import ForwardPass
from outrider.backends.step import Segment
from outrider.kv_cache.page_table import PageTable
from outrider.models.ops import DRAFT_PASS_ROWS
from outrider.system.arrays import FloatArray


class HeadWorker:
    """It never moves a sequence's length, so the target writes over all that it leaves."""

    def __init__(self, drafting: ForwardPass, positions: int) -> None:
        self._drafting = drafting
        self._positions = positions

    def room(self, state: PageTable) -> int:
        """The rows that could follow the sequence now."""
        return min(state.room, state.longest, self._positions) - state.length

    def forward(self, segments: Sequence[Segment]) -> Iterator[FloatArray]:
        """Each segment's outputs, which are valid until the next are asked for."""
        for batch in _batches(segments):
            outputs, first = self._drafting.run(batch), 0
            for segment in batch:
                yield outputs[first : (first := first + segment.outputs)]


def _batches(segments: Sequence[Segment]) -> list[list[Segment]]:
    batches, rows_left = list[list[Segment]](), 0
    for segment in segments:
        if len(segment.tokens) > rows_left:
            batches.append([])
            rows_left = DRAFT_PASS_ROWS
        batches[-1].append(segment)
        rows_left -= len(segment.tokens)
    return batches
