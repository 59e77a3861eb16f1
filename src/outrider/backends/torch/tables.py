"""A batch as tables on the device. They never move, so a captured graph can read the next one."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from outrider.api.config import PAGE_TOKENS
from outrider.backends.model_runner import Capacity
from outrider.backends.state_checkpoints import check_state_checkpoints
from outrider.backends.state_kinds import by_pool, rules_in
from outrider.backends.step import Batch, Segment
from outrider.models.ops import State
from outrider.system.arrays import ceil_div

# Each sequence has a list of pages, one of recent pages, and one of the snapshots to save.
_LISTS = 3


class RowTables(NamedTuple):
    """Each has an entry for every row, but the last two, which have one for every output.

    Attributes:
        turns, anchor_turns: The rows of a table of rotations for its position and its anchor.
        starts, stops: The positions that the row's segment covers.
        rows_before, rows_left: Those of its segment, the second with itself.
        page_lists, recent_lists, save_lists: Where its sequence's begin in the table of all lists.
        origins, resumed: The position and the slot of the snapshot that it resumes, or 0 and -1.
        live: 0 for padding.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    turns: torch.Tensor
    anchor_turns: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    rows_before: torch.Tensor
    rows_left: torch.Tensor
    anchors: torch.Tensor
    origins: torch.Tensor
    resumed: torch.Tensor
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
    """A row of padding is a sequence of one token, in the spare pages.

    Of a segment's pages and snapshots, it only looks at the kinds that `state` needs.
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
        self._has_kept, self._has_recent = map(bool, by_pool(state))
        self._recurs = bool(rules_in(state))
        self._head = len(RowTables._fields) * rows
        lists = capacity.rows * (self._has_kept + self._has_recent + self._recurs)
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
        """With one copy, which nobody waits for."""
        staged, capacity = self._staged.numpy(), self._capacity
        if self._recurs:
            check_state_checkpoints(batch, capacity.state_checkpoints)
        table = RowTables(*staged[: self._head].reshape(len(RowTables._fields), -1))
        lists = staged[self._head :]
        staged[: self._head], lists[:_LISTS] = 0, (capacity.pages, capacity.window_pages, -1)
        table.stops[:], table.resumed[:], table.window_lists[:], table.save_lists[:] = 1, -1, 1, 2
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
            fits = row <= capacity.rows and min(segment.start, segment.anchor) >= 0
            _require(fits and length <= capacity.positions)
            _require(_within(np.asarray(segment.tokens), self._vocab_size))
            reach = np.arange(segment.start - 1, stop).clip(min=0)
            table.tokens[own], table.positions[own], table.live[own] = segment.tokens, reach[1:], 1
            table.starts[own], table.stops[own] = segment.start, stop
            table.anchors[own] = segment.anchor
            first_turn = 0 if segment.short else capacity.short_context
            table.turns[own] = first_turn + reach[1:]
            table.anchor_turns[own] = first_turn + segment.anchor
            if self._has_kept:
                held = _held(segment.pages, length, capacity.pages)
                slots, table.page_lists[own] = _slots(held, reach), add_list(held)
                table.slots[own], table.slots_before[own] = slots[1:], slots[:-1]
            if self._has_recent:
                held = _held(segment.window_table, length, capacity.window_pages)
                table.window_slots[own] = _slots(held, reach[1:])
                table.window_lists[own] = add_list(held)
            if self._recurs:
                table.save_lists[own] = add_list(_saves(segment, stop))
                table.origins[own], table.resumed[own] = segment.resumes or (0, -1)
            wanted = slice(output, output := output + segment.outputs)
            table.outputs[wanted] = range(row - segment.outputs, row)
        # The padding shares its reads as the rows of a segment do.
        table.rows_before[:] = table.positions - table.starts
        table.rows_left[:] = table.stops - table.positions
        table.rows_before[row:], table.rows_left[row:] = (
            range(len(table.live) - row),
            len(table.live),
        )
        table.live_outputs[:output] = 1
        used = slice(self._head + listed)
        self._sent[used].copy_(self._staged[used], non_blocking=True)
        return TableShape(row, output)


def _held(pages: Sequence[int], length: int, limit: int) -> np.ndarray:
    held = np.asarray(pages[: ceil_div(length, PAGE_TOKENS)], np.int64)
    _require(length <= len(held) * PAGE_TOKENS and _within(held, limit))
    return held


def _slots(pages: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.asarray(pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS)


def _saves(segment: Segment, stop: int) -> np.ndarray:
    """For each page, the slot that takes the state at its end, or -1."""
    saves = np.full(ceil_div(stop, PAGE_TOKENS), -1)
    for position, slot in segment.saves:
        saves[position // PAGE_TOKENS - 1] = slot
    return saves


def _require(in_range: bool) -> None:
    """On a GPU, one index out of range would end every later pass too."""
    if not in_range:
        raise ValueError("a batch names a token, a position or a page that the model lacks")


def _within(numbers: np.ndarray, limit: int) -> bool:
    return bool(((numbers >= 0) & (numbers < limit)).all())
