"""The one step: schedule, plan, forward, accept. Plain decoding is a step with no drafts."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from outrider.api.errors import EngineError, RequestError, first_line
from outrider.api.results import Chunk
from outrider.backends.model_runner import Draws
from outrider.engine.request import EngineRequest, Failure, Listener
from outrider.engine.scheduler import Scheduler
from outrider.engine.sequence import Request
from outrider.engine.stats import EngineStats, SequenceStats
from outrider.speculation.speculator import Speculator
from outrider.speculation.step import Bid, Step
from outrider.structured_output.constraint import Constraint
from outrider.system.arrays import FloatArray
from outrider.text.tokenizer import Tokenizer
from outrider.worker.model_worker import Extension, ModelWorker

logger = logging.getLogger(__name__)

# While every request waits for its grammar, the engine looks for new ones this often.
_IDLE_SECONDS = 0.005


@dataclass(frozen=True)
class Submission:
    """The sequences of requests that were sent together: one for each choice, in output order."""

    sequences: list[Request]
    leaders: list[Request]

    @property
    def choices(self) -> int:
        """How many endings the listener will hear, unless there is a failure."""
        return len(self.sequences)

    def __iter__(self) -> Iterator[Request]:
        return iter(self.leaders)

    def cancel(self) -> None:
        """Drop the unfinished sequences at the next step. Any thread may call this."""
        for sequence in self.sequences:
            sequence.cancelled = True


class Engine:
    """Not thread-safe: `EngineLoop` owns one. An `observer` hears of each finished step."""

    def __init__(
        self,
        worker: ModelWorker,
        speculator: Speculator,
        max_running: int,
        tokenizer: Tokenizer | None = None,
        draws: Draws | None = None,
        prefix_cache: bool = True,
    ) -> None:
        self._tokenizer, self._draws, self._prefix_cache = tokenizer, draws, prefix_cache
        self.worker = worker
        self.speculator = speculator
        self.scheduler = Scheduler(worker.capacity, max_running, speculator.release)
        self.observer: Callable[[Step], None] | None = None
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._news: list[tuple[Request, Chunk | Failure]] = []
        self._held: list[Request] = []

    def prepare(self, requests: Iterable[EngineRequest], listener: Listener) -> Submission:
        """Build the sequences, without starting them. Any thread may call this."""
        assert self._tokenizer
        assert self._draws
        submission, indexes = Submission([], []), count()
        for request in requests:
            if not self._prefix_cache:
                request = replace(request, options=replace(request.options, reuse_prefix=False))
            machinery = self._tokenizer, self.worker, self._draws
            leader, *followers = (
                Request(request, listener, *machinery, choice, next(indexes))
                for choice in range(request.options.choices)
            )
            leader.followers = followers
            submission.leaders.append(leader)
            submission.sequences.extend([leader, *followers])
        return submission

    def stats(self) -> EngineStats:
        """Copy the engine's figures. Any thread may call this."""
        pages = self.worker.pages
        running = tuple(
            SequenceStats(
                each.track.subject.id,
                each.job,
                each.generated,
                each.max_length - len(each.tokens),
                each.finish_reason is not None,
            )
            for each in self.scheduler.running
        )
        return EngineStats(
            running=running,
            waiting=self.scheduler.count_waiting(),
            preemptions=self.scheduler.preemptions,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=self.generated_tokens,
            total_pages=pages.size,
            idle_pages=pages.idle,
            kv_cache_usage=pages.held_share,
            speculation=self.speculator.stats(),
            drafting_seconds=self.speculator.drafting_seconds,
        )

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def step(self) -> None:
        resumed = self._resume_held()
        if rows := self.scheduler.schedule():
            self._run(rows)
        elif self._held and not resumed:
            Constraint.wait_for_any(_constraints(self._held), _IDLE_SECONDS)

    def _run(self, rows: dict[Request, int]) -> None:
        observer = self.observer
        Constraint.begin_step(_constraints(rows))
        bids = {request: _bid(request, n) for request, n in rows.items()}
        spare_rows = self.worker.capacity.rows - sum(rows.values())
        step = self.speculator.plan(list(bids.values()), spare_rows)
        logits = self.worker.forward([_extension(request, bid) for request, bid in bids.items()])
        self.speculator.note_pass(step, self.worker.experts_touched())
        try:
            for (request, bid), own in zip(bids.items(), logits, strict=True):
                self._advance(request, own, step, bid)
            if observer:
                observer(step)
        finally:  # last and all at once, so that listeners wake once and find the work done
            self._report()

    def _report(self) -> None:
        news, self._news = self._news, []
        for request, outcome in news:
            request.report(outcome)

    def _resume_held(self) -> bool:
        """Give a token to each request whose grammar has caught up, and say whether any has."""
        held, self._held, resumed = self._held, [], False
        for request in held:
            constraint, logits = request.sampler.constraint, request.held_logits
            assert constraint
            assert logits is not None
            if request.cancelled:
                continue
            if constraint.ready():
                request.drafts, resumed = (), True
                request.track.tally.tokens += bool(request.generated)
                self._accept_without_pass(request, logits[None])
            else:
                self._held.append(request)
        self._report()
        return resumed

    def _advance(self, request: Request, logits: FloatArray, step: Step, bid: Bid) -> None:
        has_next_token, in_prompt = request.uncomputed <= 0, not request.generated
        chunk = None
        try:
            if in_prompt:
                request.note_prefill(logits)
            if has_next_token:
                chunk = request.accept(logits[-1 - bid.verified :], bid.draft)
        except Exception as error:  # one request's failure must not end the others
            self._conclude(request, _failure(error))
            return
        if request.held_logits is not None:  # The next pass overwrites the row.
            request.held_logits = request.held_logits.copy()
        self.speculator.settle(step, bid, list(chunk.token_ids) if chunk else [])
        if request.job.options.report_drafts:
            request.drafts = bid.guesses[: bid.verified]
        forking = chunk is not None and in_prompt
        publish = request.state.publish if forking else request.state.publish_full_pages
        publish(request.tokens, request.state.length)
        if outcome := request.track.failure or chunk:
            self._conclude(request, outcome)
        if forking:
            self.prompt_tokens += len(request.job.prompt)
            self.cached_tokens += request.cached_tokens
            self._fork(request, logits[-1:])

    def _fork(self, leader: Request, logits: FloatArray) -> None:
        """Each other choice draws its first token from the same logits, and then joins as a
        preempted request does: it finds the prompt's pages published.
        """
        self.scheduler.add_first(leader.followers)
        if constraints := _constraints(leader.followers):
            Constraint.begin_step(constraints)
            logits = logits.copy()  # One copy serves all the choices that have to hold it.
        for follower in leader.followers:
            follower.follow(leader)
            self._accept_without_pass(follower, logits)

    def _accept_without_pass(self, request: Request, logits: FloatArray) -> None:
        try:
            chunk = request.accept(logits, [])
        except Exception as error:
            self._conclude(request, _failure(error))
            return
        request.track.read(chunk.token_ids)
        self._conclude(request, chunk)

    def _conclude(self, request: Request, outcome: Chunk | Failure) -> None:
        if isinstance(outcome, Chunk):
            self.generated_tokens += len(outcome.token_ids)
        if not isinstance(outcome, Chunk) or outcome.finish_reason:
            self.scheduler.retire(request)
        elif request.held_logits is not None:
            self._held.append(request)
            if not outcome.token_ids:
                return
        self._news.append((request, outcome))


def _constraints(requests: Iterable[Request]) -> list[Constraint]:
    return [request.sampler.constraint for request in requests if request.sampler.constraint]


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
    if outputs:
        request.foresee(bid.verified)
    outputs = bid.rows if request.scores_prompt else outputs
    return Extension(request.state, tokens, outputs, guesses=bid.verified)


def _failure(error: Exception) -> Failure:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed: %r", error)
    return EngineError(first_line(error))
