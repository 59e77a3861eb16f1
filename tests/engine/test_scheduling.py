"""The engine, stepped by hand."""

from itertools import count

import pytest

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.backends.cpu.backend import CpuPlatform
from outrider.backends.interface import StepRows
from outrider.backends.step import MAX_OUTPUTS
from outrider.sequence.sequence import EngineRequest
from tests.support.running import FakeDrafter, engine_of, loaded, random_tokens, rows_counted

PARAMS = SamplingParams(temperature=0, ignore_eos=True, logit_bias={0: -100})


class AlwaysWrong(FakeDrafter):
    def __init__(self):
        super().__init__(self._zeros)
        self.proposed = 0

    def _zeros(self, query):
        self.proposed += query.limit
        return [0] * query.limit


def new_call():
    return lambda update: None


def run(engine, steps):
    for _ in range(steps):
        engine.step()


@pytest.fixture(scope="module")
def start(target):
    """Gives an engine, and a function that adds a sequence with a prompt of some length.

    Sequences that are given the same `call` share a listener, as those of one API call do.
    """
    with loaded(target, speculation="fixed") as model:

        def start(*drafters, pages=500, max_running=64, draft_tokens=15):
            speculation = {"drafters": drafters, "max_draft_tokens": draft_tokens}
            engine, seeds = engine_of(model, {"pages": pages}, max_running, **speculation), count()

            def add(length, call=None, seed=None):
                prompt = random_tokens(length, seed=next(seeds) if seed is None else seed)
                submission = engine.make_sequences(
                    [EngineRequest(prompt, PARAMS)], call or new_call()
                )
                engine.add(submission)
                return submission.sequences[0]

            return engine, add

        yield start


@pytest.mark.parametrize(
    ("asked", "alone", "beside"), [(None, 400, 100), (480, 480, 100), (200, 200, 100), (8, 8, 7)]
)
def test_steps_have_the_hardwares_size_or_the_users(target, monkeypatch, asked, alone, beside):
    monkeypatch.setattr(CpuPlatform, "step_rows", lambda _: StepRows(400, 100))
    with loaded(target, speculation="off", max_step_rows=asked) as model:
        engine = engine_of(model)
        with rows_counted(engine.worker) as rows:
            for seed, length in enumerate((alone, 300)):
                request = EngineRequest(random_tokens(length, seed), PARAMS)
                engine.add(engine.make_sequences([request], new_call()))
                engine.step()
    assert rows == [alone, 1 + beside]


def test_neither_drafts_nor_a_prompts_logprobs_fill_a_large_step_with_logits(target, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "step_rows", lambda _: StepRows(2048, 1024))
    with loaded(target, speculation="fixed", max_draft_tokens=15) as model:
        engine, outputs = engine_of(model, drafters=[AlwaysWrong()]), []
        execute = model.runner.execute_model

        def counting(step):
            outputs.append(sum(segment.outputs for segment in step.segments))
            return execute(step)

        monkeypatch.setattr(model.runner, "execute_model", counting)
        for requests, length, options in ((40, 2, Options()), (3, 300, Options(prompt_logprobs=1))):
            for seed in range(requests):
                request = EngineRequest(random_tokens(length, seed), PARAMS, options)
                engine.add(engine.make_sequences([request], new_call()))
            engine.step()
            engine.step()
    assert outputs == [40, MAX_OUTPUTS, MAX_OUTPUTS, MAX_OUTPUTS]


def test_a_newcomer_prefills_in_small_chunks_while_others_go_on(start):
    engine, add = start()
    first = add(300)
    engine.step()
    assert first.page_table.length == 256
    engine.step()
    second = add(300)
    engine.step()
    assert (first.generated, second.page_table.length) == (2, 64)


def test_the_batch_is_bounded_and_cancelled_requests_lose_their_place(start):
    engine, add = start(max_running=2)
    call = new_call()
    sequences = [add(5, call) for _ in range(4)]
    engine.step()
    assert [sequence.generated for sequence in sequences] == [1, 1, 0, 0]
    sequences[0].cancelled = sequences[2].cancelled = True
    engine.step()
    assert [sequence.generated for sequence in sequences] == [1, 2, 0, 1]


def test_preemption_is_the_last_resort_and_keeps_the_order(start):
    engine, add = start(AlwaysWrong(), pages=6, draft_tokens=64)
    sequences = [add(10), add(10), add(90)]
    while not engine.scheduler.preemptions:
        engine.step()
    assert len(sequences[1].tokens) == 3 * 16 + 1
    assert list(engine.scheduler.waiting) == sequences[1:]


def test_little_more_is_drafted_than_a_step_can_verify(start):
    engine, add = start(drafter := AlwaysWrong())
    for _ in range(60):
        add(2)
    engine.step()
    engine.step()
    assert 256 - 60 <= drafter.proposed < 256


def test_a_call_with_many_replies_leaves_a_place_for_a_newcomer(start):
    engine, add = start(max_running=4)
    call = new_call()
    many = [add(5, call) for _ in range(20)]
    run(engine, 3)
    small = add(5)
    run(engine, 8)
    assert small.generated == 8
    assert sum(sequence.generated for sequence in many[:4]) == 3 * 4 + 8 * 3
    assert min(sequence.generated for sequence in many[:4]) > 3


def test_more_calls_than_places_take_turns(start):
    engine, add = start(max_running=2)
    sequences = [add(5) for _ in range(5)]
    run(engine, 5)
    before = [sequence.generated for sequence in sequences]
    run(engine, 10)
    assert [sequence.generated for sequence in sequences] == [count + 4 for count in before]
    assert (len(engine.scheduler.running), engine.scheduler.count_waiting()) == (2, 3)
    newcomer = add(5)
    engine.step()
    assert newcomer.generated == 1


@pytest.mark.parametrize("steps_before", [1, 2])
def test_a_short_prompt_passes_long_ones(start, steps_before):
    engine, add = start()
    for _ in range(4):
        add(450)
    run(engine, steps_before)
    short = add(20)
    engine.step()
    assert short.generated == 1


def test_a_long_prompt_advances_among_ever_new_short_ones(start):
    engine, add = start()
    long = add(450)
    for _ in range(6):
        short = add(300)
        engine.step()
        short.cancelled = True
    assert long.generated


def test_calls_with_the_same_prompt_compute_it_once(start):
    engine, add = start()
    sequences = [add(450, seed=1) for _ in range(4)]
    with rows_counted(engine.worker) as rows:
        while not all(sequence.generated for sequence in sequences):
            engine.step()
    assert sum(rows) < 2 * 450


@pytest.mark.parametrize("replies", [1, 4])
def test_a_call_that_fills_the_pool_gives_way_to_a_small_one(start, replies):
    engine, add = start(pages=24)
    call = new_call()
    large = [add(256 // replies, call) for _ in range(replies)]
    while engine.worker.pages.free:
        engine.step()
    small = add(5)
    engine.step()
    assert (small.generated, engine.scheduler.waiting) == (1, large[-1:])


def test_a_small_request_passes_one_that_waits_for_pages(start):
    engine, add = start(pages=24)
    _, blocked, behind, small = add(200), add(200), add(120), add(5)
    run(engine, 2)
    assert small.generated
    assert engine.scheduler.waiting == [blocked, behind]
