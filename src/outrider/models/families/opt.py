"""OPT, which GGUF cannot hold."""

from typing import Literal

from pydantic import Field

from outrider.models.binding import Naming
from outrider.models.families.base import ACTIVATIONS, ActivationName, Count, Family, Size
from outrider.models.rope import Context
from outrider.models.spec import Spec


class Opt(Family):
    naming = Naming(
        {
            "embed_tokens": "token_embd",
            "embed_positions": "position_embd",
            "project_in": "project_in",
            "project_out": "project_out",
            "final_layer_norm": "output_norm",
            "lm_head": "output",
            "layers.#.self_attn_layer_norm": "attn_norm",
            "layers.#.self_attn.q_proj": "attn_q",
            "layers.#.self_attn.k_proj": "attn_k",
            "layers.#.self_attn.v_proj": "attn_v",
            "layers.#.self_attn.out_proj": "attn_output",
            "layers.#.final_layer_norm": "ffn_norm",
            "layers.#.fc1": "ffn_up",
            "layers.#.fc2": "ffn_down",
        },
        prefixes=("model.", "decoder."),
        unused=("version",),
    )

    vocab_size: Size = 50272
    max_position_embeddings: Context = 2048
    hidden_size: Size = 768
    word_embed_proj_dim: Size | None = None
    ffn_dim: Size = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    activation_function: ActivationName = "relu"
    do_layer_norm_before: bool = True
    remove_final_layer_norm: bool = Field(False, alias="_remove_final_layer_norm")
    layer_norm_elementwise_affine: Literal[True] = True
    enable_bias: bool = True
    tie_word_embeddings: bool = True

    def spec(self) -> Spec:
        return Spec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            inner_size=self.ffn_dim,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_size=self.hidden_size // self.num_attention_heads,
            norm_epsilon=1e-5,
            tied=self.tie_word_embeddings,
            embedding_size=self.word_embed_proj_dim,
            first_position=2,
            layer_norm=True,
            norm_first=self.do_layer_norm_before,
            final_norm=self.do_layer_norm_before and not self.remove_final_layer_norm,
            qkv_bias=self.enable_bias,
            output_bias=self.enable_bias,
            mlp_bias=self.enable_bias,
            gated=False,
            activation=ACTIVATIONS[self.activation_function],
        )
