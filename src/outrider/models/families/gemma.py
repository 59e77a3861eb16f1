"""Gemma 3 and 4, which have windows in most layers and a norm on both sides of each block."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from outrider.core.ops import Routing
from outrider.models.families import gemma_tensors
from outrider.models.families.base import (
    ACTIVATIONS,
    ActivationName,
    Count,
    CountOrZero,
    Epsilon,
    Family,
    LayerTypes,
    Size,
)
from outrider.models.rope import Context, Rope, RopeScaling, Scale, Share
from outrider.models.spec import Mixture, Spec, Variant
from outrider.weights.checkpoint import Checkpoint

_GGUF_FIELDS = {
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
}
_LAYERS_OF_27B = 62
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


class LayerOverrides(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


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

    def spec(self) -> Spec:
        slides = self._slides()
        variants = tuple(self._variants(slides))
        pairs = zip(variants, slides, strict=True)
        full = next((each for each, windowed in pairs if not windowed), variants[0])
        return Spec(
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

    def _rope(self, slides: bool, head_size: int) -> Rope:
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
        return Rope(
            size=head_size,
            theta=scaling.rope_theta or theta,
            context=self.max_position_embeddings,
            scaling=scaling,
            divisors=divisors,
        )

    def _require_one_for_each_layer(self, field: str, values: Sequence[object]) -> None:
        if len(values) != self.num_hidden_layers:
            raise ValueError(f"{field} lists {len(values)} of {self.num_hidden_layers} layers")


class Gemma3(Gemma):
    gguf_architecture = "gemma3"

    vocab_size: Size = 262208
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 26
    num_key_value_heads: Count = 4
    sliding_window: Size | None = 4096
    query_pre_attn_scalar: Scale = 256
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = None

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        """The files lack the scale of attention, so llama.cpp knows the 27B model by its depth."""
        scalar = metadata.get("attention.key_length")
        match metadata:
            case {"embedding_length": int(width), "attention.head_count": int(heads)} if (
                heads and metadata.get("block_count") == _LAYERS_OF_27B
            ):
                scalar = width // heads
        return super().gguf_fields(metadata, checkpoint) | {"query_pre_attn_scalar": scalar}

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.gguf_metadata:
            return checkpoint
        return gemma_tensors.with_one_added_to_norms(checkpoint)

    def spec(self) -> Spec:
        return replace(super().spec(), attention_scale=self.query_pre_attn_scalar**-0.5)

    def _variants(self, slides: Sequence[bool]) -> list[Variant]:
        return [
            Variant(
                inner_size=self.intermediate_size,
                kv_heads=self.num_key_value_heads,
                head_size=self.head_dim,
                rope=self._rope(windowed, self.head_dim),
            )
            for windowed in slides
        ]


class Gemma4(Gemma):
    """Only GGUF files have lists for sizes. `per_layer_config` replaces the `global` fields."""

    gguf_architecture = "gemma4"

    vocab_size: Size = 262144
    intermediate_size: Size | list[Size] = 9216
    num_hidden_layers: Count = 30
    num_key_value_heads: Count | list[Count] = 4
    sliding_window: Size | None = 512
    rope_parameters: RopeByKind | None = RopeByKind(
        full_attention=Proportional(rope_type="proportional", partial_rotary_factor=0.25)
    )
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, LayerOverrides] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: CountOrZero = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: CountOrZero | None = 256
    enable_moe_block: bool = False
    num_local_experts: Count | None = Field(None, alias="num_experts")
    num_experts_per_tok: Count | None = Field(None, alias="top_k_experts")
    moe_intermediate_size: Size | None = None
    use_bidirectional_attention: Literal["vision"] | None = None

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        names = checkpoint.tensors
        keys = (name for name in names if name.endswith(".attn_k.weight"))
        return super().gguf_fields(metadata, checkpoint) | {
            "head_dim": metadata.get("attention.key_length_swa"),
            "global_head_dim": metadata.get("attention.key_length"),
            "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input"),
            "attention_k_eq_v": any(key.replace("attn_k", "attn_v") not in names for key in keys),
            "enable_moe_block": bool(metadata.get("expert_count")),
            "rope_parameters": RopeByKind(),
        }

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        spec = self.spec()
        naming = self.gguf_naming if checkpoint.gguf_metadata else self.naming
        checkpoint = gemma_tensors.with_scalars_spread(checkpoint, spec.hidden_size)
        return gemma_tensors.with_own_keys_and_values(checkpoint, naming, spec)

    def spec(self) -> Spec:
        return replace(
            super().spec(),
            attention_scale=1.0,
            value_norm=True,
            layer_scales=True,
            layer_input_size=self.hidden_size_per_layer_input or 0,
            mixture=self._mixture() if self.enable_moe_block else None,
        )

    def _slides(self) -> list[bool]:
        return [*super()._slides()[:-1], False]  # transformers makes the last a full layer

    def _variants(self, slides: Sequence[bool]) -> list[Variant]:
        inner_sizes = self._for_each_layer("intermediate_size", self.intermediate_size)
        kv_heads = self._for_each_layer("num_key_value_heads", self.num_key_value_heads)
        variants = []
        for number, windowed in enumerate(slides):
            own, lender = self._overrides(number, windowed), self._lender(number, slides)
            head_size = own.head_dim or self.head_dim
            is_doubled = self.use_double_wide_mlp and lender is not None
            variant = Variant(
                inner_size=inner_sizes[number] * (2 if is_doubled else 1),
                kv_heads=own.num_key_value_heads or kv_heads[number],
                head_size=head_size,
                rope=self._rope(windowed, head_size),
                keys_as_values=self.attention_k_eq_v and not windowed,
                lender=lender,
            )
            variants.append(variant)
        return variants

    def _overrides(self, number: int, slides: bool) -> LayerOverrides:
        if self.per_layer_config is not None:
            return self.per_layer_config.get(number) or LayerOverrides()
        if slides:
            return LayerOverrides()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return LayerOverrides(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)

    def _lender(self, number: int, slides: Sequence[bool]) -> int | None:
        """The last layer of its own kind before those that share."""
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if number < first_shared:
            return None
        for earlier in reversed(range(first_shared)):
            if slides[earlier] == slides[number]:
                return earlier
        raise ValueError(
            f"num_kv_shared_layers leaves layer {number} no earlier one of its kind to share with"
        )

    def _for_each_layer(self, field: str, value: int | list[int]) -> list[int]:
        values = value if isinstance(value, list) else [value] * self.num_hidden_layers
        self._require_one_for_each_layer(field, values)
        return values

    def _mixture(self) -> Mixture:
        experts, chosen = self.num_local_experts, self.num_experts_per_tok
        if not (experts and chosen and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return Mixture(
            routing=Routing(experts=experts, chosen=chosen),
            layers=range(self.num_hidden_layers),
            inner_size=self.moe_intermediate_size,
            beside=True,
        )


class Gemma4Unified(Gemma4):
    max_position_embeddings: Context = 262144
    sliding_window: Size | None = 1024
    hidden_size_per_layer_input: CountOrZero | None = 0


FAMILIES: dict[str, type[Family]] = {
    "gemma3_text": Gemma3,
    "gemma3": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
    "gemma4_unified": Gemma4Unified,
}
