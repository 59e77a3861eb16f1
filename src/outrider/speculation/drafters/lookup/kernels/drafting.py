"""The kernels: one indexes a text, and one answers a whole batch of queries."""

from collections.abc import Iterator

from outrider.jit.emitter import I32, I64
from outrider.jit.flow import Variable, loop, repeat_while, when
from outrider.jit.kernel import Int, Ints, Kernel, Task
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, maximum, minimum, select
from outrider.speculation.drafters.lookup.kernels.cursor import CopyCursor, resume
from outrider.speculation.drafters.lookup.kernels.layout import (
    EVIDENCE_BITS,
    FIRST_POSITION,
    GAP,
    MAX_VOTERS,
    NGRAM_SIZES,
    POSITION_BITS,
    Evidence,
    LookupQuery,
    LookupSource,
    LookupSources,
    TextHeader,
    TextView,
    match_length,
)

BALLOT_WORDS = 2 * MAX_VOTERS

# A copy this long is no accident: when it breaks, the text was probably edited.
TRUSTED_RUN = 6
_TRUSTED_RUN_AFTER_EDIT = 3
_LONGEST_EDIT = 128
# The later tokens of a weak match would never earn a row.
_DRAFTS_PER_MATCHED_TOKEN = 4


class Ballot:
    """A vote on the next token among the places with the longest match, in order of precedence."""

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


def index_text(task: Task, *, address: Int, after: Int) -> None:
    text = TextView.at(address)
    text.index_positions(after, text[TextHeader.END])


def answer_all(task: Task, *, queries: Ints, count: Int, answers: Ints, scratch: Ints) -> None:
    # Appending prefetches the buckets that indexing needs, so the batch's cache misses overlap.
    for stage in (_append, _index):
        for query in _each(queries, count):
            stage(TextView.at(query[LookupQuery.TEXT]), query)
    written = Variable(0)
    for query in _each(queries, count):
        _answer(query, answers.view(I32) + written.value, scratch)
        written.value += 1 + 2 * query[LookupQuery.LIMIT]


KERNELS = {"index_text": Kernel(index_text), "answer_all": Kernel(answer_all, builtin=True)}


def _each(queries: Pointer, count: Value) -> Iterator[Pointer]:
    offset = Variable(0)
    for _ in loop(count):
        query = queries + offset.value
        yield query
        tokens = query[LookupQuery.NEW_TOKENS] + query[LookupQuery.DRAFTED]
        offset.value += len(LookupQuery) + tokens


def _append(text: TextView, query: Pointer) -> None:
    """Append the new tokens. Draft tokens go past the end, for the next query to overwrite."""
    old_end, new = text[TextHeader.END], query[LookupQuery.NEW_TOKENS]
    written = new + query[LookupQuery.DRAFTED]
    for offset in loop(written):
        text[old_end + offset] = query[len(LookupQuery) + offset]
    text[TextHeader.END] = old_end + new
    for context in text.context_hashes(old_end + written).values():
        text.bucket(context).prefetch()


def _index(text: TextView, query: Pointer) -> None:
    end = text[TextHeader.END]
    text.index_positions(end - query[LookupQuery.NEW_TOKENS], end)


