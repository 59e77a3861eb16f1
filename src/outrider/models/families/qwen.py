"""Qwen2 and 2.5, Qwen3, Qwen3-MoE, and the text models of Qwen3-VL."""

from dataclasses import replace

from pydantic import Field

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, CountOrZero, LayerTypes, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.ffn.moe import Moe
from outrider.models.layer import Sublayer
from outrider.models.rope import Context, Scale
from outrider.models.specs import Routing
from outrider.weights.checkpoint import Checkpoint

_VL_NAMING = replace(
    LlamaLike.naming, prefixes=("model.", "language_model."), other_parts=("visual.",)
)


class Qwen2(LlamaLike):
    gguf_architecture = "qwen2"

    max_position_embeddings: Context = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = Field(4096, ge=0)
    max_window_layers: CountOrZero = 28
    layer_types: LayerTypes | None = None

    def attention(self, number: int) -> GroupedQueryAttention:
        slides = self._has_window(number) and self.use_sliding_window
        window = self.sliding_window if slides else None
        return replace(super().attention(number), qkv_bias=True, window=window)

    def _has_window(self, number: int) -> bool:
        return self._slides(number, self.layer_types, otherwise=number >= self.max_window_layers)


class Qwen3(Qwen2):
    gguf_architecture = "qwen3"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention(self, number: int) -> GroupedQueryAttention:
        biased = self.attention_bias
        return replace(super().attention(number), qk_norm=True, qkv_bias=biased, output_bias=biased)


class Qwen3Moe(Qwen3):
    gguf_architecture = "qwen3moe"

    head_dim: Count | None = None
    num_local_experts: Count = Field(128, alias="num_experts")
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] | None = None

    def ffn(self, number: int) -> Sublayer:
        if (number + 1) % self.decoder_sparse_step or number in (self.mlp_only_layers or ()):
            return self.mlp()
        routing = Routing(
            experts=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            normalized=self.norm_topk_prob,
        )
        return self.moe(routing, self.moe_intermediate_size)

    def _has_window(self, number: int) -> bool:
        return True


class Qwen3Vl(Qwen3):
    """For text, its three-axis RoPE is the ordinary one."""

    naming = _VL_NAMING
    gguf_architecture = "qwen3vl"

    max_position_embeddings: Context = 128000
    rope_theta: Scale = 500000.0


class Qwen3VlMoe(Qwen3Moe):
    naming = _VL_NAMING
    gguf_architecture = "qwen3vlmoe"

    max_position_embeddings: Context = 128000
    rope_theta: Scale = 500000.0
    num_experts_per_tok: Count = 4

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        return super().moe(replace(routing, normalized=True), inner_size)

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        """Transpose the stacks of experts, unless their shape fits, as transformers does."""
        hidden, inner = self.hidden_size, self.moe_intermediate_size
        shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        tensors = dict(checkpoint.tensors)
        for name, tensor in tensors.items():
            shape = shapes.get(name.rpartition(".mlp.experts.")[2])
            if shape and tensor.shape[1:] == shape[::-1] != shape:
                tensors[name] = tensor.transposed()
        return replace(checkpoint, tensors=tensors)
