from collections import Counter

from outrider.cluster.routing import BLOCK_TOKENS, Destination, blocks_of, choose
from outrider.kv_cache.boundaries import Boundaries
from tests.support.running import random_tokens


def send(replicas, tokens, reply=(), salt=None):
    blocks = blocks_of(tokens, salt)
    chosen = choose(replicas, blocks)
    chosen.take(blocks)
    chosen.remember(blocks_of([*tokens, *reply], salt))
    return chosen


def replicas_of(count, cache_tokens=100_000):
    return [Destination(cache_tokens) for _ in range(count)]


def test_conversations_stay_put_and_a_shared_system_prompt_spreads():
    replicas, system = replicas_of(10), random_tokens(500)
    texts, homes = [[*system] for _ in range(200)], {}
    for turn in range(4):
        for number, text in enumerate(texts):
            text += random_tokens(8, seed=(1, number, turn))
            chosen = send(replicas, text, reply := random_tokens(30, seed=(2, number, turn)))
            assert homes.setdefault(number, chosen) is chosen
            text += reply
    counts = Counter(homes.values())
    assert len(counts) == 10
    assert max(counts.values()) - min(counts.values()) <= 1


def test_a_small_burst_with_a_very_long_opening_is_spread():
    replicas, system = replicas_of(4), random_tokens(8000)
    for number in range(32):
        send(replicas, system + random_tokens(40, seed=number + 1)).load += 1
    assert [replica.load for replica in replicas] == [8] * 4


def test_a_burst_with_one_long_opening_is_levelled():
    replicas, system = replicas_of(4), random_tokens(4000)
    for number in range(100):
        send(replicas, system + random_tokens(40, seed=number + 1)).load += 1
    assert [replica.load for replica in replicas] == [25] * 4


def test_a_longer_conversation_puts_up_with_a_longer_queue():
    replicas = replicas_of(2)
    short, long = random_tokens(50), random_tokens(4000, seed=1)
    home = send(replicas[:1], short)
    send(replicas[:1], long)
    home.load = 10
    assert send(replicas, [*long, 5]) is home
    assert send(replicas, [*short, 5]) is not home


def test_only_the_same_salt_and_the_same_beginning_match():
    [replica], text = replicas_of(1), random_tokens(4 * BLOCK_TOKENS + 3)
    send([replica], text, salt="a")
    assert replica.match(blocks_of(text, "a")) == 4
    assert replica.match(blocks_of(text, "b")) == 0
    assert replica.match(blocks_of([1, *text[1:]], "a")) == 0


def test_the_oldest_text_is_forgotten_from_its_end():
    [replica] = replicas_of(1, cache_tokens=6 * BLOCK_TOKENS)
    old, new = (random_tokens(4 * BLOCK_TOKENS, seed) for seed in (1, 2))
    send([replica], old)
    send([replica], new)
    assert [replica.match(blocks_of(text, None)) for text in (old, new)] == [2, 4]


def test_replicas_without_a_cache_take_turns():
    replicas, text = replicas_of(3, cache_tokens=0), random_tokens(100)
    assert [send(replicas, text) for _ in range(6)] == replicas * 2


def test_a_private_text_matches_only_up_to_its_boundaries():
    def blocks(tokens):
        return blocks_of(tokens, None, Boundaries(tokens, 0, len(tokens) + 1, message_ends={0}))

    system, message = [*range(1, 40), 0], [*range(100, 160), 0]
    replica = Destination(10_000)
    replica.remember(blocks([*system, *message]))
    guesses = [*message[:-2], 7, 0], message
    assert [replica.match(blocks([*system, *guess])) for guess in guesses] == [2, 6]
