"""The KV cache's memory on a device. A position's place in a pool of pages is its *slot*."""

from collections.abc import Collection, Iterable

import numpy as np
import torch

from outrider.api.config import PAGE_TOKENS
from outrider.backends.angles import rope_angles
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import StateBytes, by_pool, rules_in
from outrider.models.ops import DeltaRule, HiddenStateCache, Rope, State


def state_bytes(state: Collection[State], dtype: torch.dtype) -> StateBytes:
    page, window_page = (
        PAGE_TOKENS * sum(_slot(each, dtype).nbytes for each in pool) for pool in by_pool(state)
    )
    return StateBytes(page, window_page, sum(_checkpoint(rule).nbytes for rule in rules_in(state)))


class Pool:
    """A tensor of slots for each layer, with one spare page for the rows that pad a batch."""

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
    """A model's pages, window pages and state checkpoints."""

    def __init__(
        self, state: Collection[State], capacity: Capacity, dtype: torch.dtype, device: torch.device
    ) -> None:
        kept, windowed = by_pool(state)
        self.kept = Pool(kept, capacity.pages, dtype, device)
        self.windowed = Pool(windowed, capacity.window_pages, dtype, device)
        self.of, self.dtype = self.kept.of | self.windowed.of, dtype
        count = max(capacity.state_checkpoints, 1)  # a kernel needs an address
        self.state_checkpoints = {
            rule: _many(count, _checkpoint(rule), device) for rule in rules_in(state)
        }


def rope_table(rope: Rope, positions: int, short_rows: int = 0) -> torch.Tensor:
    """Return a RoPE table, whose axes are position, cosine or sine, and frequency."""
    angles = torch.from_numpy(rope_angles(rope, np.arange(short_rows + positions), short_rows))
    return (torch.stack([angles.cos(), angles.sin()], dim=1) * rope.amplitude).float()


def _slot(state: State, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor with the shape and type of one slot, and no memory."""
    if isinstance(state, HiddenStateCache):
        return torch.empty(state.width, dtype=torch.float32, device="meta")
    if isinstance(state, DeltaRule):
        return torch.empty(state.channels + 2 * state.value_heads, dtype=dtype, device="meta")
    return torch.empty(2, state.kv_heads, state.head_size, dtype=dtype, device="meta")


def _checkpoint(rule: DeltaRule) -> torch.Tensor:
    shape = rule.value_heads, rule.key_size, rule.value_size
    return torch.empty(shape, dtype=torch.float32, device="meta")


def _many(count: int, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(count, *like.shape, dtype=like.dtype, device=device)
