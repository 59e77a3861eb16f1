"""Describes flags, and the values given for them. A peer is vLLM or llama.cpp."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from outrider.api.errors import ConfigError
from outrider.api.suggestions import did_you_mean
from outrider.cli.settings.kinds import ANYTHING, SWITCH, Raw, ValueKind, shown

_NEGATION = re.compile(r"(?<=^--)no-|(?<=^\$OUTRIDER_)NO_|(?<=^\$LLAMA_ARG_)NO_")


class NoEffect(NamedTuple):
    reason: str


class Refusal(NamedTuple):
    reason: str


class Fallback(NamedTuple):
    """Wraps a value that applies unless its own source, or a higher one, gives another."""

    value: Any


class OfTheDraft(NamedTuple):
    """Wraps a value that is dropped if a higher source names the draft."""

    value: Any


class More(NamedTuple):
    """Wraps values that are added to those from any other source."""

    values: list[str]


# A translation sees the value of every flag that was given, by its first spelling.
Others = Mapping[str, Any]
# It returns our settings by name, and variables to export by `$NAME`.
Outcome = Mapping[str, Any] | NoEffect | Refusal
Translator = Callable[[Any, Others], Outcome]


@dataclass(frozen=True, eq=False)
class Flag:
    """Describes a flag, whose `spellings` are like `--threads`, `-t` and `$LLAMA_ARG_THREADS`.

    A flag with a `section` holds a JSON object, whose keys are flags once that prefix is added.
    """

    spellings: tuple[str, ...]
    kind: ValueKind
    meaning: str
    translate: Translator
    secret: bool = False
    section: str | None = None


class Given(NamedTuple):
    """Holds a flag's value, with its `origin` for messages, and its source's precedence."""

    flag: Flag
    value: Any
    origin: str
    rank: int = 0


def problem(message: str) -> Given:
    """Stand in for a flag that could not be read, until all problems are reported together."""

    def fail(*_: object) -> Outcome:
        raise ConfigError(message)

    return Given(Flag(("",), ANYTHING, "", fail), None, "")


class Spelled(NamedTuple):
    flag: Flag
    negated: bool

    def given(self, raw: Raw, origin: str) -> Given:
        try:
            value = self.flag.kind.read(raw)
        except ValueError as expected:
            arrived = "" if self.flag.secret else f"; what arrived is: {shown(raw) or 'nothing'}"
            return problem(f"{origin} must be {expected}{arrived}")
        return Given(self.flag, not value if self.negated and value is not None else value, origin)


class FlagTable:
    """Finds a flag by any of its spellings."""

    def __init__(self, flags: Iterable[Flag]) -> None:
        self._flags = {_dashed(name): flag for flag in flags for name in flag.spellings}

    def find(self, spelling: str) -> Spelled | None:
        """Look up a spelling. Any switch can be negated by a `no` before its name."""
        if flag := self._flags.get(spelling := _dashed(spelling)):
            return Spelled(flag, negated=False)
        whole, dot, key = spelling.partition(".")
        if dot and (flag := self._flags.get(whole)):  # vLLM sets one key of a JSON flag so.
            if flag.section and flag.section != f"{whole}.":
                return self.find(flag.section + key)
            return Spelled(flag, negated=False) if flag.kind is ANYTHING else None
        flag = self._flags.get(_NEGATION.sub("", spelling))
        return Spelled(flag, negated=True) if flag and flag.kind is SWITCH else None

    def hint(self, spelling: str, prefix: str = "") -> str:
        """Suggest the nearest of the spellings that begin with `prefix`, without the prefix."""
        known = [each.removeprefix(prefix) for each in self._flags if each.startswith(prefix)]
        return did_you_mean(_dashed(spelling).removeprefix(prefix), known)


def _dashed(spelling: str) -> str:
    return spelling.replace("_", "-") if spelling.startswith("-") else spelling
