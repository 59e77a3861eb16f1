"""The engine's step: schedule, draft, forward, accept. Plain decoding is a step with no drafts."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import starmap

from outrider.api.errors import EngineError, RequestError, first_line
from outrider.api.results import Chunk
from outrider.backends.row_sampling import SamplingRun
from outrider.backends.step import MAX_OUTPUTS, Segment, SegmentOutput, StepOutput
from outrider.engine.scheduler import Scheduler
from outrider.engine.stats import EngineStats, SequenceStats
from outrider.sampling.sampler import SampledRows
from outrider.sequence.request import EngineRequest, Failure, Listener
from outrider.sequence.sequence import Sequence
from outrider.speculation.speculator import Speculator
from outrider.speculation.step import ScheduledSequence, Step
from outrider.structured_output.constraint import Constraint
from outrider.text.tokenizer import Tokenizer
from outrider.worker.model_worker import ModelWorker

logger = logging.getLogger(__name__)

# While every sequence waits for its grammar, the engine looks for new requests this often.
_IDLE_SECONDS = 0.005


@dataclass(frozen=True)
class Submission:
    """The sequences of requests that were sent together: one for each choice, in output order.

    Iterating gives the `leaders`: each request's first choice, which computes the prompt and then
    starts the others.
    """

    sequences: list[Sequence]
    leaders: list[Sequence]

    @property
    def choices(self) -> int:
        return len(self.sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self.leaders)

    def cancel(self) -> None:
        """Drop the unfinished sequences at the next step. Any thread may call this."""
        for sequence in self.sequences:
            sequence.cancelled = True


class Engine:
    """Runs sequences in batches, one step at a time, and calls its `observer` after each step.

    Only `make_sequences` and `stats` are thread-safe. `EngineLoop`'s thread calls the rest.
    """

    def __init__(
        self,
        worker: ModelWorker,
        speculator: Speculator,
        max_running: int,
        tokenizer: Tokenizer,
        prefix_cache: bool = True,
    ) -> None:
        self.worker = worker
        self.speculator = speculator
        speculator.learns_late = worker.queues
        self.scheduler = Scheduler(worker.capacity, max_running, speculator.release)
        self.observer: Callable[[Step], None] | None = None
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._tokenizer, self._prefix_cache = tokenizer, prefix_cache
        self._pending_outputs: list[tuple[Sequence, Chunk | Failure]] = []
        self._awaiting_grammar: list[Sequence] = []

    def make_sequences(self, requests: Iterable[EngineRequest], listener: Listener) -> Submission:
        """Build the sequences for `EngineLoop.submit`, without starting them."""
        shared = listener, self._tokenizer, self.worker
        sequences, leaders = list[Sequence](), []
        for request in requests:
            if not self._prefix_cache:
                request = replace(request, options=replace(request.options, reuse_prefix=False))
            first = len(sequences)
            for choice in range(request.options.choices):
                sequences.append(Sequence(request, *shared, choice, index=first + choice))
            sequences[first].followers = sequences[first + 1 :]
            leaders.append(sequences[first])
        return Submission(sequences, leaders)

    def add(self, leaders: Iterable[Sequence]) -> None:
        for sequence in leaders:
            self.scheduler.add(sequence)

    def stats(self) -> EngineStats:
        scheduler, pages = self.scheduler, self.worker.pages
        return EngineStats(
            running=tuple(map(SequenceStats.of, scheduler.running)),
            waiting=scheduler.count_waiting(),
            preemptions=scheduler.preemptions,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=self.generated_tokens,
            total_pages=pages.size,
            idle_pages=pages.idle,
            kv_cache_usage=pages.usage,
            speculation=self.speculator.stats(),
            drafting_seconds=self.speculator.drafting_seconds,
        )

    def step(self) -> None:
        resumed = self._resume_after_grammar()
        if scheduled := self.scheduler.schedule():
            self._run(scheduled)
            return
        self.finish_last_step()
        if self._awaiting_grammar and not resumed:
            Constraint.wait_for_any(_constraints(self._awaiting_grammar), _IDLE_SECONDS)

    def finish_last_step(self) -> None:
        """Do what a step on a device leaves for the time when the next one's pass is running."""
        self.speculator.learn()
        outputs, self._pending_outputs = self._pending_outputs, []
        for sequence, outcome in outputs:
            sequence.report(outcome)

    def _run(self, scheduled: list[ScheduledSequence]) -> None:
        observer = self.observer
        Constraint.begin_step(_constraints(each.sequence for each in scheduled))
        no_logits = sum(each.rows - 1 for each in scheduled if not each.sequence.scores_prompt)
        max_rows = min(self.worker.capacity.rows, MAX_OUTPUTS + no_logits)
        step = self.speculator.plan(scheduled, max_rows)
        self.scheduler.reserve_for_drafts(scheduled)
        output = self._forward(scheduled)
        self.speculator.note_forward(step, output.experts_touched)
        may_wait = False
        try:
            for each, own in zip(scheduled, output.segments, strict=True):
                self._advance(step, each, own)
            if observer:
                observer(step)
            may_wait = self.worker.queues and all(starmap(_is_mid_reply, self._pending_outputs))
        finally:  # Outputs go last and all at once, so that each listener wakes only once.
            if not may_wait:
                self.finish_last_step()

    def _forward(self, scheduled: list[ScheduledSequence]) -> StepOutput:
        """Run the target's pass. On a device, whatever need not precede it happens meanwhile."""
        worker = self.worker
        segments = {each.sequence.page_table: _segment(each, worker.queues) for each in scheduled}
        worker.while_waiting = self.finish_last_step
        try:
            return worker.forward(segments)
        finally:
            worker.while_waiting = None

    def _resume_after_grammar(self) -> bool:
        """Give a token to each sequence whose grammar has caught up, and say whether any has."""
        if not self._awaiting_grammar:
            return False
        self.finish_last_step()
        waiting, self._awaiting_grammar, resumed = self._awaiting_grammar, [], False
        for sequence in waiting:
            constraint, held = sequence.sampler.constraint, sequence.held_logits
            assert constraint
            assert held
            if sequence.cancelled:
                continue
            if constraint.ready():
                sequence.reported_drafts, resumed = (), True
                sequence.speculation_counts.tokens += bool(sequence.generated)
                self._accept_without_forward(sequence, held)
            else:
                self._awaiting_grammar.append(sequence)
        self.finish_last_step()
        return resumed

    def _advance(self, step: Step, scheduled: ScheduledSequence, output: SegmentOutput) -> None:
        """Commit a sequence's samples, and add its pages to the prefix cache."""
        sequence, chunk = scheduled.sequence, None
        in_prompt = not sequence.generated
        scores, *runs = output.samples
        first_row = _first_sampled_row(scheduled)
        choices = [SampledRows(samples, output.logits, first_row) for samples in runs]
        try:
            if in_prompt:
                sequence.note_prefill(scores)
            if scheduled.samples:
                leaves = list(zip(scheduled.leaves, choices[1:], strict=False))
                chunk = sequence.accept(choices[0], scheduled.verified_ids, leaves)
        except Exception as error:  # One request's failure must not end the others.
            self._conclude(sequence, _failure(error))
            return
        if sequence.held_logits:  # The next forward pass overwrites the row.
            sequence.held_logits = sequence.held_logits.retained()
        self.speculator.settle(step, scheduled, list(chunk.token_ids) if chunk else [])
        if sequence.request.options.report_drafts:
            sequence.reported_drafts = scheduled.path
        forking = chunk is not None and in_prompt
        publish = sequence.page_table.publish if forking else sequence.page_table.publish_full_pages
        publish(sequence.tokens, sequence.page_table.length)
        if outcome := sequence.drafter_error or chunk:
            self._conclude(sequence, outcome)
        if forking:
            self.prompt_tokens += sequence.prompt_length
            self.cached_tokens += sequence.cached_tokens
            self._fork(sequence, choices[1:])

    def _fork(self, leader: Sequence, choices: list[SampledRows]) -> None:
        """Start a request's other choices, each with a first token drawn from the same logits.

        They then join the batch as preempted sequences do, and find the prompt in the prefix cache.
        """
        self.scheduler.add_first(leader.followers)
        if constraints := _constraints(leader.followers):
            Constraint.begin_step(constraints)
            # One copy of the row serves all the choices that have to wait for their masks.
            choices = [choices[0].retained()] * len(choices)
        for follower, rows in zip(leader.followers, choices, strict=True):
            follower.follow(leader)
            self._accept_without_forward(follower, rows)

    def _accept_without_forward(self, sequence: Sequence, rows: SampledRows) -> None:
        try:
            outcome: Chunk | Failure = sequence.accept(rows, [])
        except Exception as error:
            outcome = _failure(error)
        self._conclude(sequence, outcome)

    def _conclude(self, sequence: Sequence, outcome: Chunk | Failure) -> None:
        """Queue a sequence's output, and retire the sequence if that is its last."""
        if isinstance(outcome, Chunk):
            self.generated_tokens += len(outcome.token_ids)
        if not isinstance(outcome, Chunk) or outcome.finish_reason:
            self.scheduler.retire(sequence)
        elif sequence.held_logits is not None:
            self._awaiting_grammar.append(sequence)
            if not outcome.token_ids:
                return
        self._pending_outputs.append((sequence, outcome))


