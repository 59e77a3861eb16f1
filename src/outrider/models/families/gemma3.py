"""Gemma 2 and 3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import ACTIVATIONS, Count, Size
from outrider.models.families.gemma import Gemma
from outrider.models.ffn.dense import Mlp
from outrider.models.gemma_layers import SandwichNormLayer
from outrider.models.rope import Context, Scale
from outrider.weights.checkpoint import Checkpoint


class _DenseGemma(Gemma):
    layer_type = SandwichNormLayer
    layers_of_27b: ClassVar[int]

    intermediate_size: Size = 9216
    num_hidden_layers: Count = 26
    num_key_value_heads: Count = 4
    sliding_window: Size | None = 4096
    query_pre_attn_scalar: Scale = 256
    use_bidirectional_attention: Literal[False] | None = None

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        # The files lack the scale of attention, so llama.cpp knows the 27B model by its depth.
        scalar = metadata.get("attention.key_length")
        match metadata:
            case {"embedding_length": int(width), "attention.head_count": int(heads)} if (
                heads and metadata.get("block_count") == cls.layers_of_27b
            ):
                scalar = width // heads
        return super().gguf_fields(metadata, checkpoint) | {"query_pre_attn_scalar": scalar}

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.is_gguf:  # llama.cpp's converter has already added one to the norms.
            return checkpoint
        norms = {
            name: tensor.mapped(lambda gains: gains + 1)
            for name, tensor in checkpoint.tensors.items()
            if name.endswith("norm.weight")
        }
        return replace(checkpoint, tensors={**checkpoint.tensors, **norms})

    def attention(self, number: int) -> GroupedQueryAttention:
        return replace(super().attention(number), scale=self.query_pre_attn_scalar**-0.5)

    def ffn(self, number: int) -> Mlp:
        activation = ACTIVATIONS[self.hidden_activation]
        return Mlp(inner_size=self.intermediate_size, activation=activation)

    def _heads(self, number: int) -> tuple[int, int]:
        return self.num_key_value_heads, self.head_dim


class Gemma2(_DenseGemma):
    gguf_architecture = "gemma2"
    layers_of_27b = 46

    vocab_size: Size = 256000
    max_position_embeddings: Context = 8192
    sliding_window_pattern: Count = 2
    attn_logit_softcapping: Scale | None = 50.0
    final_logit_softcapping: Scale | None = 30.0

    @model_validator(mode="before")
    @classmethod
    def _with_one_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Give both kinds of layer the config's one RoPE."""
        theta = fields.get("rope_theta", 10000.0)
        rope = fields.get("rope_scaling") or fields.get("rope_parameters")
        both = {"full_attention": rope, "sliding_attention": rope}
        thetas = {"rope_theta": theta, "rope_local_base_freq": theta}
        return fields | thetas | {"rope_parameters": both}

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        return super().gguf_fields(metadata, checkpoint) | {
            "sliding_window": metadata.get("attention.sliding_window", 4096),
            "attn_logit_softcapping": metadata.get("attn_logit_softcapping", 50.0),
        }

    def attention(self, number: int) -> GroupedQueryAttention:
        attention = super().attention(number)
        return replace(attention, qk_norm=False, softcap=self.attn_logit_softcapping)


class Gemma3(_DenseGemma):
    gguf_architecture = "gemma3"
    layers_of_27b = 62

    vocab_size: Size = 262208
    attn_logit_softcapping: None = None
