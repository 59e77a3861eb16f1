"""Guesses with a small model: each answer comes from one pass, for all requests together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outrider.kv_cache.page_table import PageTable
from outrider.speculation.drafters.interface import Ask, Draft, Proposer, Signals, Subject
from outrider.speculation.estimates.survival import log_odds
from outrider.worker.model_worker import Extension, ModelWorker

# The most that it reads to catch up. Of more, it reads the end, and the opening of a prompt.
_WINDOW, _SKIM_WINDOW = 2048, 96
_OPENING_SHARE = 8
# A reply of this length, and of half its prompt's, is likely to repay reading the prompt in full.
_LONG_REPLY = 256


@dataclass
class _Sequence:
    """The model has been through the request's first `committed` tokens, and then `guesses`.

    It has only `skimmed` them if it left some out to save time, and may later start over.
    Its first `unbroken` positions have nothing left out or guessed, so other requests can use them.
    """

    state: PageTable
    committed: int = 0
    guesses: Sequence[int] = ()
    skimmed: bool = False
    unbroken: int = 0

    @property
    def shareable(self) -> int:
        return min(self.unbroken, self.state.length)

    def still_right(self, ask: Ask) -> int:
        """How much of that the ask's text begins with. Its last token must be run again."""
        tokens, valid = ask.subject.tokens, self.committed
        following = [*tokens[valid : valid + len(self.guesses)], *ask.guesses]
        for guess, actual in zip(self.guesses, following, strict=False):
            if guess != actual:
                break
            valid += 1
        return min(valid, len(tokens) + len(ask.guesses) - 1)


class _Reading(NamedTuple):
    """To answer an ask, the model keeps this much of its state, and reads these tokens.

    If it starts `afresh`, what it keeps comes from the prefix cache.
    """

    kept: int
    tokens: list[int]
    skimmed: bool
    unbroken: int = 0
    afresh: bool = True


class _Job(NamedTuple):
    ask: Ask
    unread: list[int]
    draft: Draft


