"""Standing down is nearly free and never for good."""

import logging
from dataclasses import replace

import pytest

from tests.replay.rig import TOKEN_SECONDS, Rig, flat, joined, linear, roofline, traces

SEEDS = pytest.mark.parametrize("seed", range(4))
LONG_CHAT = joined(traces("chat") * 4)
DOCUMENT = [token for trace in traces("grounded") for token in trace.prompt]


def steps_until(rig, reply, tokens_per_step, window):
    """Run until `window` steps make that many tokens each. Gives the steps and seconds before."""
    first, started = len(reply.steps), rig.now

    def recovered():
        recent = [tokens for _, tokens in reply.steps[first:][-window:]]
        return len(recent) == window and sum(recent) >= tokens_per_step * window

    rig.run(until=recovered)
    assert recovered()
    return len(reply.steps) - first - window, max(reply.steps[-window - 1][0] - started, 0)


def run_to(rig, reply, generated):
    rig.run(until=lambda: reply.sequence.generated >= generated)


def probe_seconds(rig):
    """The draft model's time in its last probe, which begins by catching up."""
    start = max(i for i, (_, rows) in enumerate(rig.draft.passes) if rows > 8)
    return sum(rig.draft_seconds(rows) for _, rows in rig.draft.passes[start:])


@SEEDS
def test_lookup_recovers_when_the_text_begins_to_repeat(seed):
    change = 400 + 37 * seed
    text = replace(LONG_CHAT, prompt=DOCUMENT, reply=LONG_CHAT.reply[:change] + DOCUMENT[40:])
    rig = Rig(roofline, seed=seed)
    run_to(rig, reply := rig.add(text), change)
    steps, _ = steps_until(rig, reply, tokens_per_step=6, window=5)
    print(f"{steps} steps")
    assert steps <= 50


@SEEDS
@pytest.mark.parametrize("source", ["a copy", "an edit"])
def test_lookup_recovers_when_rows_turn_cheap(seed, source):
    text = replace(LONG_CHAT, prompt=DOCUMENT, reply=DOCUMENT)
    if source == "an edit":
        edited = [token + (i % 23 == 0) for i, token in enumerate(DOCUMENT)]
        text = replace(text, reply=edited)
    # A perfect copy breaks even on linear costs, so its drafts are made costlier still.
    surcharge = 1.2 if source == "a copy" else 1
    rig = Rig(lambda rows: linear(rows) * (surcharge if rows > 1 else 1), seed=seed)
    run_to(rig, reply := rig.add(text), 300 + 37 * seed)
    assert sum(tokens for _, tokens in reply.steps[-50:]) < 2 * 50
    rig.cost = flat
    steps, _ = steps_until(rig, reply, tokens_per_step=6, window=5)
    print(f"{steps} steps")
    assert steps <= 50


@SEEDS
@pytest.mark.parametrize("draft_share", [None, 0.09])
def test_speculation_backs_off_when_rows_turn_costly(seed, draft_share):
    rig = Rig(flat, draft_share, seed=seed, noise=0.02)
    run_to(rig, reply := rig.add(LONG_CHAT), 200 + 37 * seed)
    rig.cost, change = linear, len(reply.steps)
    rig.run(until=lambda: len(reply.steps) == change + 50)
    started, generated = rig.quiet_now, reply.sequence.generated
    run_to(rig, reply, generated + 1000)
    speed = (reply.sequence.generated - generated) * TOKEN_SECONDS / (rig.quiet_now - started)
    print(f"{speed:.3f} of plain afterwards")
    assert speed > 0.97


@SEEDS
@pytest.mark.parametrize("factor", [0.5, 2])
def test_the_plan_holds_when_the_whole_machine_changes_speed(seed, factor):
    rig = Rig(roofline, draft_share=0.09, seed=seed)
    run_to(rig, reply := rig.add(LONG_CHAT), 300)
    rig.cost = lambda rows: factor * roofline(rows)
    started, generated = rig.now, reply.sequence.generated
    run_to(rig, reply, 600)
    assert (reply.sequence.generated - generated) * rig.cost(1) / (rig.now - started) > 1.5


