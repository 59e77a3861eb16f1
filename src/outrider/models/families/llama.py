"""Llama 2 and 3, and what the many families that descend from it have in common."""

from dataclasses import replace

from outrider.models.binding import Naming
from outrider.models.config import ModelConfig
from outrider.models.families.base import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from outrider.models.rope import Context, RopeConfig, RopeScaling, Scale, Share


class LlamaLike(Family):
    """`rotary_dim` and `rope_freqs` come from GGUF files."""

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

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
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
    rotary_dim: Count | None = None
    rope_freqs: tuple[Scale, ...] = ()

    def spec(self) -> ModelConfig:
        head_size = self.head_dim or self.hidden_size // self.num_attention_heads
        scaling, newer = self._scaling(), self.rope_parameters or RopeScaling()
        share = scaling.partial_rotary_factor or newer.partial_rotary_factor
        rope = RopeConfig(
            size=self.rotary_dim or int(head_size * (share or self.partial_rotary_factor or 1)),
            theta=scaling.rope_theta or newer.rope_theta or self.rope_theta,
            context=self.max_position_embeddings,
            scaling=scaling,
            divisors=self.rope_freqs,
        )
        return ModelConfig(
            vocab_size=self.vocab_size,
            max_positions=rope.max_positions,
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            inner_size=self.intermediate_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=head_size,
            norm_epsilon=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            rope=rope,
            activation=ACTIVATIONS[self.hidden_act],
        )

    def _scaling(self) -> RopeScaling:
        return self.rope_scaling or self.rope_parameters or RopeScaling()


class Llama(LlamaLike):
    gguf_architecture = "llama"
    gguf_naming = replace(Family.gguf_naming, interleaved=True)

    attention_bias: bool = False
    mlp_bias: bool = False

    def spec(self) -> ModelConfig:
        biased = self.attention_bias
        return replace(super().spec(), qkv_bias=biased, output_bias=biased, mlp_bias=self.mlp_bias)
