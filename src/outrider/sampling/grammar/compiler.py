"""From a client's grammar to a constraint for each reply, within limits."""

import time
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

from outrider.core.errors import EngineError, RequestError, first_line
from outrider.core.grammar import MAX_GRAMMAR_BYTES, GrammarSource, Structure
from outrider.sampling.grammar.connection import Connection
from outrider.sampling.grammar.constraint import Constraint
from outrider.sampling.grammar.fork_server import MAX_BYTES, SLOW_SECONDS, ForkServer, demote
from outrider.sampling.grammar.spelling import Spelling
from outrider.sampling.grammar.translation import Translation
from outrider.sampling.grammar.worker import COMPILE_SECONDS

_REMEMBERED_GRAMMARS = 32
_STUCK_SECONDS = 60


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
        self._fork_server = ForkServer(Spelling.of(pieces, special, end_tokens, encode))
        self._checked = lru_cache(_REMEMBERED_GRAMMARS)(self._check)

    def compile(self, source: GrammarSource, scope: str | None, replies: int) -> list[Constraint]:
        """A grammar is remembered for its own `scope` alone, since speed would betray it."""
        size = len(source.lark) + sum(len(part.source) for part in source.parts.values())
        if size > MAX_GRAMMAR_BYTES:
            raise _refusal(source.param, f"it is over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB")
        try:
            self._fork_server.ensure_running()
            translation = self._checked(source.lark, (*source.parts.items(),), source.param, scope)
        except OSError as error:
            raise EngineError(f"cannot compile a grammar: {first_line(error)}") from None
        except EOFError:
            raise EngineError("cannot start a grammar's process") from None
        connection = Connection(self._fork_server, translation, source.param)
        return [Constraint(connection, index, self._vocab_size) for index in range(replies)]

    def close(self) -> None:
        self._fork_server.close()

    def _check(
        self, lark: str, parts: tuple[tuple[str, Structure], ...], param: str, _scope: str | None
    ) -> Translation:
        channel = self._fork_server.start_worker()
        with channel.socket:
            deadline = time.monotonic() + _STUCK_SECONDS
            channel.send(("process_id",))
            # Only a worker that has begun can be ended by its grammar.
            worker_id = channel.receive(deadline)
            channel.send(("check", GrammarSource(lark, dict(parts), param)))
            try:
                try:
                    answer: Translation | str = channel.receive(time.monotonic() + SLOW_SECONDS)
                except TimeoutError:
                    demote(worker_id)
                    answer = channel.receive(deadline)
            except EOFError:
                answer = (
                    f"compiling it passed the limit of {COMPILE_SECONDS:g} s of processor time, "
                    f"of {MAX_BYTES >> 30} GiB of memory, or of the stack's depth"
                )
        if isinstance(answer, str):
            raise _refusal(param, " ".join(answer.split())[:400])
        return answer


def _refusal(param: str, reason: str) -> RequestError:
    return RequestError(f"{param} cannot be enforced: {reason}", param)