@pytest.mark.parametrize(("seed", "cost"), list(enumerate([flat, roofline] * 2)))
@pytest.mark.parametrize("change", ["text", "its own cost", "the cost of rows"])
def test_a_model_recovers_within_two_hundred_probes(seed, cost, change):
    at = {"text": 1500, "its own cost": 1500, "the cost of rows": 1800}[change] + 211 * seed
    rig = Rig(
        linear if change == "the cost of rows" else cost,
        draft_share=1.0 if change == "its own cost" else 0.09,
        lookup=False,
        seed=seed,
    )
    text = joined([LONG_CHAT] * 4)
    run_to(rig, reply := rig.add(text.misguessed(stop=at) if change == "text" else text), at)
    assert sum(tokens for _, tokens in reply.steps[-200:]) < 215
    probe = probe_seconds(rig) if rig.draft.passes else rig.draft_seconds(96)
    rig.cost, rig.draft_share = cost, 0.09
    _, seconds = steps_until(rig, reply, tokens_per_step=1.6, window=20)
    print(f"{seconds / probe:.0f} probes")
    assert seconds <= 200 * probe


@pytest.mark.parametrize("seed", range(4, 10))
def test_one_unlucky_probe_does_not_double_that_wait(seed):
    test_a_model_recovers_within_two_hundred_probes(seed, roofline, "text")


@SEEDS
@pytest.mark.parametrize("steps", [3, 10])
@pytest.mark.parametrize("who", ["machine", "draft"])
def test_a_stall_is_soon_forgotten_and_convicts_nobody(caplog, seed, steps, who):
    rig = Rig(roofline, draft_share=0.09, lookup=False, seed=seed)
    run_to(rig, reply := rig.add(LONG_CHAT), 200 + 37 * seed)
    if who == "machine":
        rig.cost = lambda rows: 20 * roofline(rows)
    else:
        rig.draft_share = 2
    for _ in range(steps):
        rig.engine.step()
    rig.cost, rig.draft_share = roofline, 0.09
    _, seconds = steps_until(rig, reply, tokens_per_step=1.6, window=20)
    assert seconds <= 200 * (rig.draft_seconds(96) + 4 * rig.draft_seconds(1))
    assert not caplog.messages


@pytest.mark.parametrize("noise", [0.2, 0.4])
def test_the_gain_lasts_under_heavy_noise(noise):
    rig = Rig(roofline, draft_share=0.09, noise=noise)
    rig.serve(traces("chat") * 3)
    plain, fast = (each.serve(traces("chat")) for each in (Rig(roofline, lookup=False), rig))
    assert sum(r.quiet_seconds for r in plain) / sum(r.quiet_seconds for r in fast) > 1.55


def test_a_model_is_tried_again_even_if_every_reply_is_short():
    rig, short = Rig(flat, draft_share=0.09, lookup=False), [t.cut(12) for t in traces("chat")]
    assert not rig.serve([text.misguessed() for text in short] * 3)[-1].stats.accepted_tokens
    assert all(reply.stats.accepted_tokens for reply in rig.serve(short * 3)[-5:])


def test_exploring_takes_about_one_percent_of_the_time():
    def seconds(**controls):
        rig = Rig(linear, draft_share=0.09, noise=0, **controls)
        return sum(r.seconds for r in rig.serve([t.misguessed() for t in traces("chat")] * 2))

    share = seconds() / seconds(explore_every=0) - 1
    print(f"{share:.2%}")
    assert 0.003 < share < 0.015


@pytest.mark.parametrize(
    ("draft_share", "wrong", "cost", "words"),
    [
        (0.09, True, roofline, "only 0 of its"),
        (1.5, False, roofline, "drafting a token takes 1"),
        (0.09, False, linear, "verifying 3 draft tokens takes"),
        (0.09, False, roofline, None),
    ],
)
def test_a_draft_that_does_not_pay_earns_one_line(caplog, draft_share, wrong, cost, words):
    texts = [trace.misguessed() if wrong else trace for trace in traces("chat")[:6]]
    with caplog.at_level(logging.WARNING):
        rig = Rig(cost, draft_share)
        for text in texts:
            rig.serve([text])
            assert len(caplog.messages) == bool(words)
    if words:
        assert all(part in caplog.messages[0] for part in ("model saves no time", words, "Try"))
