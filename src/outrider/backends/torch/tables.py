"""A batch as tables on the device. They never move, so a captured graph can read the next one."""

from typing import NamedTuple

import numpy as np
import torch

from outrider.core.arrays import ceil_div
from outrider.core.backend import Capacity
from outrider.core.batch import PAGE_TOKENS, Batch
from outrider.core.errors import EngineError


class Rows(NamedTuple):
    """Each has an entry for every row, but the last two, which have one for every output.

    Attributes:
        starts, stops: The positions that the row's segment covers.
        rows_before, rows_left: Those of its segment, the second with itself.
        page_lists: Where its sequence's pages begin in the list of all pages.
        live: 0 for padding.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    starts: torch.Tensor
    stops: torch.Tensor
    rows_before: torch.Tensor
    rows_left: torch.Tensor
    page_lists: torch.Tensor
    slots: torch.Tensor
    slots_before: torch.Tensor
    live: torch.Tensor
    outputs: torch.Tensor
    live_outputs: torch.Tensor


class Shape(NamedTuple):
    rows: int
    outputs: int


class BatchTables:
    """A row of padding is a sequence of one token, in the spare page."""

    def __init__(
        self, capacity: Capacity, rows: int, vocab_size: int, spare_page: int, device: torch.device
    ) -> None:
        self._capacity, self._vocab_size, self._spare = capacity, vocab_size, spare_page
        self._head = len(Rows._fields) * rows
        size = self._head + 1 + capacity.rows * ceil_div(capacity.positions, PAGE_TOKENS)
        self._staged = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._sent = torch.zeros(size, dtype=torch.int32, device=device)
        self.pages = self._sent[self._head :]
        self.fill([])

    def rows(self, shape: Shape) -> Rows:
        *by_row, outputs, live = self._sent[: self._head].view(len(Rows._fields), -1)
        cut = [each[: shape.rows] for each in by_row]
        return Rows._make([*cut, outputs[: shape.outputs], live[: shape.outputs]])

    def fill(self, batch: Batch) -> Shape:
        """With one copy, which nobody waits for."""
        staged = self._staged.numpy()
        table, pages = (
            Rows(*staged[: self._head].reshape(len(Rows._fields), -1)),
            staged[self._head :],
        )
        staged[: self._head] = 0
        table.stops[:], table.slots[:], pages[0] = 1, self._spare * PAGE_TOKENS, self._spare
        row, output, listed = 0, 0, 1
        for segment in batch:
            own, stop = (
                slice(row, row := row + len(segment.tokens)),
                segment.start + len(segment.tokens),
            )
            held = np.asarray(segment.pages[: ceil_div(stop, PAGE_TOKENS)])
            self._check(np.asarray(segment.tokens), row, stop, held)
            reach = np.arange(segment.start - 1, stop).clip(min=0)
            slots = held[reach // PAGE_TOKENS] * PAGE_TOKENS + reach % PAGE_TOKENS
            table.tokens[own], table.positions[own], table.live[own] = segment.tokens, reach[1:], 1
            table.starts[own], table.stops[own], table.page_lists[own] = segment.start, stop, listed
            table.slots[own], table.slots_before[own] = slots[1:], slots[:-1]
            pages[listed : (listed := listed + len(held))] = held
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
        return Shape(row, output)

    def _check(self, tokens: np.ndarray, rows: int, stop: int, pages: np.ndarray) -> None:
        """On a GPU, one index out of range would end every later pass too."""
        capacity = self._capacity
        fits = rows <= capacity.rows and stop <= min(capacity.positions, len(pages) * PAGE_TOKENS)
        if not (fits and _within(tokens, self._vocab_size) and _within(pages, capacity.pages)):
            raise EngineError("a batch names a token, a position or a page that the model lacks")


def _within(numbers: np.ndarray, limit: int) -> bool:
    return bool(((numbers >= 0) & (numbers < limit)).all())
