"""Runs a user's drafter on a thread of its own, and trusts neither its answers nor its speed."""

import math
import operator
import reprlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import islice
from numbers import Real
from queue import SimpleQueue
from typing import Any, TypeVar

from outrider.api.drafter import DraftRequest, Vocabulary
from outrider.api.errors import ConfigError, starting_threads
from outrider.speculation.drafters.custom.failures import DrafterError, blaming, one_line
from outrider.speculation.drafters.interface import Proposal
from outrider.speculation.estimates.survival import log_odds

# The deadline for all the requests of a step. Tokens that the drafter has yet to read add to it.
STEP_SECONDS = 1.0
SECONDS_PER_NEW_TOKEN = 0.002
# The first step gets all of this, for imports and compilation.
LONGEST_STEP_SECONDS = 5.0
SETUP_SECONDS = 60.0

_NAME_CHARACTERS = 60
_Result = TypeVar("_Result")

# Weights for 1, the log-odds of the confidence, and the depth: at first the confidence is believed.
PRIOR = (0.0, 1.0, 0.0)
# A claim of certainty counts as this, so that log-odds stay within about 4 of 0.
_MAX_CONFIDENCE = 0.98


class GuardedDrafter:
    """Calls a user's drafter, and returns or raises within a deadline. It is not thread-safe."""

    def __init__(self, drafter: Any, vocabulary: Vocabulary) -> None:
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._lengths: dict[int, int] = {}
        self._warm = False
        # Only the drafter's thread touches these two.
        self._unreleased: set[int] = set()
        self._release_failure: DrafterError | None = None

        self._thread = threading.Thread(target=self._work, name="outrider-drafter", daemon=True)
        with starting_threads():
            self._thread.start()
        try:
            self.name = self._call(self._set_up, SETUP_SECONDS)
        except BaseException as error:
            self.close()
            if not isinstance(error, DrafterError):
                raise
            name = one_line(type(drafter).__name__, _NAME_CHARACTERS)
            raise ConfigError(f"the drafter {name} cannot start: {error}") from error.__cause__

    def propose(self, requests: Sequence[DraftRequest]) -> list[Proposal]:
        if self._stuck():
            raise DrafterError("it is still stalled in an earlier call")
        unread = sum(len(r.tokens) - self._lengths.get(r.id, 0) for r in requests)
        self._lengths.update((request.id, len(request.tokens)) for request in requests)
        seconds = min(STEP_SECONDS + SECONDS_PER_NEW_TOKEN * unread, LONGEST_STEP_SECONDS)
        if not self._warm:
            self._warm, seconds = True, LONGEST_STEP_SECONDS
        return self._call(partial(self._propose, requests), seconds)

    def release(self, request_id: int) -> None:
        """Queue the drafter's `release` without waiting. The next `propose` raises its failure."""
        if self._lengths.pop(request_id, None) is not None:
            self._submit(partial(self._release, request_id))

    def close(self) -> None:
        for request_id in list(self._lengths):
            self.release(request_id)
        self._tasks.put(None)
        if not self._stuck():
            self._thread.join(STEP_SECONDS)

    def _stuck(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _submit(self, task: Callable[[], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._tasks.put((task, outcome))
        return outcome

    def _call(self, task: Callable[[], _Result], seconds: float) -> _Result:
        outcome: Future[_Result] = self._submit(task)
        if not wait([outcome], seconds).done:
            self._overdue = outcome
            raise DrafterError(f"it stalled: no answer within {seconds:.2g} s")
        return outcome.result()

    # The rest runs on the drafter's thread. Even reading an answer may run the user's code.

    def _work(self) -> None:
        for task, outcome in iter(self._tasks.get, None):
            try:
                outcome.set_result(task())
            except DrafterError as error:
                outcome.set_exception(error)

    def _set_up(self) -> str:
        with blaming("setup"):
            if setup := getattr(self._drafter, "setup", None):
                setup(self._vocabulary)
            name = one_line(str(getattr(self._drafter, "name", None) or ""), _NAME_CHARACTERS)
            return name or one_line(type(self._drafter).__name__, _NAME_CHARACTERS)

    def _propose(self, requests: Sequence[DraftRequest]) -> list[Proposal]:
        failure, self._release_failure = self._release_failure, None
        if failure:
            raise failure
        answers = []
        for request in requests:
            if self._stuck():  # Nobody waits for the rest any more.
                break
            self._unreleased.add(request.id)
            with blaming("propose"):
                answer = self._drafter.propose(request)
                answers.append(_read_answer(answer, request.limit, self._vocabulary.size))
        return answers

    def _release(self, request_id: int) -> None:
        if request_id not in self._unreleased:
            return
        self._unreleased.remove(request_id)
        try:
            with blaming("release"):
                if release := getattr(self._drafter, "release", None):
                    release(request_id)
        except DrafterError as error:
            self._release_failure = error


def _read_answer(answer: Any, limit: int, vocab_size: int) -> Proposal:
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
