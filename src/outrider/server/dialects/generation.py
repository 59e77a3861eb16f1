"""One HTTP request while it runs: its outputs, streamed or joined, and their totals."""

import contextlib
import statistics
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from itertools import groupby

from outrider.engine.request import EngineOutput, EngineRequest
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import OutputProcessor, RequestOutput, join_outputs
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.totals import Totals


class Generation:
    """Reads a request's outputs from an engine, local or not. `totals` is set with the last."""

    def __init__(
        self,
        frontend: Frontend,
        request: GenerateRequest,
        engine_requests: Sequence[EngineRequest],
        shape: ReplyShape,
        batches: AsyncGenerator[list[EngineOutput], None],
    ) -> None:
        self.frontend, self.request, self.engine_requests = frontend, request, engine_requests
        self.totals: Totals | None = None
        self._batches = batches
        self._processor = OutputProcessor(engine_requests, shape, frontend.model.tokenizer)

    async def stream(self) -> AsyncGenerator[list[RequestOutput], None]:
        """Yield as many outputs at a time as have come. Closing this cancels the request."""
        async with contextlib.aclosing(self._batches) as batches:
            async for batch in batches:
                outputs = [*map(self._processor.process, batch)]
                if outputs and outputs[-1].last:
                    endings = [ending for _, ending in sorted(self._processor.endings.items())]
                    self.totals = Totals(endings, self.request.options.choices)
                yield outputs

    async def whole(self) -> tuple[list[RequestOutput], Totals]:
        """Wait for the end, and return one output for each reply that the client gets."""
        replies: list[list[RequestOutput]] = [[] for _ in range(self.request.replies)]
        async with contextlib.aclosing(self.stream()) as batches:
            async for outputs in batches:
                for output in outputs:
                    replies[output.index].append(output)
        assert self.totals
        joined = list(map(join_outputs, replies))
        return self._best(joined) if self.request.best else joined, self.totals

    def _best(self, replies: list[RequestOutput]) -> list[RequestOutput]:
        kept: list[RequestOutput] = []
        for _, choices in groupby(replies, key=lambda reply: reply.prompt):
            kept += sorted(choices, key=_mean_logprob, reverse=True)[: self.request.best]
        asked = self.request.params.logprobs is not None
        return [
            replace(reply, index=index, logprobs=reply.logprobs if asked else ())
            for index, reply in enumerate(kept)
        ]


def _mean_logprob(reply: RequestOutput) -> float:
    return statistics.fmean([entry.logprob for entry in reply.logprobs] or [0.0])
