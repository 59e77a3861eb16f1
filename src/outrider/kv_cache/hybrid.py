"""The KV cache of hybrid models, which have sliding-window or recurrent layers.

Such layers need state only near the end of a sequence, so it lies in two side pools. A page may
have a *window page*, with the windowed layers' keys and values and the recurrent layers' inputs,
and a *state checkpoint*, with the recurrent state after its last token.

Recurrent state is never updated in place. A pass starts from the latest checkpoint, and replays the
stored inputs up to its first row. Only committed tokens get checkpoints, so rejecting a draft still
only moves a length.

State that a sequence has left behind is freed, except at its end and at its *branch points*, where
later requests are likely to diverge from it. A hit in the prefix cache is cut back to the last
position whose state is left.
"""

from collections.abc import Sequence

from outrider.api.config import PAGE_TOKENS
from outrider.api.errors import EngineError
from outrider.backends.model_runner import Capacity, ModelRunner, Slot
from outrider.backends.step import Segment, StateCheckpoint
from outrider.kv_cache.boundaries import Boundaries
from outrider.kv_cache.hybrid_sizes import (
    CHECKPOINTS_PER_SEQUENCE,
    LONGEST_REPLAY,
    MARGIN,
    SHARED_CHECKPOINTS,
    shared_window_pages,
    window_pages_per_sequence,
)
from outrider.kv_cache.page_table import PageTable, PrefixMatch
from outrider.kv_cache.pages import PagePool
from outrider.kv_cache.side_pool import SidePool
from outrider.system.arrays import ceil_div

# However small the prefix cache, it keeps this many positions to resume from: enough for a chat
# and the side requests between its turns, which each leave the ends of a prompt and of a reply.
_MIN_CACHED_POSITIONS = 16


class HybridPagePool(PagePool):
    """A page pool with its two side pools. A row reads window pages `reach` positions back."""

    def __init__(self, capacity: Capacity, runner: ModelRunner) -> None:
        super().__init__(capacity.pages, capacity.idle_pages, runner)
        self.reach = capacity.reach
        self.is_recurrent = capacity.state_checkpoints > 0
        self.window_pages_per_sequence = window_pages_per_sequence(self.reach)

        def side_pool(size: int, shared: int, per_position: int) -> SidePool:
            share = size * capacity.idle_pages // capacity.pages
            max_idle = capacity.idle_pages and max(share, _MIN_CACHED_POSITIONS * per_position)
            return SidePool(size, shared, max_idle)

        shared = shared_window_pages(capacity.rows)
        self.windowed = side_pool(capacity.window_pages, shared, self.window_pages_per_sequence)
        self.checkpoints = side_pool(capacity.state_checkpoints, SHARED_CHECKPOINTS, 1)

    @property
    def usage(self) -> float:
        return max(super().usage, self.windowed.usage, self.checkpoints.usage)

    def _evict_side_slots(self, page: int) -> None:
        self.windowed.evict(page)
        self.checkpoints.evict(page)


