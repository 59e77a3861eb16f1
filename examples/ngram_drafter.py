"""Guesses what most often followed the last few tokens, earlier in the same request.

Try it with `outrider chat MODEL --drafter examples/ngram_drafter.py:NgramDrafter`.
"""

from collections import Counter, defaultdict

from outrider import DraftRequest


class NgramDrafter:
    name = "ngram"

    def __init__(self, order: int = 3) -> None:
        self.order = order
        self.requests: dict[int, tuple[int, dict[tuple[int, ...], Counter[int]]]] = {}

    def propose(self, request: DraftRequest) -> list[tuple[int, float]]:
        tokens, order = request.tokens, self.order
        read, followers = self.requests.get(request.id) or (0, defaultdict(Counter))
        for place in range(max(read, order), len(tokens)):  # only what is new since the last call
            followers[tuple(tokens[place - order : place])][tokens[place]] += 1
        self.requests[request.id] = len(tokens), followers

        guesses: list[tuple[int, float]] = []
        context = tuple(tokens[-order:])
        while len(guesses) < request.limit and (counts := followers.get(context)):
            [(token, count)] = counts.most_common(1)
            guesses.append((token, count / (counts.total() + 1)))
            context = (*context[1:], token)
        return guesses

    def release(self, request_id: int) -> None:
        del self.requests[request_id]
