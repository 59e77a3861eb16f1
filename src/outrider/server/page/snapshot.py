"""One engine's load and totals, for the web UI. It holds numbers, and no text of any request."""

from outrider.api.config import PAGE_TOKENS
from outrider.server.dialects.base import Json
from outrider.server.metrics import DecodeTotals, by_position, verified_and_accepted
from outrider.service.service import Service

_CURVE_ROWS = 64


def snapshot(service: Service, decoding: DecodeTotals) -> Json:
    """Describe the engine. The web UI adds up the `load` and `totals` of several."""
    stats, model, speculation = service.stats(), service.model, service.model.speculation
    verified_at, accepted_at = by_position(stats, speculation.max_draft_tokens)
    verified_by, accepted_by = verified_and_accepted(stats.speculation.by_drafter)
    # Without a drafter, no forward pass is ever timed.
    rows = range(1, _CURVE_ROWS + 1) if speculation.drafters else ()
    return {
        "counting_since": decoding.started_at,
        "summary": service.summary(),
        "draft_note": model.draft_note,
        "pass_seconds": [speculation.target_costs.of_rows(count) for count in rows],
        "load": {
            "running": len(stats.running),
            "waiting": stats.waiting,
            "places": model.config.max_running_requests,
            "pool_tokens": stats.total_pages * PAGE_TOKENS,
            "held_tokens": round(stats.kv_cache_usage * stats.total_pages) * PAGE_TOKENS,
            "idle_tokens": stats.idle_pages * PAGE_TOKENS,
        },
        "totals": {
            "generated_tokens": stats.generated_tokens,
            "prompt_tokens": stats.prompt_tokens,
            "cached_tokens": stats.cached_tokens,
            "verified_at": verified_at,
            "accepted_at": accepted_at,
            "verified_by": verified_by,
            "accepted_by": accepted_by,
            "stood_down": dict(stats.speculation.stood_down),
            "steps_by_rows": dict(decoding.by_rows),
            "step_replies": decoding.sequences,
            "kept": decoding.accepted,
            "seconds": decoding.seconds,
            "draft_seconds": decoding.draft_seconds,
            "verify_seconds": decoding.verify_seconds,
            "plain_seconds": decoding.plain_seconds,
        },
    }
