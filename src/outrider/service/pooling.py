"""A running embedder or reranker, for any thread or event loop to call."""

import asyncio
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from outrider.api.errors import EngineError, RequestError, check_count
from outrider.backends.pooling import PoolingInput
from outrider.engine.pooling_loop import PoolingLoop
from outrider.frontend.executor import SizedExecutor
from outrider.frontend.pooling import EmbedRequest, PoolingTokenizer, RerankRequest
from outrider.loading.pooling import LoadedPooling
from outrider.system.arrays import FloatArray

Written = TypeVar("Written")

# A result that is smaller than this as text takes less time to write than to hand to a thread.
_SMALL_BYTES, _BYTES_PER_NUMBER = 24 << 10, 20
_HIGHEST_NORM = 64
_INT16_RANGE = 32760  # llama.cpp's


class PoolingResult(NamedTuple):
    """Holds a request's inputs, and for each a row of `values`: its vector, or its one score."""

    inputs: Sequence[PoolingInput]
    values: NDArray[np.floating[Any]]

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.inputs)


class PoolingService:
    """Runs requests on a loaded model. Cancelling a task, or Ctrl-C, stops its request."""

    def __init__(self, model: LoadedPooling) -> None:
        plan = self._pooling = model.plan
        self.config, self.task, self.plan = model.config, plan.task, plan.plan
        self.context, self.dimensions = plan.context, plan.dimensions
        self.tokenizer, self.executor = plan.tokenizer, SizedExecutor()
        self._backend_summary = model.backend.summary
        self._inputs = PoolingTokenizer(plan.model, plan.tokenizer, plan.context)
        self._loop = PoolingLoop(model.lanes, model.head, model.backend.turns)
        # Also runs when the service is dropped or Python exits, while the kernels still exist.
        self._finalizer = weakref.finalize(self, _shut_down, self._loop, model.close)

    @property
    def alive(self) -> bool:
        return self._loop.alive

    @property
    def texts(self) -> int:
        return self._loop.texts

    @property
    def tokens(self) -> int:
        return self._loop.tokens

    def close(self) -> None:
        self._finalizer()
        self.executor = SizedExecutor()  # The old one's threads end with it, and this has none yet.

    def summary(self) -> list[str]:
        """Describe what is loaded, in the lines that are printed at start-up."""
        *lines, context = self._pooling.summary()
        return [*lines, self._backend_summary, context]

    def run(self, request: EmbedRequest | RerankRequest) -> PoolingResult:
        if not (inputs := self._prepare(request)):
            return self._finish(request, [], [])
        future = self._loop.submit(inputs)
        try:
            return self._finish(request, inputs, future.result())
        finally:
            future.cancel()

    async def arun(
        self, request: EmbedRequest | RerankRequest, write: Callable[[PoolingResult], Written]
    ) -> Written:
        """Run a request, and `write` its result. Only a small one is written on the event loop."""
        inputs = await self.executor.run(request.size, self._prepare, request)
        states = await asyncio.wrap_future(self._loop.submit(inputs)) if inputs else []

        def finish() -> Written:
            return write(self._finish(request, inputs, states))

        size = request.size + _BYTES_PER_NUMBER * len(inputs) * self.dimensions
        return finish() if size < _SMALL_BYTES else await self.executor.run(size, finish)

    def _prepare(self, request: EmbedRequest | RerankRequest) -> list[PoolingInput]:
        if request.task != self.task:
            message = f"{self.config.name} can {self.task}, but cannot {request.task}"
            raise RequestError(message, "model")
        if isinstance(request, EmbedRequest):
            if request.dimensions is not None:
                check_count("dimensions", request.dimensions, 1, self.dimensions, RequestError)
            if request.norm is not None:
                check_count("embd_normalize", request.norm, -1, _HIGHEST_NORM, RequestError)
        return self._inputs.inputs(request)

    def _finish(
        self,
        request: EmbedRequest | RerankRequest,
        inputs: Sequence[PoolingInput],
        states: Sequence[FloatArray],
    ) -> PoolingResult:
        rows = np.array(states, np.float32).reshape(-1, self._pooling.model.dimensions)
        if not np.isfinite(rows).all():
            raise EngineError("the model produced NaN or infinity")
        if isinstance(request, RerankRequest):
            usual = self._pooling.model.settings.sigmoid
            if not (usual if request.sigmoid is None else request.sigmoid):
                return PoolingResult(inputs, rows)
            # In float64, so that the best documents do not all round to a score of 1.
            return PoolingResult(inputs, np.exp(-np.logaddexp(0, -rows.astype(np.float64))))
        norm = (2 if self._pooling.normalizes else -1) if request.norm is None else request.norm
        rows = rows[:, : request.dimensions or self.dimensions]
        return PoolingResult(inputs, _normalized(rows, norm))


def _normalized(rows: FloatArray, norm: int) -> FloatArray:
    if norm < 0:
        return rows
    lengths = np.linalg.norm(rows.astype(np.float64), norm or np.inf, axis=1, keepdims=True)
    lengths /= 1 if norm else _INT16_RANGE
    return (rows / np.where(lengths > 0, lengths, 1)).astype(np.float32)


def _shut_down(loop: PoolingLoop, close_model: Callable[[], None]) -> None:
    loop.close()
    close_model()
