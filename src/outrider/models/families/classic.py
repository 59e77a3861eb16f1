"""What the families before Llama share: learned positions, layer norms, biases and no gate."""

from dataclasses import replace

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.config import ModelConfig
from outrider.models.families.base import ACTIVATIONS, ActivationName, Epsilon, Family, Size
from outrider.models.ffn.dense import Mlp
from outrider.models.layer import NormConfig


class Classic(Family):
    intermediate_size: Size | None
    activation_function: ActivationName
    layer_norm_epsilon: Epsilon = 1e-5
    enable_bias: bool = True

    def norm(self) -> NormConfig:
        return NormConfig(self.layer_norm_epsilon, layer_norm=True)

    def attention(self, number: int) -> GroupedQueryAttention:
        return GroupedQueryAttention(
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_size=self.hidden_size // self.num_attention_heads,
            rope=None,
            qkv_bias=self.enable_bias,
            output_bias=self.enable_bias,
        )

    def ffn(self, number: int) -> Mlp:
        return Mlp(
            inner_size=self.intermediate_size or 4 * self.hidden_size,
            activation=ACTIVATIONS[self.activation_function],
            gated=False,
            bias=self.enable_bias,
        )

    def decoder_config(self) -> ModelConfig:
        return replace(super().decoder_config(), first_position=0)
