"""One sequence's page table in one model, and its use of the prefix cache."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from outrider.api.config import PAGE_TOKENS
from outrider.backends.model_runner import Slot
from outrider.backends.step import Segment
from outrider.kv_cache.boundaries import EVERY_POSITION, Boundaries
from outrider.kv_cache.pages import PagePool
from outrider.kv_cache.prefix_tree import Parent, Root
from outrider.system.arrays import ceil_div


class PrefixMatch(NamedTuple):
    """A cache hit of `length` tokens: full pages to share, then perhaps a partial one to copy."""

    pages: list[int]
    partial_page: int | None
    length: int

    @property
    def all_pages(self) -> list[int]:
        return self.pages if self.partial_page is None else [*self.pages, self.partial_page]


class PageTable:
    """`pages` hold the sequence's `length` computed tokens, and the room reserved after them.

    The first `published` tokens are in the prefix cache, and are never written again. Only the
    same `scope` finds them there, and only up to one of the `boundaries`. Full pages are shared.
    The rest of a partial page is its owner's to fill, so others take a copy.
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
        """Return the greatest length that the sequence's current LongRoPE factors allow."""
        return self._short_context if self._root.short else sys.maxsize

    def choose_rope_factors(self, tokens: Sequence[int], context: int) -> None:
        """Choose LongRoPE's short or long factors, for logits that follow `context` tokens.

        They shape the keys of every position, so a change starts the sequence over.
        """
        if (short := context <= self._short_context) != self._root.short:
            self.publish(tokens, self.length)
            self.release()
            self._root = Root(self._root.scope, short)

    @property
    def room(self) -> int:
        """Return the greatest length that could be reserved now."""
        return self._max_length_with(len(self.pages) + self._pool.free)

    def reserve(self, length: int) -> bool:
        """Allocate pages for `length` tokens. If they do not fit, allocate none and say so."""
        if (missing := ceil_div(length, PAGE_TOKENS) - len(self.pages)) > 0:
            if length > self.room:
                return False
            self.pages += [self._pool.allocate() for _ in range(missing)]
            self._on_resize()
        return True

    def mark_branch_point(self, length: int) -> None:
        """Note that later requests are likely to branch off at `length`, or just before it."""

    def segment(self, tokens: Sequence[int], outputs: int, drafts: int) -> Segment:
        """Describe a pass that appends `tokens` in reserved room. `advance` must follow the pass.

        Afterwards only the last `drafts` tokens, the draft, may be rewound.
        """
        return Segment(tokens, self.length, self.pages, outputs, short=self._root.short)

    def draft_segment(self, tokens: Sequence[int], start: int, outputs: int) -> Segment:
        """Describe a draft head's pass, which writes past `length` and never moves it."""
        return Segment(
            tokens, start, self.pages, outputs, anchor=self.length, short=self._root.short
        )

    def advance(self, count: int) -> None:
        self.length += count

    def move(self, stored_at: int, position: int) -> None:
        """Put an accepted leaf in its place, over the draft token that was rejected there."""
        assert self.published <= position < stored_at < self.length
        self._pool.runner.copy_slot(self._slot(stored_at), self._slot(position))

    def rewind(self, length: int) -> None:
        """Forget the tokens from `length` on. Their pages stay reserved, to be written again."""
        assert self.published <= length <= self.length
        self.length = length

    def shrink(self, length: int) -> None:
        """Release the pages that `length` tokens do not need."""
        assert length >= self.length
        kept = ceil_div(length, PAGE_TOKENS)
        self.pages, spare = self.pages[:kept], self.pages[kept:]
        self._pool.release(spare)
        self._on_resize()

    def release(self) -> None:
        self.published = self.length = 0
        self.shrink(0)

    def publish(self, tokens: Sequence[int], length: int) -> None:
        """Add the first `length` of `tokens`, which must be computed, to the prefix cache.

        Tokens that no boundary follows yet are left for a later call.
        """
        assert length <= self.length
        while ends := self._next_key_ends(length):
            index = self.published // PAGE_TOKENS
            start, parent = index * PAGE_TOKENS, self._parent_of(index)
            keys = [tuple(tokens[start:end]) for end in ends]
            self.published = min(ends[-1], start + PAGE_TOKENS)
            duplicate = self._pool.prefix_cache.child(parent, keys[-1])
            self._pool.publish(parent, keys, self.pages[index] if duplicate is None else duplicate)
            if duplicate is None:
                continue
            if len(keys[-1]) >= PAGE_TOKENS:
                self._deduplicate(index, duplicate)
            else:
                self._pool.touch(duplicate)

    def publish_full_pages(self, tokens: Sequence[int], length: int) -> None:
        """Publish a growing sequence but for its partial page, which changes at every step."""
        self.publish(tokens, length - length % PAGE_TOKENS)

    def cached_length(self, tokens: Sequence[int], limit: int) -> int:
        """Return the length, up to `limit`, that `reuse` would reach."""
        return max(self._resumable(self._match(tokens, limit)).length, self.length)

    def room_after_reuse(self, tokens: Sequence[int], limit: int) -> int:
        """Return `room` for an empty table, counting the cached pages that others reference."""
        return self._room_sharing(self._resumable(self._match(tokens, limit)))

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        """Skip the longest prefix of `tokens`, up to `limit`, that is in the prefix cache."""
        match = self._match(tokens, limit)
        if match.length > self.length:
            self._skip_to(match)

    # `HybridPageTable` extends the next six methods.

    def _slot(self, position: int) -> Slot:
        return Slot.of(position, self.pages)

    def _max_length_with(self, pages: int) -> int:
        return pages * PAGE_TOKENS

    def _on_resize(self) -> None:
        """React to a change in the number of pages."""

    def _resumable(self, match: PrefixMatch) -> PrefixMatch:
        """Drop a hit's partial page if there is no page to copy it into."""
        if match.length <= self._room_sharing(match):
            return match
        return PrefixMatch(match.pages, None, match.length - match.length % PAGE_TOKENS)

    def _skip_to(self, match: PrefixMatch) -> None:
        self._share_full_pages(match := self._resumable(match))
        if match.partial_page is not None:
            self._copy_partial_page(match.partial_page, match.length)

    def _deduplicate(self, index: int, duplicate: int) -> None:
        """Swap a page for a cached one that was computed from the same tokens, to the same bits."""
        self._pool.add_ref(duplicate)
        self._pool.release([self.pages[index]])
        self.pages[index] = duplicate

    def _room_sharing(self, match: PrefixMatch) -> int:
        shared = sum(map(self._pool.is_referenced, match.pages))
        return self._max_length_with(len(self.pages) + self._pool.free + shared)

    def _share_full_pages(self, match: PrefixMatch) -> None:
        first = self.published // PAGE_TOKENS
        stop = first + len(match.pages)
        # Releasing the pages that they replace may evict, so the whole hit is referenced first.
        for page in match.all_pages:
            self._pool.add_ref(page)
        self._pool.release(self.pages[first:stop])
        self._pool.release(match.all_pages[len(match.pages) :])
        self.pages[first:stop] = match.pages
        self.published = max(self.published, stop * PAGE_TOKENS)
        self.length = max(self.length, self.published)
        self._on_resize()

    def _copy_partial_page(self, source: int, length: int) -> None:
        self.reserve(length)  # may evict `source` and take its place, with its contents intact
        self._pool.runner.copy_page(source, self.pages[length // PAGE_TOKENS])
        self.length = length

    def _next_key_ends(self, length: int) -> list[int]:
        """Return the positions where the next page's cache keys end, or [] if none is new."""
        if self.published >= length:
            return []
        start = self.published - self.published % PAGE_TOKENS
        page_end = start + PAGE_TOKENS
        ends = self._boundaries.between(start, min(page_end - 1, length))
        if page_end <= length and (following := self._boundaries.first_from(page_end)):
            ends.append(following)
        return ends if ends and ends[-1] > self.published else []

    def _match(self, tokens: Sequence[int], limit: int) -> PrefixMatch:
        """Walk down the prefix tree from this table's last published full page."""
        index, cache = self.published // PAGE_TOKENS, self._pool.prefix_cache
        parent, pages = self._parent_of(index), list[int]()
        while True:
            start = (index + len(pages)) * PAGE_TOKENS
            child = cache.best_child(parent, tokens, start) if start < limit else None
            if child is None:
                return PrefixMatch(pages, None, start)
            parent, matched = child[0], min(child[1], limit - start)
            if matched < PAGE_TOKENS:
                return PrefixMatch(pages, parent, start + matched)
            pages.append(parent)

    def _parent_of(self, index: int) -> Parent:
        return self.pages[index - 1] if index else self._root
