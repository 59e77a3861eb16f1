"""Follows a reply's reasoning token by token, to count it and to end it within its budget."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ThinkingRules:
    """How a model marks its reasoning, and how the thinking budget cuts it short.

    Attributes:
        begun: The prompt has opened the reasoning. Otherwise the reply may, with `opening`.
        close: The text that ends the reasoning.
        sentinels: The text that stands for a special token in `opening` and `close`.
        interruption: The tokens that are forced after `budget` tokens. They may go past `close`.
    """

    begun: bool
    opening: str
    close: str
    sentinels: Mapping[int, str]
    budget: int | None
    interruption: Sequence[int]


class Thinking:
    def __init__(self, rules: ThinkingRules, pieces: Sequence[bytes]) -> None:
        self._rules, self._pieces = rules, pieces
        self._begun, self._over = rules.begun, False
        self._tokens = self._forced = 0
        self._tail = ""

    @property
    def tokens(self) -> int:
        return self._tokens if self._begun else 0

    @property
    def forced_token(self) -> int | None:
        budget, interruption = self._rules.budget, self._rules.interruption
        if budget is None or not self._begun or self._tokens < budget:
            return None
        if self._over and not 0 < self._forced < len(interruption):
            return None
        return interruption[self._forced]

    def commit(self, token: int) -> None:
        self._forced = self._forced + 1 if token == self.forced_token else 0
        if self._over:
            return
        rules = self._rules
        self._tokens += 1
        text = self._tail + (rules.sentinels.get(token) or self._pieces[token].decode("latin-1"))
        if not self._begun:
            text = text.lstrip(string.whitespace)
            self._begun = text.startswith(rules.opening)
        self._over = rules.close in text if self._begun else not rules.opening.startswith(text)
        self._tail = text[-len(rules.close) :] if self._begun else text
