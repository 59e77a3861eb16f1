"""One sequence's pages in one model, and how it shares them with others of the same text."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider.cache.pages import PagePool
from outrider.cache.prefixes import Parent, Root
from outrider.core.arrays import ceil_div
from outrider.core.batch import PAGE_TOKENS


class _Match(NamedTuple):
    """Full pages to share, then perhaps a page to copy, which together reach `length`."""

    pages: list[int]
    last_page: int | None
    length: int


class SequenceState:
    """`length` tokens are computed, and `pages` hold them. Only its own `scope` sees those.

    Published tokens are never written again. Full pages of them are shared, and the rest of a
    page is its owner's to fill, so a sequence that wants the beginning of one takes a copy.
    """

    def __init__(self, pool: PagePool, scope: str | None) -> None:
        self.length = 0
        self.pages: list[int] = []
        self.published = 0
        self._pool = pool
        self._root = Root(scope)

    @property
    def room(self) -> int:
        """The greatest length that could be reserved now."""
        return (len(self.pages) + self._pool.free) * PAGE_TOKENS

    def reserve(self, length: int) -> bool:
        """Hold pages for `length` tokens, or take none and say so."""
        if length > self.room:
            return False
        self.pages += [
            self._pool.take() for _ in range(ceil_div(length, PAGE_TOKENS) - len(self.pages))
        ]
        return True

    def rewind(self, length: int) -> None:
        """Forget the tokens from `length` on. Their pages stay reserved, to be written again."""
        assert self.published <= length <= self.length
        self.length = length

    def shrink(self, length: int) -> None:
        """Give back the pages that `length` tokens do not need."""
        assert length >= self.length
        kept = ceil_div(length, PAGE_TOKENS)
        self.pages, spare = self.pages[:kept], self.pages[kept:]
        self._pool.give_back(spare)

    def release(self) -> None:
        self.published = self.length = 0
        self.shrink(0)

    def publish(self, tokens: Sequence[int], length: int) -> None:
        """Offer others the first `length` of its computed tokens, which `tokens` spells."""
        assert length <= self.length
        while self.published < length:
            index = self.published // PAGE_TOKENS
            self.published = min((index + 1) * PAGE_TOKENS, length)
            own, parent = tuple(tokens[index * PAGE_TOKENS : self.published]), self._before(index)
            twin, covered = self._pool.prefixes.nearest_child(parent, own) or (0, 0)
            if covered < len(own):
                self._pool.publish(parent, own, self.pages[index])
            elif covered == PAGE_TOKENS:  # computed twice, to the same bits, so one copy can go
                self._share(index, twin)
            else:
                self._pool.touch(twin)

    def publish_full_pages(self, tokens: Sequence[int], length: int) -> None:
        """For a text that is still growing, whose last page would be filed anew at every step."""
        self.publish(tokens, length - length % PAGE_TOKENS)

    def cached_length(self, tokens: Sequence[int], limit: int) -> int:
        """The length, up to `limit`, that `reuse` would reach."""
        return max(self._match(tokens, limit).length, self.length)

    def room_after_reuse(self, tokens: Sequence[int], limit: int) -> int:
        """For a sequence without pages. Those that others hold anyway cost it nothing."""
        shared = sum(map(self._pool.is_held, self._match(tokens, limit).pages))
        return self.room + shared * PAGE_TOKENS

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        """Skip ahead in `tokens`, up to `limit`, as far as others have published them."""
        match = self._match(tokens, limit)
        if match.length <= self.length:
            return
        for index, page in enumerate(match.pages, start=self.published // PAGE_TOKENS):
            self._share(index, page)
            self.published = (index + 1) * PAGE_TOKENS
        self.length = max(self.length, self.published)
        if match.last_page is not None and self.reserve(match.length):
            self._pool.memory.copy_page(match.last_page, self.pages[match.length // PAGE_TOKENS])
            self.length = match.length

    def _match(self, tokens: Sequence[int], limit: int) -> _Match:
        index, prefixes = self.published // PAGE_TOKENS, self._pool.prefixes
        parent, pages = self._before(index), list[int]()
        while True:
            start = (index + len(pages)) * PAGE_TOKENS
            wanted = tuple(tokens[start : min(start + PAGE_TOKENS, limit)])
            page = prefixes.child(parent, wanted) if len(wanted) == PAGE_TOKENS else None
            if page is None:
                last_page, more = prefixes.nearest_child(parent, wanted) or (None, 0)
                return _Match(pages, last_page, start + more)
            pages.append(parent := page)

    def _before(self, index: int) -> Parent:
        return self.pages[index - 1] if index else self._root

    def _share(self, index: int, page: int) -> None:
        self._pool.hold(page)
        self._pool.give_back(self.pages[index : index + 1])
        self.pages[index : index + 1] = [page]
