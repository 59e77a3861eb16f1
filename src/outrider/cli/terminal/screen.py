"""Writes styled text to a terminal, and plain text to a pipe."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from rich.color import ColorSystem
from rich.style import Style

from outrider.api.errors import printable

PLAIN, DIM = Style.null(), Style(dim=True)
_RESET = "\x1b[0m"
# These are the control characters but the tab and the line feed, and the bidirectional overrides.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Phrase(NamedTuple):
    text: str
    style: Style = PLAIN


class Screen:
    """Gives a pipe text exactly as it is, and escapes the control codes that a terminal obeys."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()
        wants_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.has_styles = self._is_terminal and not wants_plain

    def write(self, text: str, style: Style = PLAIN) -> None:
        if self._is_terminal:
            text = _OBEYED.sub(lambda found: printable(found[0]), text)
            encoding = self._stream.encoding
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        if self.has_styles:
            text = style.render(text, color_system=ColorSystem.EIGHT_BIT)
        self._stream.write(text)
        self._stream.flush()

    def write_line(self, phrases: Iterable[Phrase]) -> None:
        for text, style in phrases:
            self.write(text, style)
        self.write("\n")

    def reset(self) -> None:
        """Turn styles off, since Ctrl-C may have cut a write short with its style still on."""
        if self.has_styles:
            self._stream.write(_RESET)
