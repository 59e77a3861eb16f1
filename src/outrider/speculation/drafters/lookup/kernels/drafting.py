"""The kernels: one indexes a text, and one answers a whole batch of queries."""

from collections.abc import Iterator

from outrider.jit.emitter import I32
from outrider.jit.flow import Variable, loop, repeat_while, when
from outrider.jit.kernel import Int, Ints, Kernel, Task
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, maximum, minimum, select
from outrider.speculation.drafters.lookup.kernels.ballot import Ballot
from outrider.speculation.drafters.lookup.kernels.cursor import CopyCursor, resume
from outrider.speculation.drafters.lookup.kernels.index import LookupSources, TextView, match_length
from outrider.speculation.drafters.lookup.kernels.layout import (
    EVIDENCE_BITS,
    FIRST_POSITION,
    GAP,
    NGRAM_SIZES,
    POSITION_BITS,
    Evidence,
    LookupQuery,
    LookupSource,
    TextHeader,
)

# A copy this long is no accident: when it breaks, the text was probably edited.
TRUSTED_RUN = 6
_TRUSTED_RUN_AFTER_EDIT = 3
_LONGEST_EDIT = 128
# The later tokens of a weak match would never earn a row.
_DRAFTS_PER_MATCHED_TOKEN = 4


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
        offset.value += (
            len(LookupQuery) + query[LookupQuery.NEW_TOKENS] + query[LookupQuery.DRAFTED]
        )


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
    text, sources = (
        TextView.at(query[LookupQuery.TEXT]),
        LookupSources(query + LookupQuery.MAIN_SOURCE),
    )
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
        resumption = resume(copy, text, end, sources)
        with when(resumption.beats(ballot.matched.value)):
            ballot.appoint(resumption.place, resumption.matched)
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
