"""Qwen3.5, dense and with experts: most layers are recurrent, and the rest have gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from outrider.models.attention.delta import GatedDeltaNet
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, CountOrZero, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.families.qwen_hybrid_tensors import TensorAdapter
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer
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
    """Qwen3.5's text model. For text, its three-axis RoPE is the ordinary one."""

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
    tiled_value_heads: bool = False  # Only GGUF files have this field and the next.
    num_nextn_predict_layers: CountOrZero = 0

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        fields = {field: metadata[key] for key, field in _GGUF_FIELDS.items() if key in metadata}
        match metadata:
            case {"ssm.inner_size": int(inner), "ssm.time_step_rank": int(heads)} if heads:
                fields["linear_value_head_dim"] = inner / heads  # a fraction is refused
        match metadata:
            case {"attention.recurrent_layers": [*flags], "block_count": int(blocks)}:
                mtp = metadata.get("nextn_predict_layers")
                own = flags[: blocks - mtp] if isinstance(mtp, int) else flags
                fields["layer_types"] = [f"{'linear' if on else 'full'}_attention" for on in own]
        # llama.cpp's converter reorders the value heads. Undoing that would cut quantized blocks.
        return fields | {"tiled_value_heads": True}

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        layers = range(self.num_hidden_layers + self.num_nextn_predict_layers)
        adapter = TensorAdapter(checkpoint, self.hidden_size, self.attention(0), self._delta_net())
        return adapter.adapted(attention_layers=[n for n in layers if not self._is_recurrent(n)])

    def attention(self, number: int) -> GroupedQueryAttention:
        return replace(super().attention(number), qk_norm=True, gated=True)

    def layer(self, number: int) -> Layer:
        layer, delta_net = super().layer(number), self._delta_net()
        return replace(layer, attention=delta_net) if self._is_recurrent(number) else layer

    @property
    def mtp_layers(self) -> int:
        return self.num_nextn_predict_layers

    def _is_recurrent(self, number: int) -> bool:
        count, types = self.num_hidden_layers, self.layer_types
        if number >= count:  # An MTP layer has attention.
            return False
        if types is None:
            return (number + 1) % self.full_attention_interval != 0
        if len(types) != count:
            raise ValueError(f"layer_types names {len(types)} layers, and there are {count}")
        return types[number] == "linear_attention"

    def _delta_net(self) -> GatedDeltaNet:
        return GatedDeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            conv_length=self.linear_conv_kernel_dim,
            tiled=self.tiled_value_heads,
        )


class Qwen35Moe(Qwen35):
    gguf_architecture = "qwen35moe"

    num_key_value_heads: Count | None = 2
    intermediate_size: Size = Field(512, alias="moe_intermediate_size")  # no layer is dense
    shared_expert_intermediate_size: Size = 512
    num_local_experts: Count = Field(256, alias="num_experts")
    num_experts_per_tok: Count = 8

    def ffn(self, number: int) -> Moe:
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        moe = self.moe(routing, self.intermediate_size)
        return replace(moe, shared_size=self.shared_expert_intermediate_size, shared_gate=True)
