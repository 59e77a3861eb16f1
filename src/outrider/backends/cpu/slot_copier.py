"""Copies one token's state to another slot, as when a leaf is accepted."""

from collections.abc import Collection

import numpy as np

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.state_memory import StateMemory
from outrider.backends.model_runner import Slot
from outrider.jit.thread_pool import ONCE, KernelCall, Table, ThreadPool, Work
from outrider.models.specs import (
    AttentionSpec,
    HiddenStateCache,
    LatentAttention,
    State,
    window_reach,
)


class SlotCopier:
    def __init__(self, pool: ThreadPool, memory: StateMemory, state: Collection[State]) -> None:
        # Each has the source's entry, and then the destination's.
        self._fields = pages, window_pages, places = np.zeros((len(Slot._fields), 2), np.int64)
        kv, self._pool = memory.format, pool
        calls = [
            KernelCall(
                f"copy_slot_{kv.heads_name}",
                Work(ONCE, layer.kv_heads, grain=layer.kv_heads),
                {
                    "pages": pages if window_reach(layer) is None else window_pages,
                    "places": places,
                    "pool": memory.pages_of(layer),
                    "head_bytes": kv.head_bytes(layer.head_size),
                    "head_size": layer.head_size,
                },
            )
            for layer in state
            if isinstance(layer, AttentionSpec)
        ]
        self._table = Table(pool, calls)
        self._hidden_states = [
            pages
            for each in state
            if isinstance(each, HiddenStateCache | LatentAttention)
            for pages in memory.rows_of(each)
            if pages.shape[1]
        ]

    def copy(self, source: Slot, destination: Slot) -> None:
        self._fields.T[:] = source, destination
        self._pool.replay(self._table)
        for pages in self._hidden_states:
            old, new = (pages[each.page].reshape(PAGE_TOKENS, -1) for each in (source, destination))
            new[destination.place] = old[source.place]
