"""A batch as the flat arrays that kernels read. Kernels trust these, so they are checked here."""

import numpy as np

from outrider.backends.cpu.kernels.attention import SPAN_ROWS, SPAN_WORDS
from outrider.backends.cpu.kernels.kv_cache import POSITION, ROW_WORDS
from outrider.backends.cpu.kernels.runs import RowSet
from outrider.core.arrays import ceil_div
from outrider.core.backend import Capacity
from outrider.core.batch import PAGE_TOKENS, Batch, Segment


class BatchTables:
    def __init__(self, capacity: Capacity, vocab_size: int) -> None:
        self._capacity = capacity
        self._vocab_size = vocab_size
        self.rows, self.outputs = RowSet(capacity.rows), RowSet(capacity.rows)
        self.spans = np.zeros(1, np.int64)
        self.tokens, self.positions, self.output_rows = np.zeros((3, capacity.rows), np.int64)
        self.row_table = np.zeros(capacity.rows * ROW_WORDS, np.int64)
        self.span_table = np.zeros(capacity.rows * SPAN_WORDS, np.int64)
        # Sequences share pages, so together they may list more than the pool has.
        most_each = min(capacity.pages, ceil_div(capacity.positions, PAGE_TOKENS))
        self.page_tables = np.zeros(capacity.rows * most_each, np.int64)

    def fill(self, batch: Batch) -> None:
        tokens: list[int] = []
        row_words: list[int] = []
        span_words: list[int] = []
        pages: list[int] = []
        output_rows: list[int] = []
        for segment in batch:
            first, stop = len(tokens), len(tokens) + len(segment.tokens)
            last = segment.start + len(segment.tokens) - 1
            for position in range(segment.start, last + 1):
                row_words += position, len(pages), segment.start, last
            for row in range(first, stop, SPAN_ROWS):
                span_words += row, min(SPAN_ROWS, stop - row)
            output_rows += range(stop - segment.outputs, stop)
            pages += self._checked_pages(segment)
            tokens += segment.tokens
        if len(tokens) > self._capacity.rows or len(pages) > len(self.page_tables):
            raise ValueError("the batch has more rows or pages than the program can hold")

        self.tokens[: len(tokens)] = tokens
        self.row_table[: len(row_words)] = row_words
        self.span_table[: len(span_words)] = span_words
        self.page_tables[: len(pages)] = pages
        self.output_rows[: len(output_rows)] = output_rows
        self.positions[: len(tokens)] = row_words[POSITION::ROW_WORDS]
        self.rows.make_one_run(len(tokens))
        self.outputs.make_one_run(len(output_rows))
        self.spans[0] = len(span_words) // SPAN_WORDS

    def _checked_pages(self, segment: Segment) -> list[int]:
        tokens, end = segment.tokens, segment.start + len(segment.tokens)
        if not tokens or min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise ValueError("a segment is empty or has a token outside the vocabulary")
        if segment.start < 0 or end > self._capacity.positions:
            raise ValueError("a segment has a position outside the context")
        if not 0 <= segment.outputs <= len(tokens):
            raise ValueError("a segment asks for more outputs than it has tokens")
        needed = ceil_div(end, PAGE_TOKENS)
        pages = list(segment.pages[:needed])
        if len(pages) < needed or min(pages) < 0 or max(pages) >= self._capacity.pages:
            raise ValueError("a segment lacks a page, or has one outside the pool")
        return pages
