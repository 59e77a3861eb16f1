"""GLM-5.3-Flash: KDA and sparse MLA layers, GLM-4-MoE's experts, and four residual streams."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, AliasPath, Field

from outrider.api.errors import ModelError
from outrider.models.attention.indexer import LightningIndexer
from outrider.models.attention.kda import KimiDeltaAttention
from outrider.models.attention.mla import MultiHeadLatentAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import Count, CountOrZero, Size
from outrider.models.families.latent.base import HeadSize, LatentFamily
from outrider.models.families.latent.sparse import SparseLatentFamily
from outrider.models.families.latent.tensors import modules_in
from outrider.models.ffn.dense import Mlp
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer, Sublayer
from outrider.models.rearranging import StoredModule, flattened
from outrider.models.rope import Context, Scale
from outrider.models.specs import Routing
from outrider.models.streams import HyperConnectedLayer
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import computed

_LayerType = Literal[
    "linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"
]
_KDA_MODULES = {
    "b_proj": "ssm_beta",
    "f_a_proj": "ssm_f_a",
    "f_b_proj": "ssm_f_b",
    "g_a_proj": "ssm_g_a",
    "g_b_proj": "ssm_g_b",
    "A_log": "ssm_a.weight",
    "dt_bias": "ssm_dt.bias",
    "o_norm": "ssm_norm",
    # No checkpoint has these. `adapt_layer` makes them.
    **{module: module for module in ("ssm_qkv", "ssm_conv1d", "hc_norm")},
}
_STREAM_MODULES = [
    f"hc_{block}_{part}" for block in ("attn", "ffn") for part in ("fn", "base", "scale")
]
_GGUF_FIELDS = {
    "attention.head_count": "linear_num_heads",
    "kda.head_dim": "linear_head_dim",
    "ssm.conv_kernel": "conv_length",
    "kda.gate_lower_bound": "lower_bound",
    "attention.indexer.kpool": "index_kpool",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.epsilon": "hc_eps",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
}


def _kda_field(default: float, published: str, own: str, **limits: Any) -> Any:
    """Declare a field that published configs nest, and that transformers saves by another name."""
    names = AliasChoices(AliasPath("linear_attn_config", published), own)
    return Field(default, validation_alias=names, **limits)


class Glm5Next(SparseLatentFamily):
    naming = LatentFamily.naming.plus(
        modules_in(is_gguf=False, rotates=False)
        | {f"layers.#.self_attn.{module}": own for module, own in _KDA_MODULES.items()}
        | {f"layers.#.{module}": f"{module}.weight" for module in _STREAM_MODULES}
    )
    gguf_architecture = "glm5-next"
    gguf_naming = LatentFamily.gguf_naming.plus(
        modules_in(is_gguf=True, rotates=False) | {"blk.#.attn_qkv": "ssm_qkv"}
    )

    max_position_embeddings: Context = 1048576
    hidden_act: Literal["silu", "swish"] = "silu"
    swiglu_limit: Scale = 10.0
    num_local_experts: Count = Field(288, alias="n_routed_experts")
    moe_intermediate_size: Size = 2048
    routed_scaling_factor: Scale = 2.5
    first_k_dense_replace: CountOrZero = 3
    layer_types: list[_LayerType] | None = None

    linear_num_heads: Count = _kda_field(64, "num_heads", "linear_num_heads")
    linear_head_dim: HeadSize = _kda_field(128, "head_dim", "linear_head_dim")
    conv_length: int = _kda_field(
        4, "short_conv_kernel_size", "linear_conv_kernel_dim", gt=0, le=16
    )
    lower_bound: float = _kda_field(-5.0, "gate_lower_bound", "linear_lower_bound", ge=-80, lt=0)
    # Only GGUF files have this field: the layers whose queries, keys and values differ in type.
    unfused_layers: frozenset[int] = frozenset()

    qk_nope_head_dim: HeadSize = 256
    qk_rope_head_dim: Literal[0] = 0
    v_head_dim: HeadSize = 256
    index_kpool: Literal[1, 2, 4, 8, 16] = 16  # A pool may not cross a page.
    index_kpool_always_select_tail: Literal[True] = True

    hc_mult: int = Field(4, ge=2, le=8)
    hc_eps: float = Field(1e-6, gt=0, le=1)
    hc_sinkhorn_iters: int = Field(20, gt=0, le=100)

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        fields = super().gguf_fields(metadata, checkpoint)
        fields |= {field: metadata.get(key) for key, field in _GGUF_FIELDS.items()}
        kv_heads = metadata.get("attention.head_count_kv")
        kinds = [bool(count) for count in kv_heads] if isinstance(kv_heads, list) else []
        return fields | {
            "layer_types": ["indexed_attention" if on else "linear_attention" for on in kinds],
            "unfused_layers": {n for n in range(len(kinds)) if _has_mixed_types(checkpoint, n)},
            "swiglu_limit": _gguf_limit(metadata, checkpoint.name),
            "index_kpool_always_select_tail": metadata.get(
                "attention.indexer.kpool_select_tail", True
            ),
        }

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    def decoder_config(self) -> ModelConfig:
        return replace(super().decoder_config(), streams=self.hc_mult)

    def layer(self, number: int) -> Layer:
        if number >= self.num_hidden_layers:  # An MTP layer has a plain residual.
            return super().layer(number)
        return HyperConnectedLayer(
            **vars(super().layer(number)),
            streams=self.hc_mult,
            sinkhorn_iterations=self.hc_sinkhorn_iters,
            sinkhorn_epsilon=self.hc_eps,
        )

    def mixer(self, number: int) -> Sublayer:
        if not self._is_recurrent(number):
            return self.mla(number)
        return KimiDeltaAttention(
            heads=self.linear_num_heads,
            head_size=self.linear_head_dim,
            conv_length=self.conv_length,
            lower_bound=self.lower_bound,
            fused=number not in self.unfused_layers,
        )

    def mla(self, number: int) -> MultiHeadLatentAttention:
        return replace(super().mla(number), norm=self.norm())

    def indexer(self) -> LightningIndexer:
        return replace(super().indexer(), pool_size=self.index_kpool)

    def follows_a_selection(self, number: int) -> bool:
        return number > 0 and not self._is_recurrent(number - 1)  # as transformers requires

    def mlp(self) -> Mlp:
        return replace(super().mlp(), limit=self.swiglu_limit)

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        return replace(super().moe(routing, inner_size), limit=self.swiglu_limit)

    def adapt_layer(self, number: int, module: StoredModule) -> None:
        if not self._is_recurrent(number):
            super().adapt_layer(number, module)
        elif module.prefix.startswith("blk."):
            self._adapt_gguf_kda(number, module)
        else:
            self._adapt_kda(module)
        if number < self.num_hidden_layers:  # The streams' norm has no stored weight.
            shape = (self.hc_mult * self.hidden_size,)
            module.put("hc_norm.weight", computed("", shape, lambda: np.ones(1, np.float32)))

    def _is_recurrent(self, number: int) -> bool:
        if number >= self.num_hidden_layers:
            return False
        types = self.layer_types
        return types[number] == "linear_attention" if types else number % 4 != 3

    def _adapt_kda(self, module: StoredModule) -> None:
        """Join the projections and the filters of the queries, keys and values."""
        inner = self.linear_num_heads * self.linear_head_dim
        matrices, filters = ([f"{x}_{kind}.weight" for x in "qkv"] for kind in ("proj", "conv1d"))
        module.put("ssm_qkv.weight", module.take_joined(matrices, inner, self.hidden_size))
        joined = module.take_joined(filters, inner, 1, self.conv_length)
        module.put("ssm_conv1d.weight", flattened(joined))
        logs = module.take("A_log", self.linear_num_heads)
        module.put("A_log", logs.mapped(lambda x: -np.exp(x)))

    def _adapt_gguf_kda(self, number: int, module: StoredModule) -> None:
        inner = self.linear_num_heads * self.linear_head_dim
        if number not in self.unfused_layers and not module.has("attn_qkv.weight"):
            matrices = [f"attn_{x}.weight" for x in "qkv"]
            module.put("ssm_qkv.weight", module.take_joined(matrices, inner, self.hidden_size))
        filters, shape = [f"ssm_conv1d_{x}.weight" for x in "qkv"], [inner, 1, self.conv_length]
        first = module.tensors.get(module.stored_name(filters[0]))
        if first and len(first.shape) == 4:  # llama-quantize drops this dimension of one.
            shape.insert(0, 1)
        module.put("ssm_conv1d.weight", flattened(module.take_joined(filters, *shape)))


def _has_mixed_types(checkpoint: Checkpoint, layer: int) -> bool:
    parts = (checkpoint.tensors.get(f"blk.{layer}.attn_{letter}.weight") for letter in "qkv")
    return len({part.type for part in parts if part}) > 1


def _gguf_limit(metadata: Mapping[str, Any], name: str) -> object:
    """Return SwiGLU's limit, which a file repeats for each layer and each kind of expert."""
    routed = metadata.get("swiglu_clamp_exp")
    stated = routed, metadata.get("swiglu_clamp_shexp", routed)
    limits = [limit for each in stated for limit in (each if isinstance(each, list) else [each])]
    if not limits or any(limit != limits[0] for limit in limits):
        raise ModelError(f"{name} needs one swiglu_clamp for all its layers and experts")
    return limits[0]
