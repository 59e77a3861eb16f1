"""The dense feed-forward block."""

from dataclasses import dataclass

from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import Activation, Matrix


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not `gated`."""

    inner_size: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    limit: float | None = None  # It clamps the gate's and the up projection's results.
    suffix: str = ""  # It ends the weights' names: "_shexp" for a shared expert.

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        return layer.add_linear(ops, self.activations(ops, layer, x), self.down(layer), residual)

    def activations(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> Tensor:
        shape = self.inner_size, layer.hidden_size
        up = layer.matrix(f"ffn_up{self.suffix}", *shape, self.bias)
        if not self.gated:
            return ops.activate(ops.linear(x, up), self.activation)
        gates, ups = ops.linears(x, layer.matrix(f"ffn_gate{self.suffix}", *shape, self.bias), up)
        return ops.activate(gates, self.activation, times=ups, limit=self.limit)

    def down(self, layer: Layer) -> Matrix:
        return layer.matrix(f"ffn_down{self.suffix}", layer.hidden_size, self.inner_size, self.bias)
