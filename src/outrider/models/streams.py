"""Hyper-connections (mHC): a residual of several streams, which each block mixes anew."""

from dataclasses import dataclass
from functools import reduce

from outrider.models.layer import Layer, Sublayer
from outrider.models.ops import HyperConnection, Ops, Tensor


@dataclass(frozen=True, kw_only=True)
class HyperConnectedLayer(Layer):
    """A layer that takes and returns all `streams`, side by side."""

    streams: int
    sinkhorn_iterations: int
    sinkhorn_epsilon: float

    def add_attention(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return self._add_block(ops, x, self.attention, "attn")

    def add_ffn(self, ops: Ops[Tensor], x: Tensor, layer_input: Tensor | None = None) -> Tensor:
        return self._add_block(ops, x, self.ffn, "ffn")

    def _add_block(self, ops: Ops[Tensor], streams: Tensor, block: Sublayer, name: str) -> Tensor:
        count = self.streams
        size, width = count * (count + 2), count * self.hidden_size
        connection = HyperConnection(
            streams=count,
            iterations=self.sinkhorn_iterations,
            epsilon=self.sinkhorn_epsilon,
            base=self.vector(f"hc_{name}_base.weight", size),
            scales=self.vector(f"hc_{name}_scale.weight", 3),
        )
        normed = ops.norm(streams, self.norm.named(self.name("hc_norm"), width))
        logits = ops.linear(normed, self.sensitive_matrix(f"hc_{name}_fn", size, width))
        coefficients = ops.stream_coefficients(logits, connection)
        x = self.normed(ops, ops.read_streams(streams, coefficients, count), f"{name}_norm")
        return ops.write_streams(streams, block.forward(ops, self, x), coefficients, count)


def copied_to_streams(ops: Ops[Tensor], x: Tensor, count: int) -> Tensor:
    return x if count == 1 else ops.concat(*[x] * count)


def mean_of_streams(ops: Ops[Tensor], x: Tensor, count: int) -> Tensor:
    return x if count == 1 else ops.scale(reduce(ops.add, ops.split(x, count)), 1 / count)
