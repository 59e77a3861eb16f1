"""Keeps a draft model's KV cache in step with each sequence, however far behind it has fallen."""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

from outrider.backends.step import Segment, SegmentOutput
from outrider.kv_cache.page_table import PageTable
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.interface import (
    DraftQuery,
    common_length,
)
from outrider.worker.model_worker import ModelWorker
from outrider.worker.pass_chain import UNKNOWN

# The most tokens that the model reads to catch up, in full or when it skims. Of a longer text it
# reads the end, and gives one part in `_OPENING_SHARE` to the opening of the prompt.
WINDOW, _SKIM_WINDOW = 2048, 96
_OPENING_SHARE = 8
OPENING = WINDOW // _OPENING_SHARE
# A reply of this length, and of half its prompt's, is likely to repay reading the prompt in full.
_LONG_REPLY = 256


@dataclass
class _DraftCache:
    """The draft model's KV cache for one sequence: `committed` tokens, and then `drafted` ones.

    It has only `skimmed` them if it left some out to save time, and may later start over.
    Its first `unbroken` positions have nothing left out or drafted, so the prefix cache gets them.
    During a chain of passes it ends in `fed` more tokens, which only the device knows.
    """

    page_table: PageTable
    committed: int = 0
    drafted: abc.Sequence[int] = ()
    skimmed: bool = False
    unbroken: int = 0
    fed: int = 0

    @property
    def shareable(self) -> int:
        return min(self.unbroken, self.page_table.length)

    def valid_length(self, query: DraftQuery) -> int:
        """Count the cached tokens that the query's text begins with. Its last must run again."""
        tokens, valid = query.sequence.tokens, self.committed
        following = [*tokens[valid : valid + len(self.drafted)], *query.drafted]
        valid += common_length(self.drafted, following)
        return min(valid, len(tokens) + query.depth - 1)


class _CatchUp(NamedTuple):
    """To answer a query, the model keeps `kept` positions of its KV cache and runs `tokens`.

    If it starts `afresh`, what it keeps comes from the prefix cache.
    """

    kept: int
    tokens: list[int]
    skimmed: bool
    unbroken: int = 0
    afresh: bool = True


