"""The grammar worker: a process that runs one grammar's matchers under a limit on CPU time."""

import contextlib
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from outrider.api.errors import first_line
from outrider.structured_output.channel import Channel
from outrider.structured_output.source import GrammarSource
from outrider.structured_output.translation import Translation, translate
from outrider.structured_output.vocabulary import GrammarVocabulary

# The limit is in CPU time, so that a busy machine refuses no more grammars than an idle one.
TOKEN_SECONDS = 2.0
# llguidance tokenizes all the forced text that lies ahead anew for every token.
_MAX_FORCED_BYTES = 4096


class GrammarState(NamedTuple):
    """The state of a reply's grammar after its committed tokens.

    Attributes:
        complete: Whether the reply matches and no further text could extend it.
        bitmask: The tokens that may come next.
        failure: Why the reply cannot go on, if it cannot.
    """

    complete: bool = False
    bitmask: bytes = b""
    failure: str = ""


@dataclass
class _Matchers:
    """The two matchers of one reply, kept apart so that a faulty rollback cannot reach the first.

    Attributes:
        committed: Consumes committed tokens only, and is never rolled back.
        speculative: Consumes draft tokens too, and rolls them back.
        pending: The committed tokens that `speculative` has yet to consume.
        draft: The draft tokens that `speculative` has consumed.
    """

    committed: LLMatcher
    speculative: LLMatcher
    pending: list[int] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)


class GrammarWorker:
    """Answers each message, which names one of the public methods and gives its arguments.

    A message about a reply carries the tokens that it has committed since the last one.
    """

    def __init__(self, vocabulary: GrammarVocabulary, tokenizer: LLTokenizer) -> None:
        self._vocabulary, self._tokenizer = vocabulary, tokenizer
        self._start: LLMatcher
        self._replies: dict[int, _Matchers] = {}

    def serve(self, channel: Channel) -> None:
        with contextlib.suppress(EOFError):
            while True:
                method, *arguments = channel.receive()
                _limit_cpu_time(TOKEN_SECONDS)
                channel.send(getattr(self, method)(*arguments))

    def process_id(self) -> int:
        return os.getpid()

    def check(self, source: GrammarSource, seconds: float) -> Translation | str:
        """Return the grammar in the form that `load` takes, or the reason to refuse it."""
        _limit_cpu_time(seconds)
        try:
            translation = translate(source, self._vocabulary)
        except RecursionError:
            return "it is nested too deeply"
        except ValueError as error:
            return str(error)
        self.load(translation)
        if len(self._start.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            self.load(translation := translation._replace(forcing=False))
        self._start.compute_bitmask()
        reason = self._start.get_error()
        return reason.replace("NoExtensionBias", "no text matches it") or translation

    def load(self, translation: Translation) -> None:
        tokenizer = self._tokenizer
        if translation.extra_special_tokens:  # Not timed: its cost is the vocabulary's.
            seconds_left = _limit_cpu_time(0)
            tokenizer = self._vocabulary.tokenizer(translation.extra_special_tokens)
            _limit_cpu_time(seconds_left)
        self._start = translation.matcher(tokenizer)

    def next_mask(self, index: int, tokens: Sequence[int]) -> GrammarState:
        """Commit `tokens` to reply `index`, and return the mask for its next token."""
        matcher = self._advance(index, tokens).committed
        complete = matcher.is_stopped() and not matcher.is_error()
        bitmask = matcher.compute_bitmask()
        if not matcher.is_error():
            return GrammarState(complete, bitmask)
        reason = first_line(ValueError(matcher.get_error()))
        failure = reason.replace("NoExtensionBias", "no token can follow")
        return GrammarState(complete, failure=failure)

    def count_possible(self, index: int, tokens: Sequence[int], draft: list[int]) -> int:
        """Consume the draft up to its first forbidden token, and return how many tokens fit."""
        matchers = self._advance(index, tokens)
        if matchers.pending or draft != matchers.draft:
            matchers.speculative.rollback(len(matchers.draft))
            matchers.speculative.consume_tokens(matchers.pending)
            fitting = matchers.speculative.try_consume_tokens(draft)
            matchers.pending, matchers.draft = [], draft[:fitting]
        return len(matchers.draft)

    def mask_after(self, index: int, tokens: Sequence[int], draft: list[int]) -> bytes | None:
        if self.count_possible(index, tokens, draft) < len(draft):
            return None
        return self._replies[index].speculative.compute_bitmask()

    def forced_after(self, index: int, tokens: Sequence[int], draft: list[int]) -> list[int]:
        if self.count_possible(index, tokens, draft) < len(draft):
            return []
        return self._replies[index].speculative.compute_ff_tokens()

    def forget(self, index: int) -> None:
        del self._replies[index]

    def _advance(self, index: int, tokens: Sequence[int]) -> _Matchers:
        if index not in self._replies:
            self._replies[index] = _Matchers(self._start.deep_copy(), self._start.deep_copy())
        matchers = self._replies[index]
        for token in tokens:
            matchers.committed.consume_token(token)
            _limit_cpu_time(TOKEN_SECONDS)
        matchers.pending += tokens
        return matchers


def _limit_cpu_time(seconds: float) -> float:
    """End this process after `seconds` more CPU time, or never for 0. Return the time left."""
    return signal.setitimer(signal.ITIMER_PROF, seconds)[0]
