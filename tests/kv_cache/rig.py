"""A KV cache without a model: each slot holds a hash of the scope and the whole prefix up to it."""

from outrider.api.config import PAGE_TOKENS
from outrider.backends.model_runner import Capacity
from outrider.kv_cache import hybrid_sizes
from outrider.kv_cache.boundaries import Boundaries
from outrider.kv_cache.hybrid import HybridPagePool, HybridPageTable
from outrider.kv_cache.page_table import PageTable
from outrider.kv_cache.pages import PagePool

MESSAGE_END, LINE_END, WRONG_TOKEN = -100, -101, -102


class Memory:
    def __init__(self):
        self.pages, self.window_pages, self.checkpoints = {}, {}, {}

    def copy_page(self, source, destination):
        self.pages[destination] = dict(self.pages[source])

    def copy_window_page(self, source, destination):
        self.window_pages[destination] = dict(self.window_pages[source])

    def discard_pages(self, pages):
        for page in pages:
            self.pages.pop(page, None)


class Cache:
    """With a `reach` it is hybrid, and its side pools are just big enough for `sequences`."""

    def __init__(self, pages=400, idle=None, reach=None, recurrent=False, sequences=8, rows=64):
        self.memory, self.reach, self.recurrent, self.rows = Memory(), reach, recurrent, rows
        self.max_idle = pages if idle is None else idle
        if reach is None:
            self.pool, self.table_type = PagePool(pages, self.max_idle, self.memory), PageTable
            self.side_pools = ()
            return
        window_pages = sequences * hybrid_sizes.window_pages_per_sequence(reach)
        checkpoints = sequences * hybrid_sizes.CHECKPOINTS_PER_SEQUENCE
        capacity = Capacity(
            rows=rows,
            positions=10**6,
            pages=pages,
            idle_pages=self.max_idle,
            window_pages=window_pages + hybrid_sizes.shared_window_pages(rows),
            state_checkpoints=recurrent * (checkpoints + hybrid_sizes.SHARED_CHECKPOINTS),
            reach=reach,
        )
        self.pool, self.table_type = HybridPagePool(capacity, self.memory), HybridPageTable
        self.side_pools = self.pool.windowed, self.pool.checkpoints

    def forward(self, batch):
        """Run `{request: (tokens, guesses)}`, and check everything that a model would read."""
        segments = {r: r.table.segment(tokens, 0, drafts) for r, (tokens, drafts) in batch.items()}
        written = [slot for segment in segments.values() for _, slot in segment.saves]
        read = {segment.resumes.slot for segment in segments.values() if segment.resumes}
        assert len(set(written) - read) == len(written)
        for request, segment in segments.items():
            self._write(segment, request.hashes_with(segment.start, segment.tokens))
        for request, segment in segments.items():
            self._check(segment, request.hashes)
            request.table.advance(len(segment.tokens))

    def turn(self, prompt, reply=(), **options):
        """Serve a whole request, and return how many of its prompt's tokens were computed."""
        request = Request(self, prompt, **options)
        request.table.reuse(request.tokens, len(prompt) - 1)
        computed = len(prompt) - request.table.length
        for token in reply:
            request.compute()
            request.tokens.append(token)
        if not reply:
            request.compute()
        request.finish()
        return computed

    def cached_length(self, tokens, scope=None):
        return Request(self, tokens, scope).table.cached_length(list(tokens), len(tokens))

    def _write(self, segment, hashes):
        for position in range(segment.start, segment.start + len(segment.tokens)):
            index, offset = divmod(position, PAGE_TOKENS)
            content = hashes[position + 1]
            self.memory.pages.setdefault(segment.pages[index], {})[offset] = content
            self.memory.window_pages.setdefault(segment.window_table[index], {})[offset] = content
        self.memory.checkpoints |= {slot: hashes[position] for position, slot in segment.saves}

    def _check(self, segment, hashes):
        first, stop = segment.start, segment.start + len(segment.tokens)
        assert _read(self.memory.pages, segment.pages, 0, stop) == hashes[1:]
        if self.recurrent:
            first, slot = segment.resumes or (0, None)
            assert 0 <= segment.start - first <= hybrid_sizes.LONGEST_REPLAY
            assert self.memory.checkpoints.get(slot, hashes[0]) == hashes[first]
            assert all(first < position <= stop for position, _ in segment.saves)
        if self.reach is not None:
            first, table = max(first - self.reach, 0), segment.window_table
            assert _read(self.memory.window_pages, table, first, stop) == hashes[first + 1 :]
            # A freed slot keeps its contents for a while, so check that it has not been freed.
            for index in range(first // PAGE_TOKENS, (stop - 1) // PAGE_TOKENS + 1):
                assert self.pool.windowed[segment.pages[index]] == table[index]


class Request:
    """`private` is the length of the prefix that may be reused only up to a boundary."""

    def __init__(self, cache, prompt, scope=None, private=0):
        self.cache, self.tokens, self.scope = cache, list(prompt), scope
        self.boundaries = Boundaries(self.tokens, len(prompt), private, {MESSAGE_END}, {LINE_END})
        self.table = cache.table_type(cache.pool, scope, self.boundaries, 0)
        self.table.mark_branch_point(len(prompt))
        self.hashes = [len(scope or "")]

    def hashes_with(self, start, tokens):
        """Bring `hashes` up to date: entry n stands for the first n tokens, drafts included."""
        for token in self.tokens[len(self.hashes) - 1 : start]:
            self.hashes.append(hash((self.hashes[-1], token)))
        del self.hashes[start + 1 :]
        for token in tokens:
            self.hashes.append(hash((self.hashes[-1], token)))
        return self.hashes

    def rewind(self, length):
        self.table.rewind(length)
        del self.hashes[length + 1 :]

    def compute(self):
        assert self.table.reserve(len(self.tokens))
        while chunk := self.tokens[self.table.length :][: self.cache.rows]:
            self.cache.forward({self: (chunk, 0)})
            self.table.publish_full_pages(self.tokens, self.table.length)

    def finish(self):
        self.table.publish(self.tokens, self.table.length)
        self.table.release()


def _read(memory, table, start, stop):
    return [memory[table[at // PAGE_TOKENS]].get(at % PAGE_TOKENS) for at in range(start, stop)]
