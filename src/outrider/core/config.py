"""The one typed configuration that the command line and the Python API both fill in."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from outrider.core.errors import ConfigError

Quantization = Literal["q8_0", "q4_0", "none"]
SpeculationMode = Literal["auto", "fixed", "off"]

MAX_DRAFT_TOKENS = 64
MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class Config:
    """A setting left at None is chosen from the model and the machine."""

    model: str
    draft: str | None = None
    speculation: SpeculationMode = "auto"
    max_draft_tokens: int | None = None
    lookup: bool = True
    quantization: Quantization | None = None
    threads: int | None = None
    max_model_len: int | None = None
    chat_template: str | None = None
    instruction_set: str | None = None
    max_step_rows: int = 256
    max_running_requests: int = 64

    def __post_init__(self) -> None:
        _check_choice("speculation", self.speculation, get_args(SpeculationMode))
        if self.quantization is not None:
            _check_choice("quantization", self.quantization, get_args(Quantization))
        _check_count("max_draft_tokens", self.max_draft_tokens, 0, MAX_DRAFT_TOKENS)
        _check_count("threads", self.threads, 1, MAX_THREADS)
        _check_count("max_model_len", self.max_model_len, 2, 2**31 - 1)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _check_count(name: str, value: int | None, low: int, high: int) -> None:
    if value is not None and not (isinstance(value, Integral) and low <= value <= high):
        raise ConfigError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
