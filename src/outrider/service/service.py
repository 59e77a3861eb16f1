"""A running model: takes checked prompts from any thread or event loop, and streams replies."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import count, takewhile
from queue import SimpleQueue
from typing import cast

from outrider.api.config import PAGE_TOKENS
from outrider.api.params import SamplingParams
from outrider.api.results import PREDICTION, Chunk, Completion, join_chunks
from outrider.engine.engine import Engine
from outrider.engine.loop import EngineLoop
from outrider.engine.request import EngineOutput, EngineRequest, Failure, Listener
from outrider.engine.sequence import Request
from outrider.frontend.chat.scanner import ReplyPart
from outrider.frontend.chat.shape import ReplyParser, ReplyShape
from outrider.frontend.frontend import Frontend
from outrider.frontend.origins import Span, Traced, Tracer, kind_of, with_drafts_reported
from outrider.frontend.requests import Prepared
from outrider.loading.loader import LoadedModel
from outrider.service.output_queue import OutputQueue
from outrider.speculation.drafters.forced import ForcedDrafter
from outrider.speculation.speculator import Speculator
from outrider.system.progress import format_bytes

# These draft only for the requests that bring a prediction or a grammar.
_ON_REQUEST = (PREDICTION, ForcedDrafter.name)

_REQUEST_BYTES = 256


class Service(Frontend):
    """Prompts must come from `prompts`. Closing a stream early cancels its request."""

    model: LoadedModel

    def __init__(self, model: LoadedModel) -> None:
        worker = model.worker
        drafters = {drafter.name: kind_of(drafter) for drafter in model.speculation.drafters}
        super().__init__(model, worker.vocab_size, worker.capacity.positions, drafters)
        speculator = Speculator(model.speculation, worker.vocab_size)
        self.loop = EngineLoop(Engine(worker, speculator, model.config.max_running_requests))
        # Also runs when the service is dropped or Python exits, while the kernels still exist.
        self._finalizer = weakref.finalize(self, _shut_down, self.loop, model.close)

    def close(self) -> None:
        self._finalizer()
        super().close()

    def summary(self) -> list[str]:
        model, weights = self.model, self.model.plan.weights
        drafters, pool_tokens = "none", model.worker.pages.size * PAGE_TOKENS
        if names := [d.name for d in model.speculation.drafters if d.name not in _ON_REQUEST]:
            most = model.speculation.max_draft_tokens
            drafters = f"{' + '.join(names)} ({model.config.speculation}, up to {most} tokens)"
        size, count = model.memory.hybrid_bytes, model.memory.hybrid_states
        hybrid_states = (
            f"{format_bytes(size)}, for the windows or recurrence of {count} long requests"
        )
        return [
            f"Model     {model.config.model} ({weights.type_names}, {format_bytes(weights.size)})",
            f"Drafters  {drafters}",
            *([f"Draft     {model.draft_note}"] if model.draft_note else []),
            model.backend.summary,
            f"Context   {self.context} tokens, in a pool of {pool_tokens}",
            *([f"State     {hybrid_states}"] if size else []),
        ]

    def complete(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams
    ) -> list[Completion]:
        """Run the prompts as one batch."""
        chunks: list[list[Chunk]] = [[] for _ in prompts]
        with contextlib.closing(self._updates(self._jobs(prompts, params))) as updates:
            for update in updates:
                chunks[update.index].append(update.chunk)
        return list(map(join_chunks, chunks))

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

    def stream_chat(self, chat: Prepared) -> Generator[Chunk, None, None]:
        """For what `prepare_chat` gives. The chunks have their reasoning apart from their text."""
        parser = ReplyParser(chat.shape)
        with contextlib.closing(self._updates(chat.jobs)) as updates:
            yield from (_split(update.chunk, parser) for update in updates)

    async def astream_chat(self, chat: Prepared) -> AsyncGenerator[Chunk, None]:
        parser = ReplyParser(chat.shape)
        async with contextlib.aclosing(self.run(chat.jobs)) as batches:
            async for updates in batches:
                for update in updates:
                    yield _split(update.chunk, parser)

    def trace(self, prompt: Sequence[int], params: SamplingParams) -> Generator[Traced, None, None]:
        """As `stream`, with where each token came from."""
        return self._trace(self._jobs([prompt], params)[0], ReplyShape())

    def trace_chat(self, chat: Prepared) -> Generator[Traced, None, None]:
        """As `stream_chat`, with where each token came from."""
        return self._trace(chat.jobs[0], chat.shape)

    async def run(self, jobs: Sequence[EngineRequest]) -> AsyncGenerator[list[EngineOutput], None]:
        """All their choices' updates, as many at a time as have come. One failure ends all."""
        inbox = OutputQueue()
        if len(jobs) > 1 or jobs[0].options.choices > 1:
            leaders = await self.lanes.run(sum(map(_size, jobs)), self._requests, jobs, inbox.put)
        else:
            leaders = self._requests(jobs, inbox.put)
        with self._running(leaders) as unfinished:
            while unfinished:
                events = await inbox.take_all()
                updates = list(takewhile(lambda event: isinstance(event, EngineOutput), events))
                yield cast(list[EngineOutput], updates)
                unfinished -= sum(_unwrapped(event).ending is not None for event in events)

    def _stream(
        self, prompt: Sequence[int], params: SamplingParams
    ) -> Generator[Chunk, None, None]:
        with contextlib.closing(self._updates(self._jobs([prompt], params))) as updates:
            yield from (update.chunk for update in updates)

    async def _astream(
        self, prompt: Sequence[int], params: SamplingParams
    ) -> AsyncGenerator[Chunk, None]:
        if params.prediction:
            jobs = await asyncio.to_thread(self._jobs, [prompt], params)
        else:
            jobs = self._jobs([prompt], params)
        async with contextlib.aclosing(self.run(jobs)) as batches:
            async for updates in batches:
                for update in updates:
                    yield update.chunk

    def _trace(self, job: EngineRequest, shape: ReplyShape) -> Generator[Traced, None, None]:
        tracer = Tracer(job, shape, self.model.tokenizer)
        with contextlib.closing(self._updates([with_drafts_reported(job)])) as updates:
            for update in updates:
                spans = tracer.push(update)
                yield Traced(_made_of(update.chunk, spans), spans)

    def _jobs(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams
    ) -> list[EngineRequest]:
        call = self._local_call("", params)
        params, bans = self._preparer.sampling(call)
        prediction = self.prompts.encode_prediction(params)
        return [EngineRequest(prompt, params, call.options, prediction, bans) for prompt in prompts]

    def _updates(self, jobs: Sequence[EngineRequest]) -> Generator[EngineOutput, None, None]:
        inbox = SimpleQueue[EngineOutput | Failure]()
        with self._running(self._requests(jobs, inbox.put)) as unfinished:
            while unfinished:
                yield (update := _unwrapped(inbox.get()))
                unfinished -= update.ending is not None

    def _requests(self, jobs: Sequence[EngineRequest], listener: Listener) -> list[Request]:
        """Each job's first choice, which has the others as its followers."""
        model, leaders, indexes = self.model, [], count()
        for job in jobs:
            if not model.config.prefix_cache:
                job = replace(job, options=replace(job.options, reuse_prefix=False))
            machinery = model.tokenizer, model.worker, model.backend
            leader, *followers = (
                Request(job, listener, *machinery, choice, next(indexes))
                for choice in range(job.options.choices)
            )
            leader.followers = followers
            leaders.append(leader)
        return leaders

    @contextlib.contextmanager
    def _running(self, leaders: Sequence[Request]) -> Iterator[int]:
        """Gives the number of choices, and cancels what is left of them at the end."""
        requests = [request for leader in leaders for request in (leader, *leader.followers)]
        try:
            self.loop.submit(leaders)
            yield len(requests)
        finally:
            for request in requests:
                request.cancelled = True


def _size(job: EngineRequest) -> int:
    """Estimate the work of making its requests, in the bytes of a body that would take as long."""
    params = job.params
    each = _REQUEST_BYTES + len(job.prompt) + len(params.logit_bias) + len(params.stop_token_ids)
    return job.options.choices * each + sum(map(len, params.stop))


def _split(chunk: Chunk, parser: ReplyParser) -> Chunk:
    return _made_of(chunk, parser.push(chunk.text, ended=chunk.finish_reason is not None))


def _made_of(chunk: Chunk, parts: Sequence[ReplyPart | Span]) -> Chunk:
    text, reasoning = (
        "".join(part.text for part in parts if part.kind == kind) for kind in ("text", "reasoning")
    )
    return replace(chunk, text=text, reasoning=reasoning)


def _unwrapped(event: EngineOutput | Failure) -> EngineOutput:
    if isinstance(event, EngineOutput):
        return event
    raise event


def _shut_down(loop: EngineLoop, close_model: Callable[[], None]) -> None:
    loop.close()
    close_model()
