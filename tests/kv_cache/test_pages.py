"""What the prefix cache keeps and evicts, and where a hit may end."""

from hypothesis import given
from hypothesis import strategies as st

from outrider.kv_cache.boundaries import LONGEST_BLOCK, Boundaries
from tests.kv_cache.rig import LINE_END, MESSAGE_END, Cache, Request

# Runs of one token reach the lengths of blocks, and still shrink well.
RUNS = st.tuples(
    st.sampled_from([0, 1, MESSAGE_END, LINE_END]), st.sampled_from([1, 1, 9, 70, 130])
)
TEXTS = st.lists(RUNS, max_size=6).map(
    lambda runs: [each for token, length in runs for each in [0] * (length - 1) + [token]]
)


def test_a_hit_ends_at_the_very_token_and_stays_in_its_scope():
    cache = Cache()
    cache.turn(range(40), scope="ours")
    hits = [cache.cached_length([*range(n), -1], "ours") for n in (0, 5, 16, 37, 99)]
    assert hits == [0, 5, 16, 37, 40]
    assert cache.cached_length(range(40), "theirs") == cache.cached_length(range(40)) == 0


def test_a_growing_conversation_leaves_no_stale_pages():
    cache = Cache(pages=20)
    for length in range(1, 100, 3):
        cache.turn(range(length))
    assert cache.pool.idle == 7


def test_side_requests_do_not_evict_a_conversation_that_goes_on():
    cache = Cache(pages=16)
    for turn in range(1, 30):
        cache.turn(range(100))
        cache.turn([1000 + turn] * 60)
        cache.turn([2000 + turn] * 60)
        assert cache.cached_length(range(100)) == 100


def test_the_end_of_a_sequence_is_evicted_before_its_beginning():
    cache = Cache(pages=4)
    cache.turn(range(64))
    cache.turn([-1] * 20)
    assert cache.cached_length(range(64)) == 32


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 300), TEXTS), min_size=2, max_size=6))
def test_a_private_prompt_is_reused_to_its_last_boundary_within_the_common_prefix(turns):
    cache, prompts, boundaries = Cache(pages=1000), [[]], []
    for earlier, dropped, added in turns:
        prefix = prompts[-1 - earlier % len(prompts)]
        prompt = [*prefix[: max(len(prefix) - dropped, 0)], *added, 1000 + len(prompts)]
        ends = [end for other, end in boundaries if prompt[:end] == other[:end]]
        assert cache.cached_length(prompt) == max(ends, default=0)
        cache.turn(prompt, private=len(prompt))
        prompts.append(prompt)
        own = Request(cache, prompt, private=len(prompt)).boundaries
        boundaries += [(prompt, end) for end in own.between(0, len(prompt))]


@given(TEXTS, st.integers(0, 600))
def test_boundaries_do_not_depend_on_how_the_sequence_grew(tokens, cut):
    def boundaries(tokens):
        return Boundaries(tokens, 0, 10**6, {MESSAGE_END}, {LINE_END})

    growing = boundaries(so_far := tokens[:cut])
    growing.between(0, cut)
    so_far += tokens[cut:]
    ends = growing.between(0, len(tokens))
    assert ends == boundaries(tokens).between(0, len(tokens))
    blocks = zip([0, *ends], [*ends, len(tokens)], strict=True)
    assert all(stop - start <= LONGEST_BLOCK for start, stop in blocks)


def test_a_block_ends_with_a_line_if_one_ends_in_time():
    tokens = [0] * 800
    for position in (100, 140, 200):
        tokens[position - 1] = LINE_END
    tokens[699] = MESSAGE_END
    boundaries = Boundaries(tokens, 800, 800, {MESSAGE_END}, {LINE_END})
    assert boundaries.between(0, 800) == [140, 396, 652, 700, 800]


def test_taking_a_hit_does_not_evict_the_rest_of_it():
    cache, tokens = Cache(idle=1), list(range(41))
    late = Request(cache, tokens)
    late.table.reserve(5)
    cache.forward({late: (tokens[:5], 0)})
    late.table.publish(tokens, 5)  # this page will go idle, when the hit's first page replaces it
    Request(cache, tokens[:32], private=32).compute()
    cache.turn(tokens[:40])
    late.table.reuse(late.tokens, 40)
    assert late.table.length == 40
    late.compute()
