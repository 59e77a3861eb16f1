"""Bounds how much one sequence's drafts, which lengthen every step, may slow down the others.

A token earns a sequence the time of a plain step, divided by the share of plain speed that it is
owed. Each step's time is taken from those earnings, and what is left is its credit. Nothing is
lent, because a reply may end at any token.
"""

from typing import NamedTuple

from outrider.sequence.sequence import Sequence

# Of plain speed, a request is promised 0.9, or 0.6 if it has opted out of speculation.
# Plans rest on expectations, so they aim higher.
_OWED_IF_SPECULATING, _OWED_OTHERWISE = 0.96, 0.68


class Allowance(NamedTuple):
    """A sequence lets a step take `seconds`, and `per_token` more for each draft that it keeps."""

    seconds: float
    per_token: float


def allowance(sequence: Sequence, plain_step: float, plain_token: float) -> Allowance:
    """Work out an allowance from the step's time without drafts, and without prefill either."""
    if sequence.fairness_credit < 0:  # In debt, it allows nothing slower than plain decoding.
        return Allowance(plain_step, plain_token)
    owed = _owed(sequence)
    return Allowance(plain_step / owed + sequence.fairness_credit, plain_token / owed)


def settle(sequence: Sequence, plain_seconds: float, seconds: float) -> None:
    """Charge a step's `seconds`, for tokens that plain decoding makes in `plain_seconds`."""
    sequence.fairness_credit += plain_seconds / _owed(sequence) - seconds


def _owed(sequence: Sequence) -> float:
    return _OWED_IF_SPECULATING if sequence.speculates else _OWED_OTHERWISE
