"""An engine's planner and load at one moment. It holds numbers, and no text of any request."""

from outrider.api.config import PAGE_TOKENS
from outrider.server.dialects.base import Json
from outrider.server.tally import Tally
from outrider.service.service import Service

_CURVE_ROWS = 64


def snapshot(service: Service, tally: Tally) -> Json:
    """Several engines' `load` and `totals` add up. Counters are copied, since they go on."""
    engine, model, decoding = service.loop.engine, service.model, tally.decoding
    pages, costs = engine.worker.pages, model.speculation.target_costs
    # Without a drafter, nothing is ever timed.
    rows = range(1, _CURVE_ROWS + 1) if model.speculation.drafters else ()
    return {
        "counting_since": tally.started_at,
        "summary": service.summary(),
        "draft_note": model.draft_note,
        "pass_seconds": [costs.of_rows(count) for count in rows],
        "load": {
            "running": len(engine.scheduler.running),
            "waiting": engine.scheduler.count_waiting(),
            "places": model.config.max_running_requests,
            "pool_tokens": pages.size * PAGE_TOKENS,
            "held_tokens": round(pages.held_share * pages.size) * PAGE_TOKENS,
            "idle_tokens": pages.idle * PAGE_TOKENS,
        },
        "totals": {
            "generated_tokens": engine.generated_tokens,
            "prompt_tokens": engine.prompt_tokens,
            "cached_tokens": engine.cached_tokens,
            "verified_at": dict(tally.verified_at),
            "accepted_at": dict(tally.accepted_at),
            "verified_by": dict(tally.verified_by),
            "accepted_by": dict(tally.accepted_by),
            "stood_down": dict(tally.stood_down),
            "steps_by_rows": dict(decoding.by_rows),
            "step_replies": decoding.replies,
            "kept": decoding.kept,
            "seconds": decoding.seconds,
            "draft_seconds": decoding.draft_seconds,
            "verify_seconds": decoding.verify_seconds,
            "plain_seconds": decoding.plain_seconds,
        },
    }
