import sys

import pytest

from outrider.backends.cpu.kernels.catalogue import kv_format
from outrider.backends.cpu.kv_pool import KvPool
from outrider.jit.instruction_sets import PORTABLE
from outrider.models.ops import Attention, Rope


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops the memory at once")
def test_discarding_pages_frees_them_and_spares_their_neighbours():
    shape = {"heads": 32, "kv_heads": 32, "head_size": 64, "scale": 1.0, "rotation": Rope()}
    layers = [Attention(layer=layer, **shape) for layer in range(24)]
    pool = KvPool(kv_format(PORTABLE, False), layers, pages=30)
    pages = pool.data.reshape(30, -1)
    pages[24:] = 1
    pool.discard_pages([28, 25, 26])
    assert [page for page in range(24, 30) if pages[page].all()] == [24, 27, 29]
    assert pages[[25, 26, 28]].mean() < 0.01
