"""The Llama architecture."""

from collections.abc import Collection
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from outrider.core.ops import Attention, Matrix, Ops, Tensor, Vector
from outrider.models.rope import RopeScaling, Scale, rope_frequencies

Count = Annotated[int, Field(gt=0, le=4096)]


class LlamaConfig(BaseModel):
    """Fields and defaults as in transformers, and two that only GGUF files have."""

    model_config = ConfigDict(allow_inf_nan=False)

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Annotated[int, Field(ge=2)] = 2048
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, Field(gt=0, le=1)] = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Scale = 10000.0
    rope_scaling: RopeScaling | None = None
    rope_parameters: RopeScaling | None = None
    rotary_dim: int | None = None
    rope_factors: list[Scale] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not 0 < self.head_size <= 4096:
            raise ValueError(f"a head of {self.head_size} features is not supported")
        if self.rotary_dim not in (None, self.head_size):
            raise ValueError("rotating only a part of each head is not supported")
        if self.rope_factors is not None and len(self.rope_factors) != self.head_size // 2:
            raise ValueError("rope_freqs must have one factor for each pair of a head's features")
        return self


class Llama:
    def __init__(self, config: LlamaConfig, tensor_names: Collection[str]) -> None:
        self.config = config
        self.vocab_size = config.vocab_size
        self.max_positions = config.max_position_embeddings
        # As in transformers, a head that the checkpoint holds wins over tying.
        self._tied = config.tie_word_embeddings and "lm_head.weight" not in tensor_names
        scaling = config.rope_scaling or config.rope_parameters or RopeScaling.model_validate({})
        frequencies = rope_frequencies(config.head_size, config.rope_theta, scaling)
        factors = np.array(config.rope_factors or 1, np.float32)
        self._rope_frequencies = tuple((frequencies / factors).tolist())

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        shape = self.vocab_size, self.config.hidden_size
        embedding = Matrix("model.embed_tokens.weight", *shape, is_output_head=self._tied)
        head = embedding if self._tied else Matrix("lm_head.weight", *shape, is_output_head=True)

        x = ops.embed(embedding)
        for layer in range(self.config.num_hidden_layers):
            x = self._attention(ops, x, layer)
            if layer == self.config.num_hidden_layers - 1:
                x = ops.output_rows(x)  # the others have left their keys and values, and are done
            x = self._feed_forward(ops, x, layer)
        return ops.linear(self._norm(ops, x, "model.norm"), head)

    def _attention(self, ops: Ops[Tensor], x: Tensor, layer: int) -> Tensor:
        config, prefix = self.config, f"model.layers.{layer}"
        heads, kv_heads, size = config.num_attention_heads, config.kv_heads, config.head_size
        hidden, biased = config.hidden_size, config.attention_bias

        queries, keys, values = ops.linears(
            self._norm(ops, x, f"{prefix}.input_layernorm"),
            _matrix(f"{prefix}.self_attn.q_proj", heads * size, hidden, biased),
            _matrix(f"{prefix}.self_attn.k_proj", kv_heads * size, hidden, biased),
            _matrix(f"{prefix}.self_attn.v_proj", kv_heads * size, hidden, biased),
        )
        state = Attention(layer, heads, kv_heads, size, self._rope_frequencies)
        output = _matrix(f"{prefix}.self_attn.o_proj", hidden, heads * size, biased)
        return ops.linear(ops.attend(queries, keys, values, state), output, residual=x)

    def _feed_forward(self, ops: Ops[Tensor], x: Tensor, layer: int) -> Tensor:
        config, prefix = self.config, f"model.layers.{layer}"
        hidden, inner, biased = config.hidden_size, config.intermediate_size, config.mlp_bias

        gate, up = ops.linears(
            self._norm(ops, x, f"{prefix}.post_attention_layernorm"),
            _matrix(f"{prefix}.mlp.gate_proj", inner, hidden, biased),
            _matrix(f"{prefix}.mlp.up_proj", inner, hidden, biased),
        )
        down = _matrix(f"{prefix}.mlp.down_proj", hidden, inner, biased)
        return ops.linear(ops.swiglu(gate, up), down, residual=x)

    def _norm(self, ops: Ops[Tensor], x: Tensor, module: str) -> Tensor:
        weight = Vector(f"{module}.weight", self.config.hidden_size)
        return ops.rms_norm(x, weight, self.config.rms_norm_eps)


def _matrix(module: str, outputs: int, inputs: int, biased: bool) -> Matrix:
    bias = Vector(f"{module}.bias", outputs) if biased else None
    return Matrix(f"{module}.weight", outputs, inputs, bias)
