"""The memory behind the pages of keys and values, and the rotations of their positions."""

import mmap
from collections.abc import Collection
from itertools import groupby

import numpy as np

from outrider.backends.cpu.kernels.delta_rule import input_bytes
from outrider.backends.cpu.kernels.kv_cache import KvFormat
from outrider.core.arrays import ByteArray, advise, lazy_floats, reserve, round_up
from outrider.core.batch import PAGE_TOKENS
from outrider.core.ops import DeltaRule, Memo, Rotation, State
from outrider.weights.blocks import BLOCK

_POSITIONS_PER_FILL = 256
# The first pages are handed out first, so their memory is kept for the next request.
_WARM_BYTES = 64 << 20


def page_bytes(kv: KvFormat, layers: Collection[State]) -> int:
    """A page holds every layer, so the pages in use are one resident stretch of memory."""
    size = sum(_share_of_a_page(kv, layer) for layer in layers)
    # An odd number of 2 KiB units, or one head's pages would all compete for the same cache sets.
    return round_up(size, 4096) + 2048


def _share_of_a_page(kv: KvFormat, layer: State) -> int:
    if isinstance(layer, Memo):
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


class Rotations:
    """Each position's cosines and sines, filled in fixed stretches as sequences reach them."""

    def __init__(self, rotation: Rotation, positions: int) -> None:
        self._frequencies = np.array(rotation.frequencies, np.float32)
        self._amplitude = rotation.amplitude
        self._filled = 0
        # A spare stretch, because kernels load whole vectors and may read past a row's end.
        rows = round_up(positions, _POSITIONS_PER_FILL) + _POSITIONS_PER_FILL
        self.table = lazy_floats(rows, 2 * len(self._frequencies))

    def cover(self, positions: int) -> None:
        while self._filled < positions:
            stop = self._filled + _POSITIONS_PER_FILL
            stretch = np.arange(self._filled, stop, dtype=np.float32)
            angles = np.outer(stretch, self._frequencies).astype(np.float64)
            waves = np.hstack([np.cos(angles), np.sin(angles)])
            self.table[self._filled : stop] = self._amplitude * waves
            self._filled = stop