class ModelDrafter(Proposer):
    # For 1, the log-odds of its own probability, and the temperature.
    prior: Signals = (0.75, 1.0, 0.3)
    reach = 1
    free = False
    checks = True

    def __init__(self, name: str, worker: ModelWorker, skims: bool) -> None:
        """It `skims` long prompts at first, which loses little if lookup is there to copy."""
        self._skims = skims
        self.name = name
        self.worker = worker
        self._sequences: dict[int, _Sequence] = {}

    def work(self, ask: Ask) -> int:
        kept, unread, *_ = self._reading(ask)
        sequence = self._sequences.get(ask.subject.id)
        room = (sequence.state if sequence else self.worker.new_state()).room
        return len(unread) if kept + len(unread) <= room else 0

    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        jobs = [_Job(ask, self._prepare(ask), Draft()) for ask in asks]
        while waiting := [job for job in jobs if job.unread]:
            self._run_pass(waiting)
        for ask in asks:
            sequence = self._sequences[ask.subject.id]
            sequence.state.publish_full_pages(ask.subject.tokens, sequence.shareable)
        return [job.draft for job in jobs]

    def release(self, subject: Subject) -> None:
        if sequence := self._sequences.pop(subject.id, None):
            sequence.state.publish(subject.tokens, sequence.shareable)
            sequence.state.release()

    def _run_pass(self, jobs: Sequence[_Job]) -> None:
        extensions, rows_left = [], self.worker.capacity.rows
        for ask, unread, _ in jobs:
            if rows_left:
                read, unread[:] = unread[:rows_left], unread[rows_left:]
                rows_left -= len(read)
                outputs = min(len(read), max(1 + len(ask.expected) - len(unread), 0))
                guesses = max(len(ask.guesses) + len(ask.expected) - len(unread), 0)
                state = self._sequences[ask.subject.id].state
                extensions.append(Extension(state, read, outputs, guesses))
        for (ask, _, draft), rows in zip(jobs, self.worker.forward(extensions), strict=False):
            sampler = ask.subject.sampler
            for logits in rows:
                if draft.tokens != list(ask.expected[: len(draft.tokens)]):
                    break  # these rows follow a token that it does not believe in
                token, probability = sampler.guess(logits, [*ask.guesses, *draft.tokens])
                draft.tokens.append(token)
                draft.signals.append((1.0, log_odds(probability), min(sampler.temperature, 2)))

    def _reading(self, ask: Ask) -> _Reading:
        tokens, room = ask.subject.tokens, self.worker.capacity.positions - len(ask.expected)
        if room < 1:
            return _Reading(0, [], False)
        skim = ask.probe or (self._skims and _too_long_to_read(ask.subject))
        length, window = len(tokens) + len(ask.guesses), _SKIM_WINDOW if skim else _WINDOW
        sequence = self._sequences.get(ask.subject.id)
        if sequence and (skim or not sequence.skimmed):
            valid = sequence.still_right(ask)
            kept = sequence.state.length - (sequence.committed + len(sequence.guesses) - valid)
            start = max(valid, length - window)
            most = min(room, sequence.state.longest - len(ask.expected))
            if kept > 0 and kept + length - start <= most:
                skimmed = sequence.skimmed or (skim and start > valid)
                unbroken = len(tokens) - 1 if kept == start else sequence.unbroken
                return _Reading(kept, _text_from(ask, start), skimmed, unbroken, afresh=False)
        # Afresh, which is also how it slides along a text longer than its own context.
        window = min(window, room if length < room else max(room // 2, 1))
        cached = self._cached_length(ask) if length < room else 0
        opening = tokens[cached : window // _OPENING_SHARE]
        start = max(cached + len(opening), length - window + len(opening))
        unbroken = len(tokens) - 1 if start == cached + len(opening) else cached + len(opening)
        skimmed = skim and length - cached > window
        return _Reading(cached, opening + _text_from(ask, start), skimmed, unbroken)

    def _cached_length(self, ask: Ask) -> int:
        if not ask.subject.reuses_prefix:
            return 0
        return self._new_state(ask).cached_length(ask.subject.tokens, len(ask.subject.tokens) - 1)

    def _new_state(self, ask: Ask) -> PageTable:
        subject = ask.subject
        state = self.worker.new_state(subject.cache_salt, subject.boundaries)
        state.choose_factors((), len(subject.tokens) + len(ask.guesses) + len(ask.expected))
        return state

    def _prepare(self, ask: Ask) -> list[int]:
        """The tokens to run, or none if there are no pages for them."""
        subject, reading = ask.subject, self._reading(ask)
        if reading.afresh:
            self.release(subject)
            state = self._new_state(ask)
            self._sequences[subject.id] = _Sequence(state)
            state.expect_return(subject.prompt_length)
            state.reuse(subject.tokens, reading.kept)
        sequence = self._sequences[subject.id]
        state, length = sequence.state, reading.kept + len(reading.tokens)
        if state.length < reading.kept or not state.reserve(length):
            if reading.afresh:
                state.release()
            return []
        state.rewind(reading.kept)
        sequence.skimmed, sequence.unbroken = reading.skimmed, reading.unbroken
        sequence.committed, sequence.guesses = len(subject.tokens), [*ask.guesses, *ask.expected]
        # A special token that only the target has is read as token 0.
        return [token if token < self.worker.vocab_size else 0 for token in reading.tokens]


def _too_long_to_read(subject: Subject) -> bool:
    length, generated = len(subject.tokens), len(subject.tokens) - subject.prompt_length
    long_reply = generated >= max(_LONG_REPLY, min(subject.prompt_length, _WINDOW) // 2)
    going_on = subject.max_length - length >= generated // 2
    return subject.prompt_length > 2 * _SKIM_WINDOW and not (long_reply and going_on)


def _text_from(ask: Ask, start: int) -> list[int]:
    tokens = ask.subject.tokens
    return [*tokens[start:], *ask.guesses[max(start - len(tokens), 0) :], *ask.expected]
