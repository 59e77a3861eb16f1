"""A batch's metadata on the device. It never moves, so a CUDA graph can read the next batch's."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from outrider.api.config import PAGE_TOKENS
from outrider.backends.batch_checks import check_batch
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import by_pool, rules_in
from outrider.backends.step import MAX_SEGMENTS, Batch, Segment
from outrider.models.specs import State
from outrider.system.arrays import ceil_div, round_up

# Triton compiles a kernel anew for a table that is aligned otherwise.
_ALIGNMENT = 16


class RowTables(NamedTuple):
    """The tables with an entry for every row. The last two have one for every output instead.

    Attributes:
        rope_rows, anchor_rope_rows: The RoPE table's entries for the row's position and anchor.
        starts, stops: The positions that the row's segment covers.
        rows_before, rows_left: The rows of its segment before it, and from it on. A leaf is alone.
        displacements: How far past its position a leaf is stored. It is 0 for other rows.
        page_lists, window_lists, save_lists: Where its sequence's lists begin in the table of all.
        resumed_positions, resumed_slots: The checkpoint that it resumes from, or 0 and -1.
        slots, window_slots: The slot mapping, which says where the row's state is stored.
        live: 0 for padding.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    rope_rows: torch.Tensor
    anchor_rope_rows: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    rows_before: torch.Tensor
    rows_left: torch.Tensor
    displacements: torch.Tensor
    anchors: torch.Tensor
    resumed_positions: torch.Tensor
    resumed_slots: torch.Tensor
    page_lists: torch.Tensor
    window_lists: torch.Tensor
    save_lists: torch.Tensor
    slots: torch.Tensor
    slots_before: torch.Tensor
    window_slots: torch.Tensor
    live: torch.Tensor
    outputs: torch.Tensor
    live_outputs: torch.Tensor


class TableShape(NamedTuple):
    rows: int
    outputs: int


_FIELDS = len(RowTables._fields)
# From one row of a segment to the next, these tables rise or fall by one. The others stay the same.
_RISES = {"positions": 1, "rope_rows": 1, "rows_before": 1, "rows_left": -1}
_SLOPES = np.array([[_RISES.get(name, 0)] for name in RowTables._fields], np.int32)


class TorchBatchTables:
    """The tables of one pass. A row of padding is a sequence of one token, in the spare pages.

    They lie in one buffer: the row tables, only as long as the pass's shape needs, and then the
    lists. So a small pass sends little, however large a pass may be.

    Of a segment's pages and checkpoints, only the kinds that `state` needs are looked at.
    """

    def __init__(
        self,
        capacity: Capacity,
        rows: int,
        vocab_size: int,
        state: Collection[State],
        device: torch.device,
    ) -> None:
        self._capacity, self._vocab_size = capacity, vocab_size
        self._has_pages, self._has_window_pages = map(bool, by_pool(state))
        self._is_recurrent = bool(rules_in(state))
        self._pages, self._window_pages = map(_PageLists, (capacity.pages, capacity.window_pages))
        self._padding_lists = np.array([capacity.pages, capacity.window_pages, -1], np.int32)
        kinds = self._has_pages + self._has_window_pages + self._is_recurrent
        listed = kinds * min(rows, MAX_SEGMENTS) * ceil_div(capacity.positions, PAGE_TOKENS)
        size = _FIELDS * round_up(rows, _ALIGNMENT) + len(self._padding_lists) + listed
        self.lists = torch.zeros(size, dtype=torch.int32, device=device)
        self._pins = device.type == "cuda"

    def rows(self, shape: TableShape) -> RowTables:
        size = _FIELDS * round_up(shape.rows, _ALIGNMENT)
        *by_row, outputs, live = self.lists[:size].view(_FIELDS, -1)
        cut = [each[: shape.rows] for each in by_row]
        return RowTables._make([*cut, outputs[: shape.outputs], live[: shape.outputs]])

    def fill(self, batch: Batch, padded: Callable[[TableShape], TableShape]) -> TableShape:
        """Send a batch's tables to the device in one asynchronous copy, and return their shape."""
        check_batch(batch, self._capacity, self._vocab_size, self._is_recurrent)
        if len(batch) > MAX_SEGMENTS:
            raise ValueError("the batch needs page tables that the model lacks")
        lengths = [len(segment.tokens) for segment in batch]
        tokens, outputs = list[int](), list[int]()
        for segment in batch:
            tokens += segment.tokens
            outputs += range(len(tokens) - segment.outputs, len(tokens))
        shape = padded(TableShape(len(tokens), len(outputs)))
        width = round_up(shape.rows, _ALIGNMENT)
        by_segment, lists = self._describe(batch, width)

        # New memory every time, since earlier copies may still be queued. PyTorch keeps a pool of
        # pinned memory, and takes a block back only once its copy has run.
        size = _FIELDS * width + sum(map(len, lists))
        staged = torch.empty(size, dtype=torch.int32, pin_memory=self._pins)
        whole = staged.numpy()
        np.concatenate(lists, out=whole[_FIELDS * width :])
        by_row = whole[: _FIELDS * width].reshape(_FIELDS, width)
        by_row[:] = np.array(by_segment, np.int32).T.repeat([*lengths, width - len(tokens)], axis=1)
        by_row[:, : len(tokens)] += _SLOPES * np.arange(len(tokens), dtype=np.int32)
        table = RowTables._make(by_row)
        table.tokens[: len(tokens)] = tokens
        table.outputs[: len(outputs)], table.live_outputs[: len(outputs)] = outputs, 1
        # The padding shares its reads as the rows of a segment do.
        table.rows_before[len(tokens) :] = np.arange(width - len(tokens))
        _place_leaves(table, batch)
        stored_at = table.positions + table.displacements
        if self._has_pages:
            table.slots[:] = _slots(whole, table.page_lists, stored_at)
            before = np.maximum(table.positions - 1, 0)
            table.slots_before[:] = _slots(whole, table.page_lists, before)
        if self._has_window_pages:
            table.window_slots[:] = _slots(whole, table.window_lists, stored_at)
        self.lists[:size].copy_(staged, non_blocking=True)
        return shape

    def replace_tokens(self, rows: torch.Tensor | slice, tokens: torch.Tensor) -> None:
        """Queue a change to the tokens of the batch that was filled last, whose table is the first.

        The host cannot check these, so they are clamped: a wrong index would end every later pass.
        """
        self.lists[rows] = tokens.clamp(0, self._vocab_size - 1).int()

    def _describe(self, batch: Batch, width: int) -> tuple[list[list[int]], list[np.ndarray]]:
        """Return each segment's entry in every row table, then the padding's, and all the lists.

        An entry that changes from row to row is given as it would be at the batch's first row.
        """
        capacity, lists, row = self._capacity, [self._padding_lists], 0
        padding = dict.fromkeys(RowTables._fields, 0)
        listed = _FIELDS * width
        padding.update(page_lists=listed, window_lists=listed + 1, save_lists=listed + 2)
        padding.update(stops=1, rows_left=width, resumed_slots=-1)
        padding["slots"] = capacity.pages * PAGE_TOKENS
        padding["window_slots"] = capacity.window_pages * PAGE_TOKENS
        listed += len(self._padding_lists)

        def add_list(numbers: np.ndarray) -> int:
            nonlocal listed
            lists.append(numbers)
            listed += len(numbers)
            return listed - len(numbers)

        by_segment = []
        for number, segment in enumerate(batch):
            own, start, stop = padding.copy(), segment.start, segment.start + len(segment.tokens)
            rope_offset = 0 if segment.short else capacity.short_context
            own.update(starts=start, stops=stop, anchors=segment.anchor, live=1)
            own.update(
                positions=start - row, rows_before=-row, rows_left=segment.chain_stop - start + row
            )
            own["rope_rows"] = rope_offset + start - row
            own["anchor_rope_rows"] = rope_offset + segment.anchor
            length = max(stop, segment.anchor)
            if self._has_pages:
                own["page_lists"] = add_list(self._pages.checked(number, segment.pages, length))
            if self._has_window_pages:
                held = self._window_pages.checked(number, segment.window_table, length)
                own["window_lists"] = add_list(held)
            if self._is_recurrent:
                own["save_lists"] = add_list(_saves(segment, stop))
                own["resumed_positions"], own["resumed_slots"] = segment.resumes or (0, -1)
            by_segment.append(list(own.values()))
            row += len(segment.tokens)
        return [*by_segment, list(padding.values())], lists


