"""Keeps what a conversation says from becoming the tokens that structure its prompt.

Where its text spells such a token, a seam goes in after the first character. The seam passes
through the template, and the prompt is then tokenized in pieces, from one seam to the next.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

from outrider.api.errors import RequestError
from outrider.text.markers import MARKERS

MAX_SEAMS = 100_000
# A longer name is known by this much of it.
_LONGEST_NAME = 64
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


class Reserved:
    """Nobody may write the `control` tokens. Tags like <think> are words to the system and the
    assistant, and a user may stand in for a tool. They matter only where they are `added` tokens.
    """

    def __init__(self, control: Collection[str], added: Collection[str]) -> None:
        def pattern(*tags: str) -> re.Pattern[str]:
            return _first_characters([*control, *(tag for tag in tags if tag in added)])

        self.anywhere = pattern()
        self.by_role = {"user": pattern(*MARKERS), "tool": pattern(*MARKERS, *_RESULT_TAGS)}


class Shield:
    """For one prompt."""

    def __init__(self, reserved: Reserved) -> None:
        self._reserved, self._seams = reserved, 0
        self._seam = str(10**17 + secrets.randbelow(10**17))  # no filter escapes or recases digits

    def cover(self, value: Any, role: str = "") -> Any:
        if isinstance(value, Mapping):
            return {self.cover(key, role): self.cover(item, role) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.cover(item, role) for item in value]
        if not isinstance(value, str):
            return value
        pattern = self._reserved.by_role.get(role, self._reserved.anywhere)
        covered, count = pattern.subn(rf"\g<0>{self._seam}", value, MAX_SEAMS + 1)
        self._seams += count
        if self._seams > MAX_SEAMS:
            message = f"the conversation spells special tokens more than {MAX_SEAMS:,} times"
            raise RequestError(message, "messages")
        return covered

    def pieces(self, prompt: str) -> list[str]:
        return prompt.split(self._seam)


def _first_characters(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each name. As a tree, since there can be thousands."""
    usable = sorted({name[:_LONGEST_NAME] for name in names if len(name) > 1})
    return re.compile("|".join(f"{first}(?={rest})" for first, rest in _branches(usable)) or "(?!)")


def _branches(names: list[str]) -> Iterable[tuple[str, str]]:
    for first, group in groupby(names, key=lambda name: name[0]):
        rests = [name[1:] for name in group]
        onward = "|".join(map("".join, _branches(rests))) if all(rests) else ""
        yield re.escape(first), f"(?:{onward})"
