"""Guesses with a small model, one pass for each token of all the requests together."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from outrider.cache.pages import SequenceState
from outrider.runner.runner import Extension, Runner
from outrider.speculation.drafters.interface import Ask, Draft

# Catching up on a long prompt is spread over steps. For a draft a tenth of the target's size,
# this many rows hold up other replies about as long as a chunk of the target's own prefill.
_CATCH_UP_ROWS_PER_STEP = 1024
# How often the target agrees, where the small model's own probability is zero and one.
_LOWEST_CHANCE, _HIGHEST_CHANCE = 0.2, 0.99


@dataclass
class _Sequence:
    """The model has computed `committed` tokens of the request, and then perhaps some guesses."""

    state: SequenceState
    committed: int = 0
    guesses: list[int] = field(default_factory=list)

    def drop_wrong_guesses(self, tokens: Sequence[int]) -> None:
        valid = self.committed
        for guess, actual in zip(self.guesses, tokens[valid : self.state.length], strict=False):
            if guess != actual:
                break
            valid += 1
        # The last token is always run, because its logits give the first guess.
        self.state.rewind(min(valid, self.state.length, len(tokens) - 1))
        self.committed, self.guesses = len(tokens), []


@dataclass
class _Job:
    ask: Ask
    sequence: _Sequence
    draft: Draft
    unread: list[int]


class ModelDrafter:
    def __init__(self, name: str, runner: Runner) -> None:
        self.name = name
        self.runner = runner
        self._sequences: dict[int, _Sequence] = {}

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        drafts = [Draft() for _ in asks]
        jobs, allowance = [], _CATCH_UP_ROWS_PER_STEP
        # Those least behind go first, so one long prompt cannot use up everybody's allowance.
        for job in sorted(map(self._begin, asks, drafts), key=lambda job: len(job.unread)):
            job.unread = job.unread[:allowance]
            if job.unread and self._make_room(job):
                allowance -= len(job.unread)
                jobs.append(job)
        while jobs:
            self._run_pass(jobs)
            jobs = [job for job in jobs if job.unread]
        return drafts

    def release(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            sequence.state.release()

    def _begin(self, ask: Ask, draft: Draft) -> _Job:
        if ask.request_id not in self._sequences:
            self._sequences[ask.request_id] = _Sequence(self.runner.new_state())
        sequence = self._sequences[ask.request_id]
        if len(ask.tokens) > self.runner.capacity.positions:  # outgrown: stand down for good
            sequence.state.release()
            return _Job(ask, sequence, draft, [])
        sequence.drop_wrong_guesses(ask.tokens)
        start = sequence.state.length
        return _Job(ask, sequence, draft, list(ask.tokens[start : start + _CATCH_UP_ROWS_PER_STEP]))

    def _run_pass(self, jobs: Sequence[_Job]) -> None:
        extensions, rows_left = [], self.runner.capacity.rows
        for job in jobs:
            if not rows_left:
                break
            read, job.unread = job.unread[:rows_left], job.unread[rows_left:]
            rows_left -= len(read)
            caught_up = job.sequence.state.length + len(read) >= len(job.ask.tokens)
            # A special token that only the target has is read as token 0.
            known = [token if token < self.runner.vocab_size else 0 for token in read]
            extensions.append(Extension(job.sequence.state, known, outputs=int(caught_up)))

        for job, logits in zip(jobs, self.runner.forward(extensions), strict=False):
            if len(logits):
                self._add_guess(job, *job.ask.sampler.guess(logits[0], job.draft.tokens))

    def _add_guess(self, job: _Job, token: int, probability: float) -> None:
        ask, draft = job.ask, job.draft
        draft.append(token, _LOWEST_CHANCE + (_HIGHEST_CHANCE - _LOWEST_CHANCE) * probability)
        promising = draft.survival >= ask.give_up_below
        if promising and len(draft.tokens) < ask.limit and token not in ask.sampler.end_tokens:
            job.unread = [token]
            job.sequence.guesses.append(token)
            if not self._make_room(job):
                job.unread = []

    def _make_room(self, job: _Job) -> bool:
        length = job.sequence.state.length + len(job.unread)
        return length <= self.runner.capacity.positions and job.sequence.state.reserve(length)