class _PageLists:
    """Turns page tables into arrays, and remembers the last one for each place in the batch.

    A table changes only once in many passes, and comparing it is far quicker than converting it.
    """

    def __init__(self, pool_size: int) -> None:
        self._pool_size = pool_size
        self._last: dict[int, tuple[list[int], np.ndarray]] = {}

    def checked(self, number: int, pages: Sequence[int], length: int) -> np.ndarray:
        """Return the pages that hold `length` positions of the batch's segment with this number."""
        table, known = pages if isinstance(pages, list) else list(pages), self._last.get(number)
        if not (known and known[0] == table):
            array = np.array(table, np.int64)
            # Only the pages before the first wrong one can be used.
            wrong = np.flatnonzero((array < 0) | (array >= self._pool_size))
            usable = array[: wrong[0]] if len(wrong) else array
            self._last[number] = known = table.copy(), usable.astype(np.int32)
        if length > len(known[1]) * PAGE_TOKENS:
            raise ValueError("a segment has too few pages, or one that the model lacks")
        return known[1][: ceil_div(length, PAGE_TOKENS)]


def _place_leaves(table: RowTables, batch: Batch) -> None:
    """Move each leaf back to its position from the slot where it is stored."""
    for segment, stop in zip(batch, accumulate(len(each.tokens) for each in batch), strict=True):
        for row, position in enumerate(segment.leaves, start=stop - len(segment.leaves)):
            table.displacements[row] = displacement = table.positions[row] - position
            table.positions[row] = position
            table.rope_rows[row] -= displacement
            table.rows_before[row], table.rows_left[row] = 0, 1


def _slots(buffer: np.ndarray, lists: np.ndarray, positions: np.ndarray) -> np.ndarray:
    indexes, offsets = np.divmod(positions, PAGE_TOKENS)
    return np.asarray(buffer[lists + indexes] * PAGE_TOKENS + offsets)


def _saves(segment: Segment, stop: int) -> np.ndarray:
    """List for each page the checkpoint slot that takes the state at its end, or -1."""
    saves = np.full(ceil_div(stop, PAGE_TOKENS), -1, np.int32)
    for position, slot in segment.saves:
        saves[position // PAGE_TOKENS - 1] = slot
    return saves
