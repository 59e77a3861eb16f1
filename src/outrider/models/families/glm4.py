"""The dense GLM-4, from GLM-4-0414 on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, Epsilon
from outrider.models.families.llama import LlamaLike
from outrider.models.gemma_layers import SandwichNormLayer
from outrider.models.rope import Context, Share
from outrider.models.row_order import RowOrder, pairs_apart
from outrider.weights.checkpoint import Checkpoint


class Glm4(LlamaLike):
    naming = LlamaLike.naming.plus(
        {
            "layers.#.post_self_attn_layernorm": "post_attention_norm",
            "layers.#.mlp.gate_up_proj": "ffn_gate ffn_up",
            "layers.#.post_mlp_layernorm": "post_ffw_norm",
        }
    )
    layer_type = SandwichNormLayer
    gguf_architecture = "glm4"
    gguf_naming = LlamaLike.gguf_naming.plus({"blk.#.ffn_up": "ffn_gate ffn_up"})

    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    max_position_embeddings: Context = 131072
    rms_norm_eps: Epsilon = 1.5625e-7
    partial_rotary_factor: Share | None = 0.5
    attention_bias: bool = True
    mrope_section: None = None  # GLM-4.1V's GGUF files have this architecture and another RoPE.

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        return {"mrope_section": metadata.get("rope.dimension_sections")}

    def attention(self, number: int) -> GroupedQueryAttention:
        return replace(super().attention(number), qkv_bias=self.attention_bias)

    def row_order(self, module: str) -> RowOrder | None:
        queries = self.num_attention_heads
        keys = self.num_key_value_heads or queries
        heads = {"q_proj": queries, "attn_q": queries, "k_proj": keys, "attn_k": keys}
        name, size = module.rpartition(".")[2], self.head_size
        if name == "attn_qkv":  # The values, which come last, do not rotate.
            rotated = pairs_apart(queries + keys, size, self.rope.size)
            return np.append(rotated, len(rotated) + np.arange(keys * size))
        return pairs_apart(heads[name], size, self.rope.size) if name in heads else None
