"""Drives a user's drafter through all that an engine may do to it, without a model."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.api.drafter import DraftRequest
from outrider.api.errors import ConfigError
from outrider.speculation.drafters.custom.failures import DrafterError
from outrider.speculation.drafters.custom.guard import GuardedDrafter
from outrider.speculation.drafters.custom.loader import load_drafter
from outrider.speculation.drafters.custom.token_view import TokenView

_BYTES = 256
_STEPS = 24
# Each repeats itself, so that a drafter can guess, and then departs, so that it guesses wrong.
_TEXTS = (
    "".join(f"The scout rode to the {place} and back. " for place in ("ford", "hill", "café") * 4),
    "".join(f"def step_{n}(x):\n    return x + {n * n}\n\n" for n in range(12)),
    "".join(f'{{"id": {n}, "name": "rider {n % 3}", "ready": true}}\n' for n in range(12)),
)


@dataclass(frozen=True)
class _Scenario:
    """A rule, and how to treat requests so as to test it. Growths and limits repeat in turn."""

    rule: str
    growths: Sequence[int] = (1,)
    limits: Sequence[int] = (4,)
    interleaved: bool = False
    paused: bool = False
    prompt_share: float = 0.5


_SCENARIOS = (
    _Scenario("propose must answer as a request grows by one token, whatever was guessed"),
    _Scenario("a request may grow by several tokens at once", growths=(3, 2, 5)),
    _Scenario("steps may be skipped, or asked about twice", growths=(0, 1, 40, 0, 2)),
    _Scenario("the limit may change at every call", limits=(1, MAX_DRAFT_TOKENS, 2, 15)),
    _Scenario("a prompt may be a single token", prompt_share=0),
    _Scenario("calls for several requests may be interleaved", growths=(1, 3), interleaved=True),
    _Scenario("a released request may be asked about again", paused=True),
)


def check_drafter(
    drafter: object,
    *,
    texts: Sequence[str] = _TEXTS,
    vocab_size: int = _BYTES,
    repeatable: bool = True,
) -> None:
    """Raise a `ConfigError` that names the first rule which the drafter breaks.

    Args:
        drafter: Anything that `LLM(drafters=...)` takes.
        texts: The requests' text, each a prompt and its reply. A token is one byte of UTF-8.
        vocab_size: Raise it for a drafter that guesses the ids of a certain model.
        repeatable: Also require that guesses depend on the request alone, which finds stale
            state. Turn it off for a drafter that is random or learns from other requests.
    """
    if isinstance(texts, str) or not texts or not all(isinstance(t, str) and t for t in texts):
        raise ConfigError("texts must be a list of strings, none of them empty")
    if not isinstance(vocab_size, int) or vocab_size < _BYTES:
        raise ConfigError(f"vocab_size must be at least {_BYTES}, not {vocab_size!r}")
    vocabulary = _ByteVocabulary(vocab_size)
    with closing(GuardedDrafter(load_drafter(drafter), vocabulary)) as guarded:
        check = _ConformanceCheck(guarded, [vocabulary.encode(text) for text in texts], repeatable)
        refusal = f"the drafter {guarded.name}"
        for scenario in _SCENARIOS:
            try:
                check.run(scenario)
            except DrafterError as error:
                message = f'{refusal} breaks the rule "{scenario.rule}": {error}'
                raise ConfigError(message) from error.__cause__
    if not check.has_guessed:
        raise ConfigError(f"{refusal} never guessed; pass texts=[...] in which it would")


@dataclass(frozen=True)
class _ByteVocabulary:
    size: int

    def encode(self, text: str) -> list[int]:
        return list(text.encode(errors="replace"))

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(min(token, _BYTES - 1) for token in tokens).decode(errors="replace")


@dataclass
class _ConformanceCheck:
    drafter: GuardedDrafter
    texts: Sequence[list[int]]
    repeatable: bool
    has_guessed: bool = False
    ids: Iterator[int] = field(default_factory=itertools.count)

    def run(self, scenario: _Scenario) -> None:
        # Even a single text must make several requests, if they are to be interleaved.
        texts = [*self.texts, self.texts[0][::-1]]
        calls = [self._calls_for(text, scenario) for text in texts]
        turns = itertools.zip_longest(*calls) if scenario.interleaved else calls
        history = [call for turn in turns for call in turn if call]
        for request, guessed in history if self.repeatable else ():
            self._compare_with_new_request(request, guessed)
        self.drafter.propose([])  # This raises the last release's failure, if any.

    def _calls_for(
        self, text: list[int], scenario: _Scenario
    ) -> Iterator[tuple[DraftRequest, list[int]]]:
        request_id = next(self.ids)
        prompt_length = max(1, int(scenario.prompt_share * len(text)))
        tokens = text[:prompt_length]
        for step in range(_STEPS):
            limit = scenario.limits[step % len(scenario.limits)]
            request = DraftRequest(
                id=request_id, tokens=TokenView(tokens), prompt_length=prompt_length, limit=limit
            )
            yield request, self._propose(request)
            growth = scenario.growths[step % len(scenario.growths)]
            tokens += text[len(tokens) : len(tokens) + growth]
            if scenario.paused and step % 3 == 2:
                self.drafter.release(request_id)
        self.drafter.release(request_id)

    def _compare_with_new_request(self, request: DraftRequest, guessed: list[int]) -> None:
        twin = replace(request, id=next(self.ids))
        afresh = self._propose(twin)
        self.drafter.release(twin.id)
        if afresh != guessed:
            raise DrafterError(
                f"after {len(request.tokens)} tokens it guessed {guessed}, but {afresh} for a new "
                "request with the same tokens; if that is meant, pass repeatable=False"
            )

    def _propose(self, request: DraftRequest) -> list[int]:
        [proposal] = self.drafter.propose([request])
        self.has_guessed |= bool(proposal.tokens)
        return proposal.tokens
