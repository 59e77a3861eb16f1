"""Compiles a request's grammar in a worker, within limits, and makes each reply's constraint."""

import time
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

from outrider.api.errors import EngineError, RequestError, first_line
from outrider.structured_output.connection import Connection
from outrider.structured_output.constraint import Constraint
from outrider.structured_output.fork_server import MAX_BYTES, ForkServer
from outrider.structured_output.source import MAX_GRAMMAR_BYTES, GrammarSource
from outrider.structured_output.translation import Translation
from outrider.structured_output.vocabulary import GrammarVocabulary

# The CPU time that most grammars need to compile, and the limit for any.
_QUICK_SECONDS, _COMPILE_SECONDS = 0.05, 1.0
_CACHED_GRAMMARS = 32
_STUCK_SECONDS = 60


class SlowGrammarError(Exception):
    """The grammar did not compile in the time of a quick attempt."""


class GrammarCompiler:
    """Compiles and caches grammars. It is thread-safe, and too slow for the engine's thread."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        special: Collection[int],
        end_tokens: Collection[int],
        encode: Callable[[str], list[int]],
    ) -> None:
        self._vocab_size = len(pieces)
        self._fork_server = ForkServer(GrammarVocabulary(pieces, special, end_tokens, encode))
        # Gives a list for each grammar, which holds its translation once that is known.
        self._cache = lru_cache(_CACHED_GRAMMARS)(lambda *_: list[Translation]())

    def compile(
        self, source: GrammarSource, scope: str | None, replies: int, quick: bool = False
    ) -> list[Constraint]:
        """Return a constraint for each reply. Scopes share no cache, since timing shows a hit."""
        size = len(source.lark) + sum(len(part.source) for part in source.parts.values())
        if size > MAX_GRAMMAR_BYTES:
            raise _refusal(source.param, f"it is over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB")
        try:
            self._fork_server.ensure_running()
            if not (known := self._cache(source.lark, (*source.parts.items(),), scope)):
                known.append(self._check(source, quick))
        except OSError as error:
            raise EngineError(f"cannot compile a grammar: {first_line(error)}") from None
        except EOFError:
            raise EngineError("cannot start a grammar worker") from None
        connection = Connection(self._fork_server, known[0], source.param)
        return [Constraint(connection, index, self._vocab_size) for index in range(replies)]

    def close(self) -> None:
        self._fork_server.close()

    def _check(self, source: GrammarSource, quick: bool) -> Translation:
        channel = self._fork_server.start_worker()
        with channel.socket:
            deadline = time.monotonic() + _STUCK_SECONDS
            channel.send(("process_id",))
            channel.receive(deadline)  # A failure before this answer is not the grammar's fault.
            channel.send(("check", source, _QUICK_SECONDS if quick else _COMPILE_SECONDS))
            try:
                answer: Translation | str = channel.receive(deadline)
            except EOFError:
                if quick:
                    raise SlowGrammarError from None
                answer = (
                    f"compiling it passed the limit of {_COMPILE_SECONDS:g} s of processor time, "
                    f"of {MAX_BYTES >> 30} GiB of memory, or of the stack's depth"
                )
        if isinstance(answer, str):
            raise _refusal(source.param, " ".join(answer.split())[:400])
        return answer


def _refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"{param} cannot be enforced: {reason}", param)
