"""Qwen's sparse attention (QSA): grouped-query attention over the pools that an indexer picks."""

from dataclasses import dataclass
from functools import reduce

from outrider.models.attention.gqa import GroupedQueryAttention
from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import HiddenStateCache, Indexer, LatentAttention, Rope


@dataclass(frozen=True, kw_only=True)
class MeanPoolIndexer:
    """An indexer in which a pool's key is the mean of its keys, rotated as its first position."""

    heads: int
    head_size: int
    pool_size: int
    top_k: int  # In positions, besides those of the open pool.

    def __post_init__(self) -> None:
        if self.top_k % self.pool_size:
            raise ValueError("indexer_budget must be a multiple of indexer_compress_ratio")

    def select(self, ops: Ops[Tensor], layer: Layer, x: Tensor, rope: Rope) -> Tensor:
        size, epsilon = self.head_size, layer.norm.epsilon
        queries, keys = ops.linears(
            x,
            layer.sensitive_matrix("indexer_q", self.heads * size, layer.hidden_size),
            layer.sensitive_matrix("indexer_k", size, layer.hidden_size),
        )
        queries = ops.norm_heads(queries, layer.vector("indexer_q_norm.weight", size), epsilon)
        keys = self._mean_of_the_last(ops, layer, keys)
        keys = ops.norm_heads(keys, layer.vector("indexer_k_norm.weight", size), epsilon)
        indexer = Indexer(
            layer=layer.number,
            heads=self.heads,
            head_size=size,
            pool_size=self.pool_size,
            chosen_pools=self.top_k // self.pool_size,
        )
        keys = ops.rotate(keys, rope, size, shift=1 - self.pool_size)
        return ops.select_positions(ops.rotate(queries, rope, size), None, keys, None, indexer)

    def _mean_of_the_last(self, ops: Ops[Tensor], layer: Layer, keys: Tensor) -> Tensor:
        """Give every row the key of a pool that would end there. Only true ends are read."""
        reach = self.pool_size - 1
        cache = HiddenStateCache(layer.name("indexer keys"), self.head_size, reach)
        ops.store_hidden(keys, cache)
        earlier = [ops.load_hidden(cache, back) for back in range(reach, 0, -1)]
        return ops.scale(reduce(ops.add, [*earlier, keys]), 1 / self.pool_size)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(GroupedQueryAttention):
    """Each KV head is a `LatentAttention` of its own, whose latents are its values."""

    indexer: MeanPoolIndexer

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope and self.rope.size > self.indexer.head_size:
            raise ValueError(f"indexer_head_dim must be at least RoPE's {self.rope.size} features")

    def attend(
        self,
        ops: Ops[Tensor],
        layer: Layer,
        x: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> Tensor:
        dense, size, count = self.attention_spec(layer), self.head_size, self.kv_heads
        selection = self.indexer.select(ops, layer, x, dense.rope)
        queries, keys = (ops.rotate(each, dense.rope, size) for each in (queries, keys))
        groups = zip(*(ops.split(each, count) for each in (queries, keys, values)), strict=True)
        results = []
        for kv_head, (group, key, value) in enumerate(groups):
            spec = LatentAttention(
                layer=layer.number * count + kv_head,
                heads=self.heads // count,
                latent_size=size,
                key_size=size,
                scale=dense.scale,
            )
            results.append(ops.attend_latent(None, value, selection, spec, group, key))
        return ops.concat(*results)
