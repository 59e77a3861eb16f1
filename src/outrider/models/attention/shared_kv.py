"""Attention over another layer's KV cache, as in Gemma 4's last layers and in its assistant."""

from dataclasses import dataclass

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import AttentionSpec


@dataclass(frozen=True, kw_only=True)
class KvSharingAttention(GroupedQueryAttention):
    """Attention that projects only queries. `SharedKvAttention` explains `anchored`."""

    kv_source: AttentionSpec
    anchored: bool = False

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        to_queries = self.projections(layer)["q"]
        queries = self.norm_heads(ops, layer, ops.linear(x, to_queries), "q")
        shared_kv = super().attention_spec(layer).over(self.kv_source, self.anchored)
        attended = ops.attend_shared(queries, shared_kv)
        return layer.add_linear(ops, attended, self.output(layer), residual)

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        return self.kv_source
