"""One request's drafts lengthen everybody's step. This bounds what that may cost each request.

A token earns a request the time of a plain step, divided by the share of plain speed that it is
owed. Each step's time is taken from those earnings, and what is left is its credit. Nothing is
lent, because a reply may end at any token.
"""

from typing import NamedTuple

from outrider.speculation.track import Track

# Of plain speed, a request is promised 0.9, or 0.6 if it has opted out of speculation.
# Plans rest on expectations, so they aim higher.
_OWED_IF_SPECULATING, _OWED_OTHERWISE = 0.96, 0.68


class Allowance(NamedTuple):
    """A step may take `seconds`, and `per_token` more for each draft that it expects to keep."""

    seconds: float
    per_token: float


def allowance(track: Track, plain_step: float, plain_token: float) -> Allowance:
    """`plain_step` is this step without drafts, and `plain_token` the same without any prefill."""
    if track.credit < 0:  # in debt, so no slower than plain until that is earned back
        return Allowance(plain_step, plain_token)
    owed = _owed(track)
    return Allowance(plain_step / owed + track.credit, plain_token / owed)


def settle(track: Track, plain_seconds: float, seconds: float) -> None:
    """A step took `seconds`, for tokens that plain decoding would have made in `plain_seconds`."""
    track.credit += plain_seconds / _owed(track) - seconds


def _owed(track: Track) -> float:
    return _OWED_IF_SPECULATING if track.speculates else _OWED_OTHERWISE
