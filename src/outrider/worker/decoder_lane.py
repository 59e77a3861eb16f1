"""Pools a decoder's hidden states, on any back end, by chunked prefill."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider.backends.pooling import PoolingInput, PoolingJob
from outrider.backends.step import MAX_SEGMENTS, Segment
from outrider.kv_cache.page_table import PageTable
from outrider.system.arrays import FloatArray
from outrider.worker.model_worker import ModelWorker


@dataclass(frozen=True)
class DecoderLane:
    """A `Lane`. Between passes it holds one text's pages at most, so lanes can share a worker."""

    worker: ModelWorker
    tokens: int

    def run(self, texts: Sequence[PoolingInput]) -> PoolingJob:
        tables = {self.worker.new_page_table(): text for text in texts}
        waiting, sums = deque(tables), dict[PageTable, FloatArray]()
        try:
            while waiting:
                segments = self._schedule(waiting, tables)
                outputs = self.worker.forward(segments).segments
                for (table, segment), output in zip(segments.items(), outputs, strict=True):
                    # Row by row, so that the ends of chunks do not decide the order of the sum.
                    for row in output.logits.to_host() if segment.outputs else ():
                        sums[table] = sums.get(table, np.float32(0)) + row
                    if table.length == tables[table].pooled.stop:
                        waiting.popleft().release()
                yield
        finally:
            for table in waiting:
                table.release()
        return [sums[table] / np.float32(len(text.pooled)) for table, text in tables.items()]

    def _schedule(
        self, waiting: deque[PageTable], texts: dict[PageTable, PoolingInput]
    ) -> dict[PageTable, Segment]:
        segments, room = dict[PageTable, Segment](), self.worker.capacity.rows
        for table in waiting:
            (tokens, pooled, _), start = texts[table], table.length
            table.choose_rope_factors((), len(tokens))
            # No token after the pooled ones can change them.
            if not room or len(segments) == MAX_SEGMENTS or not table.reserve(pooled.stop):
                break
            stop = min(start + room, pooled.stop)
            outputs = max(stop - max(start, pooled.start), 0)
            segments[table] = table.segment(tokens[start:stop].tolist(), outputs, drafts=0)
            room -= stop - start
        return segments
