"""The Python API."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack, cast, overload

from outrider.api.config import (
    BackendName,
    Config,
    FloatType,
    GenerationConfigMode,
    KvCacheType,
    Quantization,
    SpeculationMode,
)
from outrider.api.controls import PlannerControls
from outrider.api.drafter import Drafter
from outrider.api.errors import EngineError
from outrider.api.params import SamplingParams
from outrider.api.results import Chunk, Completion, join_chunks
from outrider.frontend.chat.conversation import Conversation, Message, effort_arguments
from outrider.frontend.outputs import OutputProcessor
from outrider.frontend.prompts import Prompt
from outrider.frontend.requests import AnyPrompt
from outrider.loading.loader import load
from outrider.service.service import Service

_DEFAULTS = SamplingParams()


class ChatOptions(TypedDict, total=False):
    reasoning_effort: str | None
    thinking_token_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None


class LLM:
    """A loaded model. Calls from any number of threads and tasks share its batches.

    A prompt is text or a list of token ids. Leaving a stream early, or cancelling a task, cancels
    its request.

    Args:
        model: A hub id, a folder of safetensors, or a GGUF file.
        draft: A smaller model or a draft head, in any of the same forms, or "none". By default, the
            best known one. Beside a local model that must be on disk, unless this is "auto".
        speculation: "auto" picks each step's draft length for speed, "fixed" always verifies
            `max_draft_tokens`, and "off" decodes plainly.
        max_draft_tokens: The most draft tokens for a request in one step: 15, or 4 when fixed.
        lookup: Whether to use prompt lookup, which drafts by copying from earlier in the request.
        reply_memory: Whether lookup also copies from earlier replies with the same `cache_salt`.
        drafters: Your own `Drafter`s, or "module:Class" names of them.
        strict_drafters: A drafter's failure ends the request with an error, instead of being
            counted and passed over.
        controls: Overrides of the planner.
        quantization: What float weights become. By default safetensors become q8_0, and a GGUF
            file runs as stored. "none" keeps the stored weights and computes in float32.
        prefix_cache: Whether a prompt reuses what earlier requests with the same `cache_salt` have
            computed of its beginning.
        threads: By default, the cores that this process may use.
        max_model_len: The longest prompt plus reply. By default, the longest that fits.
        chat_template: A Jinja file, or its text, in place of the model's own template.
        generation_config: "auto" applies the model's own sampling settings, from its
            `generation_config.json` or its GGUF file, and "none" sets them aside.
        instruction_set: "avx512-vnni", "avx-vnni", "avx512-bw", "avx2", "neon-i8mm",
            "neon-dotprod" or "portable". By default, the fastest on this processor.
        backend: "cpu" or "torch". By default "torch" if there is a GPU for it, unless `device` or
            `instruction_set` implies the other.
        device: "cpu", "cuda" or such as "cuda:1".
        dtype: The type of the KV cache and of unquantized weights. On a GPU, "bfloat16".
        gpu_memory_utilization: The share of the GPU's memory to take.
        kv_cache_dtype: "int8" keeps keys and values in 8 bits, in about half the memory.
        enforce_eager: Run without CUDA graphs.
        tensor_parallel_size: The number of GPUs that the model is split across, in all machines.
        nnodes, node_rank: The number of those machines, and this one's place among them, from 0.
        master_addr, master_port: Where the other machines reach node 0.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        draft: str | os.PathLike[str] | None = None,
        speculation: SpeculationMode = "auto",
        max_draft_tokens: int | None = None,
        lookup: bool = True,
        reply_memory: bool = True,
        drafters: Sequence[Drafter | str] = (),
        strict_drafters: bool = False,
        controls: PlannerControls | None = None,
        quantization: Quantization | None = None,
        threads: int | None = None,
        max_model_len: int | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        generation_config: GenerationConfigMode = "auto",
        instruction_set: str | None = None,
        prefix_cache: bool = True,
        backend: BackendName | None = None,
        device: str | None = None,
        dtype: FloatType | None = None,
        gpu_memory_utilization: float = Config.gpu_memory_utilization,
        kv_cache_dtype: KvCacheType | None = None,
        enforce_eager: bool = False,
        tensor_parallel_size: int = 1,
        nnodes: int = 1,
        node_rank: int = 0,
        master_addr: str | None = None,
        master_port: int | None = None,
    ) -> None:
        config = Config(
            model=os.fspath(model),
            draft=None if draft is None else os.fspath(draft),
            speculation=speculation,
            max_draft_tokens=max_draft_tokens,
            lookup=lookup,
            reply_memory=reply_memory,
            drafters=drafters,
            strict_drafters=strict_drafters,
            controls=controls or PlannerControls(),
            quantization=quantization,
            threads=threads,
            max_model_len=max_model_len,
            chat_template=None if chat_template is None else os.fspath(chat_template),
            generation_config=generation_config,
            instruction_set=instruction_set,
            prefix_cache=prefix_cache,
            backend=backend,
            device=device,
            dtype=dtype,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_dtype=kv_cache_dtype,
            enforce_eager=enforce_eager,
            tensor_parallel_size=tensor_parallel_size,
            nnodes=nnodes,
            node_rank=node_rank,
            master_addr=master_addr,
            master_port=master_port,
        )
        self._open_service: Service | None = Service(load(config))

    @overload
    def generate(self, prompt: Prompt, params: SamplingParams | None = None) -> Completion: ...

    @overload
    def generate(
        self, prompt: list[str] | list[list[int]], params: SamplingParams | None = None
    ) -> list[Completion]: ...

    def generate(
        self, prompt: Prompt | list[str] | list[list[int]], params: SamplingParams | None = None
    ) -> Completion | list[Completion]:
        """Continue a prompt, or each of a list of prompts as one batch."""
        service, is_batch = self._service, _is_batch(prompt)
        given = cast(Sequence[Prompt], prompt if is_batch else [prompt])
        prompts = [*map(service.prompts.encode, given)]
        completions = service.complete(prompts, params or _DEFAULTS) if prompts else []
        return completions if is_batch else completions[0]

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        """Answer a conversation of `{"role": ..., "content": ...}` messages.

        Args:
            reasoning_effort: "none", "low", "medium" or "high", as far as the template can tell
                them apart. By default, whatever the template does.
            thinking_token_budget: The tokens after which reasoning is brought to an end.
            chat_template_kwargs: More variables for the template, such as `enable_thinking`.
        """
        return self._service.complete([_conversation(messages, **options)], params or _DEFAULTS)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Chunk, None, None]:
        return self._stream(self._service.prompts.encode(prompt), params)

    def stream_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        return self._stream(_conversation(messages, **options), params)

    async def agenerate(self, prompt: Prompt, params: SamplingParams | None = None) -> Completion:
        """Continue one prompt. Gather several calls to run them as a batch."""
        return await _joined(await asyncio.to_thread(self.astream, prompt, params))

    async def achat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        stream = await asyncio.to_thread(self.astream_chat, messages, params, **options)
        return await _joined(stream)

    def astream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        return self._astream(self._service.prompts.encode(prompt), params)

    def astream_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        return self._astream(_conversation(messages, **options), params)

    def close(self) -> None:
        """Stop the threads and free the memory. Requests under way end with an `EngineError`."""
        service, self._open_service = self._open_service, None
        if service:
            service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(
        self, prompt: AnyPrompt, params: SamplingParams | None
    ) -> Generator[Chunk, None, None]:
        outputs = self._service.generate([prompt], params or _DEFAULTS)

        def chunks() -> Generator[Chunk, None, None]:
            with contextlib.closing(outputs):
                yield from (output.chunk for output in outputs)

        return chunks()

    def _astream(
        self, prompt: AnyPrompt, params: SamplingParams | None
    ) -> AsyncGenerator[Chunk, None]:
        service = self._service
        request = service.request([prompt], params or _DEFAULTS)
        # A prediction may be a whole file, which is too slow to tokenize on the event loop.
        prepared = None if request.params.prediction else service.prepare(request)

        async def chunks() -> AsyncGenerator[Chunk, None]:
            requests, shape = prepared or await asyncio.to_thread(service.prepare, request)
            processor = OutputProcessor(requests, shape, service.model.tokenizer)
            async with contextlib.aclosing(aiter(service.run(requests))) as batches:
                async for batch in batches:
                    for output in batch:
                        yield processor.process(output).chunk

        return chunks()

    @property
    def _service(self) -> Service:
        if self._open_service is None:
            raise EngineError("the model is closed")
        return self._open_service


def _conversation(
    messages: Sequence[Message],
    *,
    reasoning_effort: str | None = None,
    thinking_token_budget: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Conversation:
    arguments = effort_arguments(reasoning_effort) | dict(chat_template_kwargs or {})
    return Conversation(
        messages=messages, template_arguments=arguments, thinking_budget=thinking_token_budget
    )


async def _joined(stream: AsyncGenerator[Chunk, None]) -> Completion:
    async with contextlib.aclosing(stream) as chunks:
        return join_chunks([chunk async for chunk in chunks])


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(p, Sequence) for p in prompt)
