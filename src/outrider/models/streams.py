"""A residual of several streams, which each block reads as one and writes to in its own way."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce

from outrider.models.layer import Layer, Sublayer, matrix_of
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import HyperConnection, Matrix, Vector


@dataclass(frozen=True, kw_only=True)
class StreamLayer(Layer, ABC):
    """A layer that takes and returns all `streams`, side by side."""

    streams: int

    def add_attention(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return self._add_block(ops, x, self.attention, "attn")

    def add_ffn(self, ops: Ops[Tensor], x: Tensor, layer_input: Tensor | None = None) -> Tensor:
        return self._add_block(ops, x, self.ffn, "ffn")

    def merged(self, ops: Ops[Tensor], streams: Tensor) -> Tensor:
        """Return the model's one hidden state, if this is its last layer."""
        return mean_of_streams(ops, streams, self.streams)

    @abstractmethod
    def _add_block(
        self, ops: Ops[Tensor], streams: Tensor, block: Sublayer, name: str
    ) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class HyperConnectedLayer(StreamLayer):
    """Hyper-connections (mHC), in which each block also mixes the streams anew."""

    sinkhorn_iterations: int
    sinkhorn_epsilon: float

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


@dataclass(frozen=True, kw_only=True)
class GatedStreamLayer(StreamLayer):
    """Qwen's gated residual, which stands in for the layer's norms and never mixes the streams.

    A block reads the mean of the normed streams, each feature gated through a low `rank`. Its
    result is added to each stream with a weight between 0 and 2.
    """

    rank: int
    embedding: Sublayer | None = None  # It adds to the streams before attention.

    def add_attention(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        if self.embedding:
            x = self.embedding.forward(ops, self, x, residual=x)
        return super().add_attention(ops, x)

    def merged(self, ops: Ops[Tensor], streams: Tensor) -> Tensor:
        return self._read(ops, streams, "output_hc")[0]

    def block_input(self, ops: Ops[Tensor], streams: Tensor, name: str) -> list[Tensor]:
        """Return a block's input, and the logits of the weights with which it writes."""
        shape = self.streams, self.streams * self.hidden_size
        inject = self.sensitive_matrix(f"hc_{name}_inject", *shape)
        return self._read(ops, streams, self.name(f"hc_{name}"), inject)

    def _add_block(self, ops: Ops[Tensor], streams: Tensor, block: Sublayer, name: str) -> Tensor:
        x, logits = self.block_input(ops, streams, name)
        doubled = ops.scale(block.forward(ops, self, x), 2)
        gates = ops.split(logits, self.streams)
        written = (ops.activate(gate, "sigmoid", times=doubled) for gate in gates)
        return ops.add(streams, ops.concat(*written))

    def _read(self, ops: Ops[Tensor], streams: Tensor, module: str, *more: Matrix) -> list[Tensor]:
        count, width = self.streams, self.streams * self.hidden_size
        normed = normed_streams(ops, self, streams, f"{module}_norm", count)
        projected = ops.linears(normed, matrix_of(f"{module}_down", self.rank, width), *more)
        low, *others = (ops.scale(each, 1 / count) for each in projected)
        gates = ops.linear(ops.activate(low, "silu"), matrix_of(f"{module}_up", width, self.rank))
        return [mean_of_streams(ops, ops.activate(gates, "sigmoid", times=normed), count), *others]


def normed_streams(ops: Ops[Tensor], layer: Layer, x: Tensor, module: str, count: int) -> Tensor:
    """Apply an RMS norm to each stream, with gains of its own. `hc_norm` is all ones."""
    x = ops.norm_heads(x, layer.vector("hc_norm.weight", layer.hidden_size), layer.norm.epsilon)
    return ops.multiply(x, Vector(f"{module}.weight", count * layer.hidden_size))


def merged_streams(ops: Ops[Tensor], x: Tensor, last: Layer) -> Tensor:
    return last.merged(ops, x) if isinstance(last, StreamLayer) else x


def copied_to_streams(ops: Ops[Tensor], x: Tensor, count: int) -> Tensor:
    return x if count == 1 else ops.concat(*[x] * count)


def mean_of_streams(ops: Ops[Tensor], x: Tensor, count: int) -> Tensor:
    return x if count == 1 else ops.scale(reduce(ops.add, ops.split(x, count)), 1 / count)
