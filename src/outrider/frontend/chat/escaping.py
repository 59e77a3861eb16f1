"""Special-token escaping: keeps a conversation's text from being encoded as control tokens.

Where the text spells such a token, a random separator goes in after the first character. It passes
through the chat template, and the prompt is then split there and tokenized piece by piece.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby
from typing import Any

from outrider.api.errors import RequestError
from outrider.text.control_tokens import TAGS

MAX_ESCAPES = 100_000
# A longer token is recognized by this many of its characters.
_MAX_NAME_LENGTH = 64
_TAGS_BY_ROLE = {"": (), "user": TAGS, "tool": (*TAGS, "<tool_response>", "</tool_response>")}


def escape_patterns(special: Collection[str], added: Collection[str]) -> dict[str, re.Pattern[str]]:
    """Return the pattern to escape in each role's text, with the default under the empty role.

    Nobody may write `special` tokens. The system and the assistant may write tags like <think>,
    and a user may pass on a tool's response. A tag matters only if it is an `added` token.
    """
    return {
        role: _first_characters([*special, *(tag for tag in tags if tag in added)])
        for role, tags in _TAGS_BY_ROLE.items()
    }


class SpecialTokenEscaper:
    """Escapes the inputs of one prompt, which must then be split at `separator`."""

    def __init__(self, patterns: Mapping[str, re.Pattern[str]]) -> None:
        self._patterns, self._escapes = patterns, 0
        # Digits pass through every Jinja filter that escapes text or changes its case.
        self.separator = str(10**17 + secrets.randbelow(10**17))

    def escape(self, value: Any, role: str = "") -> Any:
        if isinstance(value, Mapping):
            return {self.escape(key, role): self.escape(item, role) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, role) for item in value]
        if not isinstance(value, str):
            return value
        pattern = self._patterns.get(role, self._patterns[""])
        escaped, count = pattern.subn(rf"\g<0>{self.separator}", value, MAX_ESCAPES + 1)
        self._escapes += count
        if self._escapes > MAX_ESCAPES:
            message = f"the conversation spells special tokens more than {MAX_ESCAPES:,} times"
            raise RequestError(message, "messages")
        return escaped


def _first_characters(names: Iterable[str]) -> re.Pattern[str]:
    """Compile a regex for the first character of any name, as a trie since there are thousands."""
    usable = sorted({name[:_MAX_NAME_LENGTH] for name in names if len(name) > 1})
    return re.compile("|".join(f"{first}(?={rest})" for first, rest in _branches(usable)) or "(?!)")


def _branches(names: list[str]) -> Iterable[tuple[str, str]]:
    for first, group in groupby(names, key=lambda name: name[0]):
        rests = [name[1:] for name in group]
        onward = "|".join(map("".join, _branches(rests))) if all(rests) else ""
        yield re.escape(first), f"(?:{onward})"
