"""One sequence's pages in one model, and how it shares them with others of the same text."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from outrider.api.config import PAGE_TOKENS
from outrider.backends.step import Segment
from outrider.kv_cache.boundaries import EVERY_POSITION, Boundaries
from outrider.kv_cache.pages import PagePool
from outrider.kv_cache.prefix_tree import Parent, Root
from outrider.system.arrays import ceil_div


class Match(NamedTuple):
    """Full pages to share, then perhaps a page to copy, which together reach `length`."""

    pages: list[int]
    last_page: int | None
    length: int


class PageTable:
    """`length` tokens are computed, and `pages` hold them. Only its own `scope` sees those,
    and only up to one of its `boundaries`.

    Published tokens are never written again. Full pages of them are shared, and the rest of a
    page is its owner's to fill, so a sequence that wants the beginning of one takes a copy.
    """

    def __init__(
        self,
        pool: PagePool,
        scope: str | None,
        boundaries: Boundaries = EVERY_POSITION,
        short_context: int = 0,
    ) -> None:
        self.length = 0
        self.pages: list[int] = []
        self.published = 0
        self._pool = pool
        self._root = Root(scope)
        self._boundaries = boundaries
        self._short_context = short_context

    @property
    def longest(self) -> int:
        """The length up to which its RoPE factors hold."""
        return self._short_context if self._root.short else sys.maxsize

    def choose_factors(self, tokens: Sequence[int], context: int) -> None:
        """Take the RoPE factors for logits that follow `context` tokens.

        They shape the keys of every position, so a change starts the sequence over.
        """
        if (short := context <= self._short_context) != self._root.short:
            self.publish(tokens, self.length)
            self.release()
            self._root = Root(self._root.scope, short)

    @property
    def room(self) -> int:
        """The greatest length that could be reserved now."""
        return self._room_in(len(self.pages) + self._pool.free)

    def reserve(self, length: int) -> bool:
        """Hold pages for `length` tokens, or take none and say so."""
        if (missing := ceil_div(length, PAGE_TOKENS) - len(self.pages)) > 0:
            if length > self.room:
                return False
            self.pages += [self._pool.take() for _ in range(missing)]
            self._note_pages()
        return True

    def expect_return(self, length: int) -> None:
        """Other texts are likely to part from this one here, or a few tokens earlier."""

    def segment(self, tokens: Sequence[int], outputs: int, guesses: int) -> Segment:
        """To extend it into reserved room. Once that has run, `advance` must follow.

        Of the text that then results, only the last `guesses` tokens may be undone.
        """
        return Segment(tokens, self.length, self.pages, outputs, short=self._root.short)

    def segment_ahead(self, tokens: Sequence[int], start: int, outputs: int) -> Segment:
        """For a head, which writes past the length and never moves it."""
        return Segment(
            tokens, start, self.pages, outputs, anchor=self.length, short=self._root.short
        )

    def advance(self, count: int) -> None:
        self.length += count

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
        self._note_pages()

    def release(self) -> None:
        self.published = self.length = 0
        self.shrink(0)

    def publish(self, tokens: Sequence[int], length: int) -> None:
        """Offer others the first `length` of its computed tokens, which `tokens` spells.

        What no boundary follows yet is left for a later call.
        """
        assert length <= self.length
        while ends := self._next_key_ends(length):
            index = self.published // PAGE_TOKENS
            start, parent = index * PAGE_TOKENS, self._before(index)
            keys = [tuple(tokens[start:end]) for end in ends]
            self.published = min(ends[-1], start + PAGE_TOKENS)
            twin = self._pool.prefixes.child(parent, keys[-1])
            self._pool.publish(parent, keys, self.pages[index] if twin is None else twin)
            if twin is None:
                continue
            if len(keys[-1]) >= PAGE_TOKENS:  # computed twice, to the same bits, so one copy can go
                self._adopt_twin(index, twin)
            else:
                self._pool.touch(twin)

    def publish_full_pages(self, tokens: Sequence[int], length: int) -> None:
        """For a text that is still growing, whose last page would be filed anew at every step."""
        self.publish(tokens, length - length % PAGE_TOKENS)

    def cached_length(self, tokens: Sequence[int], limit: int) -> int:
        """The length, up to `limit`, that `reuse` would reach."""
        return max(self._usable(self._match(tokens, limit)).length, self.length)

    def room_after_reuse(self, tokens: Sequence[int], limit: int) -> int:
        """For a sequence without pages. Those that others hold anyway cost it nothing."""
        shared = sum(map(self._pool.is_held, self._usable(self._match(tokens, limit)).pages))
        return self._room_in(len(self.pages) + self._pool.free + shared)

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        """Skip ahead in `tokens`, up to `limit`, as far as others have published them."""
        match = self._match(tokens, limit)
        if match.length <= self.length:
            return
        usable = self._usable(match)
        self._note_miss(match.length, max(usable.length, self.length))
        if usable.length > self.length:
            self._skip_to(usable)

    def _room_in(self, pages: int) -> int:
        return pages * PAGE_TOKENS

    def _note_pages(self) -> None:
        """Their number has changed."""

    def _usable(self, match: Match) -> Match:
        return match

    def _note_miss(self, matched: int, usable: int) -> None:
        """Others have published this much of its text, of which it can skip only so much."""

    def _skip_to(self, match: Match) -> None:
        self._share_full_pages(match)
        self._copy_last_page(match)

    def _share_full_pages(self, match: Match) -> None:
        for index, page in enumerate(match.pages, start=self.published // PAGE_TOKENS):
            self._share(index, page)
            self.published = (index + 1) * PAGE_TOKENS
        self.length = max(self.length, self.published)
        self._note_pages()

    def _copy_last_page(self, match: Match) -> bool:
        if match.last_page is None or not self.reserve(match.length):
            return False
        self._pool.memory.copy_page(match.last_page, self.pages[match.length // PAGE_TOKENS])
        self.length = match.length
        return True

    def _adopt_twin(self, index: int, twin: int) -> None:
        self._share(index, twin)

    def _next_key_ends(self, length: int) -> list[int]:
        """Where the keys of the next page to publish end. Empty if it has no new key."""
        if self.published >= length:
            return []
        start = self.published - self.published % PAGE_TOKENS
        page_end = start + PAGE_TOKENS
        ends = self._boundaries.between(start, min(page_end - 1, length))
        if page_end <= length and (following := self._boundaries.first_from(page_end)):
            ends.append(following)
        return ends if ends and ends[-1] > self.published else []

    def _match(self, tokens: Sequence[int], limit: int) -> Match:
        index, prefixes = self.published // PAGE_TOKENS, self._pool.prefixes
        parent, pages = self._before(index), list[int]()
        while True:
            start = (index + len(pages)) * PAGE_TOKENS
            child = prefixes.best_child(parent, tokens, start) if start < limit else None
            if child is None:
                return Match(pages, None, start)
            parent, served = child[0], min(child[1], limit - start)
            if served < PAGE_TOKENS:
                return Match(pages, parent, start + served)
            pages.append(parent)

    def _before(self, index: int) -> Parent:
        return self.pages[index - 1] if index else self._root

    def _share(self, index: int, page: int) -> None:
        self._pool.hold(page)
        self._pool.give_back(self.pages[index : index + 1])
        self.pages[index : index + 1] = [page]
