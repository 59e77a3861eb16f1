"""The state of windowed and recurrent layers, of which a sequence holds only what trails its end.

Each page may have a *recent page*, with those layers' part of its positions, and a *snapshot* of
the recurrent state at its end. A text can go on wherever enough of both are left.
"""

from collections.abc import Sequence
from dataclasses import replace

from outrider.api.config import PAGE_TOKENS
from outrider.api.errors import EngineError
from outrider.backends.model_runner import Capacity, ModelRunner
from outrider.backends.step import Segment, StateCheckpoint
from outrider.kv_cache.boundaries import Boundaries
from outrider.kv_cache.hybrid_sizes import (
    LONGEST_REPLAY,
    MARGIN,
    SHARED_STATE_CHECKPOINTS,
    STATE_CHECKPOINTS_EACH,
    shared_window_pages,
    window_pages_each,
)
from outrider.kv_cache.page_table import Match, PageTable
from outrider.kv_cache.pages import PagePool
from outrider.kv_cache.side_pool import SidePool
from outrider.system.arrays import ceil_div

# However small the pools' idle share, it has room for a chat and the side requests between
# its turns. Each leaves the end of its prompt and of its reply.
_LEAST_IDLE_PLACES = 16


class HybridPagePool(PagePool):
    """A row reads the recent pages up to `reach` positions back."""

    def __init__(self, capacity: Capacity, runner: ModelRunner) -> None:
        super().__init__(capacity.pages, capacity.idle_pages, runner)
        self.runner, self.reach = runner, capacity.reach
        self.is_recurrent = capacity.state_checkpoints > 0
        self.window_pages_each = window_pages_each(self.reach)

        def companions(size: int, shared: int, for_a_place: int) -> SidePool:
            share = size * capacity.idle_pages // capacity.pages
            most_idle = capacity.idle_pages and max(share, _LEAST_IDLE_PLACES * for_a_place)
            return SidePool(size, shared, most_idle)

        shared = shared_window_pages(capacity.rows)
        self.windowed = companions(capacity.window_pages, shared, self.window_pages_each)
        self.state_checkpoints = companions(capacity.state_checkpoints, SHARED_STATE_CHECKPOINTS, 1)

    @property
    def held_share(self) -> float:
        return max(
            super().held_share, self.windowed.claimed_share, self.state_checkpoints.claimed_share
        )

    def _forget(self, page: int) -> None:
        self.windowed.forget(page)
        self.state_checkpoints.forget(page)


