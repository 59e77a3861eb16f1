"""From a client's grammar to a constraint for each reply, within limits."""

import json
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from outrider.core.child import run_module
from outrider.core.errors import EngineError, RequestError, first_line
from outrider.core.grammar import MAX_GRAMMAR_BYTES, GrammarSource
from outrider.sampling.grammar import trial
from outrider.sampling.grammar.constraint import Constraint

SECONDS_FOR_ALL_REPLIES = 10
_REMEMBERED_GRAMMARS = 32
_STUCK_SECONDS = 60


@dataclass(frozen=True)
class Spelling:
    """A vocabulary, under the names that llguidance reads. `encode` must keep every byte."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class GrammarCompiler:
    """Thread-safe. It is slow, and for the threads that prepare requests."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        special: Collection[int],
        end_tokens: Collection[int],
        encode: Callable[[str], list[int]],
    ) -> None:
        self._vocab_size = len(pieces)
        # llguidance needs an end token, so a model without one gets one that it cannot say.
        self._ends = sorted(token for token in end_tokens if 0 <= token < len(pieces))
        if not self._ends:
            pieces, self._ends = [*pieces, b"<end>"], [len(pieces)]
        marked = sorted(token for token in {*special, *self._ends} if token < len(pieces))
        self._spelling = Spelling(pieces, marked, self._ends[0], encode)
        self._tokenizer: LLTokenizer | None = None
        self._building = threading.Lock()
        self._translated = lru_cache(_REMEMBERED_GRAMMARS)(self._translate)

    def compile(self, source: GrammarSource, scope: str | None, replies: int) -> list[Constraint]:
        """A grammar is remembered for its own `scope` alone, since speed would betray it."""
        text = json.dumps([source.lark, source.parts])
        size = len(source.lark) + sum(len(part.source) for part in source.parts.values())
        if size > MAX_GRAMMAR_BYTES:
            raise _refusal(source.param, f"it is over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB")
        grammar = self._translated(text, source.param, scope)
        new_matcher = partial(
            LLMatcher, self._llg_tokenizer(), grammar, log_level=0, limits=trial.LIMITS
        )
        started = time.thread_time()
        scout = new_matcher()
        if replies > 1 and (time.thread_time() - started) * replies > SECONDS_FOR_ALL_REPLIES:
            limit = f"the limit of {SECONDS_FOR_ALL_REPLIES} s"
            raise _refusal(source.param, f"compiling it for {replies} replies would pass {limit}")
        scout.compute_bitmask()
        if scout.is_error():
            reason = first_line(ValueError(scout.get_error()))
            raise _refusal(source.param, reason.replace("NoExtensionBias", "no text matches it"))
        return [Constraint(new_matcher(), scout, self._vocab_size) for _ in range(replies)]

    def _translate(self, text: str, param: str, _scope: str | None) -> str:
        try:
            child = run_module(
                trial.__name__,
                input=text.encode(),
                timeout=_STUCK_SECONDS,
                start_new_session=True,  # Ctrl-C is for the server, which lets replies finish
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise EngineError(f"cannot compile a grammar: {first_line(error)}") from None
        if child.returncode == -signal.SIGPROF:
            raise _refusal(param, f"compiling it passed the limit of {trial.COMPILE_SECONDS} s")
        if child.returncode:
            raise _refusal(param, "it is too deep or too large to compile")
        verdict: dict[str, str] = json.loads(child.stdout)
        if "error" in verdict:
            raise _refusal(param, " ".join(verdict["error"].split())[:400])
        return verdict["grammar"]

    def _llg_tokenizer(self) -> LLTokenizer:
        with self._building:
            if self._tokenizer is None:
                wrapper = TokenizerWrapper(self._spelling)
                self._tokenizer = LLTokenizer(wrapper, eos_token=self._ends)
            return self._tokenizer


def _refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"{param} cannot be enforced: {reason}", param)
