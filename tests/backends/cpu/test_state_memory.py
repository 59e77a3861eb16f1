import sys

import pytest

from outrider.backends.cpu.state_memory import KvPool


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops the memory at once")
def test_discarding_pages_frees_them_and_spares_their_neighbours():
    pool = KvPool(30, page_bytes=(3 << 20) + 2048)
    pool.data[24:] = 1
    pool.discard_pages([28, 25, 26])
    assert [page for page in range(24, 30) if pool.data[page].all()] == [24, 27, 29]
    assert pool.data[[25, 26, 28]].mean() < 0.01