def _constraints(sequences: Iterable[Sequence]) -> list[Constraint]:
    return [sequence.sampler.constraint for sequence in sequences if sequence.sampler.constraint]


def _is_mid_reply(sequence: Sequence, outcome: Chunk | Failure) -> bool:
    """Say whether an output is neither the first nor the last, so that another step follows."""
    if not isinstance(outcome, Chunk) or outcome.finish_reason:
        return False
    return sequence.generated > len(outcome.token_ids)


def _segment(scheduled: ScheduledSequence, plans_late: bool) -> Segment:
    """Return a sequence's part of the step's input."""
    sequence, draft = scheduled.sequence, scheduled.verified_ids
    tokens = sequence.tokens[sequence.page_table.length : scheduled.context] + draft
    tokens += [leaf.draft.token for leaf in scheduled.leaves]
    drafts = scheduled.draft_rows
    outputs = scheduled.rows if sequence.scores_prompt else (1 + drafts) * scheduled.samples
    segment, runs = sequence.page_table.segment(tokens, outputs, drafts), _runs(scheduled, draft)
    segment.leaves = [scheduled.context + leaf.depth for leaf in scheduled.leaves]
    segment.adapters = sequence.request.options.adapters or ()
    segment.sampling = runs if plans_late else list(runs)
    return segment


