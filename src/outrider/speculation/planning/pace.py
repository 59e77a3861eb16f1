"""How fast and how long replies have been lately, which says what time is worth."""

from outrider.speculation.track import Track

_GAIN_MEMORY = 0.9
_LENGTH_MEMORY = 0.9
_FIRST_REPLY_LENGTH = 128.0
_LEAST_REMAINING = 8


class Pace:
    def __init__(self) -> None:
        self._tokens = self._time = 1.0  # decaying sums, for one request, with time in plain steps
        self._reply_length = _FIRST_REPLY_LENGTH

    @property
    def gain(self) -> float:
        """The running speed over that of plain decoding, which is always to be had."""
        return max(self._tokens / self._time, 1.0)

    def remaining(self, track: Track) -> float:
        """The tokens that a reply can be expected to have left. A long one tends to go on."""
        subject, generated = track.subject, track.generated
        expected = max(self._reply_length - generated, generated, _LEAST_REMAINING)
        return min(expected, subject.max_length - len(subject.tokens))

    def note_step(self, tokens_each: float, plain_steps_taken: float) -> None:
        self._tokens = _GAIN_MEMORY * self._tokens + tokens_each
        self._time = _GAIN_MEMORY * self._time + plain_steps_taken

    def note_reply(self, track: Track) -> None:
        """A reply that was cut off says only that it was no shorter."""
        subject, length = track.subject, float(track.generated)
        if len(subject.tokens) >= subject.max_length:
            length = max(length, self._reply_length)
        self._reply_length += (1 - _LENGTH_MEMORY) * (length - self._reply_length)
