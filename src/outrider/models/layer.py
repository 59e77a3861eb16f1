"""A decoder layer: attention and a feed-forward block, each with a norm and a residual."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from outrider.models.ops import Ops, Tensor
from outrider.models.specs import Matrix, Norm, Vector


class Sublayer(Protocol):
    """A kind of attention or of feed-forward block."""

    def forward(
        self, ops: Ops[Tensor], layer: "Layer", x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Return the result for `x`, plus the `residual`, which a matmul can add for free."""


@dataclass(frozen=True)
class NormConfig:
    """An RMS norm, or with `layer_norm` one that is centered and has a bias."""

    epsilon: float
    layer_norm: bool = False

    def named(self, module: str, size: int) -> Norm:
        bias = Vector(f"{module}.bias", size) if self.layer_norm else None
        return Norm(Vector(f"{module}.weight", size), self.epsilon, bias, self.layer_norm)


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Llama's pre-norm layer. It also names the weights of its sublayers, as GGUF does."""

    number: int
    hidden_size: int
    max_positions: int
    norm: NormConfig
    attention: Sublayer
    ffn: Sublayer
    residual_scale: float = 1.0
    # What earlier layers of this forward pass have left for later ones, such as a selection.
    carried: dict[str, Any] = field(default_factory=dict, compare=False)

    def add_attention(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return self.attention.forward(ops, self, self.normed(ops, x, "attn_norm"), residual=x)

    def add_ffn(self, ops: Ops[Tensor], x: Tensor, layer_input: Tensor | None = None) -> Tensor:
        """Finish the layer. Only models with per-layer embeddings have a `layer_input`."""
        return self.ffn.forward(ops, self, self.normed(ops, x, "ffn_norm"), residual=x)

    def normed(self, ops: Ops[Tensor], x: Tensor, module: str) -> Tensor:
        return ops.norm(x, self.norm.named(self.name(module), self.hidden_size))

    def add(self, ops: Ops[Tensor], result: Tensor, residual: Tensor | None) -> Tensor:
        """Return `residual + residual_scale * result`."""
        result = scaled(ops, result, self.residual_scale)
        return result if residual is None else ops.add(residual, result)

    def add_linear(
        self, ops: Ops[Tensor], x: Tensor, matrix: Matrix, residual: Tensor | None
    ) -> Tensor:
        """Apply a sublayer's last matrix and `add` the result, in one op where possible."""
        if self.residual_scale == 1:
            return ops.linear(x, matrix, residual)
        return self.add(ops, ops.linear(x, matrix), residual)

    def name(self, module: str) -> str:
        return f"blk.{self.number}.{module}"

    def matrix(self, module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
        return matrix_of(self.name(module), outputs, inputs, biased)

    def sensitive_matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return replace(self.matrix(module, outputs, inputs), role="sensitive")

    def vector(self, name: str, size: int) -> Vector:
        return Vector(self.name(name), size)


class PostNormLayer(Layer):
    """A layer whose norms follow the sums with the residual, as in OPT-350M."""

    def add_attention(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return self.normed(ops, self.attention.forward(ops, self, x, residual=x), "attn_norm")

    def add_ffn(self, ops: Ops[Tensor], x: Tensor, layer_input: Tensor | None = None) -> Tensor:
        return self.normed(ops, self.ffn.forward(ops, self, x, residual=x), "ffn_norm")


def matrix_of(module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
    bias = Vector(f"{module}.bias", outputs) if biased else None
    return Matrix(f"{module}.weight", outputs, inputs, bias)


def scaled(ops: Ops[Tensor], x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
