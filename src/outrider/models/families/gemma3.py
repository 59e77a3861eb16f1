"""Gemma 3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import ACTIVATIONS, Count, Size
from outrider.models.families.gemma import Gemma
from outrider.models.ffn.dense import Mlp
from outrider.models.gemma_layers import SandwichNormLayer
from outrider.models.rope import Scale
from outrider.weights.checkpoint import Checkpoint

_LAYERS_OF_27B = 62


class Gemma3(Gemma):
    layer_type = SandwichNormLayer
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
        # The files lack the scale of attention, so llama.cpp knows the 27B model by its depth.
        scalar = metadata.get("attention.key_length")
        match metadata:
            case {"embedding_length": int(width), "attention.head_count": int(heads)} if (
                heads and metadata.get("block_count") == _LAYERS_OF_27B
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
