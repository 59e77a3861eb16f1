"""Adds up the token counts and timings of all the replies of one request."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from outrider.api.results import DraftCount, SpeculationStats
from outrider.engine.request import Ending

_NO_DRAFTS = DraftCount(0, 0)


class Totals:
    """Counts each prompt once, and every reply. `endings` has each prompt's `choices` in a row."""

    def __init__(self, endings: Sequence[Ending], choices: int = 1) -> None:
        self._stats = [ending.stats for ending in endings]
        self.prompt_tokens = sum(stats.prompt_tokens for stats in self._stats[::choices])
        self.cached_tokens = sum(stats.cached_tokens for stats in self._stats[::choices])
        self.completion_tokens = sum(stats.completion_tokens for stats in self._stats)
        self.reasoning_tokens = sum(ending.reasoning_tokens for ending in endings)
        self.speculation = _merged([stats.speculation for stats in self._stats])

    def drafts_of(self, drafter: str) -> DraftCount:
        return self.speculation.by_drafter.get(drafter, _NO_DRAFTS)

    def report(self) -> dict[str, Any]:
        """Return llama.cpp's `timings` and our `speculation`, which every dialect sends."""
        return {"timings": self._timings(), "speculation": asdict(self.speculation)}

    def _timings(self) -> dict[str, Any]:
        computed = self.prompt_tokens - self.cached_tokens
        prefill = max(stats.prefill_seconds for stats in self._stats)
        decode = max(stats.decode_seconds for stats in self._stats)
        later_tokens = sum(max(stats.completion_tokens - 1, 0) for stats in self._stats)
        rate = later_tokens / decode if decode else 0.0
        return {
            "cache_n": self.cached_tokens,
            "prompt_n": computed,
            "prompt_ms": 1000 * prefill,
            "prompt_per_token_ms": 1000 * prefill / computed,
            "prompt_per_second": computed / prefill,
            "predicted_n": self.completion_tokens,
            "predicted_ms": 1000 * decode,
            "predicted_per_token_ms": 1000 / rate if rate else 0.0,
            "predicted_per_second": rate,
            "draft_n": sum(stats.drafted_tokens for stats in self._stats),
            "draft_n_accepted": sum(stats.accepted_tokens for stats in self._stats),
        }


def _merged(replies: Sequence[SpeculationStats]) -> SpeculationStats:
    """Add up the counts. Replies share their steps, so the seconds are the longest reply's."""
    steps = sum(each.steps for each in replies)
    if len(replies) == 1 or not steps:
        return replies[0]
    drafters = dict.fromkeys(name for each in replies for name in each.by_drafter)
    positions = zip_longest(*(each.by_position for each in replies), fillvalue=_NO_DRAFTS)
    return SpeculationStats(
        steps=steps,
        tokens_per_step=sum(each.tokens_per_step * each.steps for each in replies) / steps,
        estimated_gain=sum(each.estimated_gain * each.steps for each in replies) / steps,
        draft_seconds=max(each.draft_seconds for each in replies),
        verify_seconds=max(each.verify_seconds for each in replies),
        by_drafter={
            name: _added([each.by_drafter.get(name, _NO_DRAFTS) for each in replies])
            for name in drafters
        },
        by_position=tuple(map(_added, positions)),
        stood_down=_counted(Counter(each.stood_down) for each in replies),
        drafter_failures=_counted(Counter(each.drafter_failures) for each in replies),
    )


def _added(counts: Sequence[DraftCount]) -> DraftCount:
    return DraftCount(sum(c.drafted for c in counts), sum(c.accepted for c in counts))


def _counted(counters: Iterable[Counter[str]]) -> dict[str, int]:
    return dict(sum(counters, Counter()).most_common())
