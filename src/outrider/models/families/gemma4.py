"""Gemma 4, whose layers differ in their heads, and may share keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.attention.shared_kv import KvSharingAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import ACTIVATIONS, Count, CountOrZero, Size
from outrider.models.families.gemma import Gemma, Proportional, RopeByKind
from outrider.models.ffn.dense import Mlp
from outrider.models.ffn.moe import Moe
from outrider.models.gemma_layers import Gemma4Layer, PerLayerEmbedding
from outrider.models.layer import Layer
from outrider.models.rope import Context
from outrider.models.specs import Routing
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import computed

_SCALARS = (".layer_scalar", ".layer_output_scale.weight")


class LayerOverrides(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4(Gemma):
    """Sizes are lists only in GGUF files. `per_layer_config` overrides the `global` fields."""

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
        """Drop the unused projections that published checkpoints keep for layers with shared KV.

        The other layers get a vector of ones for their value norm, which has no stored weight.
        """
        checkpoint, naming = self._with_scalars_spread(checkpoint), self.naming_in(checkpoint)
        form = "blk.{}.attn_v_norm" if naming.native else "layers.{}.self_attn.v_norm"
        idle, tensors = set[str](), {}
        for number in range(self.num_hidden_layers):
            if self._kv_source(number) is None:
                name, (_, size) = f"{form.format(number)}.weight", self._heads(number)
                tensors[name] = computed(name, (size,), lambda: np.ones(1, np.float32))
            else:
                idle |= {f"blk.{number}.{module}" for module in ("attn_k", "attn_v", "attn_k_norm")}
        for name, tensor in checkpoint.tensors.items():
            held = naming.held_by(naming.address(name))
            if not any(each.rpartition(".")[0] in idle for each in held):
                tensors[name] = tensor
        return replace(checkpoint, tensors=tensors)

    def attention(self, number: int) -> GroupedQueryAttention:
        attention = replace(
            super().attention(number),
            scale=1.0,
            value_norm=True,
            keys_as_values=self.attention_k_eq_v and not self._is_sliding(number),
        )
        if (source := self._kv_source(number)) is None:
            return attention
        if self._heads(source) != self._heads(number):
            raise ValueError(
                f"layer {number} shares the keys and values of layer {source}, "
                "whose heads differ from its own"
            )
        kv_source = self.attention(source).attention_spec(self.layer(source))
        return KvSharingAttention(**vars(attention), kv_source=kv_source)

    def ffn(self, number: int) -> Mlp:
        size = self._size_of_layer(number, "intermediate_size", self.intermediate_size)
        if self.use_double_wide_mlp and self._kv_source(number) is not None:
            size *= 2
        return Mlp(inner_size=size, activation=ACTIVATIONS[self.hidden_activation])

    def layer(self, number: int) -> Layer:
        return Gemma4Layer(
            **vars(super().layer(number)),
            moe=self._moe() if self.enable_moe_block else None,
            input_size=self.hidden_size_per_layer_input or 0,
            activation=ACTIVATIONS[self.hidden_activation],
        )

    def decoder_config(self) -> ModelConfig:
        size = self.hidden_size_per_layer_input
        embedding = PerLayerEmbedding(size, self.rms_norm_eps) if size else None
        return replace(super().decoder_config(), per_layer_embedding=embedding)

    def _with_scalars_spread(self, checkpoint: Checkpoint) -> Checkpoint:
        """Turn each layer's output scale, which is one number, into a weight for each feature."""
        tensors = dict(checkpoint.tensors)
        for name, each in checkpoint.tensors.items():
            if name.endswith(_SCALARS) and each.shape == (1,):
                tensors[name] = computed(name, (self.hidden_size,), each.floats)
        return replace(checkpoint, tensors=tensors)

    def _is_sliding(self, number: int) -> bool:
        # transformers gives the last layer full attention, whatever the config says.
        return super()._is_sliding(number) and number < self.num_hidden_layers - 1

    def _heads(self, number: int) -> tuple[int, int]:
        kv_heads = self._size_of_layer(number, "num_key_value_heads", self.num_key_value_heads)
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(number) or LayerOverrides()
            return own.num_key_value_heads or kv_heads, own.head_dim or self.head_dim
        if self._is_sliding(number):
            return kv_heads, self.head_dim
        global_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return global_heads or kv_heads, self.global_head_dim

    def _kv_source(self, number: int) -> int | None:
        """Return the layer whose KV cache this one shares: the last of its kind that has one."""
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if number < first_shared:
            return None
        for earlier in reversed(range(first_shared)):
            if self._is_sliding(earlier) == self._is_sliding(number):
                return earlier
        raise ValueError(
            f"num_kv_shared_layers leaves layer {number} no earlier one of its kind to share with"
        )

    def _size_of_layer(self, number: int, field: str, value: int | list[int]) -> int:
        return self._of_layer(number, field, value) if isinstance(value, list) else value

    def _moe(self) -> Moe:
        experts, chosen = self.num_local_experts, self.num_experts_per_tok
        if not (experts and chosen and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return Moe(
            routing=Routing(experts=experts, chosen=chosen),
            inner_size=self.moe_intermediate_size,
            activation=ACTIVATIONS[self.hidden_activation],
            expert_scales=True,
        )


class Gemma4Unified(Gemma4):
    max_position_embeddings: Context = 262144
    sliding_window: Size | None = 1024
    hidden_size_per_layer_input: CountOrZero | None = 0
