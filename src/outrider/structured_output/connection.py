"""The engine's connection to a grammar worker, which all the choices of a request share."""

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Sequence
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
    """A message to a worker, `settled` once it is answered or the worker has ended."""

    settled: bool = False
    answer: Any = None


class Connection:
    """Starts, queries and stops one request's grammar worker, on the engine's thread only.

    The worker runs only while a reply needs it, so a queued request costs no process. Its state
    follows from the replies' tokens alone, so a new worker can take over at any time.
    A `failure` ends every reply under this grammar.
    """

    def __init__(self, fork_server: ForkServer, translation: Translation, param: str) -> None:
        self.failure: RequestError | EngineError | None = None
        self._fork_server, self._translation, self._param = fork_server, translation, param
        self.channel: Channel | None = None
        self._process_id = GrammarQuery()
        self._unanswered: deque[GrammarQuery] = deque()
        self._tokens_sent: dict[int, int] = {}
        self._late_since: float | None = None
        self._draft_sent, self._drafts_allowed = False, True

    def ask(
        self, method: str, index: int, tokens: Sequence[int], *arguments: object
    ) -> GrammarQuery:
        """Call a method of `GrammarWorker` for the reply with these tokens, without waiting."""
        self._catch_up()
        if not (self.channel or self.failure):
            self._start()
        if self.failure:
            return GrammarQuery(settled=True)
        known, self._tokens_sent[index] = self._tokens_sent.get(index, 0), len(tokens)
        return self._send(method, index, tokens[known:], *arguments)

    def ask_about_draft(
        self, method: str, index: int, tokens: Sequence[int], draft: Sequence[int]
    ) -> GrammarQuery:
        """Ask about a draft, unless the worker is late or a draft has made it fail before."""
        self._catch_up()
        if not self._drafts_allowed or self._late_since is not None:
            return GrammarQuery(settled=True)
        query = self.ask(method, index, tokens, list(draft))
        self._draft_sent = self._drafts_allowed
        return query

    def wait(self, query: GrammarQuery, seconds: float) -> bool:
        """Return whether the query is settled in time. A worker already late gets no time."""
        now = time.monotonic()
        try:
            while self.channel and not query.settled:
                answer = self.channel.receive(now + seconds if self._late_since is None else now)
                oldest = self._unanswered.popleft()
                oldest.settled, oldest.answer, self._late_since = True, answer, None
        except EOFError:
            if not self._process_id.answer:
                self.failure = EngineError("cannot start a grammar worker")
                self._stop()
            elif not self.retry_without_drafts():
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
        return query.settled

    def retry_without_drafts(self) -> bool:
        """Restart without drafts if one may have caused a failure, and return whether one may.

        Speculation must not change a reply, so only a failure without drafts ends it.
        """
        if draft_sent := self._draft_sent:
            self._draft_sent = self._drafts_allowed = False
            self._stop()
        return draft_sent

    def refusal(self, reason: str) -> RequestError:
        return RequestError(f"{self._param} cannot be enforced any further: {reason}", self._param)

    def release(self, index: int) -> None:
        """Drop a reply's matchers, and stop the worker if no other reply uses it."""
        if self._tokens_sent.pop(index, None) is not None:
            if self._tokens_sent:
                self._send("forget", index)
            else:
                self._stop()

    def _start(self) -> None:
        try:
            self.channel = self._fork_server.start_worker()
        except OSError as error:
            self.failure = EngineError(f"cannot start a grammar worker: {first_line(error)}")
            return
        self._process_id = self._send("process_id")
        self._send("load", self._translation)

    def _send(self, *message: object) -> GrammarQuery:
        assert self.channel
        self.channel.send(message)
        self._unanswered.append(query := GrammarQuery())
        return query

    def _catch_up(self) -> None:
        """Collect the answers that a late worker has sent since the last wait."""
        if self._late_since is not None:
            self.wait(self._unanswered[-1], 0)

    def _stop(self) -> None:
        """Close the channel, and kill the worker if it is too busy to notice that."""
        if not self.channel:
            return
        if self._unanswered and self._process_id.answer and not self.channel.hung_up():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process_id.answer, signal.SIGKILL)
        self.channel.socket.close()
        for query in self._unanswered:
            query.settled = True
        self.channel, self._late_since = None, None
        self._unanswered.clear()
        self._tokens_sent.clear()
