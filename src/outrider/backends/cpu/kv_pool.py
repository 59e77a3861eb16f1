"""The memory behind one pool of KV cache pages."""

import mmap
from collections.abc import Collection
from itertools import groupby

import numpy as np

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.kernels.delta_rule import input_bytes
from outrider.backends.cpu.kernels.kv_cache import KvFormat
from outrider.models.ops import DeltaRule, HiddenStateCache, State
from outrider.system.arrays import ByteArray, advise, reserve, round_up
from outrider.weights.blocks import BLOCK

# The lowest pages are allocated first, so their memory is kept for the next request.
_WARM_BYTES = 64 << 20


def page_bytes(kv: KvFormat, layers: Collection[State]) -> int:
    """Return the size of a page. It holds every layer, so the pages in use lie together."""
    size = sum(_share_of_a_page(kv, layer) for layer in layers)
    # An odd number of 2 KiB units, or one head's pages would all compete for the same cache sets.
    return round_up(size, 4096) + 2048


def _share_of_a_page(kv: KvFormat, layer: State) -> int:
    if isinstance(layer, HiddenStateCache):
        return PAGE_TOKENS * round_up(layer.width, BLOCK) * kv.element_bytes
    if isinstance(layer, DeltaRule):
        return input_bytes(kv, layer)
    return layer.kv_heads * kv.head_bytes(layer.head_size)


class KvPool:
    def __init__(self, kv: KvFormat, layers: Collection[State], pages: int) -> None:
        self.format = kv
        self.page_bytes = page_bytes(kv, layers)
        self._memory = reserve(pages * self.page_bytes)
        advise(self._memory, "MADV_HUGEPAGE")
        self.data = np.frombuffer(self._memory, np.uint8)
        self._offsets: dict[State, int] = {}
        offset = 0
        for layer in layers:
            self._offsets[layer] = offset
            offset += _share_of_a_page(kv, layer)

    def start_of(self, layer: State) -> ByteArray:
        return self.data[self._offsets[layer] :]

    def copy_page(self, source: int, destination: int) -> None:
        pages = self.data.reshape(-1, self.page_bytes)
        pages[destination] = pages[source]

    def discard_pages(self, pages: Collection[int]) -> None:
        cold = sorted(page for page in pages if page * self.page_bytes >= _WARM_BYTES)
        for _, numbered in groupby(enumerate(cold), key=lambda pair: pair[1] - pair[0]):
            run = [page for _, page in numbered]
            # Rounded inwards, because the system's pages straddle ours.
            start = round_up(run[0] * self.page_bytes, mmap.PAGESIZE)
            stop = (run[-1] + 1) * self.page_bytes // mmap.PAGESIZE * mmap.PAGESIZE
            advise(self._memory, "MADV_DONTNEED", start, stop)
