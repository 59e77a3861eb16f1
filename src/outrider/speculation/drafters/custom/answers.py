"""Reads what a user's `propose` returned, in any of the forms that it may take."""

import operator
import reprlib
from collections.abc import Sequence
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

from outrider.speculation.drafters.custom.failures import DrafterError, one_line


class Proposal(NamedTuple):
    token: int
    confidence: float | None


def read_answer(answer: Any, limit: int, vocab_size: int) -> list[Proposal]:
    if answer is None:
        return []
    if getattr(answer, "ndim", None) == 1:  # an array, of NumPy or of another library
        answer = answer[:limit].tolist()
    if not isinstance(answer, Sequence) or isinstance(answer, str | bytes | bytearray):
        raise _nonsense(answer, "a list, tuple or flat array of token ids")
    return [_read_proposal(entry, vocab_size) for entry in islice(answer, limit)]


def _read_proposal(entry: Any, vocab_size: int) -> Proposal:
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    token, confidence = entry if is_pair else (entry, None)
    token, confidence = _unboxed(token), _unboxed(confidence)
    if isinstance(token, bool) or not hasattr(token, "__index__") or hasattr(token, "__len__"):
        raise _nonsense(entry, "a token id or a pair (token id, confidence)")
    token = operator.index(token)
    if not 0 <= token < vocab_size:
        raise _nonsense(token, f"a token id from 0 to {vocab_size - 1}")
    if confidence is None:
        return Proposal(token, None)
    is_number = isinstance(confidence, Real) and not isinstance(confidence, bool)
    if not (is_number and 0 <= confidence <= 1):
        raise _nonsense(confidence, "a confidence from 0 to 1")
    return Proposal(token, float(confidence))


def _unboxed(value: Any) -> Any:
    """An array library's scalar, as Python's."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _nonsense(value: object, expected: str) -> DrafterError:
    shown = f"{reprlib.repr(value)} ({type(value).__name__})"
    return DrafterError(f"propose returned {one_line(shown)} in place of {expected}")
