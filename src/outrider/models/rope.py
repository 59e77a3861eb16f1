"""The frequencies of rotary position embeddings."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from outrider.core.arrays import FloatArray

# Far wider than any model's, and narrow enough for float32.
Scale = Annotated[float, Field(ge=1e-6, le=1e18)]


class RopeScaling(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Scale | None = None
    factor: Scale = 1.0
    low_freq_factor: Scale = 1.0
    high_freq_factor: Scale = 4.0
    original_max_position_embeddings: Scale = 8192


def rope_frequencies(head_size: int, theta: float, scaling: RopeScaling) -> FloatArray:
    """In float32 throughout, as the models were trained."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = (1 / np.float32(scaling.rope_theta or theta) ** exponents).astype(np.float32)
    slowed = frequencies / np.float32(scaling.factor)
    if scaling.rope_type == "linear":
        return slowed
    if scaling.rope_type == "llama3":
        # Pairs that turn often within the original context keep their speed; the rest slow down.
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        return np.asarray(kept * frequencies + (1 - kept) * slowed, np.float32)
    return frequencies
