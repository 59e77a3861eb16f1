"""GLM-4.7-Flash, and GLM-5 to 5.3, which add an indexer."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from outrider.models.families.base import Count, CountOrZero, Size
from outrider.models.families.latent.base import HeadSize, LatentFamily
from outrider.models.families.latent.sparse import SparseLatentFamily
from outrider.models.rope import Context, Scale
from outrider.weights.checkpoint import Checkpoint

_CONTEXT_FROM_5_2_ON = 1048576


class Glm4MoeLite(LatentFamily):
    gguf_architecture = "deepseek2"

    max_position_embeddings: Context = 202752
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: HeadSize = 192
    v_head_dim: HeadSize = 256
    num_local_experts: Count = Field(64, alias="n_routed_experts")
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1536
    routed_scaling_factor: Scale = 1.8


class GlmMoeDsa(SparseLatentFamily):
    gguf_architecture = "glm-dsa"

    max_position_embeddings: Context = 202752
    q_lora_rank: Count = 2048
    qk_nope_head_dim: HeadSize = 192
    v_head_dim: HeadSize = 256
    indexer_rope_interleave: bool = True
    num_local_experts: Count = Field(256, alias="n_routed_experts")
    moe_intermediate_size: Size = 2048
    routed_scaling_factor: Scale = 2.5
    first_k_dense_replace: CountOrZero = 3

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        """Early files of GLM-5.2 do not say which layers share, so their context decides."""
        fields = super().gguf_fields(metadata, checkpoint)
        match metadata:
            case {"context_length": int(context)} if context >= _CONTEXT_FROM_5_2_ON:
                return fields | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
        return fields
