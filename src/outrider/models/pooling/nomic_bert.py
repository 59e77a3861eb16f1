"""Nomic BERT, the family of nomic-embed-text: BERT with RoPE, SwiGLU and no biases."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.families.base import Count, Epsilon, Size
from outrider.models.ffn.dense import Mlp
from outrider.models.layer import NormConfig
from outrider.models.pooling.encoder import Encoder
from outrider.models.rope import Context, RopeConfig, RopeScaling, Scale

NOMIC_BERT = ("nomic_bert", "nomic-bert")
NOMIC_MODULES = {
    "emb_ln": "token_embd_norm",
    "encoder.layers.#.attn.Wqkv": "attn_q attn_k attn_v",
    "encoder.layers.#.attn.out_proj": "attn_output",
    "encoder.layers.#.norm1": "attn_output_norm",
    "encoder.layers.#.mlp.fc11": "ffn_up",
    "encoder.layers.#.mlp.fc12": "ffn_gate",
    "encoder.layers.#.mlp.fc2": "ffn_down",
    "encoder.layers.#.norm2": "layer_output_norm",
}
_USUAL_POSITIONS = 2048


def _named(*names: str | AliasPath) -> Any:
    return Field(validation_alias=AliasChoices(*names))


def _in_rope(key: str) -> list[AliasPath]:
    return [AliasPath("rope_parameters", key), AliasPath("rope_scaling", key)]


class NomicBert(BaseModel):
    """The fields under Nomic's names, or else under those of transformers or of GGUF."""

    model_config = ConfigDict(allow_inf_nan=False)

    # Any other value of these asks for something that is not applied here.
    moe_every_n_layers: Literal[0] | None = None
    activation: Annotated[
        Literal["swiglu", "silu"], _named("activation_function", "hidden_act")
    ] = "silu"
    causal: Annotated[Literal[False], _named("causal", "attention.causal")] = False
    prenorm: Literal[False] = False
    parallel_block: Literal[False] = False
    use_rms_norm: Literal[False] = False
    rotary_emb_interleaved: Literal[False] = False
    rotary_emb_scale_base: None = None
    rotary_emb_fraction: Annotated[
        Literal[1], _named("rotary_emb_fraction", *_in_rope("partial_rotary_factor"))
    ] = 1
    # Dynamic scaling, as also in `rotary_scaling_factor`, begins only past the trained length.
    rope_type: Annotated[
        Literal["default", "dynamic"], _named(*_in_rope("rope_type"), *_in_rope("type"))
    ] = "default"
    gguf_scaling: Annotated[Literal[0, 1], _named("rope.scaling.factor", "rope.scale_linear")] = 1

    vocab_size: Size
    hidden_size: Annotated[Size, _named("n_embd", "hidden_size")]
    inner_size: Annotated[Size, _named("n_inner", "intermediate_size")]
    layers: Annotated[Count, _named("n_layer", "num_hidden_layers")]
    heads: Annotated[Count, _named("n_head", "num_attention_heads")]
    type_vocab_size: Count = 2
    epsilon: Annotated[Epsilon, _named("layer_norm_epsilon", "layer_norm_eps")] = 1e-12
    theta: Annotated[
        Scale, _named("rotary_emb_base", *_in_rope("rope_theta"), "rope_theta", "rope.freq_base")
    ]
    rotary_size: Annotated[Size | None, _named("rope.dimension_count")] = None
    n_positions: Context | None = None
    max_trained_positions: Context | None = None
    max_position_embeddings: Context | None = None

    @property
    def context(self) -> int:
        """The trained length. `n_positions` is how far the model goes with scaled RoPE."""
        stated = None if self.n_positions else self.max_position_embeddings
        trained = self.max_trained_positions or stated or _USUAL_POSITIONS
        return min(filter(None, (trained, self.n_positions, self.max_position_embeddings)))

    def encoder(self) -> Encoder:
        size, rest = divmod(self.hidden_size, self.heads)
        if rest or self.rotary_size not in (None, size):
            raise ValueError("its heads do not divide hidden_size, or RoPE turns only part of each")
        rope = RopeConfig(size=size, theta=self.theta, context=self.context, scaling=RopeScaling())
        return Encoder(
            vocab_size=self.vocab_size,
            max_positions=self.context,
            token_types=1,  # It only embeds, so no text has a second part.
            hidden_size=self.hidden_size,
            layer_count=self.layers,
            norm=NormConfig(self.epsilon, layer_norm=True),
            attention=GroupedQueryAttention(
                heads=self.heads, kv_heads=self.heads, head_size=size, rope=rope
            ),
            mlp=Mlp(inner_size=self.inner_size, activation="silu"),
        )
