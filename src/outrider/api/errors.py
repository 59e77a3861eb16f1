"""Errors whose message is one line that a user can act on."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral


class OutriderError(Exception):
    """The base of every error that Outrider raises on purpose."""


class ConfigError(OutriderError, ValueError):
    """A setting is invalid, or this machine cannot honour it."""


class ModelError(OutriderError):
    """A model is missing, damaged or unsupported."""


class RequestError(OutriderError, ValueError):
    """A prompt or a sampling parameter is invalid. `param` names the field, when there is one."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(OutriderError):
    """A valid request could not be finished."""


class EngineClosedError(EngineError):
    """It could not be finished because the model was being closed."""


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_count(name: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not (isinstance(value, Integral) and low <= value <= high):
        raise ConfigError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


@contextmanager
def starting_threads() -> Iterator[None]:
    """Wrap only the call that starts them: Python reports a refusal as a bare `RuntimeError`."""
    try:
        yield
    except RuntimeError:
        raise ConfigError(
            "the system refused another thread; try fewer --threads, or raise its limits"
        ) from None


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name, which is empty if no known one is near."""
    nearest = difflib.get_close_matches(given, known, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def printable(text: str) -> str:
    """Text from a file or a server, whose line breaks and escape codes must not be obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
