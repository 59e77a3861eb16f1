"""Defines the one typed configuration that the command line and the Python API both fill in."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

from outrider.api.controls import MAX_DRAFT_TOKENS, PlannerControls
from outrider.api.errors import (
    ConfigError,
    RequestError,
    check_choice,
    check_count,
    check_number,
    refuse,
)
from outrider.api.hub_names import model_name
from outrider.api.sampling_settings import resolve

# The KV cache is allocated in pages (vLLM's blocks) of this many tokens.
PAGE_TOKENS = 16
Quantization = Literal["q8_0", "q4_0", "none"]
BackendName = Literal["cpu", "torch"]
FloatType = Literal["bfloat16", "float16", "float32"]
KvCacheType = Literal["int8"]
DraftKind = Literal["model", "eagle3", "dflash", "mtp"]
SpeculationMode = Literal["auto", "fixed", "off"]
GenerationConfigMode = Literal["auto", "none"]
Task = Literal["generate", "pooling", "embed", "rerank"]
PoolingType = Literal["mean", "cls", "last"]

MAX_THREADS = 1024
MAX_RUNNING_REQUESTS = 256
MAX_RANKS = 256
MAX_STEP_ROWS = 8192
MAX_ADAPTER_SCALE = 100
RESERVED_TEMPLATE_VARIABLES = {"messages", "tools", "add_generation_prompt"}
_VLLMS_MASTER_PORT = 29501
_DEVICE = re.compile(r"cpu|cuda(:?\d{1,4})?", re.IGNORECASE)
_HOST = re.compile(r"[\w.-]+|[\da-f.]*:[\da-f.]*:[\da-f:.]*", re.ASCII | re.IGNORECASE)
_OPTIONAL_CHOICES = {
    "quantization": Quantization,
    "backend": BackendName,
    "dtype": FloatType,
    "kv_cache_dtype": KvCacheType,
    "task": Task,
    "pooling": PoolingType,
}
_OPTIONAL_COUNTS = {
    "max_draft_tokens": (0, MAX_DRAFT_TOKENS),
    "threads": (1, MAX_THREADS),
    "max_model_len": (2, 2**31 - 1),
    "reasoning_budget": (0, 2**31 - 1),
    "max_tokens_limit": (1, 2**31 - 1),
    "kv_cache_tokens": (PAGE_TOKENS, 2**31 - 1),
    "max_step_rows": (1, MAX_STEP_ROWS),
    "master_port": (1, 65535),
    "memory_limit": (1, 2**60),
}


@dataclass(frozen=True)
class LoraAdapter:
    """Names a LoRA adapter: a PEFT folder, a GGUF file or a hub id.

    Attributes:
        name: A request chooses the adapter by giving this as its `model`.
        scale: How strongly it applies to requests that choose no adapter.
    """

    path: str
    name: str | None = None
    scale: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.path, str | os.PathLike) and os.fspath(self.path)):
            refuse("an adapter's path", "a path or a hub id", self.path)
        vars(self).update(path=os.fspath(self.path))
        name = self.name
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            refuse("an adapter's name", "printable, and not empty", name)
        check_number("an adapter's scale", self.scale, -MAX_ADAPTER_SCALE, MAX_ADAPTER_SCALE)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Says which model to run, and how. A field left at None is chosen automatically, or is off.

    Most fields are the flag of the same name, which `outrider serve --help` describes.

    Attributes:
        sampling_defaults: Sampling settings for requests that lack them. They beat the model's.
        sampling_fallbacks: Sampling settings that apply only if the model has none either.
        seed_of_seeds: Seeds the generator that picks seeds for requests without one, as in vLLM.
        max_tokens_if_unlimited: The `max_tokens` of requests that ask for no limit.
        chat_template_kwargs: Variables of the chat template, for requests that do not set them.
        max_step_rows: The most tokens in one forward pass: `--max-num-batched-tokens`.
        memory_limit: The bytes of RAM, or of a GPU's memory, that the model may take.
        task: What the model is for. "pooling" is to embed or to rerank, whichever it can.
        normalize_embeddings: Whether vectors get a length of 1, unless a request says.
        enable_lora: Whether `LLM` may load adapters that `adapters` does not name.
        system_prompt: The system message of conversations that have none.
        example_messages: Turns that open every conversation, as pairs of a role and its text.
    """

    model: str
    served_model_names: Sequence[str] = ()
    draft: str | None = None
    draft_kind: DraftKind | None = None
    speculation: SpeculationMode = "auto"
    max_draft_tokens: int | None = None
    lookup: bool = True
    reply_memory: bool = True
    drafters: Sequence[object] = ()
    strict_drafters: bool = False
    controls: PlannerControls = field(default_factory=PlannerControls)
    quantization: Quantization | None = None
    threads: int | None = None
    max_model_len: int | None = None
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_budget: int | None = None
    generation_config: GenerationConfigMode = "auto"
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    sampling_fallbacks: Mapping[str, Any] = field(default_factory=dict)
    seed_of_seeds: int | None = None
    max_tokens_limit: int | None = None
    max_tokens_if_unlimited: int | None = None
    instruction_set: str | None = None
    backend: BackendName | None = None
    device: str | None = None
    dtype: FloatType | None = None
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    kv_cache_dtype: KvCacheType | None = None
    prefix_cache: bool = True
    kv_cache_tokens: int | None = None
    max_step_rows: int | None = None
    max_running_requests: int = 64
    memory_limit: int | None = None
    task: Task | None = None
    pooling: PoolingType | None = None
    normalize_embeddings: bool | None = None
    adapters: Sequence[LoraAdapter] = ()
    enable_lora: bool = False
    system_prompt: str | None = None
    example_messages: Sequence[tuple[str, str]] = ()

    @property
    def name(self) -> str:
        """Return the model's name in responses and metrics."""
        return self.served_model_names[0] if self.served_model_names else self.model

    @property
    def has_adapters(self) -> bool:
        return bool(self.adapters or self.enable_lora)

    @property
    def names_a_gpu(self) -> bool:
        return self.device is not None and self.device.lower() != "cpu"

    @property
    def named_backend(self) -> BackendName | None:
        """Return the back end that the settings imply, or None to choose by the hardware."""
        if self.backend:
            return self.backend
        if self.names_a_gpu:
            return "torch"
        if self.device or self.instruction_set:
            return "cpu"
        return "torch" if self.tensor_parallel_size > 1 else None

    @property
    def asks_for_gpu(self) -> bool:
        return self.named_backend == "torch" and (self.names_a_gpu or self.device is None)

    @property
    def rendezvous_port(self) -> int:
        """Return the port at which ranks meet. In one machine that can be 0, for any free one."""
        return self.master_port or (_VLLMS_MASTER_PORT if self.nnodes > 1 else 0)

    def __post_init__(self) -> None:
        vars(self).update(model=model_name(self.model), draft=self.draft and model_name(self.draft))
        check_choice("speculation", self.speculation, get_args(SpeculationMode))
        check_choice("generation_config", self.generation_config, get_args(GenerationConfigMode))
        for name, choices in _OPTIONAL_CHOICES.items():
            if (value := getattr(self, name)) is not None:
                check_choice(name, value, get_args(choices))
        for name, (low, high) in _OPTIONAL_COUNTS.items():
            if (value := getattr(self, name)) is not None:
                check_count(name, value, low, high)
        check_count("max_running_requests", self.max_running_requests, 1, MAX_RUNNING_REQUESTS)
        device = self.device
        if device is not None and not (isinstance(device, str) and _DEVICE.fullmatch(device)):
            refuse("device", "cpu, cuda or like cuda:1", device)
        if not (isinstance(share := self.gpu_memory_utilization, Real) and 0 < share <= 1):
            refuse("gpu_memory_utilization", "above 0 and at most 1", share)
        if not all(name and name.isprintable() for name in self.served_model_names):
            raise ConfigError("served_model_names must be printable, and not empty")
        try:
            resolve(self.sampling_defaults)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        if not isinstance(variables := self.chat_template_kwargs or {}, Mapping):
            refuse("chat_template_kwargs", "a dictionary", variables)
        if taken := sorted(RESERVED_TEMPLATE_VARIABLES & variables.keys()):
            raise ConfigError(f"chat_template_kwargs cannot set {', '.join(taken)}")
        if not isinstance(self.controls, PlannerControls):
            refuse("controls", "a PlannerControls", self.controls)
        if not isinstance(self.drafters, list | tuple):
            refuse("drafters", "a list", self.drafters)
        if not isinstance(self.enforce_eager, bool):
            refuse("enforce_eager", "True or False", self.enforce_eager)
        self._check_ranks()
        self._check_adapters()

    def _check_adapters(self) -> None:
        adapters = self.adapters
        if not isinstance(adapters, list | tuple) or not all(
            isinstance(each, LoraAdapter) for each in adapters
        ):
            refuse("adapters", "a list of LoraAdapter", adapters)
        taken = {*self.served_model_names, self.name}
        for name in filter(None, (each.name for each in adapters)):
            if name in taken:
                raise ConfigError(f"the adapter name {name!r} is taken; give it another")
            taken.add(name)
        if self.has_adapters and self.tensor_parallel_size > 1:
            raise ConfigError(
                "LoRA adapters cannot run with tensor_parallel_size above 1; "
                "use one GPU, or merge the adapter into its base model"
            )

    def _check_ranks(self) -> None:
        ranks, nodes, address = self.tensor_parallel_size, self.nnodes, self.master_addr
        check_count("tensor_parallel_size", ranks, 1, MAX_RANKS)
        check_count("nnodes", nodes, 1, MAX_RANKS)
        if ranks % nodes:
            raise ConfigError(
                f"nnodes must divide tensor_parallel_size, which counts the GPUs of all machines, "
                f"but {nodes} does not divide {ranks}"
            )
        if not (isinstance(self.node_rank, Integral) and 0 <= self.node_rank < nodes):
            refuse(
                "node_rank", f"at least 0 and less than nnodes, which is {nodes}", self.node_rank
            )
        if address is not None and not (isinstance(address, str) and _HOST.fullmatch(address)):
            refuse("master_addr", "a host name or an IP address, without a port", address)
        if nodes > 1 and address is None:
            raise ConfigError(f"nnodes is {nodes}, so master_addr must give the address of node 0")
        if ranks > 1 and self.named_backend == "cpu":
            raise ConfigError(
                "tensor_parallel_size must be 1 on the CPU back end, which already uses every core"
            )
