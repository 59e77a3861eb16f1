"""Plans one step: whom to ask for guesses, and how many of each request's to verify."""

from collections.abc import Sequence

from outrider.api.controls import PlannerControls
from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.planning import fairness
from outrider.speculation.planning.drafting import Drafting
from outrider.speculation.planning.exploration import Explorer
from outrider.speculation.planning.overrides import Limits, Overrides
from outrider.speculation.planning.pace import Pace
from outrider.speculation.planning.tradeoff import Tradeoff
from outrider.speculation.planning.valuation import Valuation
from outrider.speculation.step import Bid, Step
from outrider.speculation.track import Reason
from outrider.speculation.tracked_drafter import TrackedDrafter
from outrider.system.arrays import ceil_div

# What each request drafts in a periodic uncut step, unless a control says how many.
_UNCUT_DRAFTS = 4


class Planner:
    def __init__(
        self,
        sources: Sequence[TrackedDrafter],
        costs: Costs,
        controls: PlannerControls,
        overrides: Overrides,
    ) -> None:
        self.pace = Pace()
        self.explorer = Explorer(sources)
        self._sources, self._costs, self._controls = sources, costs, controls
        self._overrides = overrides
        self._steps = 0

    def plan(self, step: Step) -> None:
        """Fill in each bid's guesses, and how many of them are verified."""
        decoding = [bid for bid in step.bids if bid.decoding]
        self._set_modes(decoding)
        self._steps += 1
        period = self._controls.explore_every
        uncut = period is not None and period > 0 and self._steps % period == 0
        limits = self._limits(len(decoding), uncut)
        if not self._limit_bids(step, limits):
            return

        tradeoff = self._tradeoff(step, limits)
        drafting = Drafting(self._sources, step.bids, limits.forced)
        drafting.ask_free_drafters()
        if limits.forced:
            drafting.ask_costly_drafters(lambda source, questions: questions)
        else:
            tradeoff.raise_value_of_time([bid.survivals() for bid in step.bids])
            drafting.ask_costly_drafters(Valuation(step, tradeoff, self.pace).worth_asking)
        probing = period is None and not limits.forced
        if probing:
            self.explorer.probe_drafters(step, drafting, tradeoff)
        survivals = [_eligible(bid, limits) for bid in step.bids]
        self._choose_rows(step, tradeoff, limits, survivals)
        if probing and self._controls.step_costs is None:
            self.explorer.probe_rows(step, tradeoff, survivals)
        for bid in decoding if uncut else ():
            bid.exploring = True

    def plain_token_seconds(self, step: Step) -> float:
        """What a step would take if all its requests were decoding plainly."""
        return self._costs.seconds(Load.of((1, bid.context) for bid in step.bids))

    def _limits(self, batch_size: int, uncut: bool) -> Limits:
        limits = self._overrides.limits(batch_size)
        if uncut:  # a step of `explore_every`, which lifts all cuts
            most = limits.most_drafted if limits.forced else min(limits.most_drafted, _UNCUT_DRAFTS)
            return Limits(most, forced=True, min_survival=0.0, most_verified=most)
        if limits.forced:
            return limits
        # No use in drafting what would be cut.
        return limits._replace(most_drafted=min(limits.most_drafted, limits.most_verified))

    def _set_modes(self, bids: Sequence[Bid]) -> None:
        """The kind of text by whose rates each bid's chances go. Otherwise it is prose."""
        setting, modes = self._controls.code_mode, [bid.track.mode_tracker.mode for bid in bids]
        if setting == "request" or (setting == "gated" and len(set(modes)) == 1):
            for bid, mode in zip(bids, modes, strict=True):
                bid.mode = mode

    def _limit_bids(self, step: Step, limits: Limits) -> bool:
        """Set how many tokens each bid may draft, and say whether any may draft at all."""
        bidders = sum(bid.limit > 0 and bid.track.speculates for bid in step.bids)
        # Forced drafts get an even share, so that little is drafted that there are no rows for.
        room = ceil_div(step.spare_rows, max(bidders, 1)) if limits.forced else step.spare_rows
        for bid in step.bids:
            if not (bid.track.speculates and self._sources):
                bid.limit, bid.reason = 0, Reason.OFF
            elif not (bid.limit and room):
                bid.limit, bid.reason = 0, Reason.NO_ROOM
            elif not limits.most_drafted:
                bid.limit, bid.reason = 0, Reason.CONTROL
            else:
                bid.limit = min(bid.limit, room, limits.most_drafted)
        return any(bid.limit for bid in step.bids)

    def _tradeoff(self, step: Step, limits: Limits) -> Tradeoff:
        load, bids = step.load(with_drafts=False), step.bids
        plain_step, plain_token = self._costs.seconds(load), self.plain_token_seconds(step)
        return Tradeoff(
            costs=self._costs,
            tokens_per_second=self.pace.gain * len(bids) / plain_token,
            plain_rows=load.rows,
            plain_seconds=plain_step,
            spare_rows=step.spare_rows,
            contexts=[bid.context for bid in bids],
            allowances=[fairness.allowance(bid.track, plain_step, plain_token) for bid in bids],
            one_length=self._controls.lengths == "batch",
            min_survival=limits.min_survival,
        )

    def _choose_rows(
        self, step: Step, tradeoff: Tradeoff, limits: Limits, survivals: Sequence[list[float]]
    ) -> None:
        if limits.forced:
            lengths = if_unfair = tradeoff.all_that_fit(survivals)
        else:
            # Time that has gone into drafting is no reason to throw the drafts away.
            spent = min(step.routine_seconds(), tradeoff.slack_seconds)
            lengths = if_unfair = tradeoff.best(survivals, spent).lengths
            if len(lengths) > 1 and 0 in lengths:  # only to report why a request got none
                if_unfair = tradeoff.best(survivals, 0.0, fair=False).lengths
        for bid, own, length, rows in zip(step.bids, survivals, lengths, if_unfair, strict=True):
            bid.verified = length
            if length:
                bid.reason = Reason.NO_ROOM  # only a lack of pages can still take its rows
            else:
                bid.reason = Reason.FAIRNESS if rows else self._why_no_rows(bid, limits, bool(own))

    def _why_no_rows(self, bid: Bid, limits: Limits, eligible: bool) -> Reason:
        """Why a bid got no rows, where the drafting has not said so already."""
        below_the_cut = bid.guesses and bid.guesses[0].chance < limits.min_survival
        if below_the_cut or (bid.guesses and not limits.most_verified):
            return Reason.CONTROL
        if bid.guesses and (limits.forced or not eligible):
            return Reason.NO_ROOM
        if bid.reason is not Reason.NO_GUESS:
            return bid.reason
        if bid.guesses:
            return Reason.UNLIKELY
        return Reason.FAILED if any(source.benched for source in self._sources) else bid.reason


def _eligible(bid: Bid, limits: Limits) -> list[float]:
    """The survivals of the guesses that may get a row."""
    survivals = [s for s in bid.survivals()[: limits.most_verified] if s >= limits.min_survival]
    if not limits.forced:
        # Nothing follows an end token, and the target's own row gives that one for nothing.
        ends = bid.track.subject.sampler.end_tokens
        ended = (depth for depth, guess in enumerate(bid.guesses) if guess.token in ends)
        del survivals[next(ended, len(survivals)) :]
    return survivals
