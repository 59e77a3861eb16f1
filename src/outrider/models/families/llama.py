"""Llama 2 and 3, and what the many families that descend from it have in common."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from outrider.api.errors import ModelError
from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.binding import Naming
from outrider.models.families.base import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from outrider.models.ffn.dense import Mlp
from outrider.models.ffn.moe import Moe
from outrider.models.layer import NormConfig, Sublayer
from outrider.models.rope import Context, RopeConfig, RopeScaling, Scale, Share
from outrider.models.specs import Routing
from outrider.weights.checkpoint import Checkpoint


class LlamaLike(Family):
    """A family with RMS norms, RoPE, grouped-query attention and gated MLPs."""

    naming = Naming(
        {
            "embed_tokens": "token_embd",
            "norm": "output_norm",
            "lm_head": "output",
            "layers.#.input_layernorm": "attn_norm",
            "layers.#.self_attn.q_proj": "attn_q",
            "layers.#.self_attn.k_proj": "attn_k",
            "layers.#.self_attn.v_proj": "attn_v",
            "layers.#.self_attn.q_norm": "attn_q_norm",
            "layers.#.self_attn.k_norm": "attn_k_norm",
            "layers.#.self_attn.o_proj": "attn_output",
            "layers.#.post_attention_layernorm": "ffn_norm",
            "layers.#.mlp.gate_proj": "ffn_gate",
            "layers.#.mlp.up_proj": "ffn_up",
            "layers.#.mlp.down_proj": "ffn_down",
            "layers.#.mlp.gate": "ffn_gate_inp",
            "layers.#.mlp.experts.#.gate_proj": "ffn_gate_exps",
            "layers.#.mlp.experts.#.up_proj": "ffn_up_exps",
            "layers.#.mlp.experts.#.down_proj": "ffn_down_exps",
            "layers.#.mlp.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps",
            "layers.#.mlp.experts.down_proj": "ffn_down_exps",
        },
        prefixes=("model.",),
    )
    # Whether llama.cpp's converter reorders the rows of the queries and keys for its own RoPE.
    gguf_interleaves: ClassVar[bool] = False

    intermediate_size: Size
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Context = 2048
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Scale = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None
    partial_rotary_factor: Share | None = None
    rotary_dim: Count | None = None  # Only GGUF files have this field and the next.
    rope_freqs: tuple[Scale, ...] = ()

    def norm(self) -> NormConfig:
        return NormConfig(self.rms_norm_eps)

    def attention(self, number: int) -> GroupedQueryAttention:
        return GroupedQueryAttention(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_size,
            rope=self.rope,
        )

    def ffn(self, number: int) -> Sublayer:
        return self.mlp()

    def mlp(self) -> Mlp:
        return Mlp(inner_size=self.intermediate_size, activation=ACTIVATIONS[self.hidden_act])

    def moe(self, routing: Routing, inner_size: int) -> Moe:
        return Moe(routing=routing, inner_size=inner_size, activation=ACTIVATIONS[self.hidden_act])

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @cached_property
    def rope(self) -> RopeConfig:
        scaling, newer = self._scaling(), self.rope_parameters or RopeScaling()
        share = scaling.partial_rotary_factor or newer.partial_rotary_factor
        share = share or self.partial_rotary_factor or 1
        return RopeConfig(
            size=self.rotary_dim or int(self.head_size * share),
            theta=scaling.rope_theta or newer.rope_theta or self.rope_theta,
            context=self.max_position_embeddings,
            scaling=scaling,
            divisors=self.rope_freqs,
        )

    def naming_in(self, checkpoint: Checkpoint) -> Naming:
        if checkpoint.is_gguf and self.gguf_interleaves:
            return replace(self.gguf_naming, interleaved_head_size=self.head_size)
        return super().naming_in(checkpoint)

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        if self.naming_in(checkpoint).interleaved_head_size not in (0, self.rope.size):
            raise ModelError(
                f"{checkpoint.name} rotates a part of each head, which is not supported"
            )
        return super().adapted(checkpoint)

    def _scaling(self) -> RopeScaling:
        return self.rope_scaling or self.rope_parameters or RopeScaling()


class Llama(LlamaLike):
    gguf_architecture = "llama"
    gguf_interleaves = True

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, number: int) -> GroupedQueryAttention:
        biased = self.attention_bias
        return replace(super().attention(number), qkv_bias=biased, output_bias=biased)

    def mlp(self) -> Mlp:
        return replace(super().mlp(), bias=self.mlp_bias)
