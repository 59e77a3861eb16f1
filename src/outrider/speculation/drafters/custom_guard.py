"""Runs a user's drafter on a thread of its own, and trusts neither its answers nor its speed."""

import operator
import reprlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from numbers import Real
from queue import SimpleQueue
from typing import Any, NamedTuple, overload

from outrider.core.drafter import DraftRequest, Vocabulary
from outrider.core.errors import ConfigError, OutriderError, starting_threads

# For all the requests of a step together. Tokens that the drafter has yet to read add to it.
STEP_SECONDS = 1.0
SECONDS_PER_NEW_TOKEN = 0.002
# The first step gets all of this, for imports and compilation.
LONGEST_STEP_SECONDS = 5.0
SETUP_SECONDS = 60.0

_NAME_CHARACTERS = 60
_MESSAGE_CHARACTERS = 200


class DrafterError(OutriderError):
    """A user's drafter raised, stalled or answered nonsense. What it raised is the cause."""


class Guess(NamedTuple):
    token: int
    confidence: float | None


class TokenView(Sequence[int]):
    """What a list that only ever grows holds now, without a copy."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._length = len(tokens)

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        places = range(self._length)[index]
        if isinstance(places, int):
            return self._tokens[places]
        if places.step > 0:
            return self._tokens[places.start : places.stop : places.step]
        return [self._tokens[place] for place in places]

    def __iter__(self) -> Iterator[int]:
        return islice(self._tokens, self._length)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __repr__(self) -> str:
        return repr(self[:])


class GuardedDrafter:
    """Its methods are for one thread at a time, and return or raise within their deadlines."""

    def __init__(self, drafter: Any, vocabulary: Vocabulary) -> None:
        self._drafter = drafter
        self._vocabulary = vocabulary
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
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
            self.name: str = self._call(self._set_up, SETUP_SECONDS)
        except BaseException as error:
            self.close()
            if not isinstance(error, DrafterError):
                raise
            name = printable(type(drafter).__name__, _NAME_CHARACTERS)
            raise ConfigError(f"the drafter {name} cannot start: {error}") from error.__cause__

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[Guess]]:
        if self._stuck():
            raise DrafterError("it is still stalled in an earlier call")
        unread = sum(len(r.tokens) - self._lengths.get(r.id, 0) for r in requests)
        self._lengths.update((request.id, len(request.tokens)) for request in requests)
        seconds = min(STEP_SECONDS + SECONDS_PER_NEW_TOKEN * unread, LONGEST_STEP_SECONDS)
        if not self._warm:
            self._warm, seconds = True, LONGEST_STEP_SECONDS
        answers: list[list[Guess]] = self._call(partial(self._ask, requests), seconds)
        return answers

    def release(self, request_id: int) -> None:
        """Does not wait, so a failure in it is raised by the next `propose`."""
        if self._lengths.pop(request_id, None) is not None:
            self._submit(partial(self._release, request_id))

    def close(self) -> None:
        for request_id in list(self._lengths):
            self.release(request_id)
        self._jobs.put(None)
        if not self._stuck():
            self._thread.join(STEP_SECONDS)

    def _stuck(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()
        self._jobs.put((job, outcome))
        return outcome

    def _call(self, job: Callable[[], Any], seconds: float) -> Any:
        outcome = self._submit(job)
        if not wait([outcome], seconds).done:
            self._overdue = outcome
            raise DrafterError(f"it stalled: no answer within {seconds:.2g} s")
        return outcome.result()

    # The rest runs on the drafter's thread. Even reading an answer may run the user's code.

    def _work(self) -> None:
        for job, outcome in iter(self._jobs.get, None):
            try:
                outcome.set_result(job())
            except DrafterError as error:
                outcome.set_exception(error)

    def _set_up(self) -> str:
        with _blaming("setup"):
            if setup := getattr(self._drafter, "setup", None):
                setup(self._vocabulary)
            name = printable(str(getattr(self._drafter, "name", None) or ""), _NAME_CHARACTERS)
            return name or printable(type(self._drafter).__name__, _NAME_CHARACTERS)

    def _ask(self, requests: Sequence[DraftRequest]) -> list[list[Guess]]:
        failure, self._release_failure = self._release_failure, None
        if failure:
            raise failure
        answers = []
        for request in requests:
            if self._stuck():  # nobody waits for the rest any more
                break
            self._unreleased.add(request.id)
            with _blaming("propose"):
                answer = self._drafter.propose(request)
                answers.append(_read_answer(answer, request.limit, self._vocabulary.size))
        return answers

    def _release(self, request_id: int) -> None:
        if request_id not in self._unreleased:
            return
        self._unreleased.remove(request_id)
        try:
            with _blaming("release"):
                if release := getattr(self._drafter, "release", None):
                    release(request_id)
        except DrafterError as error:
            self._release_failure = error


def printable(text: str, most: int = _MESSAGE_CHARACTERS) -> str:
    """A user's text, as one short line that is safe in a log."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * most]).split())
    return line if len(line) <= most else line[: most - 3] + "..."


def describe(error: BaseException) -> str:
    text = ""
    with suppress(BaseException):  # `__str__` is the user's code too
        text = str(error)
    return printable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


@contextmanager
def _blaming(method: str) -> Iterator[None]:
    try:
        yield
    except DrafterError:
        raise
    except BaseException as error:
        raise DrafterError(f"{method} raised {describe(error)}") from error


def _read_answer(answer: Any, limit: int, vocab_size: int) -> list[Guess]:
    if answer is None:
        return []
    if getattr(answer, "ndim", None) == 1:  # an array, of NumPy or of another library
        answer = answer[:limit].tolist()
    if not isinstance(answer, Sequence) or isinstance(answer, str | bytes | bytearray):
        raise _nonsense(answer, "a list, tuple or flat array of token ids")
    return [_read_guess(entry, vocab_size) for entry in islice(answer, limit)]


def _read_guess(entry: Any, vocab_size: int) -> Guess:
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    token, confidence = entry if is_pair else (entry, None)
    token, confidence = _unboxed(token), _unboxed(confidence)
    if isinstance(token, bool) or not hasattr(token, "__index__") or hasattr(token, "__len__"):
        raise _nonsense(entry, "a token id or a pair (token id, confidence)")
    token = operator.index(token)
    if not 0 <= token < vocab_size:
        raise _nonsense(token, f"a token id from 0 to {vocab_size - 1}")
    if confidence is None:
        return Guess(token, None)
    is_number = isinstance(confidence, Real) and not isinstance(confidence, bool)
    if not (is_number and 0 <= confidence <= 1):
        raise _nonsense(confidence, "a confidence from 0 to 1")
    return Guess(token, float(confidence))


def _unboxed(value: Any) -> Any:
    """An array library's scalar, as Python's."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _nonsense(value: object, expected: str) -> DrafterError:
    shown = f"{reprlib.repr(value)} ({type(value).__name__})"
    return DrafterError(f"propose returned {printable(shown)} in place of {expected}")
