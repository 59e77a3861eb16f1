"""Gets each request its best draft, and keeps a failing drafter away from the replies."""

import logging
from collections import Counter
from collections.abc import Sequence

from outrider.speculation.drafters.interface import Ask, Draft, Drafter
from outrider.speculation.policy import Policy, keep_best_rows

logger = logging.getLogger(__name__)

# With a draft that is expected to gain this many tokens, a costlier drafter is not asked.
_GOOD_ENOUGH_TOKENS = 3.0
_GOOD_ENOUGH_SHARE = 0.7
_FAILURES_BEFORE_RETIRING = 3


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], policy: Policy, vocab_size: int) -> None:
        """`drafters` go from the cheapest to the costliest."""
        self.policy = policy
        self.failures: Counter[str] = Counter()
        self._drafters = drafters
        self._vocab_size = vocab_size

    def draft(self, asks: Sequence[Ask], rows_taken: int, max_rows: int) -> list[list[int]]:
        """The tokens to verify for each ask, in a step that already has `rows_taken` rows."""
        best = [Draft() for _ in asks]
        for drafter in self._drafters:
            wanting = [i for i, ask in enumerate(asks) if not _good_enough(best[i], ask)]
            drafts = self._propose(drafter, [asks[i] for i in wanting])
            for i, draft in zip(wanting, drafts, strict=False):
                best[i] = max(best[i], draft, key=lambda draft: draft.expected_tokens)
        return [draft.tokens for draft in keep_best_rows(self.policy, best, rows_taken, max_rows)]

    def release(self, request_id: int) -> None:
        for drafter in self._drafters:
            try:
                drafter.release(request_id)
            except Exception as error:
                self._count_failure(drafter, error)

    def _propose(self, drafter: Drafter, asks: Sequence[Ask]) -> list[Draft]:
        if not asks or self.failures[drafter.name] >= _FAILURES_BEFORE_RETIRING:
            return []
        try:
            drafts = drafter.propose(asks)
            return [
                self._checked(draft.cut(ask.limit)) for ask, draft in zip(asks, drafts, strict=True)
            ]
        except Exception as error:
            self._count_failure(drafter, error)
            for ask in asks:  # its state for these can no longer be trusted
                self.release(ask.request_id)
            return []

    def _checked(self, draft: Draft) -> Draft:
        for token, survival in zip(draft.tokens, draft.survivals, strict=True):
            if not (isinstance(token, int) and 0 <= token < self._vocab_size and survival >= 0):
                raise ValueError(f"it proposed token {token!r} with survival {survival!r}")
        return draft

    def _count_failure(self, drafter: Drafter, error: Exception) -> None:
        self.failures[drafter.name] += 1
        failures = self.failures[drafter.name]
        if failures <= _FAILURES_BEFORE_RETIRING:
            sequel = "it is switched off" if failures == _FAILURES_BEFORE_RETIRING else "going on"
            logger.warning("The drafter %s failed (%r); %s", drafter.name, error, sequel)


def _good_enough(draft: Draft, ask: Ask) -> bool:
    return draft.expected_tokens >= min(_GOOD_ENOUGH_TOKENS, _GOOD_ENOUGH_SHARE * ask.limit)
