"""GLM-4-MoE, from GLM-4.5 on."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, CountOrZero, Epsilon, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Sublayer
from outrider.models.rope import Context, Scale, Share
from outrider.models.specs import Routing


class Glm4Moe(LlamaLike):
    naming = LlamaLike.naming.plus(
        {
            "layers.#.mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
            "layers.#.mlp.shared_experts.gate_proj": "ffn_gate_shexp",
            "layers.#.mlp.shared_experts.up_proj": "ffn_up_shexp",
            "layers.#.mlp.shared_experts.down_proj": "ffn_down_shexp",
        }
    )
    gguf_architecture: ClassVar[str | None] = "glm4moe"
    gguf_naming = LlamaLike.gguf_naming.plus({"blk.#.post_attention_norm": "ffn_norm"})

    max_position_embeddings: Context = 131072
    rms_norm_eps: Epsilon = 1e-5
    partial_rotary_factor: Share | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    num_local_experts: Count = Field(128, alias="n_routed_experts")
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 1408
    n_shared_experts: CountOrZero = 1
    n_group: Count | None = 1
    topk_group: Count | None = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Scale = 1.0
    first_k_dense_replace: CountOrZero = 1
    num_nextn_predict_layers: CountOrZero = Field(1, alias="num_mtp_layers")

    def attention(self, number: int) -> GroupedQueryAttention:
        attention = super().attention(number)
        return replace(attention, qkv_bias=self.attention_bias, qk_norm=self.use_qk_norm)

    def is_dense(self, number: int) -> bool:
        return number < self.first_k_dense_replace

    def ffn(self, number: int) -> Sublayer:
        if self.is_dense(number):
            return self.mlp()
        return self.moe(self.routing(), self.moe_intermediate_size)

    def routing(self) -> Routing:
        return Routing(
            experts=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            scoring="sigmoid",
            normalized=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group or 1,
            chosen_groups=self.topk_group or 1,
        )

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        shared_size = self.n_shared_experts * inner_size
        return replace(super().moe(routing, inner_size), shared_size=shared_size, routing_bias=True)

    @property
    def mtp_layers(self) -> int:
        return self.num_nextn_predict_layers