class HybridPageTable(PageTable):
    """A page table that also references window pages and state checkpoints.

    With its pages it claims the most of both that it could need, so a pass never runs short.
    """

    _pool: HybridPagePool

    def __init__(
        self, pool: HybridPagePool, scope: str | None, boundaries: Boundaries, short_context: int
    ) -> None:
        super().__init__(pool, scope, boundaries, short_context)
        self._window = range(0)  # the indices in `pages` whose window pages it references
        self._window_table: list[int] = []  # like `pages`, and meaningless outside `_window`
        self._checkpoints = [0]  # their positions, in order; position 0 needs no slot
        self._committed = 0  # the length that no rejected draft can shorten
        self._branch_points: dict[str, int] = {}  # the latest of each kind
        self._claimed_window_pages = 0
        # The pass under way writes these checkpoints, some with slots beyond the usual claim.
        self._saves: list[StateCheckpoint] = []
        self._extra_claims = 0

    def mark_branch_point(self, length: int) -> None:
        self._branch_points["prompt end"] = length

    def segment(self, tokens: Sequence[int], outputs: int, drafts: int) -> Segment:
        pool, stop = self._pool, self.length + len(tokens)
        self._committed = max(self._committed, stop - drafts)
        for index in range(self._window.stop, ceil_div(stop, PAGE_TOKENS)):
            self._allocate_window_page(index)
        resumes = None
        if pool.is_recurrent:
            self._allocate_checkpoints()
            if latest := self._checkpoints[-1]:
                resumes = StateCheckpoint(latest, pool.checkpoints[self._page_ending_at(latest)])
        segment = super().segment(tokens, outputs, drafts)
        segment.window_pages = self._window_table
        segment.resumes, segment.saves = resumes, tuple(self._saves)
        return segment

    def draft_segment(self, tokens: Sequence[int], start: int, outputs: int) -> Segment:
        segment = super().draft_segment(tokens, start, outputs)
        segment.window_pages = self._window_table
        return segment

    def advance(self, count: int) -> None:
        super().advance(count)
        for position, slot in self._saves:
            self._pool.checkpoints.attach(self._page_ending_at(position), slot)
            self._checkpoints.append(position)
        self._end_pass()
        self._release_old_checkpoints()
        oldest = self._checkpoints[0] if self._pool.is_recurrent else self._committed - MARGIN
        self._slide_window_to(max(self._window_start(oldest), self._window.start))

    def rewind(self, length: int) -> None:
        if length < self._checkpoints[0] or self._window_start(length) < self._window.start:
            raise EngineError(f"cannot go back from {self.length} tokens to {length}")
        super().rewind(length)
        self._committed = min(self._committed, length)
        while self._checkpoints[-1] > length:
            page = self._page_ending_at(self._checkpoints.pop())
            self._pool.checkpoints.release(page)
            self._pool.checkpoints.evict(page)
        stop = ceil_div(length, PAGE_TOKENS)
        for page in self.pages[stop : self._window.stop]:
            self._pool.windowed.release(page)
        self._window = range(self._window.start, stop)

    def release(self) -> None:
        for _, slot in self._saves:  # left by a pass that failed
            self._pool.checkpoints.free(slot)
        self._end_pass()
        self._mark_state_cacheable()
        self._release_state()
        self._committed = 0
        super().release()

    def _slot(self, position: int) -> Slot:
        return Slot.of(position, self.pages, self._window_table)

    def _max_length_with(self, pages: int) -> int:
        pool, claimed = self._pool, self._claimed_window_pages
        if (
            pool.is_recurrent
            and not claimed
            and pool.checkpoints.claimable < CHECKPOINTS_PER_SEQUENCE
        ):
            return 0
        if (window_pages := claimed + pool.windowed.claimable) < pool.window_pages_per_sequence:
            pages = min(pages, window_pages)
        return super()._max_length_with(pages)

    def _on_resize(self) -> None:
        pool, before = self._pool, self._claimed_window_pages
        self._claimed_window_pages = claimed = min(len(self.pages), pool.window_pages_per_sequence)
        pool.windowed.claimed += claimed - before
        if pool.is_recurrent:
            pool.checkpoints.claimed += CHECKPOINTS_PER_SEQUENCE * (bool(claimed) - bool(before))
        del self._window_table[len(self.pages) :]
        self._window_table += [0] * (len(self.pages) - len(self._window_table))

    def _resumable(self, match: PrefixMatch) -> PrefixMatch:
        """Cut a cache hit back to the last position whose hybrid state is still cached."""
        pool, longest = self._pool, min(match.length, self._room_sharing(match))
        unbroken_from = replay_from = length = 0
        for index, page in enumerate(self._path(match)[: ceil_div(longest, PAGE_TOKENS)]):
            end = min((index + 1) * PAGE_TOKENS, longest)
            if page not in pool.windowed:
                unbroken_from = index + 1
            if not pool.is_recurrent or (end % PAGE_TOKENS == 0 and page in pool.checkpoints):
                replay_from = end
            has_window = unbroken_from <= min(self._window_start(replay_from), index)
            if has_window and end - replay_from <= LONGEST_REPLAY:
                length = end
        new_pages = max(length // PAGE_TOKENS - self.published // PAGE_TOKENS, 0)
        partial_page = match.partial_page if length % PAGE_TOKENS else None
        return PrefixMatch(match.pages[:new_pages], partial_page, length)

    def _skip_to(self, match: PrefixMatch) -> None:
        resumable = self._resumable(match)
        if match.length - max(resumable.length, self.length) > PAGE_TOKENS + MARGIN:
            # Two requests have diverged here, as after a system prompt, so a third may too.
            self._branch_points["cache miss"] = match.length
        if resumable.length > self.length:
            self._resume_at(resumable)

    def _resume_at(self, match: PrefixMatch) -> None:
        pool, path, full = self._pool, self._path(match), match.length // PAGE_TOKENS
        saved = (count for count in range(full, 0, -1) if path[count - 1] in pool.checkpoints)
        checkpoint = next(saved, 0) * PAGE_TOKENS
        window = range(self._window_start(checkpoint if pool.is_recurrent else match.length), full)
        # Reference the new state before releasing the old, since the two may overlap.
        for index in window:
            pool.windowed.add_ref(path[index])
        if checkpoint:
            pool.checkpoints.add_ref(path[checkpoint // PAGE_TOKENS - 1])
        if match.partial_page is not None:
            pool.windowed.add_ref(match.partial_page)
        self._release_state()
        self._share_full_pages(match)
        self._window, self._checkpoints, self._committed = window, [checkpoint], self.length
        for index in window:
            self._window_table[index] = pool.windowed[path[index]]
        self._mark_state_cacheable()
        if match.partial_page is not None:
            source = pool.windowed[match.partial_page]
            pool.windowed.mark_cacheable(match.partial_page)
            pool.windowed.release(match.partial_page)
            self._copy_partial_page(match.partial_page, match.length)
            self._allocate_window_page(full)  # may evict `source`, whose contents stay intact
            pool.runner.copy_window_page(source, self._window_table[full])
            pool.windowed.mark_cacheable(self.pages[full])  # the next hit may end in the copy

    def _deduplicate(self, index: int, duplicate: int) -> None:
        for side_pool in self._pool.windowed, self._pool.checkpoints:
            side_pool.move(self.pages[index], duplicate)
        if index in self._window:
            self._window_table[index] = self._pool.windowed[duplicate]
        super()._deduplicate(index, duplicate)

    def _allocate_window_page(self, index: int) -> None:
        windowed, page = self._pool.windowed, self.pages[index]
        windowed.attach(page, windowed.allocate())
        self._window_table[index] = windowed[page]
        self._window = range(self._window.start, index + 1)

    def _allocate_checkpoints(self) -> None:
        """Plan checkpoints on both sides of the margin, and at branch points if slots are spare."""
        checkpoints, latest = self._pool.checkpoints, self._checkpoints[-1]
        self._release_old_checkpoints()
        needed = {_checkpoint_for(self._committed), _page_start(self._committed)}
        for position in sorted(needed | self._branch_checkpoints()):
            if not latest < position <= self._committed:
                continue
            if position not in needed:
                if checkpoints.claimed >= checkpoints.size:
                    continue
                checkpoints.claimed += 1
                self._extra_claims += 1
            self._saves.append(StateCheckpoint(position, checkpoints.allocate()))

    def _end_pass(self) -> None:
        self._pool.checkpoints.claimed -= self._extra_claims
        self._saves, self._extra_claims = [], 0

    def _release_old_checkpoints(self) -> None:
        """Of the checkpoints before the margin, keep only the latest."""
        while len(self._checkpoints) > 1 and self._checkpoints[1] <= self._committed - MARGIN:
            self._release_checkpoint(self._checkpoints.pop(0))

    def _release_checkpoint(self, position: int) -> None:
        if position:
            if position in self._branch_checkpoints():
                self._pool.checkpoints.mark_cacheable(self._page_ending_at(position))
            self._pool.checkpoints.release(self._page_ending_at(position))

    def _slide_window_to(self, start: int) -> None:
        """Release the window pages before index `start`."""
        for index in range(self._window.start, start):
            if self._is_needed_at_a_branch_point(index):
                self._pool.windowed.mark_cacheable(self.pages[index])
            self._pool.windowed.release(self.pages[index])
        self._window = range(start, self._window.stop)

    def _release_state(self) -> None:
        for position in self._checkpoints:
            self._release_checkpoint(position)
        self._slide_window_to(self._window.stop)
        self._window, self._checkpoints = range(0), [0]

    def _mark_state_cacheable(self) -> None:
        """Keep, for the prefix cache, what it takes to resume near the current length."""
        for index in self._window:
            self._pool.windowed.mark_cacheable(self.pages[index])
        if oldest := self._checkpoints[0]:
            self._pool.checkpoints.mark_cacheable(self._page_ending_at(oldest))

    def _branch_checkpoints(self) -> set[int]:
        return set(map(_checkpoint_for, self._branch_points.values()))

    def _is_needed_at_a_branch_point(self, index: int) -> bool:
        return any(
            self._window_start(_checkpoint_for(point)) <= index < ceil_div(point, PAGE_TOKENS)
            for point in self._branch_points.values()
        )

    def _window_start(self, position: int) -> int:
        """Return the index of the first window page that a row at `position` reads."""
        return max(position - self._pool.reach, 0) // PAGE_TOKENS

    def _page_ending_at(self, position: int) -> int:
        return self.pages[position // PAGE_TOKENS - 1]

    def _path(self, match: PrefixMatch) -> list[int]:
        """Return every page of a cache hit, from the sequence's first."""
        return self.pages[: self.published // PAGE_TOKENS] + match.all_pages


def _checkpoint_for(length: int) -> int:
    """Return the position of the checkpoint that serves the whole margin before `length`."""
    return _page_start(length - MARGIN)


def _page_start(position: int) -> int:
    return max(position, 0) // PAGE_TOKENS * PAGE_TOKENS