class DraftReader:
    """Runs a draft model over queries. It `skims` long prompts at first, as lookup covers those."""

    def __init__(self, worker: ModelWorker, skims: bool) -> None:
        self.worker, self._skims = worker, skims
        self._caches: dict[int, _DraftCache] = {}

    def unread_tokens(self, query: DraftQuery) -> int:
        """Count the tokens that `read` would run for the query, or 0 if there is no room."""
        kept, unread, *_ = self._plan_catch_up(query)
        cache = self._caches.get(query.sequence.id)
        room = (cache.page_table if cache else self.worker.new_page_table()).room
        return len(unread) if kept + len(unread) <= room else 0

    def read(
        self, queries: list[DraftQuery], sampled: bool
    ) -> abc.Iterator[tuple[int, int, SegmentOutput]]:
        """Run every query's unread tokens, in as few passes as they fit in.

        For each pass that reaches a query's output rows, yield its index, their number and them.
        A query has a row after its last token, and one after each expected token. Any further
        `passes` give one more each, and `note_fed` must follow those.
        """
        pending = list(enumerate(map(self._prepare, queries)))
        while pending := [(index, unread) for index, unread in pending if unread]:
            segments, rows_left = {}, self.worker.capacity.rows
            for index, unread in pending:
                if rows_left:
                    read, unread[:] = unread[:rows_left], unread[rows_left:]
                    rows_left -= len(read)
                    table = self._caches[queries[index].sequence.id].page_table
                    segments[table] = _segment(queries[index], table, read, len(unread), sampled)
            indexes = [index for index, _ in pending]
            is_the_last = not any(unread for _, unread in pending)
            if is_the_last and any(queries[index].passes > 1 for index in indexes):
                yield from self._chain(queries, dict(zip(indexes, segments.values(), strict=True)))
                break
            outputs = self.worker.forward(segments).segments
            for index, segment, output in zip(indexes, segments.values(), outputs, strict=False):
                if segment.outputs:
                    yield index, segment.outputs, output
        for query in queries:
            cache = self._caches[query.sequence.id]
            cache.page_table.publish_full_pages(query.sequence.tokens, cache.shareable)

    def note_fed(self, query: DraftQuery, tokens: list[int]) -> None:
        """Name the first tokens that a chain fed to the model, and drop the others."""
        cache = self._caches[query.sequence.id]
        if cache.fed:
            cache.page_table.rewind(cache.page_table.length - cache.fed + len(tokens))
            cache.drafted, cache.fed = [*cache.drafted, *tokens], 0

    def release(self, sequence: Sequence) -> None:
        if cache := self._caches.pop(sequence.id, None):
            cache.page_table.publish(sequence.tokens, cache.shareable)
            cache.page_table.release()

    def _chain(
        self, queries: list[DraftQuery], segments: dict[int, Segment]
    ) -> abc.Iterator[tuple[int, int, SegmentOutput]]:
        """Run the segments and then the queries' further passes, and yield as `read` does."""
        chain, rows = self.worker.new_chain(), list[int]()
        while segments:
            chain.queue(segments, fed=segments)
            rows += [segment.outputs for segment in segments.values()]
            following = {}
            for index, segment in segments.items():
                cache = self._caches[queries[index].sequence.id]
                cache.page_table.advance(len(segment.tokens))
                if cache.fed + 1 < queries[index].passes and self._reserve_one(cache.page_table):
                    following[index] = _fed_segment(queries[index], cache)
            segments = following
        for count, (index, output) in zip(rows, chain.outputs(), strict=True):
            yield index, count, output

    def _reserve_one(self, table: PageTable) -> bool:
        most = min(self.worker.capacity.positions, table.longest)
        return table.length < most and table.reserve(table.length + 1)

    def _plan_catch_up(self, query: DraftQuery) -> _CatchUp:
        tokens, room = query.sequence.tokens, self.worker.capacity.positions - len(query.expected)
        if room < 1:
            return _CatchUp(0, [], False)
        skim = query.probe or (self._skims and _too_long_to_read(query.sequence))
        length, window = len(tokens) + query.depth, _SKIM_WINDOW if skim else WINDOW
        cache = self._caches.get(query.sequence.id)
        if cache and (skim or not cache.skimmed):
            valid = cache.valid_length(query)
            kept = cache.page_table.length - (cache.committed + len(cache.drafted) - valid)
            start = max(valid, length - window)
            most = min(room, cache.page_table.longest - len(query.expected))
            if kept > 0 and kept + length - start <= most:
                skimmed = cache.skimmed or (skim and start > valid)
                unbroken = len(tokens) - 1 if kept == start else cache.unbroken
                return _CatchUp(kept, _text_from(query, start), skimmed, unbroken, afresh=False)
        # Starting afresh is also how the model slides along a text longer than its own context.
        window = min(window, room if length < room else max(room // 2, 1))
        cached = 0
        if length < room and query.sequence.request.options.reuse_prefix:
            cached = self._new_page_table(query).cached_length(tokens, len(tokens) - 1)
        opening = tokens[cached : window // _OPENING_SHARE]
        start = max(cached + len(opening), length - window + len(opening))
        unbroken = len(tokens) - 1 if start == cached + len(opening) else cached + len(opening)
        skimmed = skim and length - cached > window
        return _CatchUp(cached, opening + _text_from(query, start), skimmed, unbroken)

    def _new_page_table(self, query: DraftQuery) -> PageTable:
        sequence = query.sequence
        page_table = self.worker.new_page_table(
            sequence.request.params.cache_salt, sequence.boundaries
        )
        page_table.choose_rope_factors((), len(sequence.tokens) + query.depth + len(query.expected))
        return page_table

    def _prepare(self, query: DraftQuery) -> list[int]:
        """Roll the cache back, and return the tokens to run, or none if pages cannot be had."""
        sequence, plan = query.sequence, self._plan_catch_up(query)
        if plan.afresh:
            self.release(sequence)
            page_table = self._new_page_table(query)
            self._caches[sequence.id] = _DraftCache(page_table)
            page_table.mark_branch_point(sequence.prompt_length)
            page_table.reuse(sequence.tokens, plan.kept)
        cache = self._caches[sequence.id]
        if cache.page_table.length < plan.kept or not cache.page_table.reserve(
            plan.kept + len(plan.tokens)
        ):
            if plan.afresh:
                cache.page_table.release()
            return []
        cache.page_table.rewind(plan.kept)
        cache.skimmed, cache.unbroken = plan.skimmed, plan.unbroken
        cache.committed, cache.drafted = len(sequence.tokens), [*query.drafted, *query.expected]
        # A special token that only the target has is read as token 0.
        return [token if token < self.worker.vocab_size else 0 for token in plan.tokens]


def _segment(
    query: DraftQuery, page_table: PageTable, tokens: list[int], left: int, sampled: bool
) -> Segment:
    """Return the segment that runs `tokens`, after which `left` more remain for later passes."""
    expected = query.expected[: max(len(query.expected) - left, 0)]
    outputs = min(len(tokens), max(1 + len(query.expected) - left, 0))
    segment = page_table.segment(tokens, outputs, max(query.depth + len(query.expected) - left, 0))
    if not (outputs and sampled):
        return segment
    done = len(expected) + 1 - outputs
    segment.sampling = [query.plan_rows([*query.drafted, *expected[:done]], expected[done:])]
    return segment


def _fed_segment(query: DraftQuery, cache: _DraftCache) -> Segment:
    """Return the segment that runs one more token, which the pass before it samples."""
    cache.fed += 1
    drafted = [*cache.drafted, *[UNKNOWN] * cache.fed]
    segment = cache.page_table.segment([UNKNOWN], outputs=1, drafts=len(drafted))
    segment.sampling = [query.plan_rows(drafted)]
    return segment


def _too_long_to_read(sequence: Sequence) -> bool:
    long_reply = sequence.generated >= max(_LONG_REPLY, min(sequence.prompt_length, WINDOW) // 2)
    going_on = sequence.max_length - len(sequence.tokens) >= sequence.generated // 2
    return sequence.prompt_length > 2 * _SKIM_WINDOW and not (long_reply and going_on)


def _text_from(query: DraftQuery, start: int) -> list[int]:
    tokens = query.sequence.tokens
    return [*tokens[start:], *query.drafted[max(start - len(tokens), 0) :], *query.expected]
