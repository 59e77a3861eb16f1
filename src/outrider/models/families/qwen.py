"""Qwen2 and 2.5, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from pydantic import Field

from outrider.models.config import ModelConfig, MoeConfig
from outrider.models.families.base import Count, CountOrZero, LayerTypes, Size, windowed_layers
from outrider.models.families.llama import LlamaLike
from outrider.models.ops import Routing
from outrider.models.rope import Context


class Qwen2(LlamaLike):
    gguf_architecture = "qwen2"

    max_position_embeddings: Context = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = Field(4096, ge=0)
    max_window_layers: CountOrZero = 28
    layer_types: LayerTypes | None = None

    def spec(self) -> ModelConfig:
        window = self.sliding_window if self.use_sliding_window else None
        layers = self._windowed_layers()
        return replace(super().spec(), qkv_bias=True, window=window, windowed_layers=layers)

    def _windowed_layers(self) -> tuple[int, ...]:
        later = range(self.max_window_layers, self.num_hidden_layers)
        return windowed_layers(self.layer_types, self.num_hidden_layers, otherwise=later)


class Qwen3(Qwen2):
    gguf_architecture = "qwen3"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def spec(self) -> ModelConfig:
        biased = self.attention_bias
        return replace(super().spec(), qk_norm=True, qkv_bias=biased, output_bias=biased)


class Qwen3Moe(Qwen3):
    gguf_architecture = "qwen3moe"

    head_dim: Count | None = None
    num_local_experts: Count = Field(128, alias="num_experts")
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] | None = None

    def spec(self) -> ModelConfig:
        routing = Routing(
            experts=self.num_local_experts,
            chosen=self.num_experts_per_tok,
            normalized=self.norm_topk_prob,
        )
        step, dense = self.decoder_sparse_step, self.mlp_only_layers or ()
        layers = tuple(i for i in range(step - 1, self.num_hidden_layers, step) if i not in dense)
        moe = MoeConfig(routing=routing, layers=layers, inner_size=self.moe_intermediate_size)
        return replace(super().spec(), moe=moe)

    def _windowed_layers(self) -> tuple[int, ...]:
        return tuple(range(self.num_hidden_layers))
