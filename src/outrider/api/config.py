"""The one typed configuration that the command line and the Python API both fill in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

from outrider.api.controls import MAX_DRAFT_TOKENS, PlannerControls
from outrider.api.errors import ConfigError, RequestError, check_choice, check_count
from outrider.api.sampling_settings import resolve

# The KV cache is handed out in pages of this many tokens.
PAGE_TOKENS = 16
Quantization = Literal["q8_0", "q4_0", "none"]
BackendName = Literal["cpu", "torch"]
FloatType = Literal["bfloat16", "float16", "float32"]
DraftKind = Literal["model", "eagle3", "dflash", "mtp"]
SpeculationMode = Literal["auto", "fixed", "off"]
GenerationConfigMode = Literal["auto", "none"]

MAX_THREADS = 1024
MAX_RUNNING_REQUESTS = 256
_DEVICE = re.compile(r"cpu|cuda(:?\d{1,4})?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Config:
    """A setting left at None is chosen from the model and the machine."""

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
    generation_config: GenerationConfigMode = "auto"
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    sampling_fallbacks: Mapping[str, Any] = field(default_factory=dict)  # The model's beat these.
    seed_of_seeds: int | None = None  # Fixes the seeds that requests without one are dealt.
    max_tokens_limit: int | None = None
    max_tokens_if_unlimited: int | None = None  # For requests that ask for no limit.
    instruction_set: str | None = None
    backend: BackendName | None = None
    device: str | None = None
    dtype: FloatType | None = None
    gpu_memory_utilization: float = 0.9
    prefix_cache: bool = True
    kv_cache_tokens: int | None = None
    max_step_rows: int = 256
    max_running_requests: int = 64

    @property
    def name(self) -> str:
        """What replies and metrics call the model."""
        return self.served_model_names[0] if self.served_model_names else self.model

    @property
    def names_a_gpu(self) -> bool:
        return self.device is not None and self.device.lower() != "cpu"

    @property
    def named_backend(self) -> BackendName | None:
        """The one that the settings imply. None leaves it to the machine."""
        if self.backend:
            return self.backend
        if self.names_a_gpu:
            return "torch"
        return "cpu" if self.device or self.instruction_set else None

    @property
    def asks_for_gpu(self) -> bool:
        return self.named_backend == "torch" and (self.names_a_gpu or self.device is None)

    def __post_init__(self) -> None:
        check_choice("speculation", self.speculation, get_args(SpeculationMode))
        check_choice("generation_config", self.generation_config, get_args(GenerationConfigMode))
        if self.quantization is not None:
            check_choice("quantization", self.quantization, get_args(Quantization))
        if self.backend is not None:
            check_choice("backend", self.backend, get_args(BackendName))
        device = self.device
        if device is not None and not (isinstance(device, str) and _DEVICE.fullmatch(device)):
            raise ConfigError(f"device must be cpu, cuda or like cuda:1, not {device!r}")
        if self.dtype is not None:
            check_choice("dtype", self.dtype, get_args(FloatType))
        if not (isinstance(share := self.gpu_memory_utilization, Real) and 0 < share <= 1):
            raise ConfigError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}"
            )
        check_count("max_draft_tokens", self.max_draft_tokens, 0, MAX_DRAFT_TOKENS)
        check_count("threads", self.threads, 1, MAX_THREADS)
        check_count("max_model_len", self.max_model_len, 2, 2**31 - 1)
        check_count("max_tokens_limit", self.max_tokens_limit, 1, 2**31 - 1)
        check_count("kv_cache_tokens", self.kv_cache_tokens, PAGE_TOKENS, 2**31 - 1)
        check_count("max_running_requests", self.max_running_requests, 1, MAX_RUNNING_REQUESTS)
        if not all(name and name.isprintable() for name in self.served_model_names):
            raise ConfigError("served_model_names must be printable, and not empty")
        try:
            resolve(self.sampling_defaults)
        except RequestError as error:
            raise ConfigError(str(error)) from None
        if not isinstance(self.controls, PlannerControls):
            kind = type(self.controls).__name__
            raise ConfigError(f"controls must be a PlannerControls, not {kind}")
        if not isinstance(self.drafters, list | tuple):
            raise ConfigError(f"drafters must be a list, not {type(self.drafters).__name__}")
