"""GLM-5.3-Flash: KDA and sparse MLA layers, GLM-4-MoE's experts, and four residual streams."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, AliasPath, Field

from outrider.models.attention.indexer import PooledIndexer
from outrider.models.attention.kda import KimiDeltaAttention
from outrider.models.attention.mla import MultiHeadLatentAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import Count, CountOrZero, Size
from outrider.models.families.glm import Glm4Moe
from outrider.models.ffn.dense import Mlp
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer
from outrider.models.ops import Routing
from outrider.models.rearranging import StoredModule, flattened
from outrider.models.rope import Context, Scale
from outrider.models.streams import HyperConnectedLayer
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import computed

_LayerType = Literal[
    "linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"
]
_HeadSize = Annotated[int, Field(gt=0, le=1024)]
_ATTENTION_MODULES = {
    "b_proj": "ssm_beta",
    "f_a_proj": "ssm_f_a",
    "f_b_proj": "ssm_f_b",
    "g_a_proj": "ssm_g_a",
    "g_b_proj": "ssm_g_b",
    "A_log": "ssm_a.weight",
    "dt_bias": "ssm_dt.bias",
    "o_norm": "ssm_norm",
    "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm",
    "q_b_proj": "attn_q_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
    "indexer.wq_b": "indexer_q_b",
    "indexer.wk": "indexer_k",
    "indexer.k_norm": "indexer_k_norm",
    "indexer.weights_proj": "indexer_proj",
    "indexer.index_kpool_compress_gate": "indexer_gate.weight",
    "indexer.index_kpool_compress_ape": "indexer_ape.weight",
    # No checkpoint has these. `adapted` makes them.
    "qkv_proj": "ssm_qkv",
    "qkv_conv1d": "ssm_conv1d",
    "k_b_proj.#": "attn_k_b",
    "v_b_proj.#": "attn_v_b",
}
_STREAM_MODULES = [
    *(f"hc_{block}_{part}" for block in ("attn", "ffn") for part in ("fn", "base", "scale")),
    "hc_norm",  # It has no stored weight, and `adapted` gives it ones.
]


def _kda_field(default: float, published: str, own: str, **limits: Any) -> Any:
    """Declare a field that published configs nest, and that transformers saves by another name."""
    names = AliasChoices(AliasPath("linear_attn_config", published), own)
    return Field(default, validation_alias=names, **limits)


class Glm5Next(Glm4Moe):
    naming = replace(
        Glm4Moe.naming.plus(
            {f"layers.#.self_attn.{module}": own for module, own in _ATTENTION_MODULES.items()}
            | {f"layers.#.{module}": f"{module}.weight" for module in _STREAM_MODULES}
        ),
        prefixes=("model.", "language_model."),
        other_parts=("visual.",),
    )
    gguf_architecture = None
    drafts_with_mtp = False

    max_position_embeddings: Context = 1048576
    head_dim: int | None = None  # It is the size of the RoPE part, which is zero.
    hidden_act: Literal["silu", "swish"] = "silu"
    swiglu_limit: Scale = 10.0
    num_local_experts: Count = Field(288, alias="n_routed_experts")
    moe_intermediate_size: Size = 2048
    routed_scaling_factor: Scale = 2.5
    first_k_dense_replace: CountOrZero = 3
    layer_types: list[_LayerType] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    linear_num_heads: Count = _kda_field(64, "num_heads", "linear_num_heads")
    linear_head_dim: _HeadSize = _kda_field(128, "head_dim", "linear_head_dim")
    conv_length: int = _kda_field(
        4, "short_conv_kernel_size", "linear_conv_kernel_dim", gt=0, le=16
    )
    lower_bound: float = _kda_field(-5.0, "gate_lower_bound", "linear_lower_bound", ge=-80, lt=0)

    attention_bias: Literal[False] = False
    q_lora_rank: Count = 1536
    kv_lora_rank: _HeadSize = 512
    qk_nope_head_dim: _HeadSize = 256
    qk_rope_head_dim: Literal[0] = 0
    v_head_dim: _HeadSize = 256

    index_n_heads: Count = 32
    index_head_dim: _HeadSize = 128
    index_topk: int = Field(2048, gt=0, le=65536)
    index_kpool: Literal[1, 2, 4, 8, 16] = 16  # A pool may not cross a page.
    index_kpool_always_select_tail: Literal[True] = True
    indexer_types: list[Literal["full"]] | None = None  # If given, it overrides the next two.
    index_topk_freq: CountOrZero | None = 1
    index_topk_pattern: str | list[str] | None = None

    hc_mult: int = Field(4, ge=2, le=8)
    hc_eps: float = Field(1e-6, gt=0, le=1)
    hc_sinkhorn_iters: int = Field(20, gt=0, le=100)

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    def decoder_config(self) -> ModelConfig:
        for name in "layer_types", "mlp_layer_types":
            if (types := getattr(self, name)) is not None and len(types) < self.num_hidden_layers:
                raise ValueError(f"{name} must have an entry for each layer")
        if not self.indexer_types and (self.index_topk_pattern or (self.index_topk_freq or 1) > 1):
            raise ValueError("layers that share an indexer are not supported")
        return replace(super().decoder_config(), streams=self.hc_mult)

    def layer(self, number: int) -> Layer:
        return HyperConnectedLayer(
            number=number,
            hidden_size=self.hidden_size,
            max_positions=self.max_positions,
            norm=self.norm(),
            attention=self._kda() if self._is_recurrent(number) else self._mla(),
            ffn=self.ffn(number),
            streams=self.hc_mult,
            sinkhorn_iterations=self.hc_sinkhorn_iters,
            sinkhorn_epsilon=self.hc_eps,
        )

    def is_dense(self, number: int) -> bool:
        types = self.mlp_layer_types
        return types[number] == "dense" if types else super().is_dense(number)

    def mlp(self) -> Mlp:
        return replace(super().mlp(), limit=self.swiglu_limit)

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        return replace(super().moe(routing, inner_size), limit=self.swiglu_limit)

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        """Join KDA's projections and filters, and cut MLA's `kv_b_proj` into the heads' blocks."""
        tensors, width = dict(checkpoint.tensors), self.hc_mult * self.hidden_size
        stem = next((n.partition("layers.")[0] for n in tensors if ".hc_attn_fn" in n), "")
        for number in range(self.num_hidden_layers):
            adapt = self._adapt_kda if self._is_recurrent(number) else self._adapt_mla
            adapt(StoredModule(checkpoint.name, f"{stem}layers.{number}.self_attn.", tensors))
            name = f"{stem}layers.{number}.hc_norm"
            tensors[name] = computed(name, (width,), lambda: np.ones(1, np.float32))
        return replace(checkpoint, tensors=tensors)

    def _is_recurrent(self, number: int) -> bool:
        types = self.layer_types
        return types[number] == "linear_attention" if types else number % 4 != 3

    def _kda(self) -> KimiDeltaAttention:
        return KimiDeltaAttention(
            heads=self.linear_num_heads,
            head_size=self.linear_head_dim,
            conv_length=self.conv_length,
            lower_bound=self.lower_bound,
        )

    def _mla(self) -> MultiHeadLatentAttention:
        return MultiHeadLatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_size=self.kv_lora_rank,
            key_size=self.qk_nope_head_dim,
            value_size=self.v_head_dim,
            indexer=PooledIndexer(
                heads=self.index_n_heads,
                head_size=self.index_head_dim,
                pool_size=self.index_kpool,
                top_k=self.index_topk,
            ),
        )

    def _adapt_kda(self, module: StoredModule) -> None:
        inner = self.linear_num_heads * self.linear_head_dim
        module.put("qkv_proj.weight", module.take_qkv("proj", inner, self.hidden_size))
        module.put(
            "qkv_conv1d.weight", flattened(module.take_qkv("conv1d", inner, 1, self.conv_length))
        )
        logs = module.take("A_log", self.linear_num_heads)
        module.put("A_log", logs.mapped(lambda x: -np.exp(x)))

    def _adapt_mla(self, module: StoredModule) -> None:
        heads, latent = self.num_attention_heads, self.kv_lora_rank
        key_size, value_size = self.qk_nope_head_dim, self.v_head_dim
        both = module.take("kv_b_proj.weight", heads * (key_size + value_size), latent)
        for head in range(heads):
            first = head * (key_size + value_size)
            keys = both.part(first, (key_size, latent))
            # A quantized block runs along a row, so only floats can be transposed.
            keys = keys if keys.type in FLOAT_TYPES else keys.mapped(np.asarray)
            module.put(f"k_b_proj.{head}.weight", keys.transposed())
            module.put(f"v_b_proj.{head}.weight", both.part(first + key_size, (value_size, latent)))
        name = "indexer.index_kpool_compress_ape"
        module.put(name, flattened(module.take(name, self.index_kpool, self.index_head_dim)))
