"""A batch's attention and recurrence metadata, as the flat arrays that CPU kernels read."""

from collections.abc import Sequence

import numpy as np

from outrider.api.config import PAGE_TOKENS
from outrider.backends.angles import rope_angles
from outrider.backends.batch_checks import check_batch
from outrider.backends.cpu.kernels.attention import CHUNK, SPAN_ROWS, SPAN_WORDS
from outrider.backends.cpu.kernels.delta_rule import NO_SLOT, SAVE_WORDS, SEGMENT_WORDS
from outrider.backends.cpu.kernels.kv_cache import POSITION, ROW_WORDS
from outrider.backends.cpu.kernels.row_groups import RowSet
from outrider.backends.model_runner import Capacity
from outrider.backends.step import Batch, Segment, StateCheckpoint
from outrider.models.specs import DeltaRule, Rope, State, window_reach
from outrider.system.arrays import FloatArray, ceil_div, lazy_floats, round_up

_FROM_ZEROS = StateCheckpoint(0, NO_SLOT)
_POSITIONS_PER_FILL = 256


class CpuBatchTables:
    """The tables of one pass. It notes what it uses of a segment while it is recorded."""

    def __init__(self, capacity: Capacity, vocab_size: int) -> None:
        self.capacity = capacity
        self._vocab_size = vocab_size
        self.needs_anchor = self._needs_pages = self._is_recurrent = False
        self._reach: int | None = None  # the furthest back that it reads the window pages
        self._rope_tables: dict[Rope, FloatArray] = {}
        self._rope_rows_filled = 0
        self.rows, self.outputs = RowSet(capacity.rows), RowSet(capacity.rows)
        self.spans, self.segments = np.zeros((2, 1), np.int64)
        self.tokens, self.positions, self.output_rows = np.zeros((3, capacity.rows), np.int64)
        self.row_table = np.zeros(capacity.rows * ROW_WORDS, np.int64)
        self.span_table = np.zeros(capacity.rows * SPAN_WORDS, np.int64)
        self.segment_table = np.zeros(capacity.rows * SEGMENT_WORDS, np.int64)
        self.save_table = np.zeros(capacity.state_checkpoints * SAVE_WORDS, np.int64)
        # Sequences share pages, so together they may list more than the pools have.
        in_context = ceil_div(capacity.positions, PAGE_TOKENS)
        most_each = min(capacity.pages, in_context) + in_context
        self.page_tables = np.zeros(capacity.rows * most_each, np.int64)

    def use(self, state: State) -> None:
        if (reach := window_reach(state)) is None:
            self._needs_pages = True
        else:
            self._reach = max(self._reach or 0, reach)
        self._is_recurrent |= isinstance(state, DeltaRule)

    def rope_table(self, rope: Rope) -> FloatArray:
        """Return the cosines and sines, filled in fixed stretches as sequences reach them."""
        if rope not in self._rope_tables:
            used = self.capacity.short_context + self.capacity.positions
            # A spare stretch, because kernels load whole vectors and may read past a row's end.
            rows = round_up(used, _POSITIONS_PER_FILL) + _POSITIONS_PER_FILL
            self._rope_tables[rope] = lazy_floats(rows, 2 * len(rope.frequencies))
        return self._rope_tables[rope]

    def fill(self, batch: Batch) -> None:
        tokens: list[int] = []
        row_words: list[int] = []
        span_words: list[int] = []
        pages: list[int] = []
        output_rows: list[int] = []
        window_tables: list[int] = []
        check_batch(batch, self.capacity, self._vocab_size, self._is_recurrent)
        for segment in batch:
            if self.needs_anchor and not segment.anchor:
                raise ValueError("a segment has no anchor")
            first, stop = len(tokens), len(tokens) + len(segment.tokens)
            last, first_leaf = segment.chain_stop - 1, stop - len(segment.leaves)
            table, window_table = self._list_pages(segment, pages)
            rope_offset = 0 if segment.short else self.capacity.short_context
            common = table, window_table, segment.start, last, segment.anchor - 1, rope_offset
            for stored_at, position in enumerate(segment.positions, start=segment.start):
                row_words += position, *common, stored_at
            for row in range(first, first_leaf, SPAN_ROWS):
                span_words += row, min(SPAN_ROWS, first_leaf - row)
            for row in range(first_leaf, stop):
                span_words += row, 1
            output_rows += range(stop - segment.outputs, stop)
            tokens += segment.tokens
            window_tables.append(window_table)
            furthest = max(last, self.needs_anchor * segment.anchor)
            self.fill_rope_tables(rope_offset + furthest + 1)
        if len(pages) > len(self.page_tables):
            raise ValueError("the batch lists more pages than the page tables can hold")
        if self._is_recurrent:
            self._fill_segments(batch, window_tables)

        self.tokens[: len(tokens)] = tokens
        self.row_table[: len(row_words)] = row_words
        self.span_table[: len(span_words)] = span_words
        self.page_tables[: len(pages)] = pages
        self.output_rows[: len(output_rows)] = output_rows
        self.positions[: len(tokens)] = row_words[POSITION::ROW_WORDS]
        self.rows.make_one_run(len(tokens))
        self.outputs.make_one_run(len(output_rows))
        self.spans[0] = len(span_words) // SPAN_WORDS

    def fill_rope_tables(self, stop: int) -> None:
        while self._rope_rows_filled < stop:
            rows = self._rope_rows_filled + np.arange(_POSITIONS_PER_FILL)
            for rope, table in self._rope_tables.items():
                angles = rope_angles(rope, rows, self.capacity.short_context)
                table[rows] = rope.amplitude * np.hstack([np.cos(angles), np.sin(angles)])
            self._rope_rows_filled += _POSITIONS_PER_FILL

    def _list_pages(self, segment: Segment, pages: list[int]) -> tuple[int, int]:
        """Append a segment's two page tables to `pages`, and return where each has position 0."""
        table = len(pages)
        earliest, end = segment.start, segment.start + len(segment.tokens)
        if self.needs_anchor:
            earliest, end = min(earliest, segment.anchor), max(end, segment.anchor)
        if self._is_recurrent:
            earliest = min(earliest, (segment.resumes or _FROM_ZEROS).position)
        stop = ceil_div(end, PAGE_TOKENS)
        if self._needs_pages:
            pages += _checked(segment.pages, 0, stop, self.capacity.pages, "page")
        if self._reach is None:
            return table, 0
        # List only the window pages within reach, from a whole chunk, as attention scores those.
        first = max(earliest - self._reach, 0) // CHUNK * CHUNK // PAGE_TOKENS
        window_table = len(pages) - first
        pages += _checked(
            segment.window_table, first, stop, self.capacity.window_pages, "window page"
        )
        return table, window_table

    def _fill_segments(self, batch: Batch, window_tables: Sequence[int]) -> None:
        words: list[int] = []
        row = saves = 0
        for segment, table in zip(batch, window_tables, strict=True):
            words += row, segment.start, segment.start + len(segment.tokens), table
            words += *(segment.resumes or _FROM_ZEROS), saves, len(segment.saves)
            row, saves = row + len(segment.tokens), saves + len(segment.saves)
        self.segment_table[: len(words)] = words
        save_words = [word for segment in batch for save in segment.saves for word in save]
        self.save_table[: len(save_words)] = save_words
        self.segments[0] = len(batch)


def _checked(pages: Sequence[int], first: int, stop: int, pool: int, kind: str) -> Sequence[int]:
    listed = pages[first:stop]
    if len(pages) < stop or min(listed) < 0 or max(listed) >= pool:
        raise ValueError(f"a segment lacks a {kind}, or has one outside the pool")
    return listed
