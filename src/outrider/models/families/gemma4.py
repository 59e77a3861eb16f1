"""Gemma 4, whose layers differ in their heads, and may share keys and values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from outrider.models.config import ModelConfig, MoeConfig, Variant
from outrider.models.families import gemma_tensors
from outrider.models.families.base import (
    Count,
    CountOrZero,
    Size,
)
from outrider.models.families.gemma import Gemma, Proportional, RopeByKind
from outrider.models.ops import Routing
from outrider.models.rope import Context
from outrider.weights.checkpoint import Checkpoint


class LayerOverrides(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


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
        spec, naming = self.spec(), self.naming_in(checkpoint)
        checkpoint = gemma_tensors.with_scalars_spread(checkpoint, spec.hidden_size)
        return gemma_tensors.with_own_keys_and_values(checkpoint, naming, spec)

    def spec(self) -> ModelConfig:
        return replace(
            super().spec(),
            attention_scale=1.0,
            value_norm=True,
            layer_scales=True,
            layer_input_size=self.hidden_size_per_layer_input or 0,
            moe=self._moe() if self.enable_moe_block else None,
        )

    def _slides(self) -> list[bool]:
        return [*super()._slides()[:-1], False]  # transformers makes the last a full layer

    def _variants(self, slides: Sequence[bool]) -> list[Variant]:
        inner_sizes = self._for_each_layer("intermediate_size", self.intermediate_size)
        kv_heads = self._for_each_layer("num_key_value_heads", self.num_key_value_heads)
        variants = []
        for number, windowed in enumerate(slides):
            own, kv_source = self._overrides(number, windowed), self._kv_source(number, slides)
            head_size = own.head_dim or self.head_dim
            is_doubled = self.use_double_wide_mlp and kv_source is not None
            variant = Variant(
                inner_size=inner_sizes[number] * (2 if is_doubled else 1),
                kv_heads=own.num_key_value_heads or kv_heads[number],
                head_size=head_size,
                rope=self._rope(windowed, head_size),
                keys_as_values=self.attention_k_eq_v and not windowed,
                kv_source=kv_source,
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

    def _kv_source(self, number: int, slides: Sequence[bool]) -> int | None:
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

    def _moe(self) -> MoeConfig:
        experts, chosen = self.num_local_experts, self.num_experts_per_tok
        if not (experts and chosen and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return MoeConfig(
            routing=Routing(experts=experts, chosen=chosen),
            layers=range(self.num_hidden_layers),
            inner_size=self.moe_intermediate_size,
            beside=True,
        )


class Gemma4Unified(Gemma4):
    max_position_embeddings: Context = 262144
    sliding_window: Size | None = 1024
    hidden_size_per_layer_input: CountOrZero | None = 0
