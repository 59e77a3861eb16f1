"""Hashes the n-grams that end at each row. A window page keeps its tokens as 32-bit integers."""

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.kernels.kv_cache import POSITION, ROW_WORDS, WINDOW_TABLE
from outrider.jit.emitter import I32, I64
from outrider.jit.flow import Variable, loop, when
from outrider.jit.kernel import ByteRows, Int, Ints, Task
from outrider.jit.memory import Pointer, Strided
from outrider.jit.values import Value

TOKEN_PAGE_BYTES = 4 * PAGE_TOKENS


def store_tokens(
    task: Task, *, tokens: Ints, row_table: Ints, page_tables: Ints, pool: ByteRows
) -> None:
    """Store one row's token for each item."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        _slot(pool, page_tables + words[WINDOW_TABLE], words[POSITION]).store(tokens[row].to(I32))


def hash_ngrams(
    task: Task,
    *,
    multipliers: Ints,
    longest: Int,
    sizes: Ints,
    heads_per_length: Int,
    boundary: Int,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
    out: Ints,
    stride: Int,
) -> None:
    """Hash one row for each item, into `out[head * stride + row]`. It adds no offsets."""
    for row in task.items():
        words = row_table + row * ROW_WORDS
        pages, position = page_tables + words[WINDOW_TABLE], words[POSITION]
        mixed = Variable(_slot(pool, pages, position)[0].to(I64) * multipliers[0])
        token = Variable(-1)
        for back in loop(longest, start=1):
            with when(back > position):
                token.value = boundary
            with when(~token.value.equals(boundary)):
                token.value = _slot(pool, pages, position - back)[0].to(I64)
            mixed.value ^= token.value * multipliers[back]
            for head in loop(back * heads_per_length, start=(back - 1) * heads_per_length):
                out[head * stride + row] = mixed.value % sizes[head]


def _slot(pool: Strided, pages: Pointer, position: Value) -> Pointer:
    return pool[pages[position // PAGE_TOKENS]].view(I32) + position % PAGE_TOKENS
