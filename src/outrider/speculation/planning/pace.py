"""Tracks how fast and how long replies have been lately, which says what time is worth."""

from outrider.sequence.sequence import Sequence
from outrider.speculation.step import Step

_GAIN_MEMORY = 0.9
_LENGTH_MEMORY = 0.9
_FIRST_REPLY_LENGTH = 128.0
_MIN_REMAINING = 8


class Pace:
    def __init__(self) -> None:
        # Decaying sums for one sequence, with time counted in steps of plain decoding.
        self._tokens = self._time = 1.0
        self._reply_length = _FIRST_REPLY_LENGTH

    @property
    def gain(self) -> float:
        """Return the recent speedup. It is at least 1, since plain decoding is always an option."""
        return max(self._tokens / self._time, 1.0)

    def remaining(self, sequence: Sequence) -> float:
        """Estimate how many tokens a reply has left. A long reply tends to go on."""
        expected = max(self._reply_length - sequence.generated, sequence.generated, _MIN_REMAINING)
        return min(expected, sequence.max_length - len(sequence.tokens))

    def note_step(self, step: Step) -> None:
        if all(each.decoding for each in step.scheduled):
            accepted = sum(sum(each.survivals()[: each.verified]) for each in step.scheduled)
            accepted += sum(leaf.survival for each in step.scheduled for leaf in each.leaves)
            seconds = step.routine_seconds() + step.verify_seconds
            self._tokens = _GAIN_MEMORY * self._tokens + (1 + accepted / len(step.scheduled))
            self._time = _GAIN_MEMORY * self._time + seconds / step.plain_seconds

    def note_reply(self, sequence: Sequence) -> None:
        length = float(sequence.generated)
        if len(sequence.tokens) >= sequence.max_length:  # It was cut off, so this is a lower bound.
            length = max(length, self._reply_length)
        self._reply_length += (1 - _LENGTH_MEMORY) * (length - self._reply_length)
