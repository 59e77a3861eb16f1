"""Mistral and Mixtral. GGUF files call both "llama"."""

from dataclasses import replace

from outrider.models.config import ModelConfig, with_experts
from outrider.models.families.base import Count, Epsilon, LayerTypes, Size, windowed_layers
from outrider.models.families.llama import Llama, LlamaLike
from outrider.models.rope import Context, Scale


class Mistral(LlamaLike):
    max_position_embeddings: Context = 131072
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None

    def spec(self) -> ModelConfig:
        count = self.num_hidden_layers
        layers = windowed_layers(self.layer_types, count, otherwise=range(count))
        return replace(super().spec(), window=self.sliding_window, windowed_layers=layers)


class Mixtral(Mistral):
    naming = Mistral.naming.plus(
        {
            "layers.#.block_sparse_moe.gate": "ffn_gate_inp",
            "layers.#.block_sparse_moe.experts.#.w1": "ffn_gate_exps",
            "layers.#.block_sparse_moe.experts.#.w3": "ffn_up_exps",
            "layers.#.block_sparse_moe.experts.#.w2": "ffn_down_exps",
        }
    )
    gguf_naming = Llama.gguf_naming.plus(  # files from before experts were stacked
        {f"blk.#.ffn_{name}.#": f"ffn_{name}_exps" for name in ("gate", "up", "down")}
    )

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Scale = 1e6
    sliding_window: Size | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def spec(self) -> ModelConfig:
        return with_experts(super().spec(), self.num_local_experts, self.num_experts_per_tok)
