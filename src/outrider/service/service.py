"""A running model: takes checked prompts from any thread or event loop, and streams replies."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from queue import SimpleQueue

from outrider.core.errors import EngineError
from outrider.core.params import SamplingParams
from outrider.core.progress import format_bytes
from outrider.core.results import PREDICTION, Chunk, Completion, join_chunks
from outrider.engine.engine import Engine
from outrider.engine.loop import EngineLoop
from outrider.engine.request import Listener, Request
from outrider.service.loader import LoadedModel
from outrider.service.prompts import PromptEncoder
from outrider.speculation.speculator import Speculator

Inbox = SimpleQueue[Chunk | EngineError]


class Service:
    """Prompts must come from `prompts`. Closing a stream early cancels its request."""

    def __init__(self, model: LoadedModel) -> None:
        runner = model.runner
        self.model = model
        self.context = runner.capacity.positions
        self.prompts = PromptEncoder(
            model.tokenizer, model.chat_template, runner.vocab_size, self.context
        )
        speculator = Speculator(model.speculation, runner.vocab_size)
        self.loop = EngineLoop(Engine(runner, speculator, model.config.max_running_requests))
        # Also runs when the service is dropped or Python exits, while the kernels still exist.
        self._finalizer = weakref.finalize(self, _shut_down, self.loop, model.close)

    def close(self) -> None:
        self._finalizer()

    def summary(self) -> list[str]:
        model, weights = self.model, self.model.program.plan
        drafters = "none"
        # A prediction drafts only for the requests that bring one.
        if names := [d.name for d in model.speculation.drafters if d.name != PREDICTION]:
            most = model.speculation.max_draft_tokens
            drafters = f"{' + '.join(names)} ({model.config.speculation}, up to {most} tokens)"
        return [
            f"Model     {model.config.model} ({weights.type_names}, {format_bytes(weights.size)})",
            f"Drafters  {drafters}",
            *([f"Draft     {model.draft_note}"] if model.draft_note else []),
            f"CPU       instruction set {weights.isa.name}, threads {model.backend.pool.threads}",
            f"Context   {self.context} tokens",
        ]

    def complete(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams
    ) -> list[Completion]:
        """Run the prompts as one batch."""
        self.prompts.check_params(params)
        inboxes = [Inbox() for _ in prompts]
        prediction = self.prompts.encode_prediction(params)
        with self._running(prompts, params, prediction, [inbox.put for inbox in inboxes]):
            return [join_chunks(list(_read(inbox))) for inbox in inboxes]

    def stream(self, prompt: Sequence[int], params: SamplingParams) -> Generator[Chunk, None, None]:
        """Bad parameters are refused now; the work starts with the first read."""
        self.prompts.check_params(params)
        return self._stream(prompt, params)

    def astream(self, prompt: Sequence[int], params: SamplingParams) -> AsyncGenerator[Chunk, None]:
        self.prompts.check_params(params)
        return self._astream(prompt, params)

    async def acomplete(self, prompt: Sequence[int], params: SamplingParams) -> Completion:
        async with contextlib.aclosing(self.astream(prompt, params)) as chunks:
            return join_chunks([chunk async for chunk in chunks])

    def _stream(
        self, prompt: Sequence[int], params: SamplingParams
    ) -> Generator[Chunk, None, None]:
        inbox = Inbox()
        with self._running([prompt], params, self.prompts.encode_prediction(params), [inbox.put]):
            yield from _read(inbox)

    async def _astream(
        self, prompt: Sequence[int], params: SamplingParams
    ) -> AsyncGenerator[Chunk, None]:
        event_loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Chunk | EngineError]()

        def listener(event: Chunk | EngineError) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
                event_loop.call_soon_threadsafe(inbox.put_nowait, event)

        prediction = []
        if params.prediction:
            prediction = await asyncio.to_thread(self.prompts.encode_prediction, params)
        with self._running([prompt], params, prediction, [listener]):
            while True:
                yield (chunk := _unwrapped(await inbox.get()))
                if chunk.finish_reason:
                    return

    @contextlib.contextmanager
    def _running(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams,
        prediction: Sequence[int],
        listeners: list[Listener],
    ) -> Iterator[None]:
        tokenizer, runner, draw = self.model.tokenizer, self.model.runner, self.model.backend.draw
        requests = [
            Request(prompt, params, listener, tokenizer, runner, draw, prediction)
            for prompt, listener in zip(prompts, listeners, strict=True)
        ]
        try:
            self.loop.submit(requests)
            yield
        finally:
            for request in requests:
                request.cancelled = True


def _read(inbox: Inbox) -> Iterator[Chunk]:
    while True:
        yield (chunk := _unwrapped(inbox.get()))
        if chunk.finish_reason:
            return


def _unwrapped(event: Chunk | EngineError) -> Chunk:
    if isinstance(event, EngineError):
        raise event
    return event


def _shut_down(loop: EngineLoop, close_model: Callable[[], None]) -> None:
    loop.close()
    close_model()
