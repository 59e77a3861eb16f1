"""Adapts a user's `Drafter` to the `BatchDrafter` interface that the planner knows."""

from collections import abc

from outrider.api.drafter import DraftRequest
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.custom.guard import PRIOR, GuardedDrafter
from outrider.speculation.drafters.custom.token_view import TokenView
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.text.tokenizer import Tokenizer


class CustomDrafter(BatchDrafter):
    prior = PRIOR
    typical_tokens = 8
    free = False

    def __init__(self, drafter: object, tokenizer: Tokenizer, vocab_size: int) -> None:
        """Run the drafter's `setup`, and raise a `ConfigError` if that fails."""
        self._guarded = GuardedDrafter(drafter, _ModelVocabulary(tokenizer, vocab_size))
        self.name, self.close = self._guarded.name, self._guarded.close

    def estimated_rows(self, query: DraftQuery) -> int:
        """Decline to continue other draft tokens, so that a user's drafter needs no rollback."""
        return 0 if query.drafted else 1

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        return self._guarded.propose([_request(query) for query in queries])

    def release(self, sequence: Sequence) -> None:
        self._guarded.release(sequence.id)


class _ModelVocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self.size = tokenizer, size

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens: abc.Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)


def _request(query: DraftQuery) -> DraftRequest:
    return DraftRequest(
        id=query.sequence.id,
        tokens=TokenView(query.sequence.tokens),
        prompt_length=query.sequence.prompt_length,
        limit=query.limit,
        cache_salt=query.sequence.drafter_salt,
    )
