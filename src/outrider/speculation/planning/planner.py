"""Plans one step: which drafters to ask, and how many of each sequence's drafts to verify."""

from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.planning import fairness
from outrider.speculation.planning.backoff import Backoff
from outrider.speculation.planning.drafting import Drafting, in_full
from outrider.speculation.planning.exploration import Explorer
from outrider.speculation.planning.leaves import LIKELY_LEAF, RUNNERS_UP, Tree, leaves_of
from outrider.speculation.planning.pace import Pace
from outrider.speculation.planning.policy import DraftLimits, DraftPolicy
from outrider.speculation.planning.tradeoff import Survivals, Tradeoff
from outrider.speculation.planning.valuation import Valuation
from outrider.speculation.step import Reason, ScheduledSequence, Step
from outrider.speculation.tracked_drafter import TrackedDrafter
from outrider.system.arrays import ceil_div


class Planner:
    def __init__(
        self, drafters: list[TrackedDrafter], costs: Costs, policy: DraftPolicy, has_leaves: bool
    ) -> None:
        self.pace = Pace()
        self.explorer = Explorer(drafters)
        self._backoff = Backoff()
        self._drafters, self._costs, self._policy = drafters, costs, policy
        self._has_leaves = has_leaves and not policy.one_length
        self.drafters_by_name = {drafter.name: drafter for drafter in drafters}

    def plan(self, step: Step) -> None:
        """Fill in each sequence's draft tokens, and how many of them are verified."""
        policy, decoding = self._policy, [each for each in step.scheduled if each.decoding]
        policy.set_text_modes(decoding)
        limits = policy.next_limits(len(decoding))
        if not self._apply_limits(step, limits):
            return

        for each in decoding:
            each.exploring = limits.exploring
        drafting = Drafting(self._drafters, step.scheduled, limits.forced)
        drafting.ask_free_drafters()
        if limits.forced:
            drafting.ask_costly_drafters(in_full)
            survivals = [_eligible(each, limits) for each in step.scheduled]
            self._choose_rows(step, self._tradeoff(step, limits), limits, survivals)
        else:
            self._plan_by_costs(step, drafting, limits)

    def plain_token_seconds(self, step: Step) -> float:
        """Estimate the step's time if all its sequences were decoding without drafts."""
        return self._costs.seconds(Load.of((1, each.context) for each in step.scheduled))

    def _plan_by_costs(self, step: Step, drafting: Drafting, limits: DraftLimits) -> None:
        is_resting = self._backoff.skips(step)
        if is_resting and not any(each.drafts for each in step.scheduled):
            return
        tradeoff = self._tradeoff(step, limits)
        tradeoff.raise_value_of_time([each.survivals() for each in step.scheduled])
        if not is_resting:
            may_pay = self._has_leaves and tradeoff.tokens_per_leaf < LIKELY_LEAF
            for each in step.scheduled:
                each.runners_up = RUNNERS_UP if may_pay and each.limit > 1 else 0
            drafting.ask_costly_drafters(Valuation(step, tradeoff, self.pace).worth_asking)
            if self._policy.probes_drafters:
                self.explorer.probe_drafters(step, drafting, tradeoff, 1 + self._backoff.skipped)
            self._backoff.note_plan(step, bool(drafting.consulted), tradeoff.plain_seconds)
        trees = [self._tree(each, tradeoff, limits) for each in step.scheduled]
        survivals = [tree.worth for tree in trees]
        self._choose_rows(step, tradeoff, limits, survivals)
        if self._policy.probes_rows:
            self.explorer.probe_rows(step, tradeoff, survivals)
        for each, tree in zip(step.scheduled, trees, strict=True):
            tree.share_rows(each)

    def _tree(self, each: ScheduledSequence, tradeoff: Tradeoff, limits: DraftLimits) -> Tree:
        chain = _eligible(each, limits)
        leaves = leaves_of(each, chain, self.drafters_by_name) if chain and self._has_leaves else ()
        likely = (leaf for leaf in leaves if leaf.survival >= limits.min_survival)
        handicap = tradeoff.handicap_of_leaf(each.context)
        return Tree(chain, likely, handicap, min(each.limit, limits.max_verified))

    def _apply_limits(self, step: Step, limits: DraftLimits) -> bool:
        """Set how many tokens each sequence may draft, and say whether any may draft at all."""
        drafting = sum(each.limit > 0 and each.sequence.speculates for each in step.scheduled)
        # Forced drafts get an even share, so that little is drafted that there are no rows for.
        room = ceil_div(step.spare_rows, max(drafting, 1)) if limits.forced else step.spare_rows
        for each in step.scheduled:
            if not (each.sequence.speculates and self._drafters):
                each.limit, each.reason = 0, Reason.OFF
            elif not (each.limit and room):
                each.limit, each.reason = 0, Reason.NO_ROOM
            elif not limits.max_drafted:
                each.limit, each.reason = 0, Reason.CONTROL
            else:
                each.limit = min(each.limit, room, limits.max_drafted)
        return any(each.limit for each in step.scheduled)

    def _tradeoff(self, step: Step, limits: DraftLimits) -> Tradeoff:
        load, batch = step.load(with_drafts=False), step.scheduled
        plain_step, plain_token = self._costs.seconds(load), self.plain_token_seconds(step)
        return Tradeoff(
            costs=self._costs,
            tokens_per_second=self.pace.gain * len(batch) / plain_token,
            plain_rows=load.rows,
            plain_seconds=plain_step,
            spare_rows=step.spare_rows,
            contexts=[each.context for each in batch],
            allowances=[fairness.allowance(s.sequence, plain_step, plain_token) for s in batch],
            one_length=self._policy.one_length,
            min_survival=limits.min_survival,
        )

    def _choose_rows(
        self, step: Step, tradeoff: Tradeoff, limits: DraftLimits, survivals: Survivals
    ) -> None:
        if limits.forced:
            lengths = if_unfair = tradeoff.all_that_fit(survivals)
        else:
            # Time that has gone into drafting is no reason to throw the drafts away.
            spent = min(step.routine_seconds(), tradeoff.slack_seconds)
            lengths = if_unfair = tradeoff.best(survivals, spent).lengths
            if len(lengths) > 1 and 0 in lengths:  # This only serves to report why one got none.
                if_unfair = tradeoff.best(survivals, 0.0, fair=False).lengths
        for index, each in enumerate(step.scheduled):
            each.verified = lengths[index]
            if each.verified:
                each.reason = Reason.NO_ROOM  # Only a lack of pages can still take its rows.
            elif if_unfair[index]:
                each.reason = Reason.FAIRNESS
            else:
                each.reason = self._why_no_rows(each, limits, eligible=bool(survivals[index]))

    def _why_no_rows(self, each: ScheduledSequence, limits: DraftLimits, eligible: bool) -> Reason:
        if each.drafts and (each.drafts[0].chance < limits.min_survival or not limits.max_verified):
            return Reason.CONTROL
        if each.drafts and (limits.forced or not eligible):
            return Reason.NO_ROOM
        if each.reason is not Reason.NO_GUESS:  # The drafting has already said why.
            return each.reason
        if each.drafts:
            return Reason.UNLIKELY
        return Reason.FAILED if any(d.suspended for d in self._drafters) else Reason.NO_GUESS


def _eligible(each: ScheduledSequence, limits: DraftLimits) -> list[float]:
    """Return the survivals of the draft tokens that may get a row."""
    survivals = [s for s in each.survivals()[: limits.max_verified] if s >= limits.min_survival]
    if not limits.forced:
        # Nothing follows an end token, and the target's own row gives that one for nothing.
        ends = each.sequence.sampler.end_tokens
        ended = (depth for depth, draft in enumerate(each.drafts) if draft.token in ends)
        del survivals[next(ended, len(survivals)) :]
    return survivals
