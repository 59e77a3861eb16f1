"""The indexer of sparse attention, which picks the pools of positions that a row attends to."""

from dataclasses import dataclass

from outrider.models.layer import Layer, NormConfig
from outrider.models.ops import Indexer, Ops, Tensor

_KEY_NORM = NormConfig(1e-6, layer_norm=True)


@dataclass(frozen=True, kw_only=True)
class PooledIndexer:
    """Projections around `Indexer`. It leaves out constant factors, which change no choice."""

    heads: int
    head_size: int
    pool_size: int
    top_k: int  # In positions, besides those of the open pool.

    def __post_init__(self) -> None:
        if self.top_k % self.pool_size:
            raise ValueError("index_topk must be a multiple of index_kpool")

    def select(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, query_latent: Tensor, query_rank: int
    ) -> Tensor:
        hidden, size = layer.hidden_size, self.head_size
        keys, gates, head_weights = ops.linears(
            x,
            layer.sensitive_matrix("indexer_k", size, hidden),
            layer.sensitive_matrix("indexer_gate", size, hidden),
            layer.sensitive_matrix("indexer_proj", self.heads, hidden),
        )
        keys = ops.norm(keys, _KEY_NORM.named(layer.name("indexer_k_norm"), size))
        to_queries = layer.matrix("indexer_q_b", self.heads * size, query_rank)
        indexer = Indexer(
            layer=layer.number,
            heads=self.heads,
            head_size=size,
            pool_size=self.pool_size,
            chosen_pools=self.top_k // self.pool_size,
            gate_bias=layer.vector("indexer_ape.weight", self.pool_size * size),
        )
        queries = ops.linear(query_latent, to_queries)
        return ops.select_positions(queries, head_weights, keys, gates, indexer)
