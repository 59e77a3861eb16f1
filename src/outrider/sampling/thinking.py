"""Follows a reply's reasoning token by token, to count it and to end it within its budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.core.markers import THINK_CLOSE, THINK_OPEN

_OPEN, _CLOSE = THINK_OPEN.encode(), THINK_CLOSE.encode()


@dataclass(frozen=True)
class ThinkingRules:
    """`begun` if the prompt opened the reasoning. After `budget` tokens, `closing` is forced."""

    begun: bool
    budget: int | None
    closing: Sequence[int]


class Thinking:
    def __init__(self, rules: ThinkingRules, pieces: Sequence[bytes]) -> None:
        self._rules, self._pieces = rules, pieces
        self._begun, self._over = rules.begun, False
        self._tokens = self._closed = 0
        self._tail = b""

    @property
    def tokens(self) -> int:
        return self._tokens if self._begun else 0

    @property
    def forced_token(self) -> int | None:
        budget = self._rules.budget
        if budget is None or self._over or not self._begun or self._tokens < budget:
            return None
        return self._rules.closing[self._closed]

    def commit(self, token: int) -> None:
        if self._over:
            return
        self._closed = self._closed + 1 if token == self.forced_token else 0
        self._tokens += 1
        text = self._tail + self._pieces[token]
        if not self._begun:
            text = text.lstrip()
            self._begun = text.startswith(_OPEN)
        self._over = _CLOSE in text if self._begun else not _OPEN.startswith(text)
        self._tail = text[-len(_CLOSE) :]
