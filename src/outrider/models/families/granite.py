"""Granite 3 and Granite MoE: Llama with four multipliers."""

from dataclasses import replace

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import Count
from outrider.models.families.llama import Llama
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer
from outrider.models.rope import Scale
from outrider.models.specs import Routing


class Granite(Llama):
    gguf_architecture = "granite"

    attention_multiplier: Scale = 1.0
    embedding_multiplier: Scale = 1.0
    residual_multiplier: Scale = 1.0
    logits_scaling: Scale = 1.0

    def attention(self, number: int) -> GroupedQueryAttention:
        return replace(super().attention(number), scale=self.attention_multiplier)

    def layer(self, number: int) -> Layer:
        return replace(super().layer(number), residual_scale=self.residual_multiplier)

    def decoder_config(self) -> ModelConfig:
        return replace(
            super().decoder_config(),
            embedding_scale=self.embedding_multiplier,
            logit_scale=1 / self.logits_scaling,
        )


class GraniteMoe(Granite):
    naming = Granite.naming.plus(
        {
            "layers.#.block_sparse_moe.router.layer": "ffn_gate_inp",
            "layers.#.block_sparse_moe.input_linear": "ffn_gate_exps ffn_up_exps",
            "layers.#.block_sparse_moe.output_linear": "ffn_down_exps",
            "layers.#.block_sparse_moe.router": "ffn_gate_inp",
            "layers.#.block_sparse_moe.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
            "layers.#.block_sparse_moe.experts.down_proj": "ffn_down_exps",
        }
    )
    gguf_architecture = "granitemoe"

    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def ffn(self, number: int) -> Moe:
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        return self.moe(routing, self.intermediate_size)
