"""Batches the texts of all requests to an embedder or a reranker, on a thread of its own.

Texts are sorted into lanes by their length, and the lanes take turns, one short pass each. So a
short text never waits for a long one. Within a lane, the requests take turns, one text each.
"""

import contextlib
import copy
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider.api.errors import EngineError
from outrider.backends.pooling import Lane, PoolingInput, PoolingJob
from outrider.engine.thread import ModelThread
from outrider.system.arrays import FloatArray
from outrider.system.turns import Turns


@dataclass(eq=False)
class _Request:
    texts: Sequence[PoolingInput]
    results: dict[int, FloatArray] = field(default_factory=dict)
    future: Future[list[FloatArray]] = field(default_factory=Future)

    def deliver(self, index: int, result: FloatArray) -> None:
        self.results[index] = result
        if len(self.results) == len(self.texts):
            with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                self.future.set_result([self.results[at] for at in range(len(self.texts))])


class _Waiting(NamedTuple):
    """The texts of one request that wait for one lane, by their indices."""

    request: _Request
    indices: deque[int]


@dataclass
class _LaneQueue:
    lane: Lane
    waiting: deque[_Waiting] = field(default_factory=deque)
    batch: list[tuple[_Request, int]] = field(default_factory=list)
    job: PoolingJob | None = None

    def start_batch(self, most_tokens: int) -> None:
        """Take a text from each request in turn, for as long as they fit. The first always does."""
        while self.waiting:
            request, indices = self.waiting[0]
            if request.future.done():
                self.waiting.popleft()
                continue
            most_tokens -= len(request.texts[indices[0]].tokens)
            if self.batch and most_tokens < 0:
                break
            self.batch.append((request, indices.popleft()))
            if indices:
                self.waiting.rotate(-1)
            else:
                self.waiting.popleft()
        if self.batch:
            self.job = self.lane.run([request.texts[index] for request, index in self.batch])

    def end_batch(self) -> None:
        if self.job:
            self.job.close()
        self.batch, self.job = [], None


class PoolingLoop(ModelThread):
    """Runs texts on `lanes`, which are in rising order of size, and applies `head` to each result.

    `texts` and `tokens` count what it has finished.
    """

    def __init__(
        self, lanes: Sequence[Lane], head: Callable[[FloatArray], FloatArray], turns: Turns
    ) -> None:
        self.texts = self.tokens = 0
        self._queues = [_LaneQueue(lane) for lane in lanes]
        self._limits = [lane.tokens for lane in lanes]
        self._head: Callable[[FloatArray], FloatArray] | None = head
        self._turns = turns
        super().__init__("outrider-pooling")

    def submit(self, texts: Sequence[PoolingInput]) -> Future[list[FloatArray]]:
        """Start one or more texts. Cancelling the future stops the work after the current pass."""
        request, by_lane = _Request(texts), [deque[int]() for _ in self._limits]
        for index, text in enumerate(texts):
            by_lane[bisect_left(self._limits, len(text.tokens))].append(index)
        with self._submitting():
            for queue, indices in zip(self._queues, by_lane, strict=True):
                if indices:
                    queue.waiting.append(_Waiting(request, indices))
        return request.future

    def _work(self) -> None:
        while self._wait_for_work():
            for queue in self._queues:
                self._step(queue)

    def _fail_the_rest(self, reason: EngineError) -> None:
        for queue in self._queues:
            for request, _ in (*queue.batch, *queue.waiting):
                with contextlib.suppress(InvalidStateError):
                    request.future.set_exception(copy.copy(reason))
        self._queues, self._head = [], None  # They hold the model's memory.

    def _wait_for_work(self) -> bool:
        with self._changed:
            while self.alive:
                for queue in self._queues:
                    if not queue.job:
                        queue.start_batch(self._limits[0])
                if any(queue.job for queue in self._queues):
                    return True
                self._changed.wait()
            return False

    def _step(self, queue: _LaneQueue) -> None:
        if not queue.job or all(request.future.done() for request, _ in queue.batch):
            queue.end_batch()
            return
        try:
            with self._turns:
                next(queue.job)
        except StopIteration as finished:
            assert self._head
            for (request, index), state in zip(queue.batch, finished.value, strict=True):
                self.texts += 1
                self.tokens += len(request.texts[index].tokens)
                request.deliver(index, self._head(state))
            queue.end_batch()
