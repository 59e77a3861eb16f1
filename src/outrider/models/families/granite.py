"""Granite 3 and Granite MoE: Llama with four multipliers."""

from dataclasses import replace

from outrider.models.config import ModelConfig, with_experts
from outrider.models.families.base import Count
from outrider.models.families.llama import Llama
from outrider.models.rope import Scale


class Granite(Llama):
    gguf_architecture = "granite"

    attention_multiplier: Scale = 1.0
    embedding_multiplier: Scale = 1.0
    residual_multiplier: Scale = 1.0
    logits_scaling: Scale = 1.0

    def spec(self) -> ModelConfig:
        return replace(
            super().spec(),
            attention_scale=self.attention_multiplier,
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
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

    def spec(self) -> ModelConfig:
        return with_experts(super().spec(), self.num_local_experts, self.num_experts_per_tok)
