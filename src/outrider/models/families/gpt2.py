"""GPT-2."""

from dataclasses import replace

from pydantic import Field

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.binding import Naming
from outrider.models.families.base import ActivationName, Count, Size
from outrider.models.families.classic import Classic
from outrider.models.rope import Context


class Gpt2(Classic):
    naming = Naming(
        {
            "wte": "token_embd",
            "wpe": "position_embd",
            "ln_f": "output_norm",
            "lm_head": "output",
            "h.#.ln_1": "attn_norm",
            "h.#.attn.c_attn": "attn_q attn_k attn_v",
            "h.#.attn.c_proj": "attn_output",
            "h.#.ln_2": "ffn_norm",
            "h.#.mlp.c_fc": "ffn_up",
            "h.#.mlp.c_proj": "ffn_down",
        },
        prefixes=("transformer.",),
        transposed=True,
    )
    gguf_architecture = "gpt2"

    vocab_size: Size = 50257
    max_position_embeddings: Context = Field(1024, alias="n_positions")
    hidden_size: Size = Field(768, alias="n_embd")
    intermediate_size: Size | None = Field(None, alias="n_inner")
    num_hidden_layers: Count = Field(12, alias="n_layer")
    num_attention_heads: Count = Field(12, alias="n_head")
    activation_function: ActivationName = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False

    def attention(self, number: int) -> GroupedQueryAttention:
        attention = super().attention(number)
        scale = attention.head_size**-0.5 if self.scale_attn_weights else 1.0
        depth = number + 1 if self.scale_attn_by_inverse_layer_idx else 1
        return replace(attention, scale=scale / depth)
