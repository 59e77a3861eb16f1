"""One HTTP request while it runs: its outputs, streamed or joined, and their totals."""

import contextlib
import statistics
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Sequence
from dataclasses import asdict, replace
from itertools import groupby, zip_longest
from typing import Any

from outrider.api.results import DraftCount, SpeculationStats
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import OutputProcessor, RequestOutput, join_outputs
from outrider.frontend.requests import GenerateRequest
from outrider.sequence.request import Ending, EngineOutput, EngineRequest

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
        computed = self.prompt_tokens - self.cached_tokens
        prefill = max(stats.prefill_seconds for stats in self._stats)
        decode = max(stats.decode_seconds for stats in self._stats)
        later_tokens = sum(max(stats.completion_tokens - 1, 0) for stats in self._stats)
        rate = later_tokens / decode if decode else 0.0
        timings = {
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
        return {"timings": timings, "speculation": asdict(self.speculation)}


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


class Generation:
    """Reads a request's outputs from an engine, local or not. `totals` is set with the last."""

    def __init__(
        self,
        frontend: Frontend,
        request: GenerateRequest,
        engine_requests: Sequence[EngineRequest],
        shape: ReplyShape,
        batches: AsyncGenerator[list[EngineOutput], None],
    ) -> None:
        self.frontend, self.request, self.engine_requests = frontend, request, engine_requests
        self.totals: Totals | None = None
        self.model_name = request.adapter_name or frontend.model.config.name
        self.load_seconds = 0.0  # How long the request waited for its model.
        self._batches = batches
        self._processor = OutputProcessor(engine_requests, shape, frontend.model.tokenizer)

    async def stream(self) -> AsyncGenerator[list[RequestOutput], None]:
        """Yield as many outputs at a time as have come. Closing this cancels the request."""
        async with contextlib.aclosing(self._batches) as batches:
            async for batch in batches:
                outputs = [*map(self._processor.process, batch)]
                if outputs and outputs[-1].last:
                    endings = [ending for _, ending in sorted(self._processor.endings.items())]
                    self.totals = Totals(endings, self.request.options.choices)
                yield outputs

    async def whole(self) -> tuple[list[RequestOutput], Totals]:
        """Wait for the end, and return one output for each reply that the client gets."""
        replies: list[list[RequestOutput]] = [[] for _ in range(self.request.replies)]
        async with contextlib.aclosing(self.stream()) as batches:
            async for outputs in batches:
                for output in outputs:
                    replies[output.index].append(output)
        assert self.totals
        joined = list(map(join_outputs, replies))
        return self._best(joined) if self.request.best else joined, self.totals

    def _best(self, replies: list[RequestOutput]) -> list[RequestOutput]:
        kept: list[RequestOutput] = []
        for _, choices in groupby(replies, key=lambda reply: reply.prompt):
            kept += sorted(choices, key=_mean_logprob, reverse=True)[: self.request.best]
        asked = self.request.params.logprobs is not None
        return [
            replace(reply, index=index, logprobs=reply.logprobs if asked else ())
            for index, reply in enumerate(kept)
        ]


def _mean_logprob(reply: RequestOutput) -> float:
    return statistics.fmean([entry.logprob for entry in reply.logprobs] or [0.0])
