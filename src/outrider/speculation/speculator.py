"""All that the engine sees of speculation: plan a step, time it, and learn from how it went."""

import time
from collections import Counter, abc
from dataclasses import dataclass, field, replace
from functools import partial

from outrider.api.controls import PlannerControls
from outrider.api.results import SpeculationStats
from outrider.sequence.sequence import Sequence
from outrider.sequence.speculation_counts import SpeculationCounts
from outrider.speculation.advice import Advisor
from outrider.speculation.drafters.interface import BatchDrafter
from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.plan_log import PlanLog
from outrider.speculation.planning import fairness
from outrider.speculation.planning.planner import Planner
from outrider.speculation.planning.policy import DraftPolicy
from outrider.speculation.step import Clock, ScheduledSequence, Step
from outrider.speculation.tracked_drafter import TrackedDrafter


@dataclass(frozen=True, kw_only=True)
class SpeculatorSetup:
    """The drafters and settings of a speculator. Costs that are not given are learned from zero.

    Attributes:
        fixed: Always draft and verify `max_draft_tokens`, whatever that costs.
        has_leaves: The target can verify second choices beside a draft.
        strict: A drafter's failure ends its requests, instead of suspending the drafter.
    """

    drafters: abc.Sequence[BatchDrafter]
    target_costs: Costs
    drafter_costs: abc.Mapping[str, Costs] = field(default_factory=dict)
    max_draft_tokens: int
    fixed: bool = False
    has_leaves: bool = False
    strict: bool = False
    controls: PlannerControls = field(default_factory=PlannerControls)
    plan_log: PlanLog | None = None


class Speculator:
    """In each step, the engine calls `plan`, runs the target, then `note_forward` and `settle`.

    If it `learns_late`, those two leave their counting and learning to `learn`, which the engine
    calls while a device runs the next step. So that step is planned on estimates one step old.
    """

    def __init__(
        self, setup: SpeculatorSetup, vocab_size: int, clock: Clock = time.perf_counter
    ) -> None:
        drafters = [
            TrackedDrafter(
                each, setup.drafter_costs.get(each.name), vocab_size, setup.strict, clock
            )
            for each in setup.drafters
        ]
        policy = DraftPolicy(setup.controls, setup.max_draft_tokens, setup.fixed)
        self._planner = Planner(drafters, setup.target_costs, policy, setup.has_leaves)
        self._drafters = self._planner.drafters_by_name
        self._costs, self._plan_log, self._clock = setup.target_costs, setup.plan_log, clock
        self._advisor = Advisor(drafters, setup.target_costs, setup.fixed)
        self._totals = SpeculationCounts()
        self.learns_late = False
        self._lessons: list[abc.Callable[[], None]] = []

    @property
    def drafting_seconds(self) -> Counter[str]:
        return Counter({name: drafter.seconds for name, drafter in self._drafters.items()})

    def stats(self) -> SpeculationStats:
        """Return the totals over all sequences. Any thread may call this."""
        failures = {name: each.failures for name, each in self._drafters.items() if each.failures}
        return replace(self._totals.stats(), drafter_failures=failures)

    def plan(self, scheduled: list[ScheduledSequence], max_rows: int) -> Step:
        """Fill in each sequence's `drafts`, `verified` and `leaves`. The caller may `cut` them."""
        spare_rows = max_rows - sum(each.rows for each in scheduled)
        step = Step(scheduled, spare_rows, self._clock, started=self._clock())
        if any(each.decoding for each in scheduled):
            self._planner.plan(step)
        step.draft_seconds = self._clock() - step.started
        return step

    def note_forward(self, step: Step, experts_touched: float) -> None:
        """Learn from the time of the target's forward pass, which has just ended."""
        step.experts_touched = experts_touched
        step.verify_seconds = self._clock() - step.started - step.draft_seconds
        load = step.load(with_drafts=True)
        predicted = self._costs.seconds(load)
        load = load._replace(experts=experts_touched)
        if self._drafters:
            self._now_or_later(partial(self._learn_costs, load, step.verify_seconds))
        # Scaled to what this pass took, so that a stall of the machine is not blamed on drafts.
        scale = step.verify_seconds / self._costs.seconds(load)
        step.plain_seconds = scale * self._costs.seconds(step.load(with_drafts=False))
        step.plain_token_seconds = scale * self._planner.plain_token_seconds(step)
        self._planner.explorer.note_step(step, predicted)
        self._planner.pace.note_step(step)
        if self._plan_log:
            self._plan_log.note_step(step, predicted)
        self._advisor.note_step(step)

    def settle(self, step: Step, scheduled: ScheduledSequence, new_tokens: list[int]) -> None:
        """Count and learn from the tokens that a sequence gained. In prefill there may be none."""
        sequence = scheduled.sequence
        plain_seconds = step.plain_seconds + len(new_tokens[1:]) * step.plain_token_seconds
        fairness.settle(sequence, plain_seconds, step.draft_seconds + step.verify_seconds)
        if scheduled.decoding:
            scheduled.note_accepted(new_tokens)
        self._now_or_later(partial(self._learn_from, step, scheduled, new_tokens, plain_seconds))

    def learn(self) -> None:
        lessons, self._lessons = self._lessons, []
        for lesson in lessons:
            lesson()

    def release(self, sequence: Sequence) -> None:
        """Free the drafters' state for a sequence that has ended or been preempted."""
        if sequence.has_whole_reply:
            self._planner.pace.note_reply(sequence)
        # No drafter has seen a request that opted out, and none is to remember its reply.
        for drafter in self._drafters.values() if sequence.speculates else ():
            drafter.release(sequence)
            if sequence.has_whole_reply:
                drafter.note_reply(sequence)

    def _now_or_later(self, lesson: abc.Callable[[], None]) -> None:
        if self.learns_late:
            self._lessons.append(lesson)
        else:
            lesson()

    def _learn_costs(self, load: Load, seconds: float) -> None:
        self._costs.observe_target(load, seconds)
        for drafter in self._drafters.values():
            if not drafter.free:
                drafter.costs.note_slowdown(self._costs.slowdown)

    def _learn_from(
        self, step: Step, scheduled: ScheduledSequence, new_tokens: list[int], plain_seconds: float
    ) -> None:
        sequence = scheduled.sequence
        if scheduled.decoding:
            for counts in (sequence.speculation_counts, self._totals):
                counts.tokens += len(new_tokens)
                counts.plain_seconds += plain_seconds
                counts.draft_seconds += step.draft_seconds
                counts.verify_seconds += step.verify_seconds
                counts.steps += 1
                counts.count_drafts(scheduled.counted, scheduled.accepted)
                if not scheduled.verified:
                    counts.stood_down[scheduled.reason.value] += 1
            self._learn_acceptance(scheduled, new_tokens)
        # The log is written once a step, and before a caller hears that its reply is whole.
        if self._plan_log and (scheduled is step.scheduled[-1] or sequence.has_whole_reply):
            self._plan_log.flush()

    def _learn_acceptance(self, scheduled: ScheduledSequence, new_tokens: list[int]) -> None:
        if self._plan_log:
            self._plan_log.note_draft(scheduled)
        for proposal in scheduled.proposals:
            outcomes = self._drafters[proposal.drafter].learn(scheduled, proposal, new_tokens)
            if self._plan_log:
                self._plan_log.note_outcomes(scheduled, proposal, outcomes)
