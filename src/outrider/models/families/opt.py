"""OPT, which GGUF cannot hold."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from outrider.models.binding import Naming
from outrider.models.config import ModelConfig
from outrider.models.families.base import ActivationName, Size
from outrider.models.families.classic import Classic
from outrider.models.layer import Layer, PostNormLayer


class Opt(Classic):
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

    intermediate_size: Size | None = Field(alias="ffn_dim")
    word_embed_proj_dim: Size | None = None
    activation_function: ActivationName = "relu"
    do_layer_norm_before: bool = True
    remove_final_layer_norm: bool = Field(False, alias="_remove_final_layer_norm")
    layer_norm_elementwise_affine: Literal[True] = True

    def layer(self, number: int) -> Layer:
        layer = super().layer(number)
        return layer if self.do_layer_norm_before else PostNormLayer(**vars(layer))

    def decoder_config(self) -> ModelConfig:
        has_final_norm = self.do_layer_norm_before and not self.remove_final_layer_norm
        return replace(
            super().decoder_config(),
            embedding_size=self.word_embed_proj_dim,
            first_position=2,
            final_norm=self.norm() if has_final_norm else None,
        )
