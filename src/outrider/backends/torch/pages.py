"""The KV cache's memory on a device. A position's place in a pool of pages is its *slot*."""

from collections.abc import Collection, Mapping

import numpy as np
import torch

from outrider.api.config import PAGE_TOKENS
from outrider.backends.angles import rope_angles
from outrider.backends.model_runner import Capacity, Slot
from outrider.backends.state_kinds import StateBytes, by_pool, rules_in
from outrider.backends.torch.kernels import KV_BLOCK, KvCache
from outrider.models.specs import (
    AttentionSpec,
    DeltaRule,
    HiddenStateCache,
    Indexer,
    LatentAttention,
    NgramHashes,
    Rope,
    State,
)
from outrider.system.arrays import ceil_div, round_up

_ALIGNMENT = 16  # of the widest loads


def state_bytes(state: Collection[State], dtype: torch.dtype, int8_kv: bool = False) -> StateBytes:
    page, window_page = (
        PAGE_TOKENS * sum(_slot(each, dtype, int8_kv).nbytes for each in pool)
        for pool in by_pool(state)
    )
    return StateBytes(page, window_page, sum(_checkpoint(rule).nbytes for rule in rules_in(state)))


class Pool:
    """A tensor of slots for each layer, with one spare page for the rows that pad a batch."""

    def __init__(
        self, slots: Mapping[State, torch.Tensor], count: int, device: torch.device
    ) -> None:
        size = (count + 1) * PAGE_TOKENS
        self.of = {state: _many(size, slot, device) for state, slot in slots.items()}
        for stored in self.of.values():
            stored[-PAGE_TOKENS:] = 0

    def copy(self, source: int, destination: int) -> None:
        if source != destination:
            for slots in self.of.values():
                pages = slots.unflatten(0, (-1, PAGE_TOKENS))
                pages[destination] = pages[source]

    def copy_slot(self, source: int, destination: int) -> None:
        for dtype in {slots.dtype for slots in self.of.values()}:  # One launch takes one type.
            layers = [slots for slots in self.of.values() if slots.dtype == dtype]
            torch._foreach_copy_([x[destination] for x in layers], [x[source] for x in layers])


class Pages:
    """A model's pages, window pages and state checkpoints."""

    def __init__(
        self,
        state: Collection[State],
        capacity: Capacity,
        dtype: torch.dtype,
        device: torch.device,
        int8_kv: bool = False,
    ) -> None:
        kept, windowed = (
            {each: _slot(each, dtype, int8_kv) for each in pool} for pool in by_pool(state)
        )
        self.kept = Pool(kept, capacity.pages, device)
        self.windowed = Pool(windowed, capacity.window_pages, device)
        self.of, self.dtype = self.kept.of | self.windowed.of, dtype
        self.longest_sequence = capacity.positions
        self.hash_constants = {
            each: [torch.tensor(x, device=device) for x in (each.sizes, each.offsets)]
            for each in state
            if isinstance(each, NgramHashes)
        }
        count = max(capacity.state_checkpoints, 1)  # a kernel needs an address
        self.state_checkpoints = {
            rule: _many(count, _checkpoint(rule), device) for rule in rules_in(state)
        }

    def copy_slot(self, source: Slot, destination: Slot) -> None:
        slots = source, destination
        self.kept.copy_slot(*(each.page * PAGE_TOKENS + each.place for each in slots))
        self.windowed.copy_slot(*(each.window_page * PAGE_TOKENS + each.place for each in slots))

    def kv_cache(self, layer: AttentionSpec) -> KvCache:
        stored, heads = self.of[layer], (2, layer.kv_heads)
        if stored.dtype != torch.int8:
            return KvCache(stored, None, self.dtype)
        codes = stored[:, : 2 * layer.kv_heads * layer.head_size].unflatten(1, (*heads, -1))
        scales = stored.view(torch.float32)[:, -_scale_count(layer) :].unflatten(1, (*heads, -1))
        return KvCache(codes, scales, self.dtype)

    def index_cache(self, indexer: Indexer) -> torch.Tensor:
        """Return each pool's rows. The last is its key, after any keys and gates of positions."""
        rows = 2 * indexer.pool_size + 1 if indexer.gate_bias else 1
        pools = self.of[indexer].unflatten(0, (-1, indexer.pool_size)).flatten(1)
        return pools[:, : rows * indexer.head_size].unflatten(1, (rows, -1))


def rope_table(rope: Rope, positions: int, short_rows: int = 0) -> torch.Tensor:
    """Return a RoPE table, whose axes are position, cosine or sine, and frequency."""
    angles = torch.from_numpy(rope_angles(rope, np.arange(short_rows + positions), short_rows))
    return (torch.stack([angles.cos(), angles.sin()], dim=1) * rope.amplitude).float()


def _slot(state: State, dtype: torch.dtype, int8_kv: bool) -> torch.Tensor:
    """Return a tensor with the shape and type of one slot, and no memory."""
    if isinstance(state, HiddenStateCache):
        return torch.empty(state.width, dtype=torch.float32, device="meta")
    if isinstance(state, DeltaRule):
        gates = state.value_heads * (state.decays_per_head + 1)
        return torch.empty(state.channels + gates, dtype=dtype, device="meta")
    if isinstance(state, LatentAttention):
        return torch.empty(state.latent_size + state.key_size, dtype=dtype, device="meta")
    if isinstance(state, NgramHashes):
        return torch.empty((), dtype=torch.int32, device="meta")
    if isinstance(state, Indexer):  # A share of its pool's key, and perhaps a key and a gate.
        size = ceil_div(state.head_size, state.pool_size)
        size += 2 * state.head_size if state.gate_bias else 0
        return torch.empty(size, dtype=dtype, device="meta")
    if int8_kv:  # The codes, and at the end their scales in float32.
        size = round_up(2 * state.kv_heads * state.head_size + 4 * _scale_count(state), _ALIGNMENT)
        return torch.empty(size, dtype=torch.int8, device="meta")
    return torch.empty(2, state.kv_heads, state.head_size, dtype=dtype, device="meta")


def _scale_count(layer: AttentionSpec) -> int:
    return 2 * layer.kv_heads * ceil_div(layer.head_size, KV_BLOCK)


def _checkpoint(rule: DeltaRule) -> torch.Tensor:
    shape = rule.value_heads, rule.key_size, rule.value_size
    return torch.empty(shape, dtype=torch.float32, device="meta")


def _many(count: int, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(count, *like.shape, dtype=like.dtype, device=device)
