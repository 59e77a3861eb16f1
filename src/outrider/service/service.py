"""A running model: the front end and the engine's loop, for any thread or event loop to call."""

import contextlib
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from outrider.api.config import PAGE_TOKENS
from outrider.api.params import SamplingParams
from outrider.api.results import PREDICTION, Completion
from outrider.engine.engine import Engine
from outrider.engine.loop import EngineLoop
from outrider.engine.stats import EngineStats
from outrider.frontend.frontend import Frontend
from outrider.frontend.outputs import OutputProcessor, RequestOutput
from outrider.frontend.requests import AnyPrompt
from outrider.loading.loader import LoadedModel
from outrider.sequence.request import EngineOutput, EngineRequest, Failure
from outrider.service import batch
from outrider.service.output_queue import OutputQueue
from outrider.speculation.drafters.forced import ForcedDrafter
from outrider.speculation.speculator import Speculator
from outrider.speculation.step import Step
from outrider.system.progress import format_bytes

# These draft only for the requests that bring a prediction or a grammar.
_ON_REQUEST = (PREDICTION, ForcedDrafter.name)
# Making a sequence takes as long as parsing this many bytes of a body.
_SEQUENCE_BYTES = 256


class Service(Frontend):
    """Runs requests on a loaded model. Closing a stream of outputs cancels what is left of it.

    `prepare` and `aprepare`, which make those requests, come from `Frontend`.
    """

    model: LoadedModel

    def __init__(self, model: LoadedModel) -> None:
        worker, config = model.worker, model.config
        drafters = {drafter.name: drafter.kind for drafter in model.speculation.drafters}
        super().__init__(model, worker.vocab_size, worker.capacity.positions, drafters)
        engine = Engine(
            worker,
            Speculator(model.speculation, worker.vocab_size),
            config.max_running_requests,
            model.tokenizer,
            config.prefix_cache,
        )
        self.loop = EngineLoop(engine, model.backend.turns)
        # Also runs when the service is dropped or Python exits, while the kernels still exist.
        self._finalizer = weakref.finalize(self, _shut_down, self.loop, model.close)

    def close(self) -> None:
        self._finalizer()
        super().close()

    def run(self, requests: Sequence[EngineRequest]) -> "OutputStream":
        """Return the outputs of prepared requests. The work starts with the first read."""
        return OutputStream(self, requests)

    def generate(
        self, prompts: Sequence[AnyPrompt], params: SamplingParams, **options: Any
    ) -> Generator[RequestOutput, None, None]:
        """Prepare a local caller's request now, run it on the first read, and parse its outputs."""
        requests, shape = self.prepare(self.request(prompts, params, **options))
        processor = OutputProcessor(requests, shape, self.model.tokenizer)

        def outputs() -> Generator[RequestOutput, None, None]:
            with contextlib.closing(iter(self.run(requests))) as batches:
                for each in batches:
                    yield from map(processor.process, each)

        return outputs()

    def complete(self, prompts: Sequence[AnyPrompt], params: SamplingParams) -> list[Completion]:
        """Run the prompts as one batch, and return a completion for each."""
        return batch.complete(self, self.loop, [self.request([each], params) for each in prompts])

    def stats(self) -> EngineStats:
        return self.loop.engine.stats()

    def observe(self, observer: Callable[[Step], None] | None) -> None:
        """Have the engine's thread call `observer` after each step, in place of any other."""
        self.loop.engine.observer = observer

    def summary(self) -> list[str]:
        """Describe what is loaded, in the lines that are printed at start-up."""
        model, weights, memory = self.model, self.model.plan.weights, self.model.memory
        adapters = ", ".join(each.name or each.path for each in self.adapters.all)
        drafters = "none"
        if names := [name for name in self.drafters if name not in _ON_REQUEST]:
            most = f"up to {model.speculation.max_draft_tokens} tokens"
            drafters = f"{' + '.join(names)} ({model.config.speculation}, {most})"
        lines = [
            f"Model     {model.config.model} ({weights.type_names}, {format_bytes(weights.size)})",
            f"Drafters  {drafters}",
            *([f"Draft     {model.draft_note}"] if model.draft_note else []),
            *([f"Adapters  {adapters}"] if adapters else []),
            model.backend.summary,
            f"Context   {self.context:,} tokens a request",
            f"KV cache  {model.worker.pages.size * PAGE_TOKENS:,} tokens in all",
        ]
        if memory.hybrid_bytes:
            state = f"{format_bytes(memory.hybrid_bytes)} of sliding-window or recurrent state"
            lines.append(f"State     {state}, for {memory.hybrid_sequences} long requests")
        return lines


@dataclass(frozen=True)
class OutputStream:
    """Yields the outputs of all choices in batches, to `for` or to `async for`.

    Closing the iterator cancels the requests, and so does the failure of any one of them.
    """

    service: Service
    requests: Sequence[EngineRequest]

    def __iter__(self) -> Generator[list[EngineOutput], None, None]:
        loop, queue = self.service.loop, SimpleQueue[EngineOutput | Failure]()
        submission = loop.engine.make_sequences(self.requests, queue.put)
        try:
            loop.submit(submission)
            unfinished = submission.choices
            while unfinished:
                if not isinstance(output := queue.get(), EngineOutput):
                    raise output
                unfinished -= output.ending is not None
                yield [output]
        finally:
            submission.cancel()

    async def __aiter__(self) -> AsyncGenerator[list[EngineOutput], None]:
        loop, queue, requests = self.service.loop, OutputQueue(), self.requests
        prepare = partial(loop.engine.make_sequences, requests, queue.put)
        if len(requests) > 1 or requests[0].options.choices > 1:
            submission = await self.service.executor.run(sum(map(_size, requests)), prepare)
        else:
            submission = prepare()
        try:
            loop.submit(submission)
            unfinished = submission.choices
            while unfinished:
                outputs = await queue.take()
                unfinished -= sum(output.ending is not None for output in outputs)
                yield outputs
        finally:
            submission.cancel()


def _size(request: EngineRequest) -> int:
    """Estimate the work of making a request's sequences, in bytes of a body that takes as long."""
    params = request.params
    each = len(request.prompt) + len(params.logit_bias) + len(params.stop_token_ids)
    return request.options.choices * (_SEQUENCE_BYTES + each) + sum(map(len, params.stop))


def _shut_down(loop: EngineLoop, close_model: Callable[[], None]) -> None:
    loop.close()
    close_model()
