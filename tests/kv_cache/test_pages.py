"""Page accounting and the prefix cache, against a memory that knows what each slot was given."""

import random

import pytest

from outrider.kv_cache.boundaries import Boundaries
from outrider.kv_cache.page_table import PageTable
from outrider.kv_cache.pages import PagePool

END, LINE_END = 1000, 1001


class Memory:
    """A slot holds its scope and the whole text up to it, as keys and values depend on those."""

    def __init__(self):
        self.pages = {}

    def copy_page(self, source, destination):
        self.pages[destination] = dict(self.pages[source])

    def discard_pages(self, pages):
        for page in pages:
            self.pages.pop(page, None)


class Reader:
    def __init__(self, pool, tokens, scope=None, private=False):
        self.tokens, self.scope = list(tokens), scope
        length = len(self.tokens)
        self.boundaries = Boundaries(self.tokens, length, length * private, {END}, {LINE_END})
        self.state = PageTable(pool, scope, self.boundaries)
        self._memory = pool.memory

    def compute(self, length):
        if length <= self.state.length or not self.state.reserve(length):
            return
        for position in range(self.state.length, length):
            page = self._memory.pages.setdefault(self.state.pages[position // 16], {})
            page[position % 16] = self._content(position)
        self.state.length = length
        self.state.publish(self.tokens, length - length % 16)

    def reuse(self):
        self.state.reuse(self.tokens, len(self.tokens))
        return self.state.length

    def finish(self):
        self.state.publish(self.tokens, self.state.length)
        self.state.release()

    def check(self):
        for position in range(self.state.length):
            page = self._memory.pages[self.state.pages[position // 16]]
            assert page[position % 16] == self._content(position)

    def _content(self, position):
        return self.scope, tuple(self.tokens[: position + 1])


def remember(pool, tokens, scope=None, private=False):
    reader = Reader(pool, tokens, scope, private)
    reader.reuse()
    reader.compute(len(tokens))
    reader.finish()


def cached(pool, tokens, scope=None):
    return PageTable(pool, scope).cached_length(list(tokens), len(tokens))


@pytest.mark.parametrize(("size", "most_idle"), [(8, 8), (20, 5), (20, 0), (200, 200)])
def test_every_sequence_reads_its_own_text_and_no_page_is_lost(size, most_idle):
    choices, pool = random.Random(size), PagePool(size, most_idle, Memory())
    texts, reused = [[0] * 90], 0

    def new_reader():
        text = choices.choice(texts)[: choices.randrange(90)]
        more = choices.choices([0, 1, END], [9, 9, 1], k=choices.randrange(1, 91 - len(text)))
        texts.append(text + more)
        return Reader(pool, texts[-1], choices.choice([None, "salt"]), choices.random() < 0.5)

    readers = [new_reader() for _ in range(5)]
    for _ in range(4000):
        reader, action = choices.choice(readers), choices.random()
        if action < 0.2:
            reader.finish()
            readers[readers.index(reader)] = new_reader()
        elif action < 0.5:
            before = reader.state.length
            reused += reader.reuse() - before
        elif action < 0.6:
            reader.state.publish(reader.tokens, reader.state.length)
        else:
            reader.compute(choices.randint(0, len(reader.tokens)))
        for each in readers:
            each.check()
        held = {page for each in readers for page in each.state.pages}
        assert len(held) == pool.size - pool.free
        assert held <= set(range(pool.size))
        assert pool.idle <= most_idle
    for reader in readers:
        reader.finish()
    assert (pool.free, len(pool.memory.pages)) == (pool.size, pool.idle)
    assert reused > 500


def test_reuse_goes_to_the_very_token_and_stays_in_its_scope():
    pool = PagePool(20, 20, Memory())
    remember(pool, range(40), "ours")
    assert [cached(pool, [*range(n), -1], "ours") for n in (0, 5, 16, 37, 99)] == [0, 5, 16, 37, 40]
    assert cached(pool, range(40), "theirs") == cached(pool, range(40)) == 0


def test_a_growing_conversation_leaves_no_stale_pages():
    pool = PagePool(20, 20, Memory())
    for length in range(1, 100, 3):
        remember(pool, range(length))
    assert pool.idle == 7


def test_side_requests_do_not_evict_a_conversation_that_goes_on():
    pool = PagePool(16, 16, Memory())
    for turn in range(1, 30):
        remember(pool, range(100))
        remember(pool, [-turn] * 60)
        remember(pool, [-100 - turn] * 60)
        assert cached(pool, range(100)) == 100


def test_the_end_of_a_text_is_evicted_before_its_beginning():
    pool = PagePool(4, 4, Memory())
    remember(pool, range(64))
    remember(pool, [-1] * 20)
    assert cached(pool, range(64)) == 32


def test_a_private_text_is_reused_to_its_last_boundary_within_the_common_beginning():
    choices = random.Random(0)
    for _ in range(60):
        pool, texts = PagePool(400, 400, Memory()), [[]]
        for _ in range(6):
            text = choices.choice(texts)[: choices.randrange(700)]
            more = choices.choices([0, 1, END, LINE_END], [99, 99, 1, 2], k=choices.randrange(400))
            text += [*more, -len(texts)]
            ends = [
                end
                for other in texts
                for end in Reader(pool, other, private=True).boundaries.between(0, len(other))
                if text[:end] == other[:end]
            ]
            assert cached(pool, text) == max(ends, default=0)
            remember(pool, text, private=True)
            texts.append(text)


def test_a_block_ends_with_a_line_if_one_ends_in_time():
    text = [0] * 800
    for position in (100, 140, 200):
        text[position - 1] = LINE_END
    text[699] = END
    boundaries = Boundaries(text, 800, 800, {END}, {LINE_END})
    assert boundaries.between(0, 800) == [140, 396, 652, 700, 800]
