"""What runs in a worker process: one grammar's matchers, under a limit on processor time."""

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
from outrider.structured_output.spelling import Spelling
from outrider.structured_output.translation import Translation, translate

# These are processor time, so that a busy machine refuses no more than an idle one.
TOKEN_SECONDS = 2.0
# llguidance tokenizes all the forced text that lies ahead anew for every token.
_MAX_FORCED_BYTES = 4096


class Verdict(NamedTuple):
    """What a grammar says of a reply so far.

    Attributes:
        complete: Nothing more can follow, not even more of the same.
        bitmask: The tokens that may come next.
        failure: Why the reply cannot go on, if it cannot.
    """

    complete: bool = False
    bitmask: bytes = b""
    failure: str = ""


@dataclass
class _Reply:
    """The judge sees committed tokens only. Guesses go to the scout, which has to take them back,
    and whose mistakes in doing so can cost nothing but time.
    """

    judge: LLMatcher
    scout: LLMatcher
    unscouted: list[int] = field(default_factory=list)
    guesses: list[int] = field(default_factory=list)


class GrammarWorker:
    """A message names one of the public methods and gives its arguments, and gets one answer.

    Messages about a reply bring the tokens that it has committed since the last one.
    """

    def __init__(self, spelling: Spelling, tokenizer: LLTokenizer) -> None:
        self._spelling, self._tokenizer = spelling, tokenizer
        self._start: LLMatcher
        self._replies: dict[int, _Reply] = {}

    def serve(self, channel: Channel) -> None:
        with contextlib.suppress(EOFError):
            while True:
                method, *arguments = channel.receive()
                _allow(TOKEN_SECONDS)
                channel.send(getattr(self, method)(*arguments))

    def process_id(self) -> int:
        return os.getpid()

    def check(self, source: GrammarSource, seconds: float) -> Translation | str:
        """Return the grammar in the form that `load` takes, or the reason to refuse it."""
        _allow(seconds)
        try:
            translation = translate(source, self._spelling)
        except RecursionError:
            return "it is nested too deeply"
        except ValueError as error:
            return str(error)
        self.load(translation)
        if len(self._start.compute_ff_bytes()) > _MAX_FORCED_BYTES:
            self.load(translation := translation._replace(forcing=False))
        self._start.compute_bitmask()
        return (
            self._start.get_error().replace("NoExtensionBias", "no text matches it") or translation
        )

    def load(self, translation: Translation) -> None:
        tokenizer = self._tokenizer
        if translation.reserved_tokens:  # The time for this depends on the vocabulary alone.
            seconds_left = _allow(0)
            tokenizer = self._spelling.tokenizer(translation.reserved_tokens)
            _allow(seconds_left)
        self._start = translation.matcher(tokenizer)

    def judge(self, index: int, tokens: Sequence[int]) -> Verdict:
        judge = self._advanced(index, tokens).judge
        complete = judge.is_stopped() and not judge.is_error()
        bitmask = judge.compute_bitmask()
        if not judge.is_error():
            return Verdict(complete, bitmask)
        reason = first_line(ValueError(judge.get_error()))
        return Verdict(complete, failure=reason.replace("NoExtensionBias", "no token can follow"))

    def count_possible(self, index: int, tokens: Sequence[int], guesses: list[int]) -> int:
        """Count the guesses before the first that is forbidden, and leave the scout after them."""
        reply = self._advanced(index, tokens)
        if reply.unscouted or guesses != reply.guesses:
            reply.scout.rollback(len(reply.guesses))
            reply.scout.consume_tokens(reply.unscouted)
            reply.unscouted, reply.guesses = [], guesses[: reply.scout.try_consume_tokens(guesses)]
        return len(reply.guesses)

    def allowed_after(self, index: int, tokens: Sequence[int], guesses: list[int]) -> bytes | None:
        if self.count_possible(index, tokens, guesses) < len(guesses):
            return None
        return self._replies[index].scout.compute_bitmask()

    def forced_after(self, index: int, tokens: Sequence[int], guesses: list[int]) -> list[int]:
        if self.count_possible(index, tokens, guesses) < len(guesses):
            return []
        return self._replies[index].scout.compute_ff_tokens()

    def forget(self, index: int) -> None:
        del self._replies[index]

    def _advanced(self, index: int, tokens: Sequence[int]) -> _Reply:
        if index not in self._replies:
            self._replies[index] = _Reply(self._start.deep_copy(), self._start.deep_copy())
        reply = self._replies[index]
        for token in tokens:
            reply.judge.consume_token(token)
            _allow(TOKEN_SECONDS)
        reply.unscouted += tokens
        return reply


def _allow(seconds: float) -> float:
    """End this process after so much more processor time, or never for 0. Return what was left."""
    return signal.setitimer(signal.ITIMER_PROF, seconds)[0]
