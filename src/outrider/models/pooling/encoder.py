"""The forward pass of BERT and its descendants, in which each token attends to its whole text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.ffn.dense import Mlp
from outrider.models.layer import Layer, NormConfig
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import Matrix


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """An encoder, in the parts between its attentions. There a back end may pause a pass."""

    vocab_size: int
    max_positions: int
    token_types: int
    hidden_size: int
    layer_count: int
    norm: NormConfig
    attention: GroupedQueryAttention
    mlp: Mlp

    @property
    def layers(self) -> list[Layer]:
        return [
            Layer(
                number=number,
                hidden_size=self.hidden_size,
                max_positions=self.max_positions,
                norm=self.norm,
                attention=self.attention,
                ffn=self.mlp,
            )
            for number in range(self.layer_count)
        ]

    @property
    def positions(self) -> Matrix:
        """Row `type * max_positions + position` is the sum of those two embeddings.

        Under RoPE there is one type, so that a row is a position, and every row is that type's.
        """
        shape = self.token_types * self.max_positions, self.hidden_size
        return Matrix("position_embd.weight", *shape, role="sensitive")

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Return the final hidden states. Each segment must be a whole text, of token type 0."""
        x = self.embed(ops)
        for layer in self.layers:
            queries, keys, values = self.project(ops, layer, x)
            spec = replace(self.attention.attention_spec(layer), causal=False)
            x = self.finish(ops, layer, ops.attend(queries, keys, values, spec), x)
        return ops.output_rows(x)

    def embed(self, ops: Ops[Tensor]) -> Tensor:
        tokens = ops.embed(Matrix("token_embd.weight", self.vocab_size, self.hidden_size))
        x = ops.add(tokens, ops.embed_positions(self.positions, 0))
        return ops.norm(x, self.norm.named("token_embd_norm", self.hidden_size))

    def project(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> Sequence[Tensor]:
        """Return the layer's queries, keys and values."""
        return ops.linears(x, *self.attention.projections(layer).values())

    def finish(self, ops: Ops[Tensor], layer: Layer, attended: Tensor, x: Tensor) -> Tensor:
        """Compute the rest of the layer, given the result of its attention and its input."""
        x = ops.linear(attended, self.attention.output(layer), residual=x)
        x = layer.normed(ops, x, "attn_output_norm")
        return layer.normed(ops, self.mlp.forward(ops, layer, x, residual=x), "layer_output_norm")
