"""DeepSeek-V2, V3 and V3.2. R1 and the text model of Kimi K2 have the architecture of V3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from outrider.models.families.base import Count, CountOrZero, Epsilon, Size
from outrider.models.families.latent.base import LatentFamily
from outrider.models.families.latent.sparse import SparseLatentFamily
from outrider.models.ffn.moe import Moe
from outrider.models.rope import Context, Scale
from outrider.models.specs import Routing
from outrider.weights.checkpoint import Checkpoint


class DeepseekV3(LatentFamily):
    gguf_architecture = "deepseek2"

    max_position_embeddings: Context = 4096
    rms_norm_eps: Epsilon = 1e-6
    num_local_experts: Count = Field(256, alias="n_routed_experts")
    moe_intermediate_size: Size = 2048
    n_group: Count | None = 8
    topk_group: Count | None = 4
    routed_scaling_factor: Scale = 2.5
    first_k_dense_replace: CountOrZero = 3

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        """V2 has this GGUF architecture too, and only its router tells it apart."""
        fields = super().gguf_fields(metadata, checkpoint)
        if cls is DeepseekV3 and fields["scoring_func"] == "softmax":
            return fields | {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy"}
        return fields


class DeepseekV32(SparseLatentFamily, DeepseekV3):
    gguf_architecture = "deepseek32"

    max_position_embeddings: Context = 163840
    index_n_heads: Count = 64


class DeepseekV2(LatentFamily):
    gguf_architecture = "deepseek2"

    max_position_embeddings: Context = 2048
    rms_norm_eps: Epsilon = 1e-6
    num_local_experts: Count = Field(64, alias="n_routed_experts")
    num_experts_per_tok: Count = 6
    n_shared_experts: CountOrZero = 2
    first_k_dense_replace: CountOrZero = 0
    num_nextn_predict_layers: CountOrZero = 0
    scoring_func: str = Field("softmax", pattern="^softmax$")
    topk_method: str = Field("greedy", pattern="^(group_limited_)?greedy$")
    # No published V2 sets this, and transformers, DeepSeek and llama.cpp each read it otherwise.
    norm_topk_prob: Literal[False] = False

    def routing(self) -> Routing:
        routing = replace(super().routing(), scoring="softmax", group_ranks=1)
        has_groups = self.topk_method == "group_limited_greedy"
        return routing if has_groups else replace(routing, groups=1, chosen_groups=1)

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        return replace(super().moe(routing, inner_size), routing_bias=False)
