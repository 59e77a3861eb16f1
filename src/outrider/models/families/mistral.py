"""Mistral and Mixtral. GGUF files call both "llama"."""

from dataclasses import replace

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, Epsilon, LayerTypes, Size
from outrider.models.families.llama import LlamaLike
from outrider.models.ffn.moe import Moe
from outrider.models.ops import Routing
from outrider.models.rope import Context, Scale


class Mistral(LlamaLike):
    max_position_embeddings: Context = 131072
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None

    def attention(self, number: int) -> GroupedQueryAttention:
        slides = self._slides(number, self.layer_types, otherwise=True)
        return replace(super().attention(number), window=self.sliding_window if slides else None)


class Mixtral(Mistral):
    naming = Mistral.naming.plus(
        {
            "layers.#.block_sparse_moe.gate": "ffn_gate_inp",
            "layers.#.block_sparse_moe.experts.#.w1": "ffn_gate_exps",
            "layers.#.block_sparse_moe.experts.#.w3": "ffn_up_exps",
            "layers.#.block_sparse_moe.experts.#.w2": "ffn_down_exps",
        }
    )
    gguf_interleaves = True
    gguf_naming = Mistral.gguf_naming.plus(  # Older files have a tensor for each expert.
        {f"blk.#.ffn_{name}.#": f"ffn_{name}_exps" for name in ("gate", "up", "down")}
    )

    rms_norm_eps: Epsilon = 1e-5
    rope_theta: Scale = 1e6
    sliding_window: Size | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    def ffn(self, number: int) -> Moe:
        routing = Routing(experts=self.num_local_experts, chosen=self.num_experts_per_tok)
        return self.moe(routing, self.intermediate_size)
