"""The memory of the KV cache: pages, window pages and state checkpoints."""

import mmap
import sys
from collections.abc import Collection
from itertools import accumulate, groupby

import numpy as np

from outrider.backends.cpu.kernels import indexer
from outrider.backends.cpu.kernels.delta_rule import input_bytes, state_floats
from outrider.backends.cpu.kernels.kv_cache import KvFormat, hidden_bytes
from outrider.backends.cpu.kernels.ngrams import TOKEN_PAGE_BYTES
from outrider.backends.model_runner import Capacity
from outrider.backends.state_kinds import StateBytes, by_pool, rules_in
from outrider.models.specs import (
    DeltaRule,
    HiddenStateCache,
    Indexer,
    LatentAttention,
    NgramHashes,
    State,
    window_reach,
)
from outrider.system.arrays import ByteArray, FloatArray, advise, reserve, round_up

# The lowest pages are allocated first, so their memory is kept for the next request.
_WARM_BYTES = 64 << 20
# On macOS, MADV_DONTNEED only lowers the pages' priority.
_RELEASE = "MADV_FREE" if sys.platform == "darwin" else "MADV_DONTNEED"


class KvPool:
    """`data` has a row of bytes for each slot, which becomes resident when it is written."""

    def __init__(self, slots: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._memory = reserve(slots * page_bytes)
        advise(self._memory, "MADV_HUGEPAGE")
        data = np.frombuffer(self._memory, np.uint8, slots * page_bytes)
        self.data = data.reshape(slots, page_bytes)

    def copy_page(self, source: int, destination: int) -> None:
        self.data[destination] = self.data[source]

    def discard_pages(self, pages: Collection[int]) -> None:
        cold = sorted(page for page in pages if page * self.page_bytes >= _WARM_BYTES)
        for _, numbered in groupby(enumerate(cold), key=lambda pair: pair[1] - pair[0]):
            run = [page for _, page in numbered]
            # Rounded inwards, because the system's pages straddle ours.
            start = round_up(run[0] * self.page_bytes, mmap.PAGESIZE)
            stop = (run[-1] + 1) * self.page_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            advise(self._memory, _RELEASE, start, stop)


class StateMemory:
    """A model's three pools. A slot holds every layer, so the slots in use lie together."""

    def __init__(self, kv: KvFormat, state: Collection[State], capacity: Capacity) -> None:
        sizes, rules = state_bytes(kv, state), rules_in(state)
        self.format = kv
        self.kept = KvPool(capacity.pages, sizes.page)
        self.windowed = KvPool(capacity.window_pages, sizes.window_page)
        checkpoints = KvPool(capacity.state_checkpoints, sizes.checkpoint)
        self.state_checkpoints = checkpoints.data.view(np.float32)
        self._page_offsets: dict[State, int] = {}
        for layers in by_pool(state):
            offsets = accumulate((_share_of_a_page(kv, layer) for layer in layers), initial=0)
            self._page_offsets.update(zip(layers, offsets, strict=False))
        offsets = accumulate((state_floats(kv.isa, rule) for rule in rules), initial=0)
        self._checkpoint_offsets = dict(zip(rules, offsets, strict=False))

    def pages_of(self, layer: State) -> ByteArray:
        pool = self.kept if window_reach(layer) is None else self.windowed
        return pool.data[:, self._page_offsets[layer] :]

    def rows_of(self, layer: HiddenStateCache | LatentAttention) -> list[ByteArray]:
        """Return the parts of a layer's pages that have a row for each token."""
        if isinstance(layer, HiddenStateCache):
            return [self.pages_of(layer)[:, : hidden_bytes(self.format, layer.width)]]
        pages = self.pages_of(layer)[:, : _share_of_a_page(self.format, layer)]
        return np.hsplit(pages, [hidden_bytes(self.format, layer.latent_size)])

    def checkpoints_of(self, rule: DeltaRule) -> FloatArray:
        return self.state_checkpoints[:, self._checkpoint_offsets[rule] :]


def state_bytes(kv: KvFormat, state: Collection[State]) -> StateBytes:
    kept, windowed = by_pool(state)
    window_page = _page_bytes(kv, windowed) if windowed else 0
    floats = sum(state_floats(kv.isa, rule) for rule in rules_in(state))
    return StateBytes(_page_bytes(kv, kept), window_page, 4 * floats)


def _page_bytes(kv: KvFormat, layers: Collection[State]) -> int:
    size = sum(_share_of_a_page(kv, layer) for layer in layers)
    # An odd number of 2 KiB units, or one head's pages would all compete for the same cache sets.
    return round_up(size, 4096) + 2048


def _share_of_a_page(kv: KvFormat, layer: State) -> int:
    if isinstance(layer, HiddenStateCache):
        return hidden_bytes(kv, layer.width)
    if isinstance(layer, LatentAttention):
        return hidden_bytes(kv, layer.latent_size) + hidden_bytes(kv, layer.key_size)
    if isinstance(layer, NgramHashes):
        return TOKEN_PAGE_BYTES
    if isinstance(layer, Indexer):
        return indexer.page_bytes(kv, layer)
    if isinstance(layer, DeltaRule):
        return input_bytes(kv, layer)
    return layer.kv_heads * kv.head_bytes(layer.head_size)
