"""A drafter, with all that has been learned about it: how right, how costly and how reliable."""

import logging
from collections.abc import Sequence

from outrider.api.errors import EngineError, first_line
from outrider.speculation.drafters.interface import Ask, Draft, Proposer, Signals
from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.survival import Calibrator, log_odds
from outrider.speculation.step import Answer, Bid, Clock, DraftToken
from outrider.speculation.track import Track

logger = logging.getLogger(__name__)

# Weights for: another drafter agrees, that one's log-odds, and the chance of one that disagrees.
_RIVAL_PRIOR = (1.0, 0.6, -1.0)
# Weights for 1 and the temperature, to foresee a guess that has not been made.
_OUTLOOK_PRIOR = (1.0, -0.2)
# Until it has been timed, a drafter is taken to be nearly free.
_UNTIMED = {1: 1e-4, 2: 2e-4}
_FAILURES_LOGGED = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 600.0
_PAUSE_PER_WASTED_SECOND = 100


class TrackedDrafter:
    """
    Attributes:
        seconds: All the time that the drafter has taken.
        outcomes, hits: Its guesses whose fate is known, verified or not, and the right ones.
    """

    def __init__(
        self, drafter: Proposer, costs: Costs | None, vocab_size: int, strict: bool, clock: Clock
    ) -> None:
        self.drafter, self.name = drafter, drafter.name
        self.costs = costs or LearnedCosts(_UNTIMED, per_context=0.0)
        self.seconds = 0.0
        self._confirmed_costs = self.costs.frozen()
        self.has_guessed = False
        self.failures = self.outcomes = self.hits = 0
        self._calibrator = Calibrator((*drafter.prior, *_RIVAL_PRIOR))
        self._outlook = Calibrator(_OUTLOOK_PRIOR)
        self._vocab_size, self._strict, self._clock = vocab_size, strict, clock
        self._benched_until, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    @property
    def benched(self) -> bool:
        return self.failures > 0 and self._clock() < self._benched_until

    def seconds_at_best(self, load: Load) -> float:
        """What it would take if all the slowing since its last probe was only a stall."""
        return min(self.costs.seconds(load), self._confirmed_costs.seconds(load))

    def confirm_costs(self) -> None:
        self._confirmed_costs = self.costs.frozen()

    def outlook(self, bid: Bid) -> float:
        """The chance that a guess would be right, before asking for it."""
        offset = bid.track.offsets[self._outlook]
        return self._outlook.chance(_outlook_signals(bid), bid.mode, offset)

    def reopen(self) -> None:
        self._calibrator.reopen()
        self._outlook.reopen()

    def ask(self, bids: Sequence[Bid], asks: Sequence[Ask], load: Load | None) -> Sequence[Draft]:
        """The drafts, which are empty if the drafter failed. With a `load`, its cost is learned."""
        started = self._clock()
        try:
            if not self.drafter.free:
                self._foresee(asks)
            drafts = self.drafter.propose(asks)
            for _, draft in zip(asks, drafts, strict=True):
                self._check(draft)
        except Exception as error:
            self._bench(error, [bid.track for bid in bids], self._clock() - started)
            for bid in bids:
                self.release(bid.track)  # its state for these can no longer be trusted
            return [Draft() for _ in asks]
        seconds = self._clock() - started
        self.seconds += seconds
        if load:
            self.costs.observe(load, seconds)
        return drafts

    def release(self, track: Track) -> None:
        started = self._clock()
        try:
            self.drafter.release(track.subject)
        except Exception as error:
            if not self.benched:
                self._bench(error, [track], self._clock() - started)
        self.seconds += self._clock() - started

    def appraise(self, bid: Bid, ask: Ask, draft: Draft, least_survival: float) -> Answer:
        """Give each token its chance, in the light of the guesses that the bid already has."""
        offset, rivals = bid.track.offsets[self._calibrator], bid.guesses[len(ask.guesses) :]
        guesses: list[DraftToken] = []
        evidence: list[Signals] = []
        survival = 1.0
        for depth, token in enumerate(draft.tokens[: ask.limit]):
            about_rival: Signals = (0.0, 0.0, 0.0)
            if depth < len(rivals) and rivals[depth].token == token:
                about_rival = (1.0, log_odds(rivals[depth].chance), 0.0)
            elif depth < len(rivals):
                about_rival, rivals = (0.0, 0.0, rivals[depth].chance), []
            evidence.append((*draft.signals[depth], *about_rival))
            chance = self._calibrator.chance(evidence[-1], bid.mode, offset)
            guesses.append(DraftToken(token, chance, self.name))
            if (survival := survival * chance) < least_survival:
                break
        return Answer(self.name, ask.guesses, guesses, evidence)

    def learn(self, bid: Bid, answer: Answer, text: Sequence[int]) -> list[tuple[float, bool]]:
        """Each chance that `text`, the step's new tokens, puts to the test, with its outcome.

        A guess needs no row to be tested, only the true token at its place. So cutting drafts
        hides nothing from the estimator that would bias it.
        """
        depth, offsets, outcomes = len(answer.basis), bid.track.offsets, []
        if text[:depth] != answer.basis or len(text) <= depth:
            return []
        for guess, signals, token in zip(
            answer.guesses, answer.signals, text[depth:], strict=False
        ):
            right = guess.token == token
            self._calibrator.learn(signals, bid.mode, offsets[self._calibrator], right)
            outcomes.append((guess.chance, right))
            if not right:
                break
        if not self.drafter.free:
            self.has_guessed |= bool(outcomes)
            for right in [right for _, right in outcomes] or [False]:  # silence gains nothing
                self._outlook.learn(_outlook_signals(bid), bid.mode, offsets[self._outlook], right)
                self.outcomes += 1
                self.hits += right
        return outcomes

    def _foresee(self, asks: Sequence[Ask]) -> None:
        for ask in asks:
            answers = min(ask.limit, len(ask.expected) + self.drafter.reach)
            ask.subject.sampler.foresee(len(ask.guesses) + answers)

    def _check(self, draft: Draft) -> None:
        tokens = draft.tokens
        in_range = all(type(token) is int and 0 <= token < self._vocab_size for token in tokens)
        if not in_range or len(draft.signals) != len(tokens):
            raise ValueError(f"it proposed {tokens[:16]!r}, which the model cannot verify")

    def _bench(self, error: Exception, tracks: Sequence[Track], wasted: float) -> None:
        self.failures += 1
        for track in tracks:
            track.tally.failures[self.name] += 1
        if self._strict:
            for track in tracks:
                track.failure = EngineError(f"the drafter {self.name} failed: {first_line(error)}")
                track.failure.__cause__ = error
            return
        pause = max(self._pause, _PAUSE_PER_WASTED_SECOND * wasted)
        self._benched_until = self._clock() + pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        if self.failures <= _FAILURES_LOGGED or self.failures.bit_count() == 1:
            logger.warning(
                "The drafter %s is paused for %.0f s after failure %d: %r",
                *(self.name, pause, self.failures, first_line(error)),
            )


def _outlook_signals(bid: Bid) -> Signals:
    return 1.0, min(bid.track.subject.sampler.temperature, 3.0)