def _runs(scheduled: ScheduledSequence, draft: list[int]) -> Iterator[SamplingRun]:
    """Plan a run for the prompt's logprobs, perhaps empty, and one for each choice and leaf."""
    sequence = scheduled.sequence
    yield sequence.plan_scoring(scheduled.rows) if sequence.scores_prompt else []
    if scheduled.samples:
        for each in [sequence] if sequence.generated else [sequence, *sequence.followers]:
            yield _planned(each.sampler.plan, _first_sampled_row(scheduled), draft)
    for row, leaf in enumerate(scheduled.leaves, start=1 + len(draft)):
        yield _planned(sequence.sampler.plan_leaf, row, [*draft[: leaf.depth], leaf.draft.token])


def _planned(
    plan: Callable[[int, list[int]], SamplingRun], first_row: int, draft: list[int]
) -> SamplingRun:
    try:
        return plan(first_row, draft)
    except Exception:  # The rows are tried again after the step, where one request can fail alone.
        return []


def _first_sampled_row(scheduled: ScheduledSequence) -> int:
    """Return the output row that gives the next token. Rows before it only score the prompt."""
    return scheduled.rows - 1 if scheduled.sequence.scores_prompt else 0


def _failure(error: Exception) -> Failure:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed: %r", error)
    return EngineError(first_line(error))
