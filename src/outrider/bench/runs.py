"""Timed replies as a client sees them, and the order in which contenders take their turns."""

import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from outrider.api.errors import starting_threads
from outrider.api.results import Completion
from outrider.bench.cases import Batch, Case
from outrider.bench.profile import Profiler

Item = TypeVar("Item")


@dataclass(frozen=True)
class TimedReply:
    """`rate` is the decode rate, and 0 if the reply came in one piece.

    `prefill_rate` is the prompt's tokens over the time to the first token, and 0 if none showed.
    """

    text: str
    tokens: int
    seconds: float
    rate: float
    completion: Completion | None = None  # only our own model gives one
    prefill_rate: float = 0.0

    def same_as(self, other: "TimedReply") -> bool:
        if self.completion and other.completion:
            return self.completion.token_ids == other.completion.token_ids
        return self.text == other.text


@dataclass(frozen=True)
class BenchRun:
    """One contender's replies to one batch."""

    replies: Sequence[TimedReply]
    lookup_seconds: float = 0.0
    profiler: Profiler | None = None

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)

    @property
    def request_seconds(self) -> float:
        return statistics.fmean(reply.seconds for reply in self.replies)

    @property
    def seconds_per_token(self) -> float:
        """Over whole requests. It stays comparable when another server's reply is shorter."""
        return self.request_seconds / statistics.fmean(reply.tokens for reply in self.replies)

    @property
    def wall_seconds(self) -> float:
        return max(reply.seconds for reply in self.replies)

    @property
    def rate(self) -> float:
        return statistics.fmean([reply.rate for reply in self.replies if reply.rate] or [0.0])

    @property
    def prefill_rate(self) -> float:
        """0 for several requests at once, whose first tokens also wait for each other's."""
        return self.replies[0].prefill_rate if len(self.replies) == 1 else 0.0

    @property
    def total_rate(self) -> float:
        """All the replies' tokens, over the time until the last, prefill included."""
        return self.tokens / self.wall_seconds

    def count_same(self, other: "BenchRun") -> int:
        return sum(a.same_as(b) for a, b in zip(self.replies, other.replies, strict=True))


class Contender(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, batch: Batch) -> BenchRun: ...


def rotated(contenders: Sequence[Item], turn: int) -> list[Item]:
    """Each goes first in turn, so that a drifting machine favours none."""
    first = turn % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def ask_together(ask: Callable[[Case], TimedReply], batch: Batch) -> list[TimedReply]:
    """On daemon threads: an executor would make Ctrl-C wait for a stalled server."""

    def answer(case: Case, reply: Future[TimedReply]) -> None:
        try:
            reply.set_result(ask(case))
        except Exception as error:
            reply.set_exception(error)

    if len(batch) == 1:
        return [ask(batch[0])]
    replies = [Future[TimedReply]() for _ in batch]
    for case, reply in zip(batch, replies, strict=True):
        with starting_threads():
            threading.Thread(target=answer, args=(case, reply), daemon=True).start()
    return [reply.result() for reply in replies]
