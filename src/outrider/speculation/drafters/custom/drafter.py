"""A user's own drafter, behind the interface that the planner knows."""

import math
from collections.abc import Sequence

from outrider.api.drafter import DraftRequest
from outrider.speculation.drafters.custom.answers import Proposal
from outrider.speculation.drafters.custom.guard import GuardedDrafter
from outrider.speculation.drafters.custom.token_view import TokenView
from outrider.speculation.drafters.interface import Ask, Draft, Proposer, Signals, Subject
from outrider.speculation.estimates.survival import log_odds
from outrider.text.tokenizer import Tokenizer

# A claim of certainty counts as this, so that log-odds stay within about 4 of 0.
_MOST_CONFIDENCE = 0.98


class CustomDrafter(Proposer):
    # The confidence is taken at its word at first, and a guess without one for even odds.
    prior: Signals = (0.0, 1.0, 0.0)
    reach = 8
    free = False

    def __init__(self, drafter: object, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Runs the drafter's `setup`, and raises a `ConfigError` if that fails."""
        self._guarded = GuardedDrafter(drafter, _ModelVocabulary(tokenizer, vocab_size))
        self.name = self._guarded.name

    def work(self, ask: Ask) -> int:
        """It never continues a guess, so that users need no rollback."""
        return 0 if ask.guesses else 1

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        answers = self._guarded.propose([_request(ask) for ask in asks])
        return [_draft(guesses) for guesses in answers]

    def release(self, subject: Subject) -> None:
        self._guarded.release(subject.id)

    def close(self) -> None:
        self._guarded.close()


class _ModelVocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


def _request(ask: Ask) -> DraftRequest:
    subject = ask.subject
    return DraftRequest(
        id=subject.id,
        tokens=TokenView(subject.tokens),
        prompt_length=subject.prompt_length,
        limit=ask.limit,
        cache_salt=subject.drafter_salt,
    )


def _draft(guesses: Sequence[Proposal]) -> Draft:
    return Draft(
        [guess.token for guess in guesses],
        [
            (1.0, _confidence_signal(g.confidence), math.log1p(place))
            for place, g in enumerate(guesses)
        ],
    )


def _confidence_signal(confidence: float | None) -> float:
    if confidence is None:
        return 0.0
    return log_odds(min(max(confidence, 1 - _MOST_CONFIDENCE), _MOST_CONFIDENCE))
