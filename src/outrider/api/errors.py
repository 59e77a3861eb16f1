"""Defines errors whose message is one line that a user can act on, and checks that raise them."""

import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import NoReturn

MAX_COUNT = 2**63 - 1


class OutriderError(Exception):
    """Every error that Outrider raises on purpose derives from this."""


class ConfigError(OutriderError, ValueError):
    """A setting is invalid, or this machine cannot run with it."""


class ModelError(OutriderError):
    """A model is missing, damaged or unsupported."""


class RequestError(OutriderError, ValueError):
    """A prompt or a sampling parameter is invalid. `param` names the field, when there is one."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """A prompt of at least this many `tokens` leaves no room for a reply in the `context`."""

    tokens = context = 0


class EngineError(OutriderError):
    """A valid request could not be finished."""


class EngineClosedError(EngineError):
    """A request could not be finished because the model was being closed."""


# The checks below blame a setting, unless they are told that the value is a request's.
Blame = type[ConfigError | RequestError]


def refuse(name: str, expected: str, value: object, error: Blame = ConfigError) -> NoReturn:
    message = f"{name} must be {expected}, not {reprlib.repr(value)}"
    raise (RequestError(message, param=name) if error is RequestError else error(message)) from None


def check_choice(
    name: str, value: str, choices: tuple[str, ...], error: Blame = ConfigError
) -> None:
    if value not in choices:
        refuse(name, f"one of {', '.join(choices)}", value, error)


def check_count(
    name: str, value: object, low: int, high: int = MAX_COUNT, error: Blame = ConfigError
) -> None:
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        bounds = f"of at least {low}" if high == MAX_COUNT else f"from {low} to {high}"
        refuse(name, f"a whole number {bounds}", value, error)


def check_number(
    name: str, value: float, low: float, high: float, error: Blame = ConfigError
) -> None:
    if not (isinstance(value, Real) and low <= value <= high):  # NaN fails both comparisons.
        refuse(name, f"a number from {low} to {high}", value, error)


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise ConfigError(
            "Outrider does not run on Windows itself; run `wsl --install`, and install it in WSL"
        )


@contextmanager
def starting_threads() -> Iterator[None]:
    """Explain a failure to start threads. Wrap only that call: it raises a bare `RuntimeError`."""
    try:
        yield
    except RuntimeError:
        raise ConfigError(
            "the system refused another thread; try fewer --threads, or raise its limits"
        ) from None


def first_line(error: BaseException) -> str:
    """Shorten a library's error to one line that fits inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: str) -> str:
    """Escape line breaks and control codes, so that a terminal shows them and does not obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
