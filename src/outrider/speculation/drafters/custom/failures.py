"""Says what went wrong in a user's code, in one line that is safe in a log."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outrider.api.errors import OutriderError

_MESSAGE_CHARACTERS = 200


class DrafterError(OutriderError):
    """A user's drafter raised, stalled or answered nonsense. What it raised is the cause."""


def one_line(text: str, most: int = _MESSAGE_CHARACTERS) -> str:
    """Shorten a user's text to one printable line, which is safe in a log."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * most]).split())
    return line if len(line) <= most else line[: most - 3] + "..."


def describe(error: BaseException) -> str:
    text = ""
    with suppress(BaseException):  # `__str__` is the user's code too
        text = str(error)
    return one_line(f"{type(error).__name__}: {text}" if text else type(error).__name__)


@contextmanager
def blaming(method: str) -> Iterator[None]:
    """Turn whatever the user's method raises into a `DrafterError` that names the method."""
    try:
        yield
    except DrafterError:
        raise
    except BaseException as error:
        raise DrafterError(f"{method} raised {describe(error)}") from error
