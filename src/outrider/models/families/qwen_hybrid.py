"""Qwen3.5, dense and with experts: most layers are recurrent, and the rest have gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from outrider.models.config import ModelConfig, MoeConfig, Recurrence
from outrider.models.families.base import Count, CountOrZero, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.families.qwen_hybrid_tensors import adapt_tensors
from outrider.models.ops import Routing
from outrider.models.rope import Context, Share
from outrider.weights.checkpoint import Checkpoint

_StateSide = Annotated[int, Field(gt=0, le=1024)]
_GGUF_FIELDS = {
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


class Qwen35(LlamaLike):
    """Its RoPE has three axes, which for text are all the position, so it is the ordinary one.

    `tiled_value_heads` and `num_nextn_predict_layers` come from GGUF files.
    """

    naming = replace(
        LlamaLike.naming.plus(
            {
                "layers.#.self_attn.q_proj": "attn_q attn_gate",
                "layers.#.linear_attn.in_proj_qkv": "ssm_qkv",
                "layers.#.linear_attn.in_proj_z": "ssm_gate",
                "layers.#.linear_attn.in_proj_a": "ssm_alpha",
                "layers.#.linear_attn.in_proj_b": "ssm_beta",
                "layers.#.linear_attn.conv1d": "ssm_conv1d",
                "layers.#.linear_attn.A_log": "ssm_a.weight",
                "layers.#.linear_attn.dt_bias": "ssm_dt.bias",
                "layers.#.linear_attn.norm": "ssm_norm",
                "layers.#.linear_attn.out_proj": "ssm_out",
                "layers.#.mlp.shared_expert.gate_proj": "ffn_gate_shexp",
                "layers.#.mlp.shared_expert.up_proj": "ffn_up_shexp",
                "layers.#.mlp.shared_expert.down_proj": "ffn_down_shexp",
                "layers.#.mlp.shared_expert_gate": "ffn_gate_inp_shexp",
            }
        ),
        prefixes=("model.", "language_model."),
        other_parts=("visual.", "mtp."),
    )
    gguf_architecture = "qwen35"
    gguf_naming = LlamaLike.gguf_naming.plus(
        {
            "blk.#.attn_q": "attn_q attn_gate",
            "blk.#.attn_qkv": "ssm_qkv",
            "blk.#.attn_gate": "ssm_gate",
            "blk.#.attn_qkv_gate": "ssm_qkv ssm_gate",
            "blk.#.ssm_beta_alpha": "ssm_beta ssm_alpha",
            "blk.#.post_attention_norm": "ffn_norm",
        }
    )

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Context = 32768
    partial_rotary_factor: Share | None = 0.25
    hidden_act: Literal["silu", "swish"] = "silu"
    output_gate_type: Literal["silu", "swish"] | None = None
    attention_bias: Literal[False] = False
    attn_output_gate: Literal[True] = True
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: int = Field(4, gt=0, le=16)
    linear_key_head_dim: _StateSide = 128
    linear_value_head_dim: _StateSide = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    tiled_value_heads: bool = False
    num_nextn_predict_layers: CountOrZero = 0

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        fields = {field: metadata[key] for key, field in _GGUF_FIELDS.items() if key in metadata}
        match metadata:
            case {"ssm.inner_size": int(inner), "ssm.time_step_rank": int(heads)} if heads:
                fields["linear_value_head_dim"] = inner / heads  # a fraction is refused
        match metadata:
            case {"attention.recurrent_layers": [*flags], "block_count": int(blocks)}:
                spare = metadata.get("nextn_predict_layers")
                own = flags[: blocks - spare] if isinstance(spare, int) else flags
                fields["layer_types"] = [f"{'linear' if on else 'full'}_attention" for on in own]
        # llama.cpp's converter reorders them. To undo that would cut through quantized blocks.
        return fields | {"tiled_value_heads": True}

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        return adapt_tensors(checkpoint, self.spec(), self._recurrence())

    def spec(self) -> ModelConfig:
        return replace(
            super().spec(),
            qk_norm=True,
            attention_gate=True,
            recurrence=self._recurrence(),
            spare_layers=self.num_nextn_predict_layers,
        )

    def _recurrence(self) -> Recurrence:
        count, types = self.num_hidden_layers, self.layer_types
        if types is None:
            layers = tuple(n for n in range(count) if (n + 1) % self.full_attention_interval)
        elif len(types) == count:
            layers = tuple(n for n in range(count) if types[n] == "linear_attention")
        else:
            raise ValueError(f"layer_types names {len(types)} layers, and there are {count}")
        return Recurrence(
            layers=layers,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            length=self.linear_conv_kernel_dim,
            tiled=self.tiled_value_heads,
        )


class Qwen35Moe(Qwen35):
    gguf_architecture = "qwen35moe"

    num_key_value_heads: Count | None = 2
    intermediate_size: Size = Field(512, alias="moe_intermediate_size")  # no layer is dense
    shared_expert_intermediate_size: Size = 512
    num_local_experts: Count = Field(256, alias="num_experts")
    num_experts_per_tok: Count = 8

    def spec(self) -> ModelConfig:
        moe = MoeConfig(
            routing=Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok),
            layers=range(self.num_hidden_layers),
            inner_size=self.intermediate_size,
            shared_size=self.shared_expert_intermediate_size,
            shared_gate=True,
        )
        return replace(super().spec(), moe=moe)
