"""The places with the longest match vote on what comes next, a token at a time."""

from outrider.jit.emitter import I64
from outrider.jit.flow import Variable, loop, repeat_while, when
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, maximum, select
from outrider.speculation.drafters.lookup.kernels.index import LookupSources
from outrider.speculation.drafters.lookup.kernels.layout import GAP, MAX_VOTERS

BALLOT_WORDS = 2 * MAX_VOTERS


class Ballot:
    """A vote on the next token. The voters are places of matches, in order of precedence."""

    def __init__(self, scratch: Pointer, sources: LookupSources) -> None:
        self._places, self._choices = scratch, scratch + MAX_VOTERS
        self._sources = sources
        self.voters = Variable(0)
        self.matched = Variable(0)

    @property
    def leader(self) -> Value:
        return self._places[0]

    def admit(self, place: Value, matched: Value) -> None:
        """Add a voter. A longer match removes all the others, and a shorter one has no vote."""
        others = select(matched > self.matched.value, 0, self.voters.value)
        self._places[others] = place
        self.voters.value = select(matched < self.matched.value, others, others + 1)
        self.matched.value = maximum(matched, self.matched.value)

    def appoint(self, place: Value, matched: Value) -> None:
        """Make one place the only voter."""
        self._places[0] = place
        self.voters.value, self.matched.value = 1, matched

    def vote(self, offset: Value) -> Value:
        """Return the commonest token this far after the voters, and drop those that disagree."""
        voters = self.voters.value
        winner = Variable(self._choice(0, offset))
        with when(voters > 1):
            for voter in loop(voters):
                self._choices[voter] = self._choice(voter, offset)
            most, counted = Variable(0), Variable(0)
            with repeat_while(lambda: voters - counted.value > most.value):
                choice, votes = self._choices[counted.value], Variable(0)
                counted.value += 1
                for other in loop(voters):
                    votes.value += select(self._choices[other].equals(choice), 1, 0)
                wins = (votes.value > most.value) & (choice > GAP)
                winner.value = select(wins, choice, winner.value)
                most.value = select(wins, votes.value, most.value)
            self.voters.value = 0
            for voter in loop(voters):
                self._places[self.voters.value] = self._places[voter]
                self.voters.value += select(self._choices[voter].equals(winner.value), 1, 0)
        return winner.value

    def _choice(self, voter: Value | int, offset: Value) -> Value:
        return self._sources.pointer(self._places[voter])[offset].to(I64)
