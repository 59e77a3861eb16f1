"""All that the engine sees of speculation: plan a step, time it, and learn from how it went."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from outrider.api.controls import PlannerControls
from outrider.api.results import SpeculationStats
from outrider.speculation.advice import Advisor
from outrider.speculation.drafters.interface import Proposer
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.journal import Journal
from outrider.speculation.planning import fairness
from outrider.speculation.planning.overrides import Overrides
from outrider.speculation.planning.planner import Planner
from outrider.speculation.reply_tally import ReplyTally
from outrider.speculation.step import Bid, Clock, Step
from outrider.speculation.track import Track
from outrider.speculation.tracked_drafter import TrackedDrafter


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """What a speculator is made from. A drafter without `drafter_costs` is timed from scratch."""

    drafters: Sequence[Proposer]
    target_costs: Costs
    drafter_costs: Mapping[str, Costs] = field(default_factory=dict)
    max_draft_tokens: int
    fixed: bool = False
    strict: bool = False
    controls: PlannerControls = field(default_factory=PlannerControls)
    journal: Journal | None = None


class Speculator:
    """For each step: `plan`, the target's pass, `note_pass`, and `settle` for each bid."""

    def __init__(
        self, setup: Speculation, vocab_size: int, clock: Clock = time.perf_counter
    ) -> None:
        self._sources = {
            drafter.name: TrackedDrafter(
                drafter, setup.drafter_costs.get(drafter.name), vocab_size, setup.strict, clock
            )
            for drafter in setup.drafters
        }
        sources = list(self._sources.values())
        overrides = Overrides(setup.controls, setup.max_draft_tokens, setup.fixed)
        self._planner = Planner(sources, setup.target_costs, setup.controls, overrides)
        self._costs, self._journal, self._clock = setup.target_costs, setup.journal, clock
        self._advisor = Advisor(sources, setup.target_costs, setup.fixed)
        self._totals = ReplyTally()

    def stats(self) -> SpeculationStats:
        """Return the totals over all sequences. Any thread may call this."""
        return replace(self._totals.stats(), drafter_failures=self.failures)

    @property
    def failures(self) -> Counter[str]:
        return +Counter({name: source.failures for name, source in self._sources.items()})

    @property
    def drafting_seconds(self) -> Counter[str]:
        return Counter({name: source.seconds for name, source in self._sources.items()})

    def plan(self, bids: Sequence[Bid], spare_rows: int) -> Step:
        """Each bid's `draft` is then to be verified. The caller may lower its `verified`."""
        step = Step(bids, spare_rows, self._clock, started=self._clock())
        if any(bid.decoding for bid in bids):
            self._planner.plan(step)
        step.draft_seconds = self._clock() - step.started
        return step

    def note_pass(self, step: Step, experts_touched: float) -> None:
        """The target's pass has just ended: learn from its time."""
        step.experts_touched = experts_touched
        step.verify_seconds = self._clock() - step.started - step.draft_seconds
        load = step.load(with_drafts=True)
        predicted = self._costs.seconds(load)
        load = load._replace(experts=experts_touched)
        if self._sources:
            self._costs.observe(load, step.verify_seconds)
        # Scaled to what this pass took, so that a hiccup of the machine is not blamed on drafts.
        scale = step.verify_seconds / self._costs.seconds(load)
        step.plain_seconds = scale * self._costs.seconds(step.load(with_drafts=False))
        step.plain_token_seconds = scale * self._planner.plain_token_seconds(step)
        self._planner.explorer.after_step(step, predicted)
        if all(bid.decoding for bid in step.bids):
            expected = sum(sum(bid.survivals()[: bid.verified]) for bid in step.bids)
            seconds = step.routine_seconds() + step.verify_seconds
            self._planner.pace.note_step(
                1 + expected / len(step.bids), seconds / step.plain_seconds
            )
        if self._journal:
            self._journal.note_step(step, predicted)
        self._advisor.note_step(step)

    def settle(self, step: Step, bid: Bid, text: Sequence[int]) -> None:
        """`text` is the tokens that the request has gained, of which prefill may have none."""
        plain_seconds = step.plain_seconds + len(text[1:]) * step.plain_token_seconds
        fairness.settle(bid.track, plain_seconds, step.draft_seconds + step.verify_seconds)
        bid.track.read(text)
        if bid.decoding:
            self._count_and_learn(step, bid, text, plain_seconds)
        # Once a step, and before a caller hears that its reply is whole.
        if self._journal and (bid is step.bids[-1] or bid.track.subject.finished):
            self._journal.flush()

    def release(self, track: Track) -> None:
        """The request has ended, or has been preempted."""
        if track.subject.finished:
            self._planner.pace.note_reply(track)
        # No drafter has seen a request that opted out, and none is to remember its reply.
        for source in self._sources.values() if track.speculates else ():
            source.release(track)

    def _count_and_learn(
        self, step: Step, bid: Bid, text: Sequence[int], plain_seconds: float
    ) -> None:
        bid.accepted = accepted = sum(a == b for a, b in zip(text, bid.draft, strict=False))
        for tally in (bid.track.tally, self._totals):
            tally.tokens += len(text)
            tally.plain_seconds += plain_seconds
            tally.draft_seconds += step.draft_seconds
            tally.verify_seconds += step.verify_seconds
            tally.count_drafts([guess.drafter for guess in bid.guesses[: bid.verified]], accepted)
            if not bid.verified:
                tally.stood_down[bid.reason.value] += 1
            tally.steps += 1
        if self._journal:
            self._journal.note_draft(bid, accepted)
        for answer in bid.answers:
            for chance, right in self._sources[answer.drafter].learn(bid, answer, text):
                if self._journal:
                    self._journal.note_outcome(bid, answer.drafter, chance, right)
