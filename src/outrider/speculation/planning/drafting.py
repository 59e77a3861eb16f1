"""Puts each request's guesses together from the answers of all drafters.

Free drafters go first. A costly one is then asked from the first guess that is in doubt, or else
about what follows the last. Free drafters carry on from its answer, and so on in turn.
"""

from collections.abc import Callable, Sequence

from outrider.speculation.planning.questions import Question, load_of, questions_at
from outrider.speculation.step import Bid, DraftToken
from outrider.speculation.tracked_drafter import TrackedDrafter
from outrider.structured_output.constraint import Constraint

# A guess that is less likely to survive than this is not worth the time to appraise it.
_LEAST_SURVIVAL = 0.03
# A guess that is this likely needs no second opinion.
_TRUSTED_CHANCE = 0.9

Chooser = Callable[[TrackedDrafter, list[Question]], list[Question]]


class Drafting:
    """The drafting of one step. When `forced`, even the least likely guesses are kept."""

    def __init__(
        self, sources: Sequence[TrackedDrafter], bids: Sequence[Bid], forced: bool
    ) -> None:
        self.consulted: set[TrackedDrafter] = set()
        self._free = [source for source in sources if source.drafter.free]
        self._costly = [source for source in sources if not source.drafter.free]
        self._costly.sort(key=lambda source: source.costs.of_rows(1))
        self._bids = [bid for bid in bids if bid.limit]
        self._least_survival = 0.0 if forced else _LEAST_SURVIVAL
        self._answered_up_to: dict[tuple[TrackedDrafter, Bid], int] = {}

    def ask_free_drafters(self) -> None:
        self._extend_for_free(self._bids)

    def ask_costly_drafters(self, choose: Chooser) -> None:
        """Go on for as long as `choose` picks any of the questions for a costly drafter."""
        growing = True
        while growing:
            growing = False
            for source in self._costly:
                if (possible := self.questions_for(source)) and (
                    chosen := choose(source, possible)
                ):
                    self.consult(source, chosen)
                    growing = True

    def questions_for(self, source: TrackedDrafter, probe: bool = False) -> list[Question]:
        """For each bid, from the first guess in doubt that this drafter has not yet covered."""
        places = []
        for bid in self._bids:
            depth = self._answered_up_to.get((source, bid), 0)
            while depth < len(bid.guesses) and bid.guesses[depth].chance >= _TRUSTED_CHANCE:
                depth += 1
            if depth <= len(bid.guesses):
                places.append((bid, depth))
        return questions_at(source, places, probe)

    def consult(self, source: TrackedDrafter, questions: Sequence[Question]) -> None:
        """Ask a costly drafter, and let the free ones carry on from its answers."""
        self.consulted.add(source)
        self._extend_for_free(self._ask(source, questions))

    def _extend_for_free(self, bids: Sequence[Bid]) -> None:
        while bids:
            places = [(bid, len(bid.guesses)) for bid in bids]
            for source in self._free:
                if questions := questions_at(source, places):
                    self._ask(source, questions)
            # Under a grammar, forced stretches and copied ones take turns.
            bids = [bid for bid, depth in places if _constraint(bid) and len(bid.guesses) > depth]

    def _ask(self, source: TrackedDrafter, questions: Sequence[Question]) -> list[Bid]:
        """Ask, and return the bids whose guesses now end in this drafter's answer."""
        bids, asks = [q.bid for q in questions], [q.ask for q in questions]
        load = None if source.drafter.free else load_of(questions)
        extended = []
        for question, draft in zip(questions, source.ask(bids, asks, load), strict=True):
            bid, depth = question.bid, question.depth
            if draft.tokens and (constraint := _constraint(bid)):
                possible = constraint.count_possible([*question.ask.guesses, *draft.tokens])
                del draft.tokens[max(possible - depth, 0) :]
            answer = source.appraise(bid, question.ask, draft, self._least_survival)
            bid.answers.append(answer)
            # A drafter that has nothing to say is not asked again in this step.
            self._answered_up_to[source, bid] = depth + (len(answer.guesses) or bid.limit)
            if _merge(bid.guesses, depth, answer.guesses):
                extended.append(bid)
        return extended


def _constraint(bid: Bid) -> Constraint | None:
    return bid.track.subject.sampler.constraint


def _merge(guesses: list[DraftToken], depth: int, answer: Sequence[DraftToken]) -> bool:
    """Work an answer into the guesses from `depth` on, and say whether they now end in it."""
    for place, new in enumerate(answer, start=depth):
        if place < len(guesses):
            old = guesses[place]
            if old.token == new.token:  # the new chance already reflects the agreement
                guesses[place] = old._replace(chance=new.chance)
                continue
            # The new chance already reflects the disagreement. The old one must still be lowered.
            if (doubted := old.chance * (1 - new.chance)) > new.chance:
                guesses[place] = old._replace(chance=doubted)
                return False
        guesses[place:] = answer[place - depth :]
        return True
    return False
