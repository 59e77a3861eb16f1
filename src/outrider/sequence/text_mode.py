"""Tracks whether a reply is in prose, code or a tool call, whose acceptance rates differ."""

import re
from typing import Literal

TextMode = Literal["prose", "code", "tool_call"]

_MARKER = re.compile(rb"```|</?tool_call>")
_LONGEST_MARKER = len(b"</tool_call>")


class ModeTracker:
    """Follows code fences and tool-call tags, which may be split over any number of tokens."""

    def __init__(self) -> None:
        self.mode: TextMode = "prose"
        self._recent = b""

    def read(self, piece: bytes) -> None:
        text, end = self._recent + piece, 0
        for marker in _MARKER.finditer(text):
            end = marker.end()
            if marker[0] != b"```":
                self.mode = "tool_call" if marker[0] == b"<tool_call>" else "prose"
            elif self.mode != "tool_call":
                self.mode = "prose" if self.mode == "code" else "code"
        self._recent = text[end:][1 - _LONGEST_MARKER :]
