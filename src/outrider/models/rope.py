"""Rotary position embeddings (RoPE), and the scalings that stretch them over a longer context."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from outrider.models.specs import Rope
from outrider.system.arrays import FloatArray

# These ranges are far wider than any model needs, and narrow enough for float32.
Scale = Annotated[float, Field(ge=1e-6, le=1e18)]
Context = Annotated[int, Field(ge=2, lt=2**31)]
Share = Annotated[float, Field(gt=0, le=1)]
_ScaleOrZero = Annotated[float, Field(ge=0, le=1e18)]  # Zero counts as unstated.


class RopeScaling(BaseModel):
    """transformers' `rope_scaling`. "dynamic" changes nothing within the model's own context."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn", "longrope", "su"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Scale | None = None
    partial_rotary_factor: Share | None = None
    factor: Scale | None = None
    original_max_position_embeddings: Context | None = None
    attention_factor: Scale | None = None
    low_freq_factor: Scale = 1.0
    high_freq_factor: Scale = 4.0
    beta_fast: Scale | None = None
    beta_slow: Scale | None = None
    truncate: bool = True
    mscale: _ScaleOrZero | None = None
    mscale_all_dim: _ScaleOrZero | None = None
    short_factor: tuple[Scale, ...] = ()
    long_factor: tuple[Scale, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    size: int  # The features of a head that rotate.
    theta: float
    context: int  # The config's max_position_embeddings.
    scaling: RopeScaling
    divisors: tuple[float, ...] = ()  # One for each frequency: GGUF's form of Llama 3's scaling.

    def __post_init__(self) -> None:
        if self.size % 2 or self.size < 2:
            raise ValueError(f"cannot rotate {self.size} features of a head")
        if self.scaling.rope_type == "yarn" and self.theta <= 1:
            raise ValueError("YaRN needs a rope_theta above 1")
        lists = [self.scaling.short_factor, self.scaling.long_factor] if self._is_long_rope else []
        if any(len(each) != self.size // 2 for each in [*lists, *filter(None, [self.divisors])]):
            raise ValueError("RoPE needs one factor for each pair of a head's rotated features")

    @property
    def max_positions(self) -> int:
        """The context length. Model cards say to add YaRN and leave the stated length alone."""
        stretched = self._original * self._factor if self.scaling.rope_type == "yarn" else 0
        return min(max(self.context, int(stretched)), 2**31 - 1)

    @property
    def short_context(self) -> int:
        """The longest sequence that gets LongRoPE's short factors, or 0 under other scalings."""
        return self._original if self._is_long_rope else 0

    @property
    def score_gain(self) -> float:
        """What MLA multiplies its scores by, since YaRN's amplitude reaches only a part of them."""
        is_scaled, share = self.scaling.rope_type != "default", self.scaling.mscale_all_dim or 0
        return (1 + self._yarn_growth * share) ** 2 if is_scaled else 1

    @cached_property
    def for_ops(self) -> Rope:
        """The frequencies, computed in float32 as they were in training."""
        scaling, amplitude = self.scaling, 1.0
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / np.float32(self.size)
        frequencies = np.asarray(1 / np.float32(self.theta) ** exponents, np.float32)
        if self._is_long_rope:
            factors = np.array([scaling.long_factor, scaling.short_factor])
            long, short = np.asarray(frequencies / factors / (self.divisors or 1), np.float32)
            growth = math.log(max(self._factor, 1)) / math.log(self._original)
            amplitude = scaling.attention_factor or math.sqrt(1 + growth)
            return Rope(tuple(long.tolist()), amplitude, tuple(short.tolist()))
        if scaling.rope_type == "yarn":
            amplitude = scaling.attention_factor or self._yarn_amplitude()
        kept = self._share_kept(frequencies)
        frequencies = kept * frequencies + (1 - kept) * (frequencies / np.float32(self._factor))
        frequencies = np.asarray(frequencies / (self.divisors or 1), np.float32)
        return Rope(tuple(frequencies.tolist()), amplitude)

    @property
    def _is_long_rope(self) -> bool:
        return self.scaling.rope_type in ("longrope", "su")

    @property
    def _original(self) -> int:
        return self.scaling.original_max_position_embeddings or self.context

    @property
    def _factor(self) -> float:
        return self.scaling.factor or self.context / self._original

    @property
    def _yarn_growth(self) -> float:
        return 0.1 * math.log(max(self._factor, 1))

    def _share_kept(self, frequencies: FloatArray) -> FloatArray:
        """Return 1 for a pair that keeps its frequency, 0 for one that is scaled, or a blend."""
        scaling, pairs = self.scaling, np.arange(len(frequencies))
        if scaling.rope_type == "llama3":
            rotations = frequencies * self._original / (2 * math.pi)
            kept = np.interp(rotations, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        elif scaling.rope_type == "yarn":
            fast = self._pair_that_rotates(scaling.beta_fast or 32)
            slow = self._pair_that_rotates(scaling.beta_slow or 1)
            if scaling.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, self.size - 1)
            kept = 1 - np.clip((pairs - fast) / (slow - fast or 0.001), 0, 1)
        else:
            kept = np.full(len(pairs), scaling.rope_type != "linear")
        return np.asarray(kept, np.float32)

    def _pair_that_rotates(self, times: float) -> float:
        """Return the index of the pair that rotates this many times in the original context."""
        return self.size / 2 * math.log(self._original / (2 * math.pi * times), self.theta)

    def _yarn_amplitude(self) -> float:
        growth, scaling = self._yarn_growth, self.scaling
        if scaling.mscale and scaling.mscale_all_dim:
            return (1 + growth * scaling.mscale) / (1 + growth * scaling.mscale_all_dim)
        return 1 + growth
