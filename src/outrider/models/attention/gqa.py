"""Grouped-query attention, of which multi-head and multi-query attention are special cases."""

from dataclasses import dataclass

from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.rope import RopeConfig
from outrider.models.specs import AttentionSpec, Matrix, Rope

QUERY_SCALES = "query_scales.weight"
_MAX_HEAD_SIZE = 4096


@dataclass(frozen=True, kw_only=True)
class GroupedQueryAttention:
    """Attention over the layer's own KV cache. The defaults are Llama's."""

    heads: int
    kv_heads: int
    head_size: int
    rope: RopeConfig | None
    input_size: int | None = None  # None means the hidden size.
    scale: float | None = None  # None means 1 / sqrt(head_size).
    window: int | None = None  # A sliding window, which includes the query's own position.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # Each query head and key head gets an RMS norm.
    value_norm: bool = False
    keys_as_values: bool = False  # The key projection also makes the values.
    gated: bool = False  # The sigmoid of one more projection multiplies the result.
    sinks: bool = False
    softcap: float | None = None
    scaled_by_position: bool = False  # The queries are multiplied by a row of `QUERY_SCALES`.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not 0 < self.head_size <= _MAX_HEAD_SIZE:
            raise ValueError(f"a head of {self.head_size} features is not supported")
        if self.rope and self.rope.size > self.head_size:
            raise ValueError(f"cannot rotate {self.rope.size} of {self.head_size} features")

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        projected = self.project_all(ops, layer, x)
        queries = projected["q"]
        if self.scaled_by_position:
            scales = Matrix(QUERY_SCALES, layer.max_positions, 1, role="sensitive")
            queries = ops.activate(ops.embed_positions(scales, 0), "identity", times=queries)
        attended = self.attend(ops, layer, x, queries, projected["k"], projected["v"])
        if self.gated:
            attended = ops.activate(projected["gate"], "sigmoid", times=attended)
        return layer.add_linear(ops, attended, self.output(layer), residual)

    def attend(
        self,
        ops: Ops[Tensor],
        layer: Layer,
        x: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        return ops.attend(queries, keys, values, self.attention_spec(layer))

    def project_all(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> dict[str, Tensor]:
        return self.project(ops, layer, x, "q", "k", "v", "gate")

    def project(self, ops: Ops[Tensor], layer: Layer, x: Tensor, *parts: str) -> dict[str, Tensor]:
        """Compute, in one matmul, those of the named projections that exist, and norm them."""
        matrices = {part: each for part, each in self.projections(layer).items() if part in parts}
        projected = dict(zip(matrices, ops.linears(x, *matrices.values()), strict=True))
        if self.keys_as_values:
            projected["v"] = projected["k"]
        return {part: self.norm_heads(ops, layer, each, part) for part, each in projected.items()}

    def projections(self, layer: Layer) -> dict[str, Matrix]:
        width, kv_width = self.heads * self.head_size, self.kv_heads * self.head_size
        inputs = self.input_size or layer.hidden_size
        matrices = {
            "q": layer.matrix("attn_q", width, inputs, self.qkv_bias),
            "k": layer.matrix("attn_k", kv_width, inputs, self.qkv_bias),
        }
        if not self.keys_as_values:
            matrices["v"] = layer.matrix("attn_v", kv_width, inputs, self.qkv_bias)
        if self.gated:
            matrices["gate"] = layer.matrix("attn_gate", width, inputs)
        return matrices

    def norm_heads(self, ops: Ops[Tensor], layer: Layer, x: Tensor, part: str) -> Tensor:
        if not {"q": self.qk_norm, "k": self.qk_norm, "v": self.value_norm}.get(part):
            return x
        weight = layer.vector(f"attn_{part}_norm.weight", self.head_size)
        return ops.norm_heads(x, weight, layer.norm.epsilon)

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        """Describe the KV cache that the layer attends over, and how it does so."""
        return AttentionSpec(
            layer=layer.number,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=self.scale or self.head_size**-0.5,
            rope=self.rope.for_ops if self.rope else Rope(),
            window=self.window,
            windowed=0 < (self.window or 0) < layer.max_positions,
            sinks=layer.vector("attn_sinks.weight", self.heads) if self.sinks else None,
            softcap=self.softcap,
        )

    def output(self, layer: Layer) -> Matrix:
        shape = layer.hidden_size, self.heads * self.head_size
        return layer.matrix("attn_output", *shape, self.output_bias)
