"""A reply that ends in the middle of an accepted run ends exactly as in plain decoding."""

from dataclasses import replace

import pytest

from outrider import SamplingParams
from tests.support.checkpoints import END_TOKEN
from tests.support.running import (
    FakeDrafter,
    HedgingDrafter,
    ScriptedDrafter,
    essence,
    loaded,
    random_tokens,
    service_of,
    serving,
)

PROMPT = random_tokens(12)
LETTERS = dict.fromkeys(range(260, 300), 20.0)  # tokens of whole ASCII text
ENDLESS = SamplingParams(max_tokens=40, seed=3, logprobs=0, logit_bias=LETTERS)


@pytest.fixture(scope="module")
def endless(target):
    with serving(target, speculation="off") as service:
        return service.complete([PROMPT], ENDLESS)[0]


@pytest.fixture(scope="module")
def model(target):
    with loaded(target, speculation="fixed", max_draft_tokens=8) as model:
        yield model


@pytest.fixture(params=["right", "wrong", "wrong at 2", "second choices"])
def run(request, model, endless):
    wrong = {"right": lambda i: False, "wrong": lambda i: True, "wrong at 2": lambda i: i == 2}
    if request.param in wrong:
        drafter, planning = ScriptedDrafter([PROMPT], [endless], wrong[request.param]), {}
    else:
        drafter, planning = HedgingDrafter([PROMPT], [endless], bool), HedgingDrafter.PLANNED

    def run(capacity=(), **changes):
        params = replace(ENDLESS, **changes)
        with service_of(model, capacity, drafters=[drafter], **planning) as service:
            [fast] = service.complete([PROMPT], params)
            [plain] = service.complete([PROMPT], replace(params, speculation="off"))
        assert essence(fast) == essence(plain)
        assert len(fast.logprobs) == len(fast.token_ids) == fast.stats.completion_tokens
        assert fast.stats.accepted_tokens < fast.stats.completion_tokens
        assert plain.stats.drafted_tokens == 0
        return fast

    return run


def text_of(entries):
    return "".join(entry.token for entry in entries)


def first_seen_after(completion, start):
    tokens = completion.token_ids
    return next(i for i in range(start, len(tokens)) if tokens[i] not in tokens[:i])


def test_any_token_after_a_second_choice_can_end_the_reply(model, endless):
    drafters = [HedgingDrafter([PROMPT], [endless], lambda position: True)]
    with service_of(model, drafters=drafters, **HedgingDrafter.PLANNED) as service:
        for at in {first_seen_after(endless, start) for start in range(3, 12)}:
            params = replace(ENDLESS, stop_token_ids=[endless.token_ids[at]])
            [reply] = service.complete([PROMPT], params)
            assert (reply.token_ids, reply.finish_reason) == (endless.token_ids[: at + 1], "stop")
            stats = reply.stats.speculation
            assert 0 < stats.by_position[0].accepted <= stats.by_position[0].drafted <= stats.steps


def test_max_tokens(run, endless):
    for limit in (1, 2, 5, 13):
        reply = run(max_tokens=limit)
        assert (reply.token_ids, reply.finish_reason) == (endless.token_ids[:limit], "length")


def test_the_last_position_of_the_context_is_used(run, endless):
    reply = run({"positions": len(PROMPT) + 5}, max_tokens=None)
    assert (reply.token_ids, reply.finish_reason) == (endless.token_ids[:5], "length")


def test_a_stop_id_ends_the_reply_and_is_not_in_its_text(run, endless):
    at = first_seen_after(endless, 4)
    reply = run(stop_token_ids=[endless.token_ids[at]])
    assert (reply.token_ids, reply.finish_reason) == (endless.token_ids[: at + 1], "stop")
    assert reply.text == text_of(endless.logprobs[:at])


def test_a_stop_counts_at_the_limit_but_not_beyond(run, endless):
    at = first_seen_after(endless, 4)
    stop = [endless.token_ids[at]]
    assert run(stop_token_ids=stop, max_tokens=at + 1).finish_reason == "stop"
    assert run(stop_token_ids=stop, max_tokens=at).finish_reason == "length"


def test_a_stop_string_across_tokens(run, endless):
    start = len(text_of(endless.logprobs[:5])) - 1
    stop = endless.text[start : start + 8]
    reply = run(stop=["never", stop])
    assert (reply.text, reply.finish_reason) == (endless.text[: endless.text.index(stop)], "stop")


def test_text_held_for_a_stop_string_is_flushed_at_the_limit(run, endless):
    assert run(stop=endless.text[-4:] + "never").text == endless.text


def test_a_rejected_end_token_ends_nothing(target, endless):
    drafter = FakeDrafter(lambda query: [END_TOKEN])
    with serving(target, [drafter], speculation="fixed") as service:
        [reply] = service.complete([PROMPT], ENDLESS)
    assert essence(reply) == essence(endless)
    assert reply.stats.drafted_tokens > 0


@pytest.mark.parametrize(
    ("changes", "length", "reason"),
    [({}, 1, "stop"), ({"min_tokens": 6}, 7, "stop"), ({"ignore_eos": True}, 12, "length")],
)
def test_the_end_token_inside_a_run(target, changes, length, reason):
    params = SamplingParams(max_tokens=12, temperature=0, logit_bias={END_TOKEN: 100}, **changes)
    with serving(target, draft=str(target), speculation="fixed") as service:
        [reply] = service.complete([PROMPT], params)
    assert (len(reply.token_ids), reply.finish_reason) == (length, reason)
