"""Reads what a user's `propose` returned, in any of the forms that it may take."""

import math
import operator
import reprlib
from collections.abc import Sequence
from itertools import islice
from numbers import Real
from typing import Any

from outrider.speculation.drafters.custom.failures import DrafterError, one_line
from outrider.speculation.drafters.interface import Proposal
from outrider.speculation.estimates.survival import log_odds

# Weights for 1, the log-odds of the confidence, and the depth: at first the confidence is believed.
PRIOR = (0.0, 1.0, 0.0)
# A claim of certainty counts as this, so that log-odds stay within about 4 of 0.
_MAX_CONFIDENCE = 0.98


def read_answer(answer: Any, limit: int, vocab_size: int) -> Proposal:
    if answer is None:
        answer = []
    elif getattr(answer, "ndim", None) == 1:  # An array, of NumPy or of another library.
        answer = answer[:limit].tolist()
    if not isinstance(answer, Sequence) or isinstance(answer, str | bytes | bytearray):
        raise _invalid(answer, "a list, tuple or flat array of token ids")
    proposal = Proposal()
    for depth, entry in enumerate(islice(answer, limit)):
        token, confidence = _read_entry(entry, vocab_size)
        proposal.tokens.append(token)
        proposal.signals.append((1.0, log_odds(confidence), math.log1p(depth)))
    return proposal


def _read_entry(entry: Any, vocab_size: int) -> tuple[int, float]:
    """Return a token id and its confidence, which is even odds if the drafter gave none."""
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    token, confidence = map(_python_scalar, entry if is_pair else (entry, None))
    if isinstance(token, bool) or not hasattr(token, "__index__") or hasattr(token, "__len__"):
        raise _invalid(entry, "a token id or a pair (token id, confidence)")
    token = operator.index(token)
    if not 0 <= token < vocab_size:
        raise _invalid(token, f"a token id from 0 to {vocab_size - 1}")
    if confidence is None:
        return token, 0.5
    is_number = isinstance(confidence, Real) and not isinstance(confidence, bool)
    if not (is_number and 0 <= confidence <= 1):
        raise _invalid(confidence, "a confidence from 0 to 1")
    return token, min(max(float(confidence), 1 - _MAX_CONFIDENCE), _MAX_CONFIDENCE)


def _python_scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _invalid(value: object, expected: str) -> DrafterError:
    shown = f"{reprlib.repr(value)} ({type(value).__name__})"
    return DrafterError(f"propose returned {one_line(shown)} in place of {expected}")
