"""The one step: schedule, draft, forward, accept. Plain decoding is a step with no drafts."""

import logging
from collections.abc import Mapping

from outrider.core.arrays import FloatArray, ceil_div
from outrider.core.errors import EngineError, first_line
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler
from outrider.runner.runner import Extension, Runner
from outrider.speculation.drafters.interface import Ask
from outrider.speculation.speculator import Speculator

logger = logging.getLogger(__name__)


class Engine:
    """Not thread-safe: `EngineLoop` owns one."""

    def __init__(self, runner: Runner, speculator: Speculator, max_running: int) -> None:
        self.runner = runner
        self.speculator = speculator
        self.scheduler = Scheduler(runner.capacity.rows, max_running, speculator.release)

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def step(self) -> None:
        rows = self.scheduler.schedule()
        if not rows:
            return
        drafts = self._draft(rows)
        extensions = [_extension(request, rows[request], drafts[request]) for request in rows]
        for request, logits in zip(rows, self.runner.forward(extensions), strict=True):
            if len(logits):
                self._accept(request, logits, drafts[request])

    def _draft(self, rows: Mapping[Request, int]) -> dict[Request, list[int]]:
        taken, max_rows = sum(rows.values()), self.runner.capacity.rows
        policy = self.speculator.policy
        askers = [request for request in rows if request.uncomputed == 1 and request.useful_drafts]
        # An even share each, so that little is drafted that the step has no rows to verify.
        most = min(policy.max_draft_tokens, ceil_div(max_rows - taken, len(askers) or 1))
        give_up_below = policy.give_up_below(taken)
        asks = {
            request: Ask(request.id, request.tokens, limit, give_up_below, request.sampler)
            for request in askers
            if (limit := min(most, request.useful_drafts)) > 0
        }
        drafts: dict[Request, list[int]] = {request: [] for request in rows}
        proposals = self.speculator.draft(list(asks.values()), taken, max_rows)
        for request, draft in zip(asks, proposals, strict=True):
            # Short of pages, a draft is cut rather than anybody preempted.
            drafts[request] = draft[: request.state.room - len(request.tokens)]
            request.state.reserve(len(request.tokens) + len(drafts[request]))
        return drafts

    def _accept(self, request: Request, logits: FloatArray, draft: list[int]) -> None:
        try:
            chunk = request.accept(logits, draft)
        except Exception as error:  # one request's failure must not end the others
            logger.error("A request failed: %r", error)
            self.scheduler.retire(request)
            request.listener(EngineError(first_line(error)))
            return
        if chunk.finish_reason:
            self.scheduler.retire(request)
        request.listener(chunk)


def _extension(request: Request, count: int, draft: list[int]) -> Extension:
    start = request.state.length
    outputs = 1 + len(draft) if count == request.uncomputed else 0
    return Extension(request.state, request.tokens[start : start + count] + draft, outputs)
