"""What Gemma 3 and 4 share: windows in most layers, and a norm on both sides of each block."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from outrider.models.config import ModelConfig, Variant
from outrider.models.families import gemma_tensors
from outrider.models.families.base import (
    ACTIVATIONS,
    ActivationName,
    Count,
    Epsilon,
    Family,
    LayerTypes,
    Size,
)
from outrider.models.rope import Context, RopeConfig, RopeScaling, Scale, Share
from outrider.weights.checkpoint import Checkpoint

_GGUF_FIELDS = {
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
}
# GGUF files stop a pair from turning by dividing its frequency by 1e30.
_STANDSTILL = 1e18


class Proportional(BaseModel):
    """Only a share of the pairs turn, each as fast as it would if all did."""

    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["proportional"]
    rope_theta: Scale | None = None
    partial_rotary_factor: Share = 1.0
    factor: Scale = 1.0

    def divisors(self, head_size: int) -> tuple[float, ...]:
        turning = int(self.partial_rotary_factor * head_size // 2)
        return (self.factor,) * turning + (math.inf,) * (head_size // 2 - turning)


class RopeByKind(BaseModel):
    model_config = ConfigDict(extra="forbid")

    full_attention: RopeScaling | Proportional | None = None
    sliding_attention: RopeScaling | Proportional | None = None


class Gemma(Family):
    """`rope_theta`, `rope_scaling` and GGUF's `rope_freqs` are those of the full layers."""

    naming = gemma_tensors.NAMING
    gguf_naming = gemma_tensors.GGUF_NAMING

    vocab_size: Size
    hidden_size: Size = 2304
    num_hidden_layers: Count
    num_attention_heads: Count = 8
    head_dim: Count = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    max_position_embeddings: Context = 131072
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    final_logit_softcapping: Scale | None = None
    sliding_window: Size | None
    sliding_window_pattern: Count = 6
    layer_types: LayerTypes | None = None
    rope_parameters: RopeByKind | None = None
    rope_scaling: RopeScaling | None = None
    rope_theta: Scale = 1e6
    rope_local_base_freq: Scale = 1e4
    rope_freqs: tuple[Annotated[float, Field(ge=1e-6)], ...] = ()

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        fields = {field: metadata[key] for key, field in _GGUF_FIELDS.items() if metadata.get(key)}
        fields["sliding_window"] = metadata.get("attention.sliding_window") or None
        if isinstance(pattern := metadata.get("attention.sliding_window_pattern"), list):
            kinds = ("full_attention", "sliding_attention")
            fields["layer_types"] = [kinds[bool(slides)] for slides in pattern]
        elif pattern:
            fields["sliding_window_pattern"] = pattern
        return fields

    def spec(self) -> ModelConfig:
        slides = self._slides()
        variants = tuple(self._variants(slides))
        pairs = zip(variants, slides, strict=True)
        full = next((each for each, windowed in pairs if not windowed), variants[0])
        return ModelConfig(
            vocab_size=self.vocab_size,
            max_positions=full.rope.max_positions,
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            inner_size=full.inner_size,
            heads=self.num_attention_heads,
            kv_heads=full.kv_heads,
            head_size=full.head_size,
            norm_epsilon=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            rope=full.rope,
            post_norms=True,
            qk_norm=True,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            activation=ACTIVATIONS[self.hidden_activation],
            embedding_scale=self.hidden_size**0.5,
            logit_cap=self.final_logit_softcapping,
            variants=variants,
            window=self.sliding_window,
            windowed_layers=tuple(number for number, each in enumerate(slides) if each),
        )

    @abstractmethod
    def _variants(self, slides: Sequence[bool]) -> list[Variant]: ...

    def _slides(self) -> list[bool]:
        """For each layer, whether it has the window."""
        count, period = self.num_hidden_layers, self.sliding_window_pattern
        if self.layer_types is None:
            return [bool(self.sliding_window and (n + 1) % period) for n in range(count)]
        self._require_one_for_each_layer("layer_types", self.layer_types)
        return [kind == "sliding_attention" for kind in self.layer_types]

    def _rope(self, slides: bool, head_size: int) -> RopeConfig:
        kinds, divisors = self.rope_parameters or RopeByKind(), tuple[float, ...]()
        if slides:
            stated, theta = kinds.sliding_attention, self.rope_local_base_freq
        else:
            stated, theta = kinds.full_attention, self.rope_theta
            divisors = tuple(math.inf if d > _STANDSTILL else d for d in self.rope_freqs)
        theta = (stated.rope_theta if stated else None) or theta
        if isinstance(stated, Proportional):
            divisors, stated = stated.divisors(head_size), None
        scaling = (None if slides else self.rope_scaling) or stated or RopeScaling()
        return RopeConfig(
            size=head_size,
            theta=scaling.rope_theta or theta,
            context=self.max_position_embeddings,
            scaling=scaling,
            divisors=divisors,
        )

    def _require_one_for_each_layer(self, field: str, values: Sequence[object]) -> None:
        if len(values) != self.num_hidden_layers:
            raise ValueError(f"{field} lists {len(values)} of {self.num_hidden_layers} layers")
