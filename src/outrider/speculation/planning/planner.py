"""Plans one step: whom to ask for guesses, and how many of each request's to verify."""

from collections.abc import Sequence

from outrider.core.arrays import ceil_div
from outrider.core.controls import PlannerControls
from outrider.speculation.estimates.costs import Costs, Load
from outrider.speculation.planning import fairness
from outrider.speculation.planning.drafting import Drafting
from outrider.speculation.planning.exploration import Explorer
from outrider.speculation.planning.market import Market
from outrider.speculation.planning.pace import Pace
from outrider.speculation.planning.steering import Rules, Steering
from outrider.speculation.planning.valuation import Valuation
from outrider.speculation.source import Source
from outrider.speculation.step import Bid, Step
from outrider.speculation.track import Reason

# What each request drafts in a periodic uncut step, unless a control says how many.
_UNCUT_DRAFTS = 4


class Planner:
    def __init__(
        self,
        sources: Sequence[Source],
        costs: Costs,
        controls: PlannerControls,
        steering: Steering,
    ) -> None:
        self.pace = Pace()
        self.explorer = Explorer(sources)
        self._sources, self._costs, self._controls = sources, costs, controls
        self._steering = steering
        self._steps = 0

    def plan(self, step: Step) -> None:
        """Fill in each bid's guesses, and how many of them are verified."""
        decoding = [bid for bid in step.bids if bid.decoding]
        self._set_modes(decoding)
        self._steps += 1
        period = self._controls.explore_every
        uncut = period is not None and period > 0 and self._steps % period == 0
        rules = self._rules(len(decoding), uncut)
        if not self._set_limits(step, rules):
            return

        market = self._market(step, rules)
        drafting = Drafting(self._sources, step.bids, rules.forced)
        drafting.ask_free_drafters()
        if rules.forced:
            drafting.ask_costly_drafters(lambda source, questions: questions)
        else:
            market.raise_rate_to_reach([bid.survivals() for bid in step.bids])
            drafting.ask_costly_drafters(Valuation(step, market, self.pace).worth_asking)
        probing = period is None and not rules.forced
        if probing:
            self.explorer.probe_drafters(step, drafting, market)
        survivals = [_eligible(bid, rules) for bid in step.bids]
        self._choose_rows(step, market, rules, survivals)
        if probing and self._controls.step_costs is None:
            self.explorer.probe_rows(step, market, survivals)
        for bid in decoding if uncut else ():
            bid.exploring = True

    def plain_token_seconds(self, step: Step) -> float:
        """What a step would take if all its requests were decoding plainly."""
        return self._costs.seconds(Load.of((1, bid.context) for bid in step.bids))

    def _rules(self, batch_size: int, uncut: bool) -> Rules:
        rules = self._steering.rules(batch_size)
        if uncut:
            most = rules.most if rules.forced else min(rules.most, _UNCUT_DRAFTS)
            return Rules(most, forced=True, min_survival=0.0, most_verified=most)
        if rules.forced:
            return rules
        # No use in drafting what would be cut.
        return rules._replace(most=min(rules.most, rules.most_verified))

    def _set_modes(self, bids: Sequence[Bid]) -> None:
        setting, modes = self._controls.code_mode, [bid.track.text.mode for bid in bids]
        if setting == "request" or (setting == "gated" and len(set(modes)) == 1):
            for bid, mode in zip(bids, modes, strict=True):
                bid.mode = mode

    def _set_limits(self, step: Step, rules: Rules) -> bool:
        """Whether anybody may draft."""
        bidders = sum(bid.limit > 0 and bid.track.speculates for bid in step.bids)
        # Forced drafts get an even share, so that little is drafted that there are no rows for.
        room = ceil_div(step.spare_rows, max(bidders, 1)) if rules.forced else step.spare_rows
        for bid in step.bids:
            if not (bid.track.speculates and self._sources):
                bid.limit, bid.reason = 0, Reason.OFF
            elif not (bid.limit and room):
                bid.limit, bid.reason = 0, Reason.NO_ROOM
            elif not rules.most:
                bid.limit, bid.reason = 0, Reason.CONTROL
            else:
                bid.limit = min(bid.limit, room, rules.most)
        return any(bid.limit for bid in step.bids)

    def _market(self, step: Step, rules: Rules) -> Market:
        load, bids = step.load(with_drafts=False), step.bids
        plain_step, plain_token = self._costs.seconds(load), self.plain_token_seconds(step)
        return Market(
            costs=self._costs,
            rate=self.pace.gain * len(bids) / plain_token,
            rows=load.rows,
            plain_seconds=plain_step,
            spare_rows=step.spare_rows,
            contexts=[bid.context for bid in bids],
            allowances=[fairness.allowance(bid.track, plain_step, plain_token) for bid in bids],
            one_length=self._controls.lengths == "batch",
            min_survival=rules.min_survival,
        )

    def _choose_rows(
        self, step: Step, market: Market, rules: Rules, survivals: Sequence[list[float]]
    ) -> None:
        if rules.forced:
            lengths = deserved = market.everything(survivals)
        else:
            # Time that has gone into drafting is no reason to throw the drafts away.
            spent = min(step.routine_seconds(), market.patience)
            lengths = deserved = market.best(survivals, spent).lengths
            if len(lengths) > 1 and 0 in lengths:
                deserved = market.best(survivals, 0.0, fair=False).lengths
        for bid, own, length, rows in zip(step.bids, survivals, lengths, deserved, strict=True):
            bid.verified = length
            if length:
                bid.reason = Reason.NO_ROOM  # only a lack of pages can still take its rows
            else:
                bid.reason = Reason.FAIRNESS if rows else self._reason(bid, rules, bool(own))

    def _reason(self, bid: Bid, rules: Rules, eligible: bool) -> Reason:
        """Why a bid got no rows, where the drafting has not said so already."""
        if bid.guesses and (bid.guesses[0].chance < rules.min_survival or not rules.most_verified):
            return Reason.CONTROL
        if bid.guesses and (rules.forced or not eligible):
            return Reason.NO_ROOM
        if bid.reason is not Reason.NO_GUESS:
            return bid.reason
        if bid.guesses:
            return Reason.UNLIKELY
        return Reason.FAILED if any(source.benched for source in self._sources) else bid.reason


def _eligible(bid: Bid, rules: Rules) -> list[float]:
    """The survivals of the guesses that may get a row."""
    survivals = [s for s in bid.survivals()[: rules.most_verified] if s >= rules.min_survival]
    if not rules.forced:
        # Nothing follows an end token, and the target's own row gives that one for nothing.
        ends = bid.track.subject.sampler.end_tokens
        ended = (depth for depth, guess in enumerate(bid.guesses) if guess.token in ends)
        del survivals[next(ended, len(survivals)) :]
    return survivals
