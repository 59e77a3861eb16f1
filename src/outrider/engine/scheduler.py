"""Decides which sequences run in a step, and for how many tokens.

Places in the batch, prefill rows and pages are shared fairly among API calls, not among sequences,
so a call with many prompts or choices gets no more of them than a call with one. Within a call,
the first to come is the first served.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from outrider.api.config import PAGE_TOKENS
from outrider.backends.model_runner import Capacity
from outrider.backends.step import MAX_OUTPUTS, MAX_SEGMENTS
from outrider.sequence.request import Listener
from outrider.sequence.sequence import Sequence
from outrider.speculation.step import ScheduledSequence
from outrider.system.arrays import ceil_div

# Each call under a grammar has a worker process while it is admitted, so their number is capped.
_MAX_CALLS_WITH_GRAMMARS = 128
_TOKENS_BEFORE_MAKING_WAY = 16


@dataclass(eq=False)
class _SequenceGroup:
    """The sequences of one API call, and the turns at which it last ran and last prefilled."""

    waiting: deque[Sequence] = field(default_factory=deque)
    admitted: list[Sequence] = field(default_factory=list)
    last_turn: int = 0
    last_prefill: int = 0


class Scheduler:
    """Admits and preempts sequences, and fills each step's batch.

    An admitted sequence holds pages for all its committed tokens. One that waits for its grammar
    has none of them left to compute, so it is passed over. If more are admitted than a batch has
    places, they take turns step by step. Any thread may read `running` and `waiting`.
    """

    def __init__(
        self, capacity: Capacity, max_running: int, on_release: Callable[[Sequence], None]
    ) -> None:
        self.preemptions = 0
        self._capacity = capacity
        self._max_running = min(max_running, capacity.rows, MAX_SEGMENTS)
        self._on_release = on_release
        # The sequences of one call report to one listener.
        self._groups: dict[Listener, _SequenceGroup] = {}
        # Oldest first, each with the number of its last turn.
        self._admitted: dict[Sequence, int] = {}
        self._turns = self._prefill_steps = 0

    @property
    def idle(self) -> bool:
        return not self._groups

    @property
    def running(self) -> list[Sequence]:
        """List the oldest admitted sequences, as many as a batch holds."""
        return list(self._admitted)[: self._max_running]

    @property
    def waiting(self) -> list[Sequence]:
        """List the sequences that wait for a turn in the batch, or for pages."""
        waiting = list(self._admitted)[self._max_running :]
        for group in list(self._groups.values()):
            waiting += group.waiting
        return waiting

    def count_waiting(self) -> int:
        """Count the waiting sequences, and the choices whose prompt is not yet computed."""
        waiting = self.waiting
        in_prompt = [sequence for sequence in (*waiting, *self.running) if not sequence.generated]
        return len(waiting) + sum(len(sequence.followers) for sequence in in_prompt)

    def add(self, sequence: Sequence) -> None:
        self._group_of(sequence).waiting.append(sequence)

    def add_first(self, sequences: list[Sequence]) -> None:
        """Queue sequences that have begun, ahead of the rest of their call."""
        for sequence in reversed(sequences):
            self._group_of(sequence).waiting.appendleft(sequence)

    def schedule(self) -> list[ScheduledSequence]:
        """Choose the next step's sequences, and how many uncomputed tokens each of them runs."""
        self._drop_cancelled()
        for sequence in self._admitted:
            sequence.choose_rope_factors()
        self._grow_admitted()
        for sequence in self._admitted:
            if sequence.uncomputed > 1:  # Another may have computed the same text meanwhile.
                sequence.skip_cached()
        self._admit_waiting()

        batch = [ScheduledSequence(each, 1) for each in self._admitted if each.uncomputed == 1]
        spare = self._capacity.rows - min(len(batch), self._max_running - 1)
        if batch:  # Smaller chunks of prefill keep the streaming replies flowing.
            spare = min(spare, self._capacity.prefill_beside_decoding)
        batch += self._prefills(spare)
        if len(batch) > self._max_running:
            batch = self._take_turns(batch)
        self._note_turns([each.sequence for each in batch])
        return batch

    def reserve_for_drafts(self, batch: Iterable[ScheduledSequence]) -> None:
        """Reserve pages for the planned draft tokens. Short of pages, cut drafts; never preempt."""
        for each in batch:
            if each.verified:
                page_table, length = each.sequence.page_table, len(each.sequence.tokens)
                each.cut(page_table.room - length)
                page_table.reserve(length + each.draft_rows)

    def retire(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch. What it has computed stays in the prefix cache."""
        group = self._groups[sequence.listener]
        if sequence in self._admitted:
            group.admitted.remove(sequence)
            del self._admitted[sequence]
            sequence.page_table.publish(sequence.tokens, sequence.page_table.length)
            self._on_release(sequence)
            sequence.page_table.release()
        else:  # It was cancelled, or has ended on a token from held logits, which needs no pages.
            group.waiting.remove(sequence)
        if sequence.sampler.constraint:
            sequence.sampler.constraint.release()
        if not (group.admitted or group.waiting):
            del self._groups[sequence.listener]

    def _group_of(self, sequence: Sequence) -> _SequenceGroup:
        return self._groups.setdefault(sequence.listener, _SequenceGroup(last_prefill=self._turns))

    def _prefills(self, spare: int) -> Iterator[ScheduledSequence]:
        """Share the spare rows among the sequences in prefill.

        Short prompts go first. For the rest, steps alternate between the call with the least left,
        which ends waits soonest, and the call that has waited longest, so that none starves.
        Splitting each step evenly would make calls with one system prompt compute it side by side.
        """
        unfinished = {
            group: prompts
            for group in self._groups.values()
            if (prompts := [sequence for sequence in group.admitted if sequence.uncomputed > 1])
        }

        def urgency(group: _SequenceGroup) -> tuple[int, int]:
            left = sum(sequence.uncomputed for sequence in unfinished[group])
            by_wait = self._prefill_steps % 2 and left > spare // 2
            return (group.last_prefill if by_wait else -1), left

        scored = MAX_OUTPUTS - MAX_SEGMENTS  # A prompt's logprobs need logits for every row.
        for group in sorted(unfinished, key=urgency):
            for sequence in unfinished[group]:
                if most := min(spare, scored) if sequence.scores_prompt else spare:
                    page_table = sequence.page_table
                    rows = min(sequence.uncomputed, most, page_table.longest - page_table.length)
                    spare, scored = spare - rows, scored - rows * sequence.scores_prompt
                    yield ScheduledSequence(sequence, rows)

    def _take_turns(self, ready: list[ScheduledSequence]) -> list[ScheduledSequence]:
        """Fill the batch in rounds of one sequence from each call, least recently run first."""
        rounds, turns = dict.fromkeys(self._groups, 0), {}
        for each in sorted(ready, key=lambda each: self._admitted[each.sequence]):
            call = each.sequence.listener
            turns[each] = rounds[call], self._groups[call].last_turn
            rounds[call] += 1
        return sorted(turns, key=turns.__getitem__)[: self._max_running]

    def _note_turns(self, batch: list[Sequence]) -> None:
        self._prefill_steps += any(sequence.uncomputed > 1 for sequence in batch)
        for sequence in batch:
            self._turns += 1
            group = self._groups[sequence.listener]
            group.last_turn = self._admitted[sequence] = self._turns
            if sequence.uncomputed > 1:
                group.last_prefill = self._turns

    def _drop_cancelled(self) -> None:
        for sequence in (*self.running, *self.waiting):
            if sequence.cancelled:
                self.retire(sequence)

    def _grow_admitted(self) -> None:
        """Reserve pages for every admitted sequence's new tokens, and preempt if they run out."""
        if not self._reserve_all():
            for sequence in self._admitted:  # First take back what rejected drafts left reserved.
                sequence.page_table.shrink(len(sequence.tokens))
        while not self._reserve_all():
            self._preempt(self._youngest_over_share() or next(reversed(self._admitted)))

    def _reserve_all(self) -> bool:
        return all(sequence.page_table.reserve(len(sequence.tokens)) for sequence in self._admitted)

    def _preempt(self, sequence: Sequence) -> None:
        """Free a sequence's pages and queue it again. Recomputing them gives the same bits."""
        self.add_first([sequence])
        self.retire(sequence)
        self.preemptions += 1

    def _admit_waiting(self) -> None:
        """Admit the sequences that there is room for, from the calls with the fewest first.

        A sequence within its call's fair share gets in at once, by preempting calls that are over
        theirs. Larger ones wait in line, so that the largest is not passed for ever.
        """
        line_moves = True
        groups = [group for group in self._groups.values() if group.waiting]
        for group in sorted(groups, key=lambda group: len(group.admitted)):
            while group.waiting and len(group.admitted) < self._max_running:
                sequence = group.waiting[0]
                if sequence.held_logits or (displaced := self._displaced(group)) is None:
                    break
                sequence.choose_rope_factors()
                if self._is_within_share([*group.admitted, sequence]):
                    while not self._has_room_for(sequence):
                        if not (victim := self._youngest_over_share()):
                            return
                        self._preempt(victim)
                elif not (line_moves := line_moves and self._has_room_for(sequence)):
                    break
                while displaced:
                    self._preempt(displaced[-1])
                group.waiting.remove(sequence)
                sequence.skip_cached()
                sequence.page_table.reserve(len(sequence.tokens))
                group.admitted.append(sequence)
                self._admitted[sequence] = 0

    def _displaced(self, group: _SequenceGroup) -> list[Sequence] | None:
        """Return the sequences that must leave for a call to enter, or None if it has to wait.

        With every grammar worker taken, the call that has come furthest gives its own to a call
        that has not begun. The result is then that call's own list, which preemption empties.
        """
        if group.admitted or not group.waiting[0].request.constraints:
            return []
        calls = [each.admitted for each in self._groups.values() if each.admitted]
        calls = [call for call in calls if call[0].request.constraints]
        if len(calls) < max(_MAX_CALLS_WITH_GRAMMARS, self._max_running):
            return []
        movable = [call for call in calls if all(each.held_logits is None for each in call)]
        furthest = max(movable, key=_progress, default=[])
        makes_way = not group.last_turn and _progress(furthest) >= _TOKENS_BEFORE_MAKING_WAY
        return furthest if makes_way else None

    def _has_room_for(self, sequence: Sequence) -> bool:
        # A spare page for each admitted sequence, so that a newcomer is not preempted at once.
        needed = len(sequence.tokens) + PAGE_TOKENS * len(self._admitted)
        return sequence.page_table.room_after_reuse(sequence.tokens, sequence.reusable) >= needed

    def _is_within_share(self, sequences: list[Sequence]) -> bool:
        """Say whether one call's sequences are within its fair share, in pages and in number.

        Their number counts because each holds a slot for sliding-window or recurrent state.
        """
        calls = len(self._groups)
        pages = sum(ceil_div(len(sequence.tokens), PAGE_TOKENS) + 1 for sequence in sequences)
        max_sequences = max(ceil_div(len(self._admitted), calls), 1)
        return pages * calls <= self._capacity.pages and len(sequences) <= max_sequences

    def _youngest_over_share(self) -> Sequence | None:
        over = {
            listener
            for listener, group in self._groups.items()
            if not self._is_within_share(group.admitted)
        }
        return next((each for each in reversed(self._admitted) if each.listener in over), None)


def _progress(call: list[Sequence]) -> int:
    return max((sequence.generated for sequence in call), default=0)
