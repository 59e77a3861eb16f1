"""Gemma's layers, which have a norm on both sides of each sublayer, and Gemma 4's additions."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.models.ffn.moe import Moe
from outrider.models.layer import Layer, matrix_of
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import Activation, Matrix, Vector


class SandwichNormLayer(Layer):
    """Gemma 3's layer, in which a sublayer's result gets a norm before it joins the residual."""

    def add_attention(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        result = self.attention.forward(ops, self, self.normed(ops, x, "attn_norm"))
        return ops.add(x, self.normed(ops, result, "post_attention_norm"))

    def add_ffn(self, ops: Ops[Tensor], x: Tensor, layer_input: Tensor | None = None) -> Tensor:
        return ops.add(x, self.normed(ops, self._ffn_result(ops, x), "post_ffw_norm"))

    def _ffn_result(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return self.ffn.forward(ops, self, self.normed(ops, x, "ffn_norm"))


@dataclass(frozen=True, kw_only=True)
class Gemma4Layer(SandwichNormLayer):
    """A layer with a scaled output, and optionally a MoE beside its MLP and an input of its own."""

    moe: Moe | None
    input_size: int
    activation: Activation

    def add_ffn(self, ops: Ops[Tensor], x: Tensor, layer_input: Tensor | None = None) -> Tensor:
        x, hidden = super().add_ffn(ops, x), self.hidden_size
        if self.input_size:
            gate = ops.linear(x, self.matrix("inp_gate", self.input_size, hidden))
            inner = ops.activate(gate, self.activation, times=layer_input)
            result = ops.linear(inner, self.matrix("proj", hidden, self.input_size))
            x = ops.add(x, self.normed(ops, result, "post_norm"))
        return ops.multiply(x, self.vector("layer_output_scale.weight", hidden))

    def _ffn_result(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        dense = super()._ffn_result(ops, x)
        if not self.moe:
            return dense
        logits = ops.linear(self.normed(ops, x, "ffn_gate_inp_norm"), self.moe.router(self))
        logits = ops.scale(logits, self.hidden_size**-0.5)
        routed = ops.moe(self.normed(ops, x, "pre_ffw_norm_2"), logits, self.moe.experts(self))
        dense = self.normed(ops, dense, "post_ffw_norm_1")
        return ops.add(dense, self.normed(ops, routed, "post_ffw_norm_2"))


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Gives each layer `size` features: a row of a second table, plus a projection of the first."""

    size: int
    epsilon: float

    def forward(self, ops: Ops[Tensor], x: Tensor, first: Matrix, layers: int) -> Sequence[Tensor]:
        table = Matrix("per_layer_token_embd.weight", first.outputs, layers * self.size)
        projection = matrix_of("per_layer_model_proj", table.inputs, first.inputs)
        projected = ops.scale(ops.linear(x, projection), first.inputs**-0.5)
        gain = Vector("per_layer_proj_norm.weight", self.size)
        normed = ops.norm_heads(projected, gain, self.epsilon)
        both = ops.add(normed, ops.scale(ops.embed(table), self.size**0.5))
        return ops.split(ops.scale(both, 0.5**0.5), layers)
