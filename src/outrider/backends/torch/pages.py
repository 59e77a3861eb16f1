"""What sequences keep on a device. A position's place in a pool of pages is its *slot*."""

from collections.abc import Collection, Iterable

import numpy as np
import torch

from outrider.api.config import PAGE_TOKENS
from outrider.backends.angles import angles_of
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import StateBytes, by_pool, rules_in
from outrider.models.ops import DeltaRule, HiddenStateCache, Rope, State


def state_bytes(state: Collection[State], dtype: torch.dtype) -> StateBytes:
    page, window_page = (
        PAGE_TOKENS * sum(_slot(each, dtype).nbytes for each in pool) for pool in by_pool(state)
    )
    return StateBytes(page, window_page, sum(_snapshot(rule).nbytes for rule in rules_in(state)))


class Pool:
    """There is one more page than was asked for, in which the rows that pad a batch do no harm."""

    def __init__(
        self, state: Iterable[State], count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        slots = (count + 1) * PAGE_TOKENS
        self.of = {each: _many(slots, _slot(each, dtype), device) for each in state}
        for stored in self.of.values():
            stored[-PAGE_TOKENS:] = 0

    def copy(self, source: int, destination: int) -> None:
        if source != destination:
            for slots in self.of.values():
                pages = slots.unflatten(0, (-1, PAGE_TOKENS))
                pages[destination] = pages[source]


class Pages:
    """Both pools, and the snapshots of the recurrent layers."""

    def __init__(
        self, state: Collection[State], capacity: Capacity, dtype: torch.dtype, device: torch.device
    ) -> None:
        kept, windowed = by_pool(state)
        self.kept = Pool(kept, capacity.pages, dtype, device)
        self.windowed = Pool(windowed, capacity.window_pages, dtype, device)
        self.of, self.dtype = self.kept.of | self.windowed.of, dtype
        count = max(capacity.state_checkpoints, 1)  # a kernel needs an address
        self.state_checkpoints = {
            rule: _many(count, _snapshot(rule), device) for rule in rules_in(state)
        }


def rotation_table(rotation: Rope, positions: int, short_rows: int = 0) -> torch.Tensor:
    """By row, then cosine or sine, then frequency."""
    angles = torch.from_numpy(angles_of(rotation, np.arange(short_rows + positions), short_rows))
    return (torch.stack([angles.cos(), angles.sin()], dim=1) * rotation.amplitude).float()


def _slot(state: State, dtype: torch.dtype) -> torch.Tensor:
    """Only its shape and type."""
    if isinstance(state, HiddenStateCache):
        return torch.empty(state.width, dtype=torch.float32, device="meta")
    if isinstance(state, DeltaRule):
        return torch.empty(state.channels + 2 * state.value_heads, dtype=dtype, device="meta")
    return torch.empty(2, state.kv_heads, state.head_size, dtype=dtype, device="meta")


def _snapshot(rule: DeltaRule) -> torch.Tensor:
    shape = rule.value_heads, rule.key_size, rule.value_size
    return torch.empty(shape, dtype=torch.float32, device="meta")


def _many(count: int, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(count, *like.shape, dtype=like.dtype, device=device)
