"""Requests do anything that the engine or a draft model may, in pools that are too small.

Every pass must read the right contents, a reserved pass must never run short, and nothing may leak.
"""

import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from outrider.api.controls import MAX_DRAFT_TOKENS
from tests.kv_cache.rig import MESSAGE_END, WRONG_TOKEN, Cache, Request

MOST_REQUESTS, LONGEST = 5, 320
# These pick from a list, counting back from its newest item.
PICKS = st.integers(0, MOST_REQUESTS - 1)
TOKENS = st.sampled_from([0, 0, 1, MESSAGE_END])
DRAFT_LENGTHS = st.sampled_from([0, 1, 3, 15, 17, 40, MAX_DRAFT_TOKENS])
with_requests = precondition(lambda self: self.requests)


def pick(items, number):
    return items[-1 - number % len(items)]


class CacheMachine(RuleBasedStateMachine):
    def __init__(self, **kind):
        super().__init__()
        self.kind, self.cache, self.requests, self.history = kind, None, [], []

    @initialize(
        pages=st.sampled_from([60, 24, 12, 5]),
        idle=st.sampled_from([None, 10, 3, 0]),
        sequences=st.integers(1, 4),
        rows=st.sampled_from([80, 16, 37]),
    )
    def create(self, **sizes):
        self.cache = Cache(**self.kind, **sizes)

    @precondition(lambda self: len(self.requests) < MOST_REQUESTS)
    @rule(
        earlier=PICKS,
        dropped=st.sampled_from([0, 0, 1, 5, 16, 21, 70]),
        token=TOKENS,
        added=st.sampled_from([1, 7, 16, 45, 150]),
        scope=st.sampled_from([None, None, None, "salt"]),
        private=st.sampled_from([0, 0, 40, sys.maxsize]),
    )
    def arrive(self, earlier, dropped, token, added, scope, private):
        """A prompt begins as an earlier request does, whether that is running or finished."""
        prefix = pick(self.history, earlier).tokens if self.history else []
        prompt = prefix[: max(len(prefix) - dropped, 0)][:200] + [token] * added
        self.add(Request(self.cache, prompt, scope, private))

    @precondition(lambda self: 0 < len(self.requests) < MOST_REQUESTS)
    @rule(number=PICKS, token=TOKENS)
    def fork(self, number, token):
        leader = pick(self.requests, number)
        leader.table.publish(leader.tokens, leader.table.length)
        self.add(Request(self.cache, [*leader.tokens, token], leader.scope))

    @with_requests
    @rule(number=PICKS)
    def reuse_prefix(self, number):
        request = pick(self.requests, number)
        table, where = request.table, (request.tokens, len(request.tokens) - 1)
        promised = table.cached_length(*where)
        table.reuse(*where)
        assert table.length == promised

    @with_requests
    @rule(
        passes=st.sampled_from([1, 2, 5, 20]),
        chunk=st.sampled_from([80, 80, 1, 20]),
        drafts=DRAFT_LENGTHS,
        accepted=DRAFT_LENGTHS,
        token=TOKENS,
        reuses=st.booleans(),
    )
    def run_batches(self, passes, chunk, drafts, accepted, token, reuses):
        """Prefill, decode and verify, as the engine does."""
        draft = ([token] * accepted + [WRONG_TOKEN] * drafts)[:drafts]
        for _ in range(passes):
            batch, rows = {}, self.cache.rows
            for request in self.requests:
                table, length = request.table, len(request.tokens)
                if reuses:
                    table.reuse(request.tokens, length - 1)
                own = draft[: max(rows - 1, 0)] if table.length == length - 1 else []
                if rows and length < LONGEST and self.reserve(request, length + len(own)):
                    tokens = request.tokens[table.length :][: min(chunk, rows)] + own
                    batch[request], rows = (tokens, len(own)), rows - len(tokens)
            self.cache.forward(batch)
            for request, (_, verified) in batch.items():
                self.commit(request, token, min(accepted, verified))

    @with_requests
    @rule(number=PICKS, drafts=DRAFT_LENGTHS, accepted=DRAFT_LENGTHS, token=TOKENS)
    def draft_token_by_token(self, number, drafts, accepted, token):
        """A draft model's guesses pile up over several passes before any is rewound."""
        request = pick(self.requests, number)
        if len(request.tokens) < LONGEST and self.reserve(request, len(request.tokens) + drafts):
            request.compute()
            for guesses in range(1, drafts + 1):
                guess = token if guesses <= accepted else WRONG_TOKEN
                self.cache.forward({request: ([guess], guesses)})
            self.commit(request, token, min(accepted, drafts))

    @with_requests
    @rule(number=PICKS)
    def shrink(self, number):
        table = pick(self.requests, number).table
        table.shrink(table.length)

    @with_requests
    @rule(number=PICKS, how=st.sampled_from(["finished", "finished", "preempted", "failed"]))
    def release(self, number, how):
        request = pick(self.requests, number)
        if how == "failed" and self.reserve(request, len(request.tokens)):
            request.table.segment(request.tokens[request.table.length :][: self.cache.rows], 0, 0)
            request.table.release()
        if how == "finished":
            request.boundaries.end_reply()
            self.requests.remove(request)
        request.finish()

    @invariant()
    def the_pool_counts_exactly_the_referenced_pages(self):
        pool = self.cache.pool
        referenced = {page for request in self.requests for page in request.table.pages}
        assert len(referenced) == pool.size - pool.free
        assert referenced <= set(range(pool.size))
        assert pool.idle <= self.cache.max_idle

    @invariant()
    def side_pools_are_referenced_no_more_than_they_are_claimed(self):
        for side in self.cache.side_pools:
            assert len(side._ref_counts) <= side.claimed <= side.size

    def teardown(self):
        if self.cache is None or sys.exc_info()[0]:
            return
        for request in self.requests:
            request.finish()
        pool = self.cache.pool
        assert (pool.free, len(self.cache.memory.pages)) == (pool.size, pool.idle)
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))
        for side in self.cache.side_pools:
            assert side.claimed == 0
            assert not any(page in side for page in range(pool.size))
            assert [side.allocate() for _ in range(side.size)] == list(range(side.size))

    def add(self, request):
        self.requests.append(request)
        self.history.append(request)

    def reserve(self, request, length):
        fits = length <= request.table.room
        assert request.table.reserve(length) == fits
        return fits

    def commit(self, request, token, accepted):
        if request.table.length >= len(request.tokens):
            request.tokens += [token] * (accepted + 1)
            request.rewind(len(request.tokens) - 1)
        request.table.publish_full_pages(request.tokens, request.table.length)


@pytest.mark.parametrize(
    "kind",
    [{}, {"reach": 40}, {"reach": 3, "recurrent": True}, {"reach": 40, "recurrent": True}],
    ids=["full attention", "windowed", "recurrent", "both"],
)
def test_every_pass_reads_its_own_prefix_and_nothing_leaks(kind):
    run_state_machine_as_test(
        lambda: CacheMachine(**kind), settings=settings(stateful_step_count=60)
    )
