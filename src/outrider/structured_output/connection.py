"""The engine's side of one call's worker, which the call's replies share."""

import contextlib
import os
import select
import signal
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.api.errors import EngineError, RequestError, first_line
from outrider.structured_output.channel import Channel
from outrider.structured_output.fork_server import MAX_BYTES, ForkServer
from outrider.structured_output.translation import Translation
from outrider.structured_output.worker import TOKEN_SECONDS

# A worker that is this late with an answer gets a tenth of a thread's share of a busy processor.
_SLOW_SECONDS, _SLOW_NICENESS = 0.1, 10


@dataclass
class GrammarQuery:
    """It is `settled` once it has its answer, or once the worker has ended without giving one."""

    settled: bool = False
    answer: Any = None


class Connection:
    """Only the engine's thread uses it.

    The worker runs only while a reply needs it, so a call in the queue costs no process. It keeps
    nothing that the replies' tokens do not determine, so a new one can take over at any time.

    Attributes:
        failure: Why no reply under this grammar can go on, once that is so.
    """

    def __init__(self, fork_server: ForkServer, translation: Translation, param: str) -> None:
        self.failure: RequestError | EngineError | None = None
        self._fork_server, self._translation, self._param = fork_server, translation, param
        self._channel: Channel | None = None
        self._process_id = GrammarQuery()
        self._unanswered: deque[GrammarQuery] = deque()
        self._tokens_sent: dict[int, int] = {}
        self._late_since: float | None = None
        self._guessed, self._guessing = False, True

    def ask(
        self, method: str, index: int, tokens: Sequence[int], *arguments: object
    ) -> GrammarQuery:
        """Ask one of `Worker`'s methods about the reply that has these tokens, without waiting."""
        self._catch_up()
        if not (self._channel or self.failure):
            self._start()
        if self.failure:
            return GrammarQuery(settled=True)
        known, self._tokens_sent[index] = self._tokens_sent.get(index, 0), len(tokens)
        return self._send(method, index, tokens[known:], *arguments)

    def ask_about_guesses(
        self, method: str, index: int, tokens: Sequence[int], guesses: Sequence[int]
    ) -> GrammarQuery:
        """A worker that is late, or that guesses have ended before, is not asked."""
        self._catch_up()
        if not self._guessing or self._late_since is not None:
            return GrammarQuery(settled=True)
        question = self.ask(method, index, tokens, list(guesses))
        self._guessed = self._guessing
        return question

    def wait(self, question: GrammarQuery, seconds: float) -> bool:
        """Say whether the question is settled. A worker that is already late is not waited for."""
        now = time.monotonic()
        try:
            while self._channel and not question.settled:
                answer = self._channel.receive(now + seconds if self._late_since is None else now)
                oldest = self._unanswered.popleft()
                oldest.settled, oldest.answer, self._late_since = True, answer, None
        except EOFError:
            if not self._process_id.answer:
                self.failure = EngineError("cannot start a grammar's process")
                self._stop()
            elif not self.retry_without_guesses():
                self.failure = self.refusal(
                    f"it passed the limit of {TOKEN_SECONDS:g} s of processor time for one token, "
                    f"or of {MAX_BYTES >> 30} GiB of memory"
                )
                self._stop()
        except TimeoutError:
            self._late_since = self._late_since or now
            if now - self._late_since > _SLOW_SECONDS and self._process_id.answer:
                with contextlib.suppress(OSError):  # It has just ended, or is nicer already.
                    os.setpriority(os.PRIO_PROCESS, self._process_id.answer, _SLOW_NICENESS)
        return question.settled

    def retry_without_guesses(self) -> bool:
        """After a failure in which a guess may have had a part, start afresh and say so.

        Speculation must not change a reply, so only a failure without guesses counts.
        """
        if guessed := self._guessed:
            self._guessed = self._guessing = False
            self._stop()
        return guessed

    def refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self._param} cannot be enforced any further: {reason}", self._param)

    def release(self, index: int) -> None:
        if self._tokens_sent.pop(index, None) is not None:
            if self._tokens_sent:
                self._send("forget", index)
            else:
                self._stop()

    def _start(self) -> None:
        try:
            self._channel = self._fork_server.start_worker()
        except OSError as error:
            self.failure = EngineError(f"cannot start a grammar's process: {first_line(error)}")
            return
        self._process_id = self._send("process_id")
        self._send("load", self._translation)

    def _send(self, *message: object) -> GrammarQuery:
        assert self._channel
        self._channel.send(message)
        self._unanswered.append(question := GrammarQuery())
        return question

    def _catch_up(self) -> None:
        """A worker that was late may have answered since."""
        if self._late_since is not None:
            self.wait(self._unanswered[-1], 0)

    def _stop(self) -> None:
        """An idle worker ends when its channel closes, but a busy one would not notice."""
        if not self._channel:
            return
        if self._unanswered and self._process_id.answer and not self._channel.hung_up():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process_id.answer, signal.SIGKILL)
        self._channel.socket.close()
        for question in self._unanswered:
            question.settled = True
        self._channel, self._late_since = None, None
        self._unanswered.clear()
        self._tokens_sent.clear()

    @staticmethod
    def wait_for_any(connections: Iterable["Connection"], seconds: float) -> None:
        """Sleep until one of these workers has something to say, or for this long."""
        poll = select.poll()
        for connection in connections:
            if connection._channel:
                poll.register(connection._channel.socket, select.POLLIN)
        poll.poll(1000 * seconds)
