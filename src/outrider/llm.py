"""The Python API."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from dataclasses import replace
from types import UnionType
from typing import Any, Literal, Self, Unpack, cast, overload

from outrider.api.adapters import LoRARequest
from outrider.api.config import (
    BackendName,
    Config,
    FloatType,
    GenerationConfigMode,
    KvCacheType,
    LoraAdapter,
    PoolingType,
    Quantization,
    SpeculationMode,
    Task,
)
from outrider.api.controls import PlannerControls
from outrider.api.drafter import Drafter
from outrider.api.errors import EngineError, RequestError, check_choice, refuse
from outrider.api.params import SamplingParams
from outrider.api.results import Chunk, Completion, Embedding, Score
from outrider.frontend.chat.conversation import Conversation, Message
from outrider.frontend.chat.options import ChatOptions, conversation_of
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.prompts import Prompt
from outrider.frontend.requests import AnyPrompt, GenerateRequest
from outrider.loading.loader import load
from outrider.loading.pooling import load_pooling, plan_pooling, task_of
from outrider.models.registry import cannot_generate
from outrider.sequence.request import EngineRequest
from outrider.service import pooling_calls
from outrider.service.batch import ChunkMaker, complete, join_choices, naming_prompt
from outrider.service.pooling import PoolingService
from outrider.service.pooling_calls import EmbedOptions, ScoreOptions, Texts
from outrider.service.service import Service
from outrider.system.progress import stage

_DEFAULTS = SamplingParams()
# One for all the prompts, or one for each.
EachParams = SamplingParams | Sequence[SamplingParams] | None
# An adapter, or the name of one of the `adapters`.
Lora = LoRARequest | str | None
EachLora = Lora | Sequence[Lora]
Prompts = Sequence[Prompt | Mapping[str, Any]]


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
        chat_template: A Jinja file, its text, or a name such as "chatml", to replace the model's.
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
        adapters: LoRA adapters to load now. A call's `lora_request` chooses one, in place of
            those that have a `scale`.
        enable_lora: A `lora_request` may also name another adapter, which is then loaded and kept.
        task: "generate", "embed" or "rerank". By default, what the model's files say.
        runner: vLLM's way to say the same, where "pooling" is to embed or to rerank.
        pooling: "mean", "cls" or "last", in place of the way in which the model makes a vector.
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
        adapters: Sequence[LoraAdapter] = (),
        enable_lora: bool = False,
        task: Task | None = None,
        runner: Literal["auto", "generate", "pooling"] = "auto",
        pooling: PoolingType | None = None,
    ) -> None:
        check_choice("runner", runner, ("auto", "generate", "pooling"))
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
            adapters=adapters,
            enable_lora=enable_lora,
            task=task or (None if runner == "auto" else runner),
            pooling=pooling,
        )
        self._open_service: Service | PoolingService | None = (
            Service(load(config))
            if task_of(config) == "generate"
            else PoolingService(load_pooling(config, plan_pooling(config)))
        )

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt | Mapping[str, Any],
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        lora_request: Lora = None,
        use_tqdm: bool | None = None,
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Prompts,
        params: EachParams = None,
        *,
        sampling_params: EachParams = None,
        lora_request: EachLora = None,
        use_tqdm: bool | None = None,
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: Prompt | Mapping[str, Any] | Prompts,
        params: EachParams = None,
        *,
        sampling_params: EachParams = None,
        lora_request: EachLora = None,
        use_tqdm: bool | None = None,
    ) -> Completion | list[Completion]:
        """Continue a prompt, or each of a list of prompts as one batch.

        Args:
            params: For a list of prompts, this may be a list too. vLLM calls it `sampling_params`.
            use_tqdm: Whether to show progress. By default, only for a list and on a terminal.
            lora_request: The adapter to apply. For a list of prompts, this may be a list too.
        """
        is_batch = _lists(prompt, Sequence | Mapping)
        given = cast(Prompts, prompt if is_batch else [prompt])
        each = _either(params, sampling_params)
        done = self._complete(given, self._prompt, each, lora_request, use_tqdm)
        return done if is_batch else done[0]

    @overload
    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        sampling_params: SamplingParams | None = None,
        lora_request: Lora = None,
        use_tqdm: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...

    @overload
    def chat(
        self,
        messages: Sequence[Sequence[Message]],
        params: EachParams = None,
        *,
        sampling_params: EachParams = None,
        lora_request: EachLora = None,
        use_tqdm: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: EachParams = None,
        *,
        sampling_params: EachParams = None,
        lora_request: EachLora = None,
        use_tqdm: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion | list[Completion]:
        """Answer a conversation of `{"role": ..., "content": ...}` messages, or each of a list.

        Args:
            tools, tool_choice, parallel_tool_calls: As in OpenAI's chat API.
            add_generation_prompt, continue_final_message: How the prompt ends, as in vLLM.
            reasoning_effort: "none", "low", "medium" or "high", as far as the template can tell
                them apart. By default, whatever the template does.
            thinking_token_budget: The tokens after which reasoning is brought to an end.
            chat_template_kwargs: More variables for the template, such as `enable_thinking`.
        """
        is_batch = _lists(messages, list | tuple) and bool(messages)
        empty = conversation_of([], **options)
        given, each = messages if is_batch else [messages], _either(params, sampling_params)
        done = self._complete(
            given, lambda own: replace(empty, messages=own), each, lora_request, use_tqdm
        )
        return done if is_batch else done[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, lora_request: Lora = None
    ) -> Generator[Chunk, None, None]:
        return self._stream(self._prompt(prompt), params, lora_request)

    def stream_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora_request: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Chunk, None, None]:
        return self._stream(conversation_of(messages, **options), params, lora_request)

    async def agenerate(
        self, prompt: Prompt, params: SamplingParams | None = None, *, lora_request: Lora = None
    ) -> Completion:
        """Continue one prompt. Gather several calls to run them as a batch."""
        return await self._acomplete(self._prompt(prompt), params, lora_request)

    async def achat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora_request: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> Completion:
        return await self._acomplete(conversation_of(messages, **options), params, lora_request)

    def astream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, lora_request: Lora = None
    ) -> AsyncGenerator[Chunk, None]:
        return self._astream(self._prompt(prompt), params, lora_request)

    def astream_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        lora_request: Lora = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Chunk, None]:
        return self._astream(conversation_of(messages, **options), params, lora_request)

    def embed(self, prompts: Texts, **options: Unpack[EmbedOptions]) -> list[Embedding]:
        """Return a vector for each text, or list of token ids."""
        return pooling_calls.embed(self._pooling, prompts, **options)

    async def aembed(self, prompts: Texts, **options: Unpack[EmbedOptions]) -> list[Embedding]:
        return await pooling_calls.aembed(self._pooling, prompts, **options)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        **options: Unpack[ScoreOptions],
    ) -> list[Score]:
        """Score documents, for one query or for one each."""
        return pooling_calls.score(self._pooling, queries, documents, **options)

    async def ascore(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        **options: Unpack[ScoreOptions],
    ) -> list[Score]:
        return await pooling_calls.ascore(self._pooling, queries, documents, **options)

    def close(self) -> None:
        """Stop the threads and free the memory. Requests under way end with an `EngineError`."""
        service, self._open_service = self._open_service, None
        if service:
            service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompt(self, given: Prompt | Mapping[str, Any]) -> AnyPrompt:
        """Check token ids, and take a prompt out of vLLM's dictionary. Text is tokenized later."""
        if isinstance(given, Mapping):
            if given.keys() not in ({"prompt"}, {"prompt_token_ids"}):
                message = 'a dictionary as a prompt has one key, "prompt" or "prompt_token_ids"'
                raise RequestError(message, "prompt")
            [(key, given)] = given.items()
            if isinstance(given, str) != (key == "prompt"):
                refuse(key, "text" if key == "prompt" else "a list of ids", given, RequestError)
        return (
            given if isinstance(given, str) else self._service.prompts.encode(cast(Prompt, given))
        )

    def _complete(
        self,
        given: Sequence[Any],
        read: Callable[[Any], AnyPrompt],
        params: EachParams,
        loras: EachLora,
        shows_progress: bool | None,
    ) -> list[Completion]:
        service, count, requests = self._service, len(given), []
        each = _for_each(count, params, "params"), _for_each(count, loras, "lora_request")
        for index, (prompt, own, lora) in enumerate(zip(given, *each, strict=True)):
            with naming_prompt(index, count):
                requests.append(self._request(read(prompt), own, lora))
        if shows_progress is None:
            shows_progress = count > 1 and bool(sys.stderr) and sys.stderr.isatty()
        if not shows_progress:
            return complete(service, service.loop, requests)
        with stage(f"Generating for {count:,} prompt{'s' * (count != 1)}", count) as advance:
            return complete(service, service.loop, requests, advance)

    def _request(
        self, prompt: AnyPrompt, params: SamplingParams | None, lora: Lora
    ) -> GenerateRequest:
        request = self._service.request([prompt], params or _DEFAULTS)
        return self._with_adapter(request, lora)

    def _with_adapter(self, request: GenerateRequest, lora: Lora) -> GenerateRequest:
        """This loads an adapter that is new, and so may take a while."""
        if lora is None or isinstance(lora, str):
            return replace(request, adapter_name=lora)
        if not isinstance(lora, LoRARequest):
            refuse("lora_request", "a LoRARequest, or an adapter's name", lora, RequestError)
        id_ = self._service.model.adapter_loader.id_for(lora, self._service.adapters)
        return replace(request, options=replace(request.options, adapters=((id_, 1.0),)))

    async def _acomplete(
        self, prompt: AnyPrompt, params: SamplingParams | None, lora: Lora
    ) -> Completion:
        service = self._service
        request = await asyncio.to_thread(self._request, prompt, params, lora)
        [prepared], shape = await asyncio.to_thread(service.prepare, request)
        choices = [list[Chunk]() for _ in range(request.replies)]
        async with contextlib.aclosing(_chunks(service, prepared, shape)) as chunks:
            async for chunk in chunks:
                choices[chunk.index].append(chunk)
        return join_choices(choices, request, prepared)

    def _stream(
        self, prompt: AnyPrompt, params: SamplingParams | None, lora: Lora
    ) -> Generator[Chunk, None, None]:
        service = self._service
        [prepared], shape = service.prepare(self._request(prompt, params, lora))
        maker = ChunkMaker(prepared, shape, service.model.tokenizer)

        def chunks() -> Generator[Chunk, None, None]:
            with contextlib.closing(iter(service.run([prepared]))) as batches:
                for batch in batches:
                    yield from map(maker.chunk, batch)

        return chunks()

    def _astream(
        self, prompt: AnyPrompt, params: SamplingParams | None, lora: Lora
    ) -> AsyncGenerator[Chunk, None]:
        service = self._service
        request = service.request([prompt], params or _DEFAULTS)
        # A prediction may be a whole file, and a grammar is compiled: too slow for the event loop.
        has_tools = isinstance(prompt, Conversation) and prompt.tools
        is_slow = request.params.prediction or request.structure or has_tools or lora

        def prepare() -> tuple[list[EngineRequest], ReplyShape]:
            return service.prepare(self._with_adapter(request, lora))

        prepared = None if is_slow else prepare()

        async def chunks() -> AsyncGenerator[Chunk, None]:
            [one], shape = prepared or await asyncio.to_thread(prepare)
            async with contextlib.aclosing(_chunks(service, one, shape)) as stream:
                async for chunk in stream:
                    yield chunk

        return chunks()

    @property
    def _service(self) -> Service:
        if isinstance(service := self._either_service, PoolingService):
            raise RequestError(cannot_generate("this model"))
        return service

    @property
    def _pooling(self) -> PoolingService:
        if isinstance(service := self._either_service, Service):
            raise RequestError('this model generates; to embed with it, load it with task="embed"')
        return service

    @property
    def _either_service(self) -> Service | PoolingService:
        if self._open_service is None:
            raise EngineError("the model is closed")
        return self._open_service


async def _chunks(
    service: Service, request: EngineRequest, shape: ReplyShape
) -> AsyncGenerator[Chunk, None]:
    maker = ChunkMaker(request, shape, service.model.tokenizer)
    async with contextlib.aclosing(aiter(service.run([request]))) as batches:
        async for batch in batches:
            for output in batch:
                yield maker.chunk(output)


def _for_each(count: int, given: object, name: str) -> Sequence[Any]:
    each = given if isinstance(given, list | tuple) else [given] * count
    if len(each) != count:
        raise RequestError(f"{name} has {len(each)} entries, for {count} prompts", name)
    return each


def _either(params: EachParams, sampling_params: EachParams) -> EachParams:
    if params is not None and sampling_params is not None:
        raise RequestError("params and sampling_params are the same; give one", "params")
    return sampling_params if params is None else params


def _lists(given: object, kind: type | UnionType) -> bool:
    """Tell a batch from one prompt. A batch may have a bad entry, which is then named."""
    return isinstance(given, list | tuple) and (
        not given or any(isinstance(x, kind) for x in given)
    )
