"""Qwen's per-layer embedding (PLE), which adds the hashed n-grams at a token to every stream."""

from dataclasses import dataclass

from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import HiddenStateCache, NgramHashes
from outrider.models.streams import normed_streams


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    """The n-grams give one value, and a key for each stream, which gates it by their product."""

    hashes: NgramHashes
    table_rows: int
    table_width: int
    streams: int
    conv_length: int

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        hidden, count = layer.hidden_size, self.streams
        table = layer.matrix("ple_embd", self.table_rows, self.table_width)
        size = len(self.hashes.sizes) * self.table_width
        keys, value = ops.linears(
            ops.embed_ngrams(table, self.hashes),
            layer.matrix("ple_key", count * hidden, size),
            layer.matrix("ple_value", hidden, size),
        )
        keys = normed_streams(ops, layer, keys, layer.name("ple_norm_key"), count)
        queries = normed_streams(ops, layer, x, layer.name("ple_norm_query"), count)
        # No checkpoint has this matrix. It adds up each stream's features, over sqrt(hidden).
        sums = layer.sensitive_matrix("ple_sums", count, count * hidden)
        scores = ops.split(ops.linear(ops.activate(keys, "identity", times=queries), sums), count)
        gated = ops.concat(*(ops.activate(each, "root_sigmoid", times=value) for each in scores))
        normed = normed_streams(ops, layer, gated, layer.name("ple_norm_conv"), count)
        convolved = ops.activate(self._convolved(ops, layer, normed), "silu")
        return layer.add(ops, ops.add(gated, convolved), residual)

    def _convolved(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> Tensor:
        """Apply a causal convolution, whose taps lie as far apart as the longest n-gram is long."""
        width, dilation = self.streams * layer.hidden_size, len(self.hashes.multipliers)
        cache = HiddenStateCache(layer.name("ple inputs"), width, (self.conv_length - 1) * dilation)
        ops.store_hidden(x, cache)
        taps = [layer.vector(f"ple_tap_{n}.weight", width) for n in range(self.conv_length)]
        result = ops.multiply(x, taps[0])
        for steps, tap in enumerate(taps[1:], 1):
            result = ops.add(result, ops.multiply(ops.load_hidden(cache, steps * dilation), tap))
        return result