class HybridPageTable(PageTable):
    """It holds the recent pages in `_recent`, by index, and snapshots at the positions `_bases`.

    Snapshots are taken only of certain text, and every pass replays from the latest. So undoing
    drafts still only moves a length.
    """

    _pool: HybridPagePool

    def __init__(
        self, pool: HybridPagePool, scope: str | None, boundaries: Boundaries, short_context: int
    ) -> None:
        super().__init__(pool, scope, boundaries, short_context)
        self._recent, self._bases = range(0), [0]
        self._slots: list[int] = []
        self._claimed = self._certain = self._extra_claims = 0
        self._saves: list[StateCheckpoint] = []
        self._returns: dict[str, int] = {}

    def expect_return(self, length: int) -> None:
        self._returns["announced"] = length

    def segment(self, tokens: Sequence[int], outputs: int, guesses: int) -> Segment:
        pool, stop = self._pool, self.length + len(tokens)
        self._certain = max(self._certain, stop - guesses)
        for index in range(self._recent.stop, ceil_div(stop, PAGE_TOKENS)):
            self._add_recent(index)
        resumes = None
        if pool.is_recurrent:
            self._plan_saves()
            if base := self._bases[-1]:
                resumes = StateCheckpoint(base, pool.state_checkpoints[self._page_ending(base)])
        plain = super().segment(tokens, outputs, guesses)
        return replace(plain, window_pages=self._slots, resumes=resumes, saves=tuple(self._saves))

    def segment_ahead(self, tokens: Sequence[int], start: int, outputs: int) -> Segment:
        return replace(super().segment_ahead(tokens, start, outputs), window_pages=self._slots)

    def advance(self, count: int) -> None:
        super().advance(count)
        for position, slot in self._saves:
            self._pool.state_checkpoints.file(self._page_ending(position), slot)
            self._bases.append(position)
        self._end_saving()
        settled = self._certain - MARGIN
        self._drop_bases_before(settled)
        earliest = self._first_index(self._bases[0] if self._pool.is_recurrent else settled)
        self._hold_only(range(max(earliest, self._recent.start), self._recent.stop))

    def rewind(self, length: int) -> None:
        bases = [base for base in self._bases if base <= length]
        if not bases or self._first_index(length) < self._recent.start:
            raise EngineError(f"cannot go back from {self.length} tokens to {length}")
        super().rewind(length)
        self._certain = min(self._certain, length)
        while self._bases[-1] > length:
            page = self._page_ending(self._bases.pop())
            self._pool.state_checkpoints.let_go(page)
            self._pool.state_checkpoints.forget(page)
        self._hold_only(range(self._recent.start, ceil_div(length, PAGE_TOKENS)))

    def release(self) -> None:
        for _, slot in self._saves:  # of a pass that failed
            self._pool.state_checkpoints.put_back(slot)
        self._end_saving()
        self._keep(self._recent, self._bases[0])
        self._let_go_of_all()
        self._certain = 0
        super().release()

    def _room_in(self, pages: int) -> int:
        pool = self._pool
        if (
            pool.is_recurrent
            and not self._claimed
            and pool.state_checkpoints.claimable < STATE_CHECKPOINTS_EACH
        ):
            return 0
        windowed = self._claimed + pool.windowed.claimable
        return super()._room_in(
            pages if windowed >= pool.window_pages_each else min(pages, windowed)
        )

    def _note_pages(self) -> None:
        pool, claimed = self._pool, min(len(self.pages), self._pool.window_pages_each)
        pool.windowed.claimed += claimed - self._claimed
        if pool.is_recurrent:
            pool.state_checkpoints.claimed += STATE_CHECKPOINTS_EACH * (
                bool(claimed) - bool(self._claimed)
            )
        self._claimed = claimed
        del self._slots[len(self.pages) :]
        self._slots += [0] * (len(self.pages) - len(self._slots))

    def _usable(self, match: Match) -> Match:
        """Cut back to the last place from which the text can go on."""
        pool, first = self._pool, self.published // PAGE_TOKENS
        longest = min(match.length, self._room_in(ceil_div(match.length, PAGE_TOKENS)))
        unbroken_from = base = length = 0
        for index, page in enumerate(self._path(match)[: ceil_div(longest, PAGE_TOKENS)]):
            end = min((index + 1) * PAGE_TOKENS, longest)
            if page not in pool.windowed:
                unbroken_from = index + 1
            if not pool.is_recurrent or (end % PAGE_TOKENS == 0 and page in pool.state_checkpoints):
                base = end
            if (
                unbroken_from <= min(self._first_index(base), index)
                and end - base <= LONGEST_REPLAY
            ):
                length = end
        full = max(length // PAGE_TOKENS - first, 0)
        return Match(match.pages[:full], match.last_page if length % PAGE_TOKENS else None, length)

    def _note_miss(self, matched: int, usable: int) -> None:
        if matched - usable > PAGE_TOKENS + MARGIN:  # texts part here, as after a system prompt
            self._returns["seen"] = matched

    def _skip_to(self, match: Match) -> None:
        pool, path, full = self._pool, self._path(match), match.length // PAGE_TOKENS
        ends = range(full * PAGE_TOKENS, 0, -PAGE_TOKENS) if pool.is_recurrent else ()
        base = next(
            (end for end in ends if path[end // PAGE_TOKENS - 1] in pool.state_checkpoints), 0
        )
        wanted = range(self._first_index(base if pool.is_recurrent else match.length), full)
        # Held first, since some may be its own, and would go when it lets go of those.
        for index in wanted:
            pool.windowed.hold(path[index])
        if base:
            pool.state_checkpoints.hold(path[base // PAGE_TOKENS - 1])
        if match.last_page is not None:
            pool.windowed.hold(match.last_page)
        self._let_go_of_all()
        self._share_full_pages(match)
        self._recent, self._bases, self._certain = wanted, [base], self.length
        for index in wanted:
            self._slots[index] = pool.windowed[path[index]]
        self._keep(wanted, base)
        if match.last_page is not None:
            source = pool.windowed[match.last_page]
            pool.windowed.keep(match.last_page)
            pool.windowed.let_go(match.last_page)
            if self._copy_last_page(match):
                self._add_recent(full)  # perhaps the very slot, which nothing has written since
                pool.runner.copy_window_page(source, self._slots[full])
                pool.windowed.keep(self.pages[full])  # the next match may end in this page instead

    def _adopt_twin(self, index: int, twin: int) -> None:
        pool = self._pool
        for companions in (pool.windowed, pool.state_checkpoints):
            companions.move(self.pages[index], twin)
        if index in self._recent:
            self._slots[index] = pool.windowed[twin]
        super()._adopt_twin(index, twin)

    def _plan_saves(self) -> None:
        state_checkpoints, latest = self._pool.state_checkpoints, self._bases[-1]
        self._drop_bases_before(self._certain - MARGIN)
        needed = {_base_for(self._certain), _page_start(self._certain)}
        for position in sorted(needed | self._return_bases()):
            if not latest < position <= self._certain:
                continue
            if position not in needed:
                if state_checkpoints.claimed >= state_checkpoints.size:
                    continue
                state_checkpoints.claimed += 1
                self._extra_claims += 1
            self._saves.append(StateCheckpoint(position, state_checkpoints.take()))

    def _end_saving(self) -> None:
        self._pool.state_checkpoints.claimed -= self._extra_claims
        self._saves, self._extra_claims = [], 0

    def _add_recent(self, index: int) -> None:
        windowed, page = self._pool.windowed, self.pages[index]
        windowed.file(page, windowed.take())
        self._slots[index] = windowed[page]
        self._recent = range(self._recent.start, index + 1)

    def _drop_bases_before(self, position: int) -> None:
        """All but the one from which `position` can be reached."""
        while len(self._bases) > 1 and self._bases[1] <= position:
            self._let_go_of_base(self._bases.pop(0))

    def _let_go_of_base(self, base: int) -> None:
        if base:
            if base in self._return_bases():
                self._pool.state_checkpoints.keep(self._page_ending(base))
            self._pool.state_checkpoints.let_go(self._page_ending(base))

    def _hold_only(self, indices: range) -> None:
        held, windowed = self._recent, self._pool.windowed
        for index in (*range(held.start, indices.start), *range(indices.stop, held.stop)):
            if index < indices.start and self._serves_a_return(index):
                windowed.keep(self.pages[index])
            windowed.let_go(self.pages[index])
        self._recent = indices

    def _let_go_of_all(self) -> None:
        for base in self._bases:
            self._let_go_of_base(base)
        self._hold_only(range(self._recent.stop, self._recent.stop))
        self._recent, self._bases = range(0), [0]

    def _keep(self, indices: range, base: int) -> None:
        for index in indices:
            self._pool.windowed.keep(self.pages[index])
        if base:
            self._pool.state_checkpoints.keep(self._page_ending(base))

    def _return_bases(self) -> set[int]:
        return set(map(_base_for, self._returns.values()))

    def _serves_a_return(self, index: int) -> bool:
        return any(
            self._first_index(_base_for(length)) <= index < ceil_div(length, PAGE_TOKENS)
            for length in self._returns.values()
        )

    def _first_index(self, position: int) -> int:
        """Of the recent pages that a row at `position` reads."""
        return max(position - self._pool.reach, 0) // PAGE_TOKENS

    def _page_ending(self, position: int) -> int:
        return self.pages[position // PAGE_TOKENS - 1]

    def _path(self, match: Match) -> list[int]:
        last = [] if match.last_page is None else [match.last_page]
        return [*self.pages[: self.published // PAGE_TOKENS], *match.pages, *last]


def _base_for(length: int) -> int:
    """The last end of a page from which all of the margin before `length` can be reached."""
    return _page_start(length - MARGIN)


def _page_start(position: int) -> int:
    return max(position, 0) // PAGE_TOKENS * PAGE_TOKENS
