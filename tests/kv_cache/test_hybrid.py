"""Which window pages and state checkpoints the prefix cache keeps, and which it frees."""

from functools import partial

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from outrider import EngineError
from outrider.kv_cache.hybrid_sizes import MARGIN
from tests.kv_cache.rig import Cache, Request

pytestmark = pytest.mark.parametrize(
    "new_cache",
    [partial(Cache, reach=40), partial(Cache, reach=3, recurrent=True)],
    ids=["windowed", "recurrent"],
)
CHUNKS = st.sampled_from([16, 37, 64, 256])


def words(first, count):
    return list(range(first, first + count))


def test_a_long_sequence_holds_no_more_than_a_short_one(new_cache):
    request, in_use = Request(cache := new_cache(), words(0, 5)), []
    for _ in range(400):
        request.compute()
        request.tokens.append(7)
        pages = request.table.pages
        in_use.append([sum(page in each for page in pages) for each in cache.side_pools])
    assert max(in_use[-16:]) == max(in_use[80:96])


@given(length=st.integers(20, 220), dropped=st.integers(0, MARGIN), rows=CHUNKS)
@example(length=192, dropped=MARGIN, rows=64)
def test_a_turn_that_drops_the_reasoning_resumes_where_it_differs(new_cache, length, dropped, rows):
    cache, prompt = new_cache(rows=rows), words(0, length)
    cache.turn(prompt, words(1000, 120))
    assert cache.turn(prompt[: length - dropped] + words(2000, 30)) == 30


@given(length=st.integers(80, 120), dropped=st.integers(1, MARGIN))
def test_a_turn_that_keeps_the_reply_resumes_near_its_end(new_cache, length, dropped):
    cache, prompt, reply = new_cache(), words(0, 40), words(1000, length)
    cache.turn(prompt, reply)
    assert cache.turn(prompt + reply[:-dropped] + words(2000, 30)) == 30


@given(length=st.integers(150, 520), rows=CHUNKS)
def test_state_is_kept_where_two_prompts_have_diverged(new_cache, length, rows):
    cache, system = new_cache(rows=rows), words(0, length)
    computed = [cache.turn(system + words(1000 * user, 150), [1, 2]) for user in (1, 2, 3, 4)]
    assert computed == [length + 150, length + 150, 150, 150]


def test_side_requests_leave_a_chat_in_a_small_cache(new_cache):
    cache, prompt = new_cache(sequences=5, idle=100), words(0, 300)
    cache.turn(prompt, words(1000, 50))
    for side in (2, 3, 4):
        cache.turn(words(1000 * side, 120), words(1000, 40))
    assert cache.turn(prompt + words(9000, 30)) == 30


def test_usage_is_that_of_the_pool_that_runs_out_first(new_cache):
    cache = new_cache(sequences=2)
    assert Request(cache, [0]).table.reserve(320)
    assert cache.pool.usage == 0.5


def test_a_rollback_that_cannot_be_done_is_an_error(new_cache):
    request = Request(cache := new_cache(), words(0, 192))
    request.table.reserve(192)
    for start in range(0, 192, 64):
        cache.forward({request: (words(start, 64), 0)})
    request.rewind(180)
    with pytest.raises(EngineError, match="cannot go back from 180 tokens to 100"):
        request.rewind(100)


def test_a_hit_with_no_page_to_copy_into_leaves_a_sequence_that_can_run(new_cache):
    cache, tokens = new_cache(pages=6), words(0, 91)
    (first := Request(cache, tokens[:90])).compute()
    first.table.publish(first.tokens, 90)
    second = Request(cache, tokens)
    second.table.reuse(tokens, 90)
    assert second.table.length == 80
    first.finish()
    second.compute()
