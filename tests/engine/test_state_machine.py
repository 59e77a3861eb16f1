"""The real engine under any order of arrivals, steps and cancellations, in a small KV cache.

Whatever the drafters propose, every reply must equal plain decoding to the bit, and every page
must be accounted for.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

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

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.api.results import join_chunks
from outrider.sequence.request import EngineOutput, EngineRequest
from outrider.speculation.drafters.draft_model import ModelDrafter
from outrider.speculation.drafters.lookup import LookupDrafter
from tests.support.modern.cases import MODERN_CASES
from tests.support.running import (
    FREE_ROWS,
    FakeDrafter,
    empty_worker,
    engine_of,
    essence,
    loaded,
    random_tokens,
)

CONTEXT = 112
GREEDY = SamplingParams(temperature=0, logprobs=1, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.9, seed=3)
PARAMS = {
    "greedy": GREEDY,
    "sampled": SAMPLED,
    "penalties": replace(SAMPLED, top_k=20, frequency_penalty=0.6, repetition_penalty=1.3),
    "stop ids": replace(SAMPLED, stop_token_ids=list(range(100, 125))),
    "opted out": replace(SAMPLED, speculation="off"),
}
# Prompts are beginnings of these, so they share prefixes. The second repeats itself, for lookup.
TEXTS = [tuple(random_tokens(70)), tuple(random_tokens(7, seed=1) * 10)]
# The depths at which the scripted drafter is wrong.
MISTAKES = {"right": (), "wrong": range(99), "wrong at 1": (1,), "wrong at 3": (3,)}

prompts = st.builds(lambda text, length: text[:length], st.sampled_from(TEXTS), st.integers(1, 70))
replies = {
    "params": st.sampled_from(list(PARAMS)),
    "max_tokens": st.sampled_from([24, 9, 1]),
    "choices": st.integers(1, 3),
    "mistakes": st.sampled_from(list(MISTAKES)),
}


def request_for(prompt, params, max_tokens, choices):
    params = replace(PARAMS[params], max_tokens=max_tokens)
    return EngineRequest(prompt, params, Options(choices=choices))


def replies_in(outputs, choices):
    assert all(isinstance(output, EngineOutput) for output in outputs), outputs[-1]
    return [[each.chunk for each in outputs if each.index == index] for index in range(choices)]


@dataclass
class Call:
    prompt: tuple
    expected: list
    submission: object = None
    outputs: list = field(default_factory=list)
    cancelled: bool = False


class EngineMachine(RuleBasedStateMachine):
    def __init__(self, model, plain, seen):
        super().__init__()
        self.model, self.plain, self.seen = model, plain, seen
        self.engine, self.calls, self.scripts = None, [], {}

    @initialize(
        drafters=st.sets(st.sampled_from(["scripted", "lookup", "model"]), min_size=1),
        fixed=st.booleans(),
        pages=st.sampled_from([8, 12, 40]),
        prefix_cache=st.booleans(),
        rows=st.sampled_from([64, 17, 5]),
        max_running=st.sampled_from([8, 2]),
    )
    def start(self, drafters, fixed, pages, prefix_cache, rows, max_running):
        draft, pieces = self.model.draft, self.model.tokenizer.pieces
        cramped = {"pages": pages, "idle_pages": pages * prefix_cache}
        self.draft_worker = empty_worker(draft.worker, draft.runner, cramped)
        available = {
            "scripted": FakeDrafter(self.scripted),
            "lookup": LookupDrafter(pieces, lambda text: [], reply_memory=True),
            "model": ModelDrafter("model", self.draft_worker, skims=False),
        }
        ticks = itertools.count()  # On a real clock, a failing case would not repeat.
        self.engine = engine_of(
            self.model,
            cramped | {"rows": rows},
            max_running,
            clock=lambda: next(ticks) / 1000,
            drafters=[available[name] for name in sorted(drafters)],
            drafter_costs={},
            fixed=fixed,
        )

    def scripted(self, query):
        reply, wrong = self.scripts[query.sequence.id]
        ahead = reply[query.sequence.generated :][: query.depth + query.limit]
        return [token ^ (depth in wrong) for depth, token in enumerate(ahead)][query.depth :]

    @rule(prompt=prompts, **replies)
    def add(self, prompt, mistakes, **settings):
        call = Call(prompt, self.plain(prompt, **settings))
        requests = [request_for(prompt, **settings)]
        call.submission = self.engine.make_sequences(requests, call.outputs.append)
        for sequence, reply in zip(call.submission.sequences, call.expected, strict=True):
            self.scripts[sequence.id] = reply.token_ids, MISTAKES[mistakes]
        self.engine.add(call.submission)
        self.calls.append(call)

    @precondition(lambda self: self.calls)
    @rule(which=st.integers(0, 9), kept=st.integers(1, 24), **replies)
    def add_a_next_turn(self, which, kept, **settings):
        earlier = self.calls[which % len(self.calls)]
        prompt = (*earlier.prompt, *earlier.expected[-1].token_ids[:kept], 5)
        self.add(prompt[: CONTEXT - 24], **settings)

    @precondition(lambda self: self.calls)
    @rule(which=st.integers(0, 9))
    def cancel(self, which):
        call = self.calls[which % len(self.calls)]
        call.submission.cancel()
        call.cancelled = True

    @precondition(lambda self: self.calls)
    @rule(count=st.integers(1, 12))
    def step(self, count):
        for _ in range(count):
            self.engine.step()
            self.held_pages_belong_to_sequences()

    @invariant()
    def replies_so_far_begin_the_plain_ones(self):
        for call in self.calls:
            chunks = replies_in(call.outputs, len(call.expected))
            for own, expected in zip(chunks, call.expected, strict=True):
                ids = tuple(token for chunk in own for token in chunk.token_ids)
                logprobs = tuple(entry for chunk in own for entry in chunk.logprobs)
                assert ids == expected.token_ids[: len(ids)]
                assert logprobs == expected.logprobs[: len(ids)]

    def held_pages_belong_to_sequences(self):
        scheduler, pool = self.engine.scheduler, self.engine.worker.pages
        alive = (*scheduler.running, *scheduler.waiting)
        assert (
            len({page for each in alive for page in each.page_table.pages}) == pool.size - pool.free
        )

    def teardown(self):
        if not self.calls:
            return
        for _ in range(3000):
            if not self.engine.scheduler.idle:
                self.step(1)
        assert self.engine.scheduler.idle
        self.replies_so_far_begin_the_plain_ones()
        for call in (call for call in self.calls if not call.cancelled):
            whole = map(join_chunks, replies_in(call.outputs, len(call.expected)))
            assert list(map(essence, whole)) == list(map(essence, call.expected))
        for pool in (self.engine.worker.pages, self.draft_worker.pages):
            assert (pool.free, pool.usage) == (pool.size, 0)

        stats = self.engine.stats()
        assert not stats.speculation.drafter_failures
        self.seen.update(preemptions=stats.preemptions, cache_hits=stats.cached_tokens)
        for name, count in stats.speculation.by_drafter.items():
            self.seen[f"accepted from {name}"] += count.accepted
            self.seen["rejected"] += count.drafted - count.accepted


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3.5"])
def test_fast_equals_plain_and_no_page_leaks(family, target, draft, tmp_path):
    if family != "llama":  # One has sliding windows, and the other recurrent layers.
        target = draft = MODERN_CASES[family].write(tmp_path)
    common, seen = {"max_model_len": CONTEXT, "threads": 1}, Counter()
    fast = {"draft": str(draft), "max_draft_tokens": 6, "controls": FREE_ROWS}
    with (
        loaded(target, speculation="off", **common) as plain_model,
        loaded(target, kv_cache_tokens=1024, **fast, **common) as model,
    ):

        @cache
        def plain(prompt, **settings):
            engine, outputs = engine_of(plain_model), []
            engine.add(engine.make_sequences([request_for(prompt, **settings)], outputs.append))
            while not engine.scheduler.idle:
                engine.step()
            return list(map(join_chunks, replies_in(outputs, settings["choices"])))

        run_state_machine_as_test(
            lambda: EngineMachine(model, plain, seen),
            settings=settings(max_examples=settings().max_examples // 2, stateful_step_count=12),
        )
    accepted = {f"accepted from {name}" for name in ("fake", "lookup", "model")}
    assert set(+seen) == {"preemptions", "cache_hits", "rejected", *accepted}
