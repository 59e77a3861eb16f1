"""A drafter with what has been learned about it: its acceptance rate, its cost and its failures."""

import copy
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from outrider.api.errors import EngineError, first_line
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.speculation.estimates.catch_up import Ledger, RecentSavings
from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.survival import Calibrator, Offset, Signals, log_odds
from outrider.speculation.step import Clock, ScheduledSequence

logger = logging.getLogger(__name__)

# Weights for: another drafter agrees, that one's log-odds, and the chance of one that disagrees.
_RIVAL_PRIOR = (1.0, 0.6, -1.0)
# Weights for 1 and the temperature, to predict acceptance before a token is drafted.
_FORECAST_PRIOR = (1.0, -0.2)
# Weights for 1 and the log-odds of a runner-up's share, given that the tokens before it are wrong.
_RUNNER_UP_PRIOR = (0.0, 0.8)
_FAILURES_LOGGED = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 600.0
_PAUSE_PER_WASTED_SECOND = 100
# How fast the cost of a chain's later passes is learned, and the least share of a first it may be.
_CHAIN_LEARNING_RATE, _LEAST_CHAINED_SHARE = 0.1, 0.2


@dataclass(slots=True)
class DrafterHistory:
    """How one drafter has done on one sequence. It outlasts a preemption."""

    ledger: Ledger
    offset: Offset = field(default_factory=Offset)
    forecast_offset: Offset = field(default_factory=Offset)
    runner_up_offset: Offset = field(default_factory=Offset)


