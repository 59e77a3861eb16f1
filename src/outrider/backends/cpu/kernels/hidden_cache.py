"""The hidden-state cache of a draft head, which lies in a page as [token][feature]."""

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.kernels.kv_cache import PAGE_TABLE, POSITION, ROW_WORDS, KvFormat
from outrider.jit.flow import loop
from outrider.jit.kernel import ByteRows, FloatRows, Int, Ints, Task
from outrider.jit.memory import Pointer, Strided
from outrider.jit.values import Value, maximum, select


def store_hidden(
    kv: KvFormat,
    task: Task,
    *,
    x: FloatRows,
    width: Int,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
) -> None:
    """Store one row at its position for each item. `width` is a whole number of blocks."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages = page_tables + words[PAGE_TABLE]
        slot = _slot(kv, pool, pages, width, words[POSITION])
        for feature in loop(width, step=kv.isa.lanes):
            (slot + feature).store(kv.encode((x[row] + feature).load(kv.isa.lanes)))


def load_hidden(
    kv: KvFormat,
    task: Task,
    *,
    out: FloatRows,
    width: Int,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
) -> None:
    """Load the entry before one row's position for each item, or zeros at position 0."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages, before = page_tables + words[PAGE_TABLE], words[POSITION] - 1
        slot = _slot(kv, pool, pages, width, maximum(before, 0))
        for feature in loop(width, step=kv.isa.lanes):
            (out[row] + feature).store(select(before < 0, 0.0, kv.load(slot + feature)))


def _slot(kv: KvFormat, pool: Strided, pages: Pointer, width: Value, position: Value) -> Pointer:
    page = pool[pages[position // PAGE_TOKENS]]
    return page.view(kv.element) + position % PAGE_TOKENS * width
