"""Outrider: the same output as plain decoding, sooner.

The names in `__all__` are the public Python API. Every submodule is private.
"""

from typing import TYPE_CHECKING

from outrider.core.errors import ConfigError, EngineError, ModelError, OutriderError, RequestError
from outrider.core.params import SamplingParams
from outrider.core.results import Chunk, Completion, Stats, TokenLogprob

__all__ = [
    "LLM",
    "Chunk",
    "Completion",
    "ConfigError",
    "EngineError",
    "ModelError",
    "OutriderError",
    "RequestError",
    "SamplingParams",
    "Stats",
    "TokenLogprob",
]

if TYPE_CHECKING:
    from outrider.llm import LLM
else:

    def __getattr__(name: str) -> object:
        """`LLM` brings in LLVM and the rest, which `outrider --help` should not wait for."""
        if name != "LLM":
            raise AttributeError(f"module 'outrider' has no attribute {name!r}")
        from outrider.llm import LLM

        return LLM
