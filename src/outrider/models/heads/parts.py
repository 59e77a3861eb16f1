"""What every head is made of."""

from dataclasses import dataclass, replace

from outrider.models.layer import Layer
from outrider.models.ops import Attention, Matrix, Ops, Tensor


@dataclass(frozen=True, kw_only=True)
class HeadLayer(Layer):
    """Its keys and values are a product of their own, so that they can be had without queries.

    Attributes:
        inputs: The features that its attention takes.
    """

    inputs: int
    first: int = 0
    causal: bool = True
    anchored: bool = False

    @property
    def attention(self) -> Attention:
        return replace(
            super().attention,
            layer=-1 - self.number,  # it shares its pages with the target's layers
            first=self.first,
            causal=self.causal,
            anchored=self.anchored,
            windowed=False,
        )

    def store(self, ops: Ops[Tensor], x: Tensor) -> None:
        ops.store(*self._keys_and_values(ops, x), self.attention)

    def attend(self, ops: Ops[Tensor], x: Tensor) -> tuple[Tensor, Matrix]:
        """What it has attended to, and the matrix that brings that back."""
        to_queries, _, _ = self.projections(self.inputs)
        queries, *gates = ops.linears(x, to_queries, *self.gates(self.inputs))
        queries = self.norm_heads(ops, queries, "attn_q_norm")
        mixed = ops.attend(queries, *self._keys_and_values(ops, x), self.attention)
        return ops.activate(gates[0], "sigmoid", times=mixed) if gates else mixed, self.output

    def _keys_and_values(self, ops: Ops[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = ops.linears(x, *self.projections(self.inputs)[1:])
        return self.norm_heads(ops, keys, "attn_k_norm"), values


@dataclass(frozen=True, kw_only=True)
class HeadBase:
    """`embedding` and `output` are its own, unless they are among the `borrowed`."""

    layers: tuple[HeadLayer, ...]
    aux_layers: tuple[int, ...]
    embedding: Matrix
    output: Matrix
    borrowed: tuple[Matrix, ...]
    max_positions: int

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs
