"""A batch's metadata on the device. It never moves, so a CUDA graph can read the next batch's."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from outrider.api.config import PAGE_TOKENS
from outrider.backends.batch_checks import check_batch
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import by_pool, rules_in
from outrider.backends.step import Batch, Segment
from outrider.models.ops import State
from outrider.system.arrays import ceil_div

# Each sequence has a list of pages, one of window pages, and one of the checkpoints to save.
_LISTS = 3


class RowTables(NamedTuple):
    """The tables with an entry for every row. The last two have one for every output instead.

    Attributes:
        rope_rows, anchor_rope_rows: The RoPE table's entries for the row's position and anchor.
        starts, stops: The positions that the row's segment covers.
        rows_before, rows_left: The rows of its segment before it, and from it on.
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


class TorchBatchTables:
    """The tables of one pass. A row of padding is a sequence of one token, in the spare pages.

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
        self._head = len(RowTables._fields) * rows
        lists = capacity.rows * (self._has_pages + self._has_window_pages + self._is_recurrent)
        size = self._head + _LISTS + lists * ceil_div(capacity.positions, PAGE_TOKENS)
        self._staged = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._sent = torch.zeros(size, dtype=torch.int32, device=device)
        self.lists = self._sent[self._head :]
        self.fill([])

    def rows(self, shape: TableShape) -> RowTables:
        *by_row, outputs, live = self._sent[: self._head].view(len(RowTables._fields), -1)
        cut = [each[: shape.rows] for each in by_row]
        return RowTables._make([*cut, outputs[: shape.outputs], live[: shape.outputs]])

    def fill(self, batch: Batch) -> TableShape:
        """Send a batch's tables to the device, in one asynchronous copy."""
        staged, capacity = self._staged.numpy(), self._capacity
        check_batch(batch, capacity, self._vocab_size, self._is_recurrent)
        table = RowTables(*staged[: self._head].reshape(len(RowTables._fields), -1))
        lists = staged[self._head :]
        staged[: self._head], lists[:_LISTS] = 0, (capacity.pages, capacity.window_pages, -1)
        table.stops[:], table.resumed_slots[:] = 1, -1
        table.window_lists[:], table.save_lists[:] = 1, 2
        table.slots[:] = capacity.pages * PAGE_TOKENS
        table.window_slots[:] = capacity.window_pages * PAGE_TOKENS
        row, output, listed = 0, 0, _LISTS

        def add_list(numbers: np.ndarray) -> int:
            nonlocal listed
            lists[listed : (listed := listed + len(numbers))] = numbers
            return listed - len(numbers)

        for segment in batch:
            own = slice(row, row := row + len(segment.tokens))
            stop = segment.start + len(segment.tokens)
            length = max(stop, segment.anchor)
            reach = np.arange(segment.start - 1, stop).clip(min=0)
            table.tokens[own], table.positions[own], table.live[own] = segment.tokens, reach[1:], 1
            table.starts[own], table.stops[own] = segment.start, stop
            table.anchors[own] = segment.anchor
            rope_offset = 0 if segment.short else capacity.short_context
            table.rope_rows[own] = rope_offset + reach[1:]
            table.anchor_rope_rows[own] = rope_offset + segment.anchor
            if self._has_pages:
                held = _checked_pages(segment.pages, length, capacity.pages)
                slots, table.page_lists[own] = _slots(held, reach), add_list(held)
                table.slots[own], table.slots_before[own] = slots[1:], slots[:-1]
            if self._has_window_pages:
                held = _checked_pages(segment.window_table, length, capacity.window_pages)
                table.window_slots[own] = _slots(held, reach[1:])
                table.window_lists[own] = add_list(held)
            if self._is_recurrent:
                table.save_lists[own] = add_list(_saves(segment, stop))
                table.resumed_positions[own], table.resumed_slots[own] = segment.resumes or (0, -1)
            wanted = slice(output, output := output + segment.outputs)
            table.outputs[wanted] = range(row - segment.outputs, row)
        # The padding shares its reads as the rows of a segment do.
        table.rows_before[:] = table.positions - table.starts
        table.rows_left[:] = table.stops - table.positions
        table.rows_before[row:] = range(len(table.live) - row)
        table.rows_left[row:] = len(table.live)
        table.live_outputs[:output] = 1
        used = slice(self._head + listed)
        self._sent[used].copy_(self._staged[used], non_blocking=True)
        return TableShape(row, output)


def _checked_pages(pages: Sequence[int], length: int, limit: int) -> np.ndarray:
    held = np.asarray(pages[: ceil_div(length, PAGE_TOKENS)], np.int64)
    if length > len(held) * PAGE_TOKENS or held.min() < 0 or held.max() >= limit:
        raise ValueError("a segment has too few pages, or one that the model lacks")
    return held


def _slots(pages: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.asarray(pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS)


def _saves(segment: Segment, stop: int) -> np.ndarray:
    """List for each page the checkpoint slot that takes the state at its end, or -1."""
    saves = np.full(ceil_div(stop, PAGE_TOKENS), -1)
    for position, slot in segment.saves:
        saves[position // PAGE_TOKENS - 1] = slot
    return saves
