"""The indexer of sparse attention, which picks the positions that a row attends to."""

from dataclasses import dataclass
from typing import cast

from outrider.models.layer import Layer, NormConfig
from outrider.models.ops import Ops, Tensor
from outrider.models.rope import RopeConfig
from outrider.models.specs import Indexer

_KEY_NORM = NormConfig(1e-6, layer_norm=True)
_SELECTION = "selection"


@dataclass(frozen=True, kw_only=True)
class LightningIndexer:
    """Projections around `Indexer`. It leaves out constant factors, which change no choice."""

    heads: int
    head_size: int
    top_k: int  # In positions, besides those of the open pool.
    pool_size: int | None = None  # None means that each position is scored alone, with no gate.
    rope: RopeConfig | None = None

    def __post_init__(self) -> None:
        if self.top_k % (self.pool_size or 1):
            raise ValueError("index_topk must be a multiple of index_kpool")
        if self.rope and self.rope.size > self.head_size:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")

    def select(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, query_latent: Tensor, query_rank: int
    ) -> Tensor:
        keys, gates, head_weights = self._project(ops, layer, x)
        to_queries = layer.matrix("indexer_q_b", self.heads * self.head_size, query_rank)
        queries = self._rotated(ops, ops.linear(query_latent, to_queries))
        selection = ops.select_positions(queries, head_weights, keys, gates, self._spec(layer))
        layer.carried[_SELECTION] = selection
        return selection

    def store(self, ops: Ops[Tensor], layer: Layer, x: Tensor) -> None:
        keys, gates, _ = self._project(ops, layer, x)
        ops.store_index_keys(keys, gates, self._spec(layer))

    def _project(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the keys, the gates and the heads' weights."""
        size = self.head_size
        sizes = {"indexer_k": size} | ({"indexer_gate": size} if self.pool_size else {})
        sizes["indexer_proj"] = self.heads
        matrices = (layer.sensitive_matrix(*each, layer.hidden_size) for each in sizes.items())
        keys, *gates, head_weights = ops.linears(x, *matrices)
        keys = ops.norm(keys, _KEY_NORM.named(layer.name("indexer_k_norm"), size))
        return self._rotated(ops, keys), gates[0] if gates else None, head_weights

    def _rotated(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        return ops.rotate(x, self.rope.for_ops, self.head_size) if self.rope else x

    def _spec(self, layer: Layer) -> Indexer:
        pool_size = self.pool_size or 1
        gate_bias = layer.vector("indexer_ape.weight", pool_size * self.head_size)
        return Indexer(
            layer=layer.number,
            heads=self.heads,
            head_size=self.head_size,
            pool_size=pool_size,
            chosen_pools=self.top_k // pool_size,
            gate_bias=gate_bias if self.pool_size else None,
        )


@dataclass(frozen=True)
class SharedSelection:
    """Stands in for an indexer, in a layer that attends where the last indexer pointed."""

    def select(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, query_latent: Tensor, query_rank: int
    ) -> Tensor:
        return cast(Tensor, layer.carried[_SELECTION])
