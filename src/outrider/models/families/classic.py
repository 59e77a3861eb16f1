"""What the families before Llama share: learned positions, layer norms, biases and no gate."""

from outrider.models.config import ModelConfig
from outrider.models.families.base import ACTIVATIONS, ActivationName, Count, Epsilon, Family, Size
from outrider.models.rope import Context


class Classic(Family):
    vocab_size: Size
    max_position_embeddings: Context
    hidden_size: Size
    intermediate_size: Size | None
    num_hidden_layers: Count
    num_attention_heads: Count
    activation_function: ActivationName
    layer_norm_epsilon: Epsilon = 1e-5
    enable_bias: bool = True
    tie_word_embeddings: bool = True

    def spec(self) -> ModelConfig:
        return ModelConfig(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            layers=self.num_hidden_layers,
            hidden_size=self.hidden_size,
            inner_size=self.intermediate_size or 4 * self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_size=self.hidden_size // self.num_attention_heads,
            norm_epsilon=self.layer_norm_epsilon,
            tied=self.tie_word_embeddings,
            first_position=0,
            layer_norm=True,
            qkv_bias=self.enable_bias,
            output_bias=self.enable_bias,
            mlp_bias=self.enable_bias,
            gated=False,
            activation=ACTIVATIONS[self.activation_function],
        )
