"""How fast and how long replies have been lately, which sets the price of time."""

from outrider.speculation.track import Track

_GAIN_MEMORY = 0.9
_LENGTH_MEMORY = 0.9
_FIRST_REPLY_LENGTH = 128.0


class Pace:
    def __init__(self) -> None:
        self._plain_steps = self._steps = 1.0
        self._reply_length = _FIRST_REPLY_LENGTH

    @property
    def gain(self) -> float:
        """The running speed over that of plain decoding, which is always to be had."""
        return max(self._plain_steps / self._steps, 1.0)

    def remaining(self, track: Track) -> float:
        """The tokens that a reply can be expected to have left. A long one tends to go on."""
        subject, generated = track.subject, track.generated
        expected = max(self._reply_length - generated, generated, 8)
        return min(expected, subject.max_length - len(subject.tokens))

    def note_step(self, tokens_each: float, plain_steps_taken: float) -> None:
        self._plain_steps = _GAIN_MEMORY * self._plain_steps + tokens_each
        self._steps = _GAIN_MEMORY * self._steps + plain_steps_taken

    def note_reply(self, track: Track) -> None:
        """A reply that was cut off says only that it was no shorter."""
        subject, length = track.subject, float(track.generated)
        if len(subject.tokens) >= subject.max_length:
            length = max(length, self._reply_length)
        self._reply_length += (1 - _LENGTH_MEMORY) * (length - self._reply_length)
