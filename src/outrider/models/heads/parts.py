"""The parts that draft heads share."""

from dataclasses import dataclass, replace
from typing import Any

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.attention.mla import MultiHeadLatentAttention
from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import AttentionSpec, Matrix


@dataclass(frozen=True, kw_only=True)
class HeadAttention(GroupedQueryAttention):
    """Attention with a separate matmul for keys and values, since draft extend needs no queries.

    `AttentionSpec` explains the fields.
    """

    first: int = 0
    causal: bool = True
    anchored: bool = False

    def project_all(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> dict[str, Tensor]:
        return self.project(ops, layer, x, "q", "gate") | self.project(ops, layer, x, "k", "v")

    def attention_spec(self, layer: Layer) -> AttentionSpec:
        return replace(
            super().attention_spec(layer),
            layer=-1 - layer.number,  # It shares its pages with the target's layers.
            first=self.first,
            causal=self.causal,
            anchored=self.anchored,
            windowed=False,
        )


@dataclass(frozen=True, kw_only=True)
class HeadLayer(Layer):
    attention: HeadAttention

    @classmethod
    def of(cls, layer: Layer, **changes: Any) -> "HeadLayer":
        """Make a head's layer from a decoder's, with these `changes` to its attention."""
        attention = HeadAttention(**vars(layer.attention) | changes)
        return cls(**vars(replace(layer, attention=attention)))

    def store_kv(self, ops: Ops[Tensor], x: Tensor) -> None:
        projected = self.attention.project(ops, self, x, "k", "v")
        ops.store(projected["k"], projected["v"], self.attention.attention_spec(self))


@dataclass(frozen=True, kw_only=True)
class LatentHeadLayer(Layer):
    """A head's layer with MLA. Its number follows its target's layers, whose pages it shares."""

    attention: MultiHeadLatentAttention

    def store_kv(self, ops: Ops[Tensor], x: Tensor) -> None:
        self.attention.store(ops, self, x)


@dataclass(frozen=True, kw_only=True)
class HeadBase:
    """A head's layers and its two tables. A table that is among the `borrowed` is the target's."""

    layers: tuple[Layer, ...]
    aux_layers: tuple[int, ...]
    embedding: Matrix
    output: Matrix
    borrowed: tuple[Matrix, ...]
    max_positions: int

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    def _normed(self, ops: Ops[Tensor], x: Tensor, module: str, size: int = 0) -> Tensor:
        return ops.norm(x, self.layers[0].norm.named(module, size or self.hidden_size))
