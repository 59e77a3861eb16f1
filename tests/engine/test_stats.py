"""The figures that the engine gives to metrics and the status page."""

from outrider import SamplingParams
from outrider.api.options import Options
from outrider.sequence.request import EngineRequest
from tests.support.running import engine_of, loaded, random_tokens


def test_stats_follow_a_request_with_three_choices(target, draft):
    params = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
    request, outputs = EngineRequest(random_tokens(40), params, Options(choices=3)), []
    with loaded(target, draft=str(draft), speculation="fixed") as model:
        engine = engine_of(model, max_running=2)
        engine.add(engine.make_sequences([request], outputs.append))
        queued = engine.stats()
        engine.step()
        engine.step()
        during = engine.stats()
        while not engine.scheduler.idle:
            engine.step()
        after = engine.stats()

    assert (queued.running, queued.waiting, queued.generated_tokens) == ((), 3, 0)
    assert [each.generated + each.remaining for each in during.running] == [20, 20]
    assert (during.waiting, after.waiting) == (1, 0)
    assert during.kv_cache_usage > after.kv_cache_usage == 0
    assert (after.prompt_tokens, after.generated_tokens) == (40, 60)
    replies = [output.ending.stats for output in outputs if output.ending]
    accepted = sum(reply.accepted_tokens for reply in replies)
    assert sum(count.accepted for count in after.speculation.by_position) == accepted > 0
    assert sum(count.accepted for count in after.speculation.by_drafter.values()) == accepted