def _answer(query: Pointer, answer: Pointer, scratch: Pointer) -> None:
    text = TextView.at(query[LookupQuery.TEXT])
    sources = LookupSources(query + LookupQuery.MAIN_SOURCE)
    committed = text[TextHeader.END]
    end = committed + query[LookupQuery.DRAFTED]
    latest = CopyCursor.load(text, TextHeader.LATEST_COPY, sources)
    trusted = CopyCursor.load(text, TextHeader.TRUSTED_COPY, sources)

    def follow_copies(until: Value) -> None:
        latest.follow(text, until, sources)
        trusted.follow(text, until, sources)
        with when(latest.run.value >= TRUSTED_RUN):
            trusted.move(*latest.values())

    def store_copies() -> None:
        latest.store(text, TextHeader.LATEST_COPY)
        trusted.store(text, TextHeader.TRUSTED_COPY)

    follow_copies(committed)
    with when(end > committed):
        store_copies()
        follow_copies(end)

    ballot = Ballot(scratch, sources)
    _admit_longest_matches(ballot, trusted, text, end, sources)
    resumed = _prefer_resumption(ballot, trusted, text, end, sources)
    answer[0] = constant(0, I32)
    with when(ballot.voters.value > 0):
        # A copy that is followed is known to be longer than a comparison can tell.
        followed = trusted.reached.value.equals(end) & trusted.place.value.equals(ballot.leader)
        matched = maximum(ballot.matched.value, select(followed, trusted.run.value, 0))
        _write_draft(ballot, matched, resumed, text, end, query[LookupQuery.LIMIT], answer)
        # A run of 0 would mean no copy, so a draft with no match counts as 1.
        latest.move(ballot.leader, end, maximum(matched, 1))
        with when(resumed & (matched >= _TRUSTED_RUN_AFTER_EDIT)):
            trusted.move(*latest.values())
    with when(end.equals(committed)):
        store_copies()


def _admit_longest_matches(
    ballot: Ballot, copy: CopyCursor, text: TextView, end: Value, sources: LookupSources
) -> None:
    tail = text.words + end
    # The copy under way comes first, even if newer positions have pushed it out of its buckets.
    under_way = (copy.run.value > 0) & copy.reached.value.equals(end)
    admitted = select(under_way, copy.place.value, 0)
    with when(under_way):
        ballot.admit(admitted, match_length(sources.pointer(admitted), tail))

    contexts, found = text.context_hashes(end), Variable(0)
    for size in reversed(NGRAM_SIZES):
        with when(found.value.equals(0)):
            for number in loop(len(LookupSource)):
                source = sources[number]
                with when(source[TextHeader.END] > FIRST_POSITION):
                    for position in source.positions_under(contexts[size]):
                        start, place = source.words + position, number << POSITION_BITS | position
                        with when(~(start.address.equals(tail.address) | place.equals(admitted))):
                            matched = match_length(start, tail)
                            with when((matched >= size) & (start[0] > GAP)):
                                ballot.admit(place, matched)
            found.value = select(ballot.matched.value >= size, 1, 0)


def _prefer_resumption(
    ballot: Ballot, copy: CopyCursor, text: TextView, end: Value, sources: LookupSources
) -> Value:
    """Just after an edit, prefer a short match in the right place to a longer one elsewhere."""
    resumed = Variable(0)
    recent = (copy.run.value > 0) & (end - copy.reached.value <= _LONGEST_EDIT)
    with when(recent & (ballot.matched.value < TRUSTED_RUN)):
        place, matched, wins = resume(copy, text, end, sources, ballot.matched.value)
        with when(wins):
            ballot.appoint(place, matched)
            resumed.value = 1
    return resumed.value > 0


def _write_draft(
    ballot: Ballot,
    matched: Value,
    resumed: Value,
    text: TextView,
    end: Value,
    limit: Value,
    answer: Pointer,
) -> None:
    worthwhile = (matched + select(resumed, 2, 0)) * _DRAFTS_PER_MATCHED_TOKEN
    count, wanted = Variable(0), Variable(minimum(limit, worthwhile))
    with repeat_while(lambda: count.value < wanted.value):
        offset, voters = count.value, ballot.voters.value
        token = ballot.vote(offset)
        # A copy that reaches the end of the text then reads its own draft, so loops go on.
        text[end + offset] = token
        evidence = (
            minimum(matched + offset, (1 << EVIDENCE_BITS) - 1) << Evidence.MATCHED
            | ballot.voters.value << Evidence.VOTES
            | voters << Evidence.VOTERS
            | ballot.leader >> POSITION_BITS << Evidence.SOURCE
            | select(resumed, 1 << Evidence.RESUMED, 0)
        )
        answer[1 + offset], answer[1 + limit + offset] = token.to(I32), evidence.to(I32)
        count.value += select(token > GAP, 1, 0)
        wanted.value = select(token > GAP, wanted.value, 0)
    answer[0] = count.value.to(I32)
