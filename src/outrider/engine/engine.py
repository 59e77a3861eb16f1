"""The one step: schedule, plan, forward, accept. Plain decoding is a step with no drafts."""

import logging
from collections.abc import Callable
from dataclasses import replace

from outrider.core.arrays import FloatArray
from outrider.core.errors import EngineError, first_line
from outrider.engine.request import Request
from outrider.engine.scheduler import Scheduler
from outrider.runner.runner import Extension, Runner
from outrider.speculation.speculator import Speculator
from outrider.speculation.step import Bid, Step

logger = logging.getLogger(__name__)


class Engine:
    """Not thread-safe: `EngineLoop` owns one. An `observer` hears of each finished step."""

    def __init__(self, runner: Runner, speculator: Speculator, max_running: int) -> None:
        self.runner = runner
        self.speculator = speculator
        self.scheduler = Scheduler(runner.capacity.rows, max_running, speculator.release)
        self.observer: Callable[[Step], None] | None = None

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def step(self) -> None:
        rows, observer = self.scheduler.schedule(), self.observer
        if not rows:
            return
        bids = {request: _bid(request, count) for request, count in rows.items()}
        spare_rows = self.runner.capacity.rows - sum(rows.values())
        step = self.speculator.plan(list(bids.values()), spare_rows)
        logits = self.runner.forward([_extension(request, bid) for request, bid in bids.items()])
        self.speculator.note_pass(step)
        for (request, bid), own in zip(bids.items(), logits, strict=True):
            if len(own):
                self._accept(request, own, step, bid)
            else:
                self.speculator.settle(step, bid, [])
        if observer:
            observer(step)

    def _accept(self, request: Request, logits: FloatArray, step: Step, bid: Bid) -> None:
        try:
            chunk = request.accept(logits, bid.draft)
        except Exception as error:  # one request's failure must not end the others
            logger.error("A request failed: %r", error)
            request.track.failure = EngineError(first_line(error))
        else:
            self.speculator.settle(step, bid, list(chunk.token_ids))
        if request.finish_reason or request.track.failure:
            self.scheduler.retire(request)
        if request.track.failure:
            request.listener(request.track.failure)
        else:
            request.listener(
                replace(chunk, stats=request.stats()) if chunk.finish_reason else chunk
            )


def _bid(request: Request, rows: int) -> Bid:
    decoding = request.uncomputed == 1 and request.generated > 0
    limit = min(request.useful_drafts, request.state.room - len(request.tokens)) if decoding else 0
    return Bid(request.track, rows, request.state.length + rows, limit, decoding)


def _extension(request: Request, bid: Bid) -> Extension:
    if bid.verified:
        # Short of pages, a draft is cut rather than anybody preempted.
        bid.verified = min(bid.verified, request.state.room - len(request.tokens))
        request.state.reserve(len(request.tokens) + bid.verified)
    tokens = request.tokens[request.state.length : bid.context] + bid.draft
    outputs = 1 + bid.verified if bid.rows == request.uncomputed else 0
    return Extension(request.state, tokens, outputs)
