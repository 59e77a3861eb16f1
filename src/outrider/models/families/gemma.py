"""What Gemma 2, 3 and 4 share: windows in some layers, and a norm on both sides of each block."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import ActivationName, Count, Epsilon, Family, LayerTypes, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.layer import NormConfig
from outrider.models.rope import Context, RopeConfig, RopeScaling, Scale, Share
from outrider.weights.checkpoint import Checkpoint

_Value = TypeVar("_Value")
_GGUF_FIELDS = {
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
}
# GGUF files stop a RoPE pair from rotating by dividing its frequency by 1e30.
_STANDSTILL = 1e18


class Proportional(BaseModel):
    """A RoPE in which only a share of the pairs rotate, each as fast as it would if all did."""

    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: Literal["proportional"]
    rope_theta: Scale | None = None
    partial_rotary_factor: Share = 1.0
    factor: Scale = 1.0

    def divisors(self, head_size: int) -> tuple[float, ...]:
        rotating = int(self.partial_rotary_factor * head_size // 2)
        return (self.factor,) * rotating + (math.inf,) * (head_size // 2 - rotating)


class RopeByKind(BaseModel):
    model_config = ConfigDict(extra="forbid")

    full_attention: RopeScaling | Proportional | None = None
    sliding_attention: RopeScaling | Proportional | None = None


class Gemma(Family):
    """In Gemma, `rope_theta`, `rope_scaling` and `rope_freqs` apply to full attention only."""

    # The text model's prefix is "model.language_model.", "language_model.model." or "model.".
    naming = replace(
        LlamaLike.naming,
        prefixes=("model.", "language_model.", "model."),
        other_parts=(
            *("vision_tower.", "vision_embedder.", "embed_vision.", "multi_modal_projector."),
            *("audio_tower.", "embed_audio."),
        ),
    ).plus(
        {
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
            "layers.#.self_attn.v_norm": "attn_v_norm",
            "layers.#.post_attention_layernorm": "post_attention_norm",
            "layers.#.pre_feedforward_layernorm": "ffn_norm",
            "layers.#.post_feedforward_layernorm": "post_ffw_norm",
            "layers.#.pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "layers.#.post_feedforward_layernorm_1": "post_ffw_norm_1",
            "layers.#.post_feedforward_layernorm_2": "post_ffw_norm_2",
            "layers.#.router.proj": "ffn_gate_inp",
            "layers.#.router.scale": "ffn_gate_inp_norm.weight",
            "layers.#.router.per_expert_scale": "exp_scales.weight",
            "layers.#.experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
            "layers.#.experts.down_proj": "ffn_down_exps.weight",
            "layers.#.per_layer_input_gate": "inp_gate",
            "layers.#.per_layer_projection": "proj",
            "layers.#.post_per_layer_input_norm": "post_norm",
            "layers.#.layer_scalar": "layer_output_scale.weight",
        }
    )
    gguf_naming = Family.gguf_naming.plus(
        {
            "blk.#.ffn_gate_inp.scale": "ffn_gate_inp_norm.weight",
            "blk.#.ffn_down_exps.scale": "exp_scales.weight",
        }
    )

    hidden_size: Size = 2304
    num_attention_heads: Count = 8
    head_dim: Count = 256
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    max_position_embeddings: Context = 131072
    rms_norm_eps: Epsilon = 1e-6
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

    def norm(self) -> NormConfig:
        return NormConfig(self.rms_norm_eps)

    def attention(self, number: int) -> GroupedQueryAttention:
        kv_heads, head_size = self._heads(number)
        return GroupedQueryAttention(
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=self._rope(number),
            window=self.sliding_window if self._is_sliding(number) else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=True,
        )

    def decoder_config(self) -> ModelConfig:
        return replace(
            super().decoder_config(),
            embedding_scale=self.hidden_size**0.5,
            logit_softcap=self.final_logit_softcapping,
        )

    @cached_property
    def max_positions(self) -> int:
        full_layers = (n for n in range(self.num_hidden_layers) if not self._is_sliding(n))
        return self._rope(next(full_layers, 0)).max_positions

    @abstractmethod
    def _heads(self, number: int) -> tuple[int, int]:
        """Return a layer's count of KV heads, and their size."""

    def _is_sliding(self, number: int) -> bool:
        if self.layer_types is None:
            return bool(self.sliding_window and (number + 1) % self.sliding_window_pattern)
        return self._of_layer(number, "layer_types", self.layer_types) == "sliding_attention"

    def _rope(self, number: int) -> RopeConfig:
        slides, (_, head_size) = self._is_sliding(number), self._heads(number)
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

    def _of_layer(self, number: int, field: str, values: list[_Value]) -> _Value:
        if len(values) != self.num_hidden_layers:
            raise ValueError(f"{field} lists {len(values)} of {self.num_hidden_layers} layers")
        return values[number]
