"""Outrider: the same output as plain decoding, sooner.

The names in `__all__` are the public Python API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

from outrider.api.adapters import LoRARequest
from outrider.api.config import LoraAdapter
from outrider.api.controls import PlannerControls
from outrider.api.errors import ConfigError, EngineError, ModelError, OutriderError, RequestError
from outrider.api.errors import refuse_windows as _refuse_windows
from outrider.api.params import SamplingParams
from outrider.api.results import (
    Chunk,
    Completion,
    DraftCount,
    Embedding,
    Score,
    SpeculationStats,
    Stats,
    TokenLogprob,
    ToolCall,
)
from outrider.api.structured_outputs import StructuredOutputsParams

__all__ = [
    "LLM",
    "Chunk",
    "Completion",
    "ConfigError",
    "DraftCount",
    "DraftRequest",
    "Drafter",
    "Embedding",
    "EngineError",
    "LoRARequest",
    "LoraAdapter",
    "ModelError",
    "OutriderError",
    "PlannerControls",
    "RequestError",
    "SamplingParams",
    "Score",
    "SpeculationStats",
    "Stats",
    "StructuredOutputsParams",
    "TokenLogprob",
    "ToolCall",
    "Vocabulary",
    "check_drafter",
]

if TYPE_CHECKING:
    from outrider.api.drafter import Drafter, DraftRequest, Vocabulary
    from outrider.llm import LLM
    from outrider.speculation.drafters.custom.conformance import check_drafter
else:
    # These bring in NumPy, LLVM and the rest, which `outrider --help` should not wait for.
    _LATE = {
        "LLM": "llm",
        "check_drafter": "speculation.drafters.custom.conformance",
        **dict.fromkeys(("Drafter", "DraftRequest", "Vocabulary"), "api.drafter"),
    }

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'outrider' has no attribute {name!r}")
        _refuse_windows()
        return getattr(importlib.import_module(f"outrider.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE})
