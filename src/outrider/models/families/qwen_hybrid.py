"""Qwen3.5 and Qwen3-Next: most layers are recurrent, and the rest have gated attention."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import filterfalse
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from outrider.api.errors import ModelError
from outrider.models.attention.delta import GatedDeltaNet
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, CountOrZero, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer, Sublayer
from outrider.models.rope import Context, Share
from outrider.models.row_order import RowOrder, parts_apart
from outrider.models.specs import Routing
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import StoredTensor

# Every norm but the recurrent layers' own stores its gain less one.
_OFFSET_NORM = re.compile(r"(?<!linear_attn\.)norm(_[a-z]+)?\.weight$")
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
    gguf_architecture: ClassVar[str | None] = "qwen35"
    gguf_tiles_value_heads = True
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
        # Undoing the converter's order would cut quantized blocks.
        return fields | {"tiled_value_heads": cls.gguf_tiles_value_heads}

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        """Rearrange the tensors, and leave one of a wrong shape for `bind` to refuse."""
        ordered = super().adapted(replace(checkpoint, tensors=self._unfused(checkpoint))).tensors
        tensors = {name: self._adapted(checkpoint, each) for name, each in ordered.items()}
        return replace(checkpoint, tensors=tensors)

    def row_order(self, module: str) -> RowOrder | None:
        if module.endswith(("self_attn.q_proj", ".attn_q")):  # Each head's gate follows its query.
            return parts_apart(self.num_attention_heads, [self.head_size] * 2)
        return None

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

    def _unfused(self, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
        """Split attention's fused projections, which GGUF names as it does a recurrent layer's."""
        tensors, attention = dict(checkpoint.tensors), self.attention(0)
        queries = 2 * attention.heads * attention.head_size  # with their gates
        keys = attention.kv_heads * attention.head_size
        places = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
        shape = queries + 2 * keys, self.hidden_size
        layers = range(self.num_hidden_layers + self.mtp_layers)
        for layer in filterfalse(self._is_recurrent, layers):
            fused = tensors.get(f"blk.{layer}.attn_qkv.weight")
            if fused and fused.shape == shape and f"blk.{layer}.attn_q.weight" not in tensors:
                del tensors[fused.name]
                for letter, (first, rows) in places.items():
                    name = f"blk.{layer}.attn_{letter}.weight"
                    tensors[name] = replace(fused.part(first, (rows, self.hidden_size)), name=name)
        return tensors

    def _adapted(self, checkpoint: Checkpoint, tensor: StoredTensor) -> StoredTensor:
        name = tensor.name
        if name.endswith("conv1d.weight"):
            return self._flat_convolution(checkpoint.name, tensor)
        if len(tensor.shape) > 1:
            return tensor
        if name.endswith(".ffn_gate_inp_shexp.weight"):  # llama.cpp drops a dimension of one.
            return replace(tensor, shape=(1, *tensor.shape))
        if checkpoint.is_gguf:  # llama.cpp's converter has done what follows.
            return tensor
        if name.endswith(".A_log"):
            return tensor.mapped(lambda logs: -np.exp(logs))
        return tensor.mapped(lambda gains: gains + 1) if _OFFSET_NORM.search(name) else tensor

    def _flat_convolution(self, model: str, tensor: StoredTensor) -> StoredTensor:
        channels, length = self._delta_net().channels, self.linear_conv_kernel_dim
        shapes = (channels, length), (channels, 1, length)
        if tensor.shape not in shapes or tensor.type not in FLOAT_TYPES:
            raise ModelError(
                f"{model}: tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but the config calls for {channels} channels of {length} floats"
            )
        return replace(tensor, shape=(channels * length,))


class Qwen35Moe(Qwen35):
    gguf_architecture = "qwen35moe"

    num_key_value_heads: Count | None = 2
    intermediate_size: Size = Field(512, alias="moe_intermediate_size")  # no layer is dense
    shared_expert_intermediate_size: Size = 512
    num_local_experts: Count = Field(256, alias="num_experts")
    num_experts_per_tok: Count = 8

    def ffn(self, number: int) -> Sublayer:
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        moe = self.moe(routing, self.intermediate_size)
        return replace(moe, shared_size=self.shared_expert_intermediate_size, shared_gate=True)


class Qwen3Next(Qwen35Moe):
    """Its recurrent layers have two fused projections, whose rows are grouped by key head."""

    naming = Qwen35Moe.naming.plus(
        {
            "layers.#.linear_attn.in_proj_qkvz": "ssm_qkv ssm_gate",
            "layers.#.linear_attn.in_proj_ba": "ssm_beta ssm_alpha",
        }
    )
    gguf_architecture = "qwen3next"
    gguf_tiles_value_heads = False
    gguf_naming = Qwen35Moe.gguf_naming.plus(  # Only older files have the first.
        {"blk.#.ssm_in": "ssm_qkv ssm_gate", "blk.#.ssm_ba": "ssm_beta ssm_alpha"}
    )

    num_local_experts: Count = Field(512, alias="num_experts")
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    dense_size: Size = Field(5632, alias="intermediate_size")
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] | None = None

    def row_order(self, module: str) -> RowOrder | None:
        groups, keys = self.linear_num_key_heads, self.linear_key_head_dim
        heads = self.linear_num_value_heads // groups
        values = heads * self.linear_value_head_dim
        if module.endswith((".in_proj_qkvz", ".ssm_in")):
            return parts_apart(groups, [keys, keys, values, values])
        if module.endswith((".in_proj_ba", ".ssm_ba")):
            return parts_apart(groups, [heads, heads])
        return super().row_order(module)

    def ffn(self, number: int) -> Sublayer:
        if (number + 1) % self.decoder_sparse_step or number in (self.mlp_only_layers or ()):
            return replace(self.mlp(), inner_size=self.dense_size)
        return super().ffn(number)

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        return super().moe(replace(routing, normalized=self.norm_topk_prob), inner_size)