class TrackedDrafter:
    """Calls a drafter, times it, scores its tokens, and suspends it for a while when it fails.

    Attributes:
        seconds: All the time that the drafter has taken.
        outcomes, hits: Its tokens whose fate is known, verified or not, and the right ones.
    """

    def __init__(
        self,
        batch_drafter: BatchDrafter,
        costs: Costs | None,
        vocab_size: int,
        strict: bool,
        clock: Clock,
    ) -> None:
        self.batch_drafter, self.name, self.free = (
            batch_drafter,
            batch_drafter.name,
            batch_drafter.free,
        )
        self.costs = costs or LearnedCosts(seed=None)
        self.seconds = 0.0
        self._recent_savings = RecentSavings()
        self.has_drafted = False
        self._chained_share = 1.0
        self.failures = self.outcomes = self.hits = 0
        self.confirm_costs()
        self._calibrator = Calibrator((*batch_drafter.prior, *_RIVAL_PRIOR))
        self._forecaster = Calibrator(_FORECAST_PRIOR)
        self._runners_up = Calibrator(_RUNNER_UP_PRIOR)
        self._histories: WeakKeyDictionary[Sequence, DrafterHistory] = WeakKeyDictionary()
        self._vocab_size, self._strict, self._clock = vocab_size, strict, clock
        self._suspended_until, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    @property
    def suspended(self) -> bool:
        return self.failures > 0 and self._clock() < self._suspended_until

    def history(self, sequence: Sequence) -> DrafterHistory:
        if not (history := self._histories.get(sequence)):
            history = self._histories[sequence] = DrafterHistory(Ledger(self._recent_savings))
        return history

    def seconds_at_best(self, load: Load) -> float:
        """Estimate its time as if any slowing of its own since its last probe was only a stall."""
        self._confirmed_costs.slowdown = self.costs.slowdown
        return min(self.costs.seconds(load), self._confirmed_costs.seconds(load))

    def chained_seconds(self, queries: Iterable[DraftQuery]) -> float:
        """Estimate the time of a chain's later pass, which needs no wait and no planning."""
        load = Load.of((1, len(query.sequence.tokens)) for query in queries)
        return self._chained_share * self.costs.seconds(load)

    def confirm_costs(self) -> None:
        self._confirmed_costs = copy.copy(self.costs)  # Learning replaces its table, whole.

    def forecast(self, scheduled: ScheduledSequence) -> float:
        """Return the chance that the drafter's next token would be accepted, without asking it."""
        offset = self.history(scheduled.sequence).forecast_offset
        return self._forecaster.chance(_forecast_signals(scheduled), scheduled.mode, offset)

    def reset_confidence(self) -> None:
        self._calibrator.reset_confidence()
        self._forecaster.reset_confidence()

    def estimated_rows(self, query: DraftQuery) -> int:
        try:
            return self.batch_drafter.estimated_rows(query)
        except Exception as error:
            self._fail(error, [query.sequence], wasted=0.0)
            return 0

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        """Return the drafter's proposals, or empty ones if it fails, and learn what it costs."""
        started = self._clock()
        try:
            proposals = self.batch_drafter.propose(queries)
            for _, proposal in zip(queries, proposals, strict=True):
                self._check(proposal)
        except Exception as error:
            self._fail(error, [query.sequence for query in queries], self._clock() - started)
            for query in queries:
                self.release(query.sequence)  # Its state for these can no longer be trusted.
            return [Proposal() for _ in queries]
        seconds = self._clock() - started
        self.seconds += seconds
        if not self.free:
            self._observe(queries, seconds)
        return proposals

    def note_reply(self, sequence: Sequence) -> None:
        self._recent_savings.add(self.history(sequence).ledger.total)

    def release(self, sequence: Sequence) -> None:
        started = self._clock()
        try:
            self.batch_drafter.release(sequence)
        except Exception as error:
            if not self.suspended:
                self._fail(error, [sequence], self._clock() - started)
        self.seconds += self._clock() - started

    def score(
        self, scheduled: ScheduledSequence, query: DraftQuery, raw: Proposal, min_survival: float
    ) -> Proposal:
        """Give each token its chance of acceptance, in the light of other drafters' tokens.

        The result ends with the first token whose survival is below `min_survival`.
        """
        offset, rivals = self.history(query.sequence).offset, scheduled.drafts[query.depth :]
        scored = Proposal(runners_up=raw.runners_up, drafter=self.name, follows=query.drafted)
        survival = 1.0
        for place, token in enumerate(raw.tokens[: query.limit]):
            about_rival: Signals = (0.0, 0.0, 0.0)
            if place < len(rivals) and rivals[place].token == token:
                about_rival = (1.0, log_odds(rivals[place].chance), 0.0)
            elif place < len(rivals):
                about_rival, rivals = (0.0, 0.0, rivals[place].chance), []
            scored.tokens.append(token)
            scored.signals.append(signals := (*raw.signals[place], *about_rival))
            scored.chances.append(self._calibrator.chance(signals, scheduled.mode, offset))
            if (survival := survival * scored.chances[-1]) < min_survival:
                break
        return scored

    def runners_up(
        self, scheduled: ScheduledSequence, proposal: Proposal, place: int
    ) -> Iterator[tuple[int, float]]:
        """Yield a token's runners-up, each with its chance if the tokens before it are wrong."""
        for token, signals in _runners_up(proposal, place):
            offset = self.history(scheduled.sequence).runner_up_offset
            yield token, self._runners_up.chance(signals, scheduled.mode, offset)

    def learn(
        self, scheduled: ScheduledSequence, proposal: Proposal, new_tokens: list[int]
    ) -> list[bool]:
        """Learn from the proposed tokens that the step has tested, and say which were right.

        A token needs no row to be tested, only the true token at its place. So cutting drafts
        hides nothing from the estimator that would bias it.
        """
        depth, mode, outcomes = len(proposal.follows), scheduled.mode, []
        if new_tokens[:depth] != proposal.follows or len(new_tokens) <= depth:
            return []
        history = self.history(scheduled.sequence)
        for token, signals, true_token in zip(
            proposal.tokens, proposal.signals, new_tokens[depth:], strict=False
        ):
            outcomes.append(right := token == true_token)
            self._calibrator.learn(signals, mode, history.offset, right)
            if not right:
                self._learn_runners_up(scheduled, proposal, len(outcomes) - 1, true_token)
                break
        if not self.free:
            self.has_drafted |= bool(outcomes)
            signals = _forecast_signals(scheduled)
            for right in outcomes or [False]:  # An empty proposal gains no more than a wrong one.
                self._forecaster.learn(signals, mode, history.forecast_offset, right)
                self.outcomes += 1
                self.hits += right
        return outcomes

    def _learn_runners_up(
        self, scheduled: ScheduledSequence, proposal: Proposal, place: int, true_token: int
    ) -> None:
        offset = self.history(scheduled.sequence).runner_up_offset
        for token, signals in _runners_up(proposal, place):
            self._runners_up.learn(signals, scheduled.mode, offset, token == true_token)
            if token == true_token:
                break

    def _observe(self, queries: list[DraftQuery], seconds: float) -> None:
        """Learn from a proposal's time. A chain's is split among its passes as predicted."""
        load = load_of(queries)
        if further := max(query.passes for query in queries) - 1:
            first, later = self.costs.seconds(load), further * self.chained_seconds(queries)
            error = seconds / (first + later)
            # Bounded, so that a stall teaches little.
            change = min(max(error, 0.5), 2) ** (_CHAIN_LEARNING_RATE * later / (first + later))
            self._chained_share = min(max(self._chained_share * change, _LEAST_CHAINED_SHARE), 1)
            seconds = first * error
        self.costs.observe_drafter(load, seconds)

    def _check(self, proposal: Proposal) -> None:
        tokens, others = proposal.tokens, (t for own in proposal.runners_up for t, _ in own)
        in_range = all(type(t) is int and 0 <= t < self._vocab_size for t in (*tokens, *others))
        if not in_range or len(proposal.signals) != len(tokens):
            raise ValueError(f"it proposed {tokens[:16]!r}, which the model cannot verify")
        if any(len(each) != len(self.batch_drafter.prior) for each in proposal.signals):
            raise ValueError("it must give each token one signal for each weight of its prior")

    def _fail(self, error: Exception, sequences: list[Sequence], wasted: float) -> None:
        """Count a failure. Then end the sequences in strict mode, or else suspend the drafter."""
        self.failures += 1
        for sequence in sequences:
            sequence.speculation_counts.drafter_failures[self.name] += 1
            if self._strict:
                message = f"the drafter {self.name} failed: {first_line(error)}"
                sequence.drafter_error = EngineError(message)
                sequence.drafter_error.__cause__ = error
        if self._strict:
            return
        pause = max(self._pause, _PAUSE_PER_WASTED_SECOND * wasted)
        self._suspended_until = self._clock() + pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        if self.failures <= _FAILURES_LOGGED or self.failures.bit_count() == 1:
            logger.warning(
                "The drafter %s is paused for %.0f s after failure %d: %r",
                *(self.name, pause, self.failures, first_line(error)),
            )


def load_of(queries: Iterable[DraftQuery], max_unread: int = sys.maxsize) -> Load:
    """Describe a drafter's pass for the queries, were it at most `max_unread` tokens behind."""
    return Load.of(
        (min(query.estimated_rows, max_unread + len(query.expected)), len(query.sequence.tokens))
        for query in queries
    )


def _runners_up(proposal: Proposal, place: int) -> list[tuple[int, Signals]]:
    own = proposal.runners_up[place] if proposal.runners_up else ()
    return [(token, (1.0, log_odds(share))) for token, share in own]


def _forecast_signals(scheduled: ScheduledSequence) -> Signals:
    return 1.0, min(scheduled.sequence.sampler.temperature, 3.0)
